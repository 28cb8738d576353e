"""A GGUF file's metadata about its model, of which none may go unread."""

import math
from typing import Any

_REQUIRED: Any = object()
_NEEDLESS = (
    *("pooling_type", "rope.scaling.finetuned"),
    *("vocab_size", "attention.value_length", "expert_shared_feed_forward_length"),
)
"""They change nothing in the model, or only shapes, which are checked against the tensors'."""


class Settings(dict[str, Any]):
    """It notes each key that is asked for."""

    def __init__(self, metadata: dict[str, Any], architecture: str) -> None:
        super().__init__(metadata)
        self._prefix = f"{architecture}."
        self._asked = {self._prefix + name for name in _NEEDLESS}

    def get(self, key: str, default: Any = None) -> Any:
        self._asked.add(key)
        return super().get(key, default)

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise ValueError(f"the metadata lacks {key}")
        return self.get(key)

    def own(self, name: str) -> Any:
        """A value under the architecture's name, or None."""
        return self.get(self._prefix + name)

    def number(self, name: str, default: Any = _REQUIRED) -> Any:
        """Such a value that is positive. Files write 0 for one that does not apply."""
        key = self._prefix + name
        value = self[key] if default is _REQUIRED else self.get(key)
        if not value and default is not _REQUIRED:
            return default
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise ValueError(f"{key} is {value!r}; it must be a positive number")
        return value

    def check_all_read(self) -> None:
        for key, value in self.items():
            if key.startswith(self._prefix) and key not in self._asked:
                raise ValueError(f"{key} is {value!r}, and that setting is not supported")
