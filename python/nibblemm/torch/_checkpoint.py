"""The files of a transformers checkpoint: its configs, and its tensors across shards."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nibblemm._container import FilePath
from nibblemm.checkpoints._config import CONFIG_FILES, quantization_config

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_CONFIGS = ("config.json", "generation_config.json", *CONFIG_FILES)
_ADAPTER = ("adapter_config.json", "adapter_model.safetensors")
_FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32}


class Folder:
    """A folder, or a model on the Hugging Face Hub, whose files are fetched as they are needed."""

    def __init__(self, name_or_folder: FilePath, hub_options: Mapping[str, Any]) -> None:
        self._name, self._hub_options = os.fspath(name_or_folder), hub_options

    def fetch(self, patterns: list[str]) -> Path:
        path = Path(self._name)
        if path.is_dir():
            return path
        if path.exists() or path.is_absolute() or self._name.startswith("."):
            raise FileNotFoundError(f"{self._name} is not a folder")
        from huggingface_hub import snapshot_download
        from huggingface_hub.errors import LocalEntryNotFoundError

        try:
            found = snapshot_download(self._name, allow_patterns=patterns, **self._hub_options)
        except LocalEntryNotFoundError as error:
            # Offline, with some of the files. One that is needed is missed by name later.
            if (found := getattr(error, "snapshot_path", None)) is None:
                raise
        folder = Path(found)
        if "local_dir" not in self._hub_options:  # later files must be of the same commit
            self._hub_options = {**self._hub_options, "revision": folder.name}
        return folder


class Checkpoint(Folder):
    def __init__(self, name_or_folder: FilePath, hub_options: Mapping[str, Any]) -> None:
        super().__init__(name_or_folder, hub_options)
        self.folder = self.fetch([*_CONFIGS, *_ADAPTER, _INDEX])
        if not (self.folder / "config.json").is_file():
            raise FileNotFoundError(f"{self._name} has no config.json. For GGUF, pass gguf_file")

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.folder / name
        try:
            contents = json.loads(path.read_bytes()) if path.is_file() else {}
        except ValueError as error:
            raise ValueError(f"{name} is not JSON: {error}") from None
        if not isinstance(contents, dict):
            raise ValueError(f"{name} does not hold an object")
        return contents

    def has_adapter(self) -> bool:
        return (self.folder / _ADAPTER[0]).is_file()

    def quantization_config(self) -> dict[str, Any]:
        return quantization_config(self.read_json("config.json"), self.read_json)

    def _open(self, shard: str) -> Any:
        try:
            return safe_open(self.folder / shard, "pt")
        except SafetensorError as error:
            raise ValueError(f"{shard} is not a whole safetensors file: {error}") from None

    def _only_file(self) -> str:
        self.fetch(["*.safetensors"])  # AutoGPTQ named its file after the settings
        found = list(self.folder.glob("*.safetensors"))
        if len(found) != 1:
            raise ValueError(f"it has neither {_SINGLE} nor {_INDEX}; pickles are not read")
        return found[0].name

    def _listed_shards(self) -> dict[str, str]:
        shards = self.read_json(_INDEX).get("weight_map")
        if not isinstance(shards, dict):
            raise ValueError(f"{_INDEX} has no weight_map")
        for name, shard in shards.items():
            # By name, not by resolving: the Hub's cache is made of links that leave the folder.
            path = PurePosixPath(str(shard))
            if not isinstance(shard, str) or path.is_absolute() or ".." in path.parts:
                raise ValueError(f"{name}: its shard {shard!r} is outside the checkpoint's folder")
        self.fetch(sorted(set(shards.values())))
        return shards

    def list_tensors(self) -> list[str]:
        """Opens the files, and checks that each shard holds what the index says."""
        self.fetch([_SINGLE])
        listed: dict[str, str] = {}
        if (self.folder / _SINGLE).is_file():  # an index beside it is left from an earlier save
            shards = [_SINGLE]
        elif (self.folder / _INDEX).is_file():
            listed = self._listed_shards()
            shards = sorted(set(listed.values()))
        else:
            shards = [self._only_file()]
        held = {}
        for shard in shards:
            if not (self.folder / shard).is_file():
                raise ValueError(f"the shard {shard} is missing")
            file = self._open(shard)
            held[shard] = dict.fromkeys(file.keys(), file)
        self._files = {name: file for files in held.values() for name, file in files.items()}
        for name, shard in listed.items():
            if name not in held[shard]:
                raise ValueError(f"{name}: it is not in its shard {shard}")
            self._files[name] = held[shard][name]
        return list(self._files)

    def dense_dtype(self) -> torch.dtype:
        """That of the largest dense weight. After `list_tensors`."""
        sizes = {torch.float32: 0}
        for name, file in self._files.items():
            part = file.get_slice(name)
            dtype, shape = _FLOATS.get(part.get_dtype()), part.get_shape()
            # bitsandbytes may label its column of bytes as floats.
            if dtype and name.endswith("weight") and shape[1:] != [1]:
                sizes[dtype] = max(sizes.get(dtype, 0), math.prod(shape))
        return max(sizes, key=sizes.__getitem__)

    def tensor(self, name: str, device: Any) -> Tensor:
        """A copy, which outlives the file. After `list_tensors`."""
        return self._files[name].get_tensor(name).to(device, copy=True)
