"""What our methods for linear layers and for experts have in common."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from nibblemm._files import blaming
from nibblemm._format import Format
from nibblemm._weight import Weight, wrap
from nibblemm.vllm._checkpoint import Checkpoint
from nibblemm.vllm._options import product_options


class NibblemmMethod(ABC):
    formats: tuple[Format, ...] = ()
    """Of the layer's parts. There are none until it is loaded."""
    gate: str | None = None
    """The activation of a linear layer that also applies its MLP's gate."""
    intake: Any

    def __init__(self, vllm_config: Any, checkpoint: Checkpoint, search: bool) -> None:
        self.vllm_config, self._checkpoint, self._search = vllm_config, checkpoint, search
        self.options = product_options(checkpoint.config, vllm_config)

    @abstractmethod
    def parts(self, layer: Any) -> list[Tensor]:
        """The packed bytes for each of `formats`."""

    @abstractmethod
    def _store_if_whole(self, layer: Any) -> None: ...

    def weights(self, layer: Any) -> list[Weight]:
        return list(map(wrap, self.formats, self.parts(layer)))

    def _check_same(self, formats: tuple[Format, ...], is_same_otherwise: bool = True) -> None:
        """For a reload. Compiled code and CUDA graphs hold the formats and the addresses."""
        old, new = ([fmt.key for fmt in each] for each in (self.formats, formats))
        if old != new or not is_same_otherwise:
            raise ValueError(
                f"it was loaded as {old or 'dense'}, and cannot become {new or 'dense'}"
            )

    def process_weights_after_loading(self, layer: Any) -> None:
        if not self.formats:
            raise ValueError(f"{layer.prefix}: the checkpoint lacks its weight, or a part of it")

    def randomize(self, layer: Any) -> None:
        if self._checkpoint.config:
            raise ValueError("the load format dummy needs a dense model's config and a scheme")
        with blaming(layer.prefix):
            self.intake.add_random()
            self._store_if_whole(layer)
