"""Moving a quantized model whose weights are 2:4 to the sparse schemes."""

import contextlib

from torch import nn

from nibblemm._weight import as_sparse
from nibblemm.torch._parameter import format_of, storage_of


def use_sparsity(model: nn.Module) -> list[str]:
    """Gives `-s24` to each quantized weight that is 2:4 already, and whose scheme has that suffix.

    No value changes. Returns the names of those parameters. Call `fuse` after this, and capture
    any CUDA graph again.
    """
    for weight in model.parameters():
        if (fmt := format_of(weight)) and not fmt.is_sparse and not weight.is_meta:
            with contextlib.suppress(ValueError):
                old = weight._storage  # type: ignore[attr-defined]
                old.take(storage_of(as_sparse(weight), old.dtype, old.layout))  # type: ignore[arg-type]
    formats = {name: format_of(weight) for name, weight in model.named_parameters()}
    return [name for name, fmt in formats.items() if fmt and fmt.is_sparse]
