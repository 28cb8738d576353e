"""fixtures/makers.safetensors: layers of random data, as other tools' own packages wrote them.

A case's metadata names the package and its version. It has the config, and a digest of the matrix
that the package decoded, in the dtype that it computes in.
"""

import hashlib
import json
from pathlib import Path

import torch
from safetensors import safe_open

from nibblemm.checkpoints._config import reader_for

_PATH = Path(__file__).parent / "fixtures/makers.safetensors"
with safe_open(_PATH, "pt") as _file:
    CASES = dict(sorted(_file.metadata().items()))


def layer_of(case, device="cpu"):
    """Its tensors and its config."""
    with safe_open(_PATH, "pt") as file:
        keys = [key for key in list(file.keys()) if key.startswith(f"{case}/")]
        tensors = {key.split("/")[1]: file.get_tensor(key).to(device, copy=True) for key in keys}
    return tensors, json.loads(CASES[case])["config"]


def read(tensors, config, name=""):
    return reader_for(config).read(tensors, config, name)


def assert_decodes_as_its_maker_does(weight, case):
    record = json.loads(CASES[case])
    assert list(weight.shape) == record["shape"]
    dense = weight.dequantize(getattr(torch, record["dtype"])).float().cpu() + 0.0  # no -0
    assert hashlib.sha256(dense.numpy().tobytes()).hexdigest() == record["sha256"]
