import pickle
import sys
import threading

import numpy as np
import pytest
import torch
from oracle import run_python

import nibblemm as nm


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def test_numpy_users_never_import_torch(tmp_path):
    program = """
import sys, numpy as np, nibblemm as nm
nm.save("w.safetensors", {"w": nm.quantize(np.ones((4, 64), np.float32), "nf4").to("cpu")})
y = nm.linear(np.ones(64, np.float32), nm.load("w.safetensors")["w"])
print(y.tolist(), "torch" in sys.modules)
"""
    assert run_python("-c", program, cwd=tmp_path) == "[64.0, 64.0, 64.0, 64.0] False\n"


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("scheme", ["w4a4", "fp8", "w4a16-g32-zp"])
def test_arrays_give_what_tensors_give(scheme, dtype):
    arrays = normal(70, 100, dtype=dtype), normal(2, 3, 100, dtype=dtype), normal(70)
    results = []
    for dense, x, bias in (arrays, map(torch.from_numpy, arrays)):
        w = nm.quantize(dense, scheme)
        results.append([w.codes(), w.scales(), w.dequantize(), nm.linear(x, w, bias)])
    for array, tensor in zip(*results, strict=True):
        assert isinstance(array, np.ndarray)
        np.testing.assert_array_equal(array, tensor.numpy(), strict=True)


def test_the_result_is_of_the_kind_of_x():
    w, x = nm.quantize(normal(8, 64), "w8a8"), normal(3, 64)
    y = nm.linear(x, w)
    assert torch.equal(nm.linear(torch.from_numpy(x), w), torch.from_numpy(y))
    moved = w.to(torch.device("cpu"))
    assert isinstance(moved.codes(), torch.Tensor)
    np.testing.assert_array_equal(nm.linear(x, moved), y, strict=True)


def test_awkward_layouts_act_as_their_copies():
    w, pool = nm.quantize(normal(8, 64), "nf4-g32"), normal(70, 140)
    unaligned = np.frombuffer(b"." + pool.tobytes(), np.float32, 6 * 64, offset=1).reshape(6, 64)
    records = np.zeros((6, 64), [("tag", "u1"), ("value", "f4")])
    records["value"] = pool[:6, :64]
    repeated = np.broadcast_to(pool[0, :64], (6, 64))
    views = [pool[::-1, :64], pool[:6, 63::-1], pool[:64, :6].T, pool[::3, :128:2]]
    for x in [*views, unaligned, records["value"], repeated]:
        np.testing.assert_array_equal(nm.linear(x, w), nm.linear(np.array(x, order="C"), w))
    assert nm.linear(pool[:0, :64], w).shape == (0, 8)


def test_fp8_codes_travel_as_bytes():
    w, x = nm.quantize(normal(8, 64), "fp8"), normal(3, 64)
    codes, scales = nm.quantize_activations(x, w)
    assert codes.dtype == np.uint8
    np.testing.assert_array_equal(nm.linear(codes, w, x_scales=scales), nm.linear(x, w))


def test_bfloat16_scales_come_out_as_float32():
    dense = normal(8, 64)
    w = pickle.loads(pickle.dumps(nm.quantize(dense, "nf4-g32", scale_dtype="bfloat16")))
    wanted = torch.from_numpy(dense).view(8, 2, 32).abs().amax(-1).bfloat16().float()
    np.testing.assert_array_equal(w.scales(), wanted.numpy(), strict=True)


def test_other_threads_run_during_a_call():
    """With no forced switches, only a call that releases the GIL lets this thread go on."""
    w, x = nm.quantize(normal(512, 512), "nf4-g32"), normal(512, 512)
    seen, gave_up = threading.Event(), threading.Event()

    def work():
        for _ in range(1000):
            nm.linear(x, w)
            if seen.is_set():
                return
        gave_up.set()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        worker = threading.Thread(target=work)
        worker.start()
        seen.set()
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert not gave_up.is_set()
