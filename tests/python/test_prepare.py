"""nm.prepare."""

import os

import pytest
import torch
from oracle import run_python

import nibblemm as nm

PREPARED = """
import os, pathlib, torch, nibblemm as nm

def kernels():
    return set(pathlib.Path(os.environ["NIBBLEMM_CACHE_DIR"]).rglob("*"))

weights = [nm.quantize(torch.randn(200, 512, device="cuda"), s) for s in ("w4a8", "nf4-g64")]
nm.prepare(weights, 300, torch.float16)
prepared = kernels()
for w in weights:
    for m in range(1, 301):
        for offset in (0, 1):
            x = torch.ones(m, 520, dtype=torch.float16, device="cuda")
            nm.linear(x[:, offset : offset + 512], w)
print(len(kernels() - prepared))
"""


def test_no_product_compiles_afterwards(gpu, tmp_path):
    assert (
        run_python("-c", PREPARED, env=os.environ | {"NIBBLEMM_CACHE_DIR": str(tmp_path)}) == "0\n"
    )


def test_bad_arguments_are_refused(device):
    w = nm.quantize(torch.randn(8, 64, device=device), "w4a16")
    with pytest.raises(TypeError, match=r"weights\[1\] is a Tensor"):
        nm.prepare([w, torch.ones(1)], 4)
    with pytest.raises(ValueError, match="m is 0"):
        nm.prepare([w], 0)
    with pytest.raises(ValueError, match="int8"):
        nm.prepare([w], 4, torch.int8)
