"""mxfp4 and nvfp4. `nibblemm check` holds their products and their quantizer to the reference."""

import pickle

import numpy as np
import pytest
import torch
from safetensors import safe_open

import nibblemm as nm

N, K = 70, 200
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
SCALES = {"mxfp4": (32, torch.float8_e8m0fnu), "nvfp4": (16, torch.float8_e4m3fn)}


def parts(scheme, device):
    group, dtype = SCALES[scheme]
    codes = torch.randint(16, (N, K), dtype=torch.uint8)
    bytes_ = torch.randint(0, 250 if scheme == "mxfp4" else 127, (N, -(-K // group)))
    bytes_[0] = 0
    scales = bytes_.to(torch.uint8).view(dtype)
    dense = E2M1[codes.long()] * scales.float().repeat_interleave(group, 1)[:, :K]
    rows = torch.rand(N) if scheme == "nvfp4" else None
    dense = dense if rows is None else dense * rows[:, None]
    return codes.to(device), scales.to(device), rows, dense


@pytest.mark.parametrize("scheme", SCALES)
def test_codes_and_scales_mean_what_the_standards_say(device, scheme):
    codes, scales, rows, dense = parts(scheme, device)
    w = nm.Weight.from_codes(codes, scales, scheme, row_scales=rows)
    assert torch.equal(w.dequantize().cpu(), dense)
    assert torch.equal(w.codes(), codes)
    assert torch.equal(w.scales(), scales.view(torch.uint8))
    assert w.row_scales() is None if rows is None else torch.equal(w.row_scales().cpu(), rows)


@pytest.mark.parametrize(("scheme", "bits", "row_bytes"), [("mxfp4", 4.25, 2), ("nvfp4", 4.5, 6)])
def test_the_size(scheme, bits, row_bytes):
    w, table_bytes = nm.quantize(torch.empty(4096, 4096, device="meta"), scheme), 64
    assert w.nbytes == 4096 * (4096 * bits / 8 + row_bytes) + table_bytes


def test_joined_parts_keep_their_own_tensor_wide_scales(device):
    codes, scales, *_ = parts("nvfp4", device)
    halves = [nm.Weight.from_codes(codes, scales, "nvfp4", row_scales=s) for s in (0.3, 7)]
    assert torch.equal(nm.concat(halves).dequantize(), torch.cat([w.dequantize() for w in halves]))


@pytest.mark.parametrize("scheme", SCALES)
@pytest.mark.parametrize("size", [1e-30, 1e-6, 1, 1e4, 1e30])
@pytest.mark.parametrize("search", [False, True])
def test_weights_of_any_size(device, scheme, size, search):
    dense = torch.randn(N, 256, device=device) * size
    w, x = nm.quantize(dense, scheme, search=search), torch.randn(5, 256, device=device)
    restored = w.dequantize().double()
    assert (restored - dense).norm() < 0.13 * dense.double().norm()
    for rows in (x.half(), x.bfloat16()):
        wanted = rows.double() @ restored.T
        y = nm.linear(rows, w, out_dtype=torch.float32)
        assert (y - wanted).norm() < 1e-5 * wanted.norm()


def test_mxfp4_values_are_quantized_to_themselves(device):
    once = nm.quantize(torch.randn(N, K, device=device), "mxfp4").dequantize()
    assert torch.equal(nm.quantize(once, "mxfp4").dequantize(), once)


@pytest.mark.parametrize("scheme", SCALES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_largest_weights_stay_finite(scheme, dtype):
    dense = torch.full((2, 32), torch.finfo(dtype).max, dtype=dtype)
    assert nm.quantize(dense, scheme).dequantize(dtype).isfinite().all()


@pytest.mark.parametrize("scheme", SCALES)
@pytest.mark.parametrize("shape", [(N, K), (3, N, K)])
def test_files_and_pickles(tmp_path, scheme, shape):
    w, path = nm.quantize(np.random.randn(*shape).astype("f4"), scheme), tmp_path / "w"
    nm.save(path, {"w": w})
    with safe_open(path, "np") as file:
        assert file.metadata()["nibblemm.format_version"] == "2"
    again = nm.Weight.from_codes(w.codes(), w.scales(), scheme, row_scales=w.row_scales())
    for copy in (nm.load(path)["w"], pickle.loads(pickle.dumps(w)), again):
        assert np.array_equal(copy.dequantize(), w.dequantize())


def test_what_does_not_fit_is_refused_by_name(device):
    codes, scales, rows, _ = parts("nvfp4", device)
    right = {"codes": codes, "scales": scales, "scheme": "nvfp4", "row_scales": rows}
    filled = torch.full_like(scales.view(torch.uint8), 255)
    for wrong, message in [
        ({"row_scales": None}, "needs row_scales"),
        ({"row_scales": rows[1:]}, "^row_scales: the shape"),
        ({"row_scales": float("nan")}, "^row_scales: .* finite"),
        ({"scales": scales.float()}, "^scales is float32; it must be uint8"),
        ({"scales": filled - 126}, r"^scales: element \[0, 0\] .* negative or NaN"),
        ({"scheme": "nvfp4-g32"}, "takes no -g32"),
        ({"scheme": "mxfp4"}, "^scales is float8_e4m3fn"),
        ({"scheme": "mxfp4", "scales": filled[:, :7]}, "^row_scales is given"),
        ({"scheme": "mxfp4", "scales": filled[:, :7], "row_scales": None}, "NaN in e8m0"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            nm.Weight.from_codes(**right | wrong)
    dense = torch.ones(4, 64, device=device)
    dense[2, 40] = float("inf")
    for scheme in SCALES:
        with pytest.raises(ValueError, match=r"^dense: element \[2, 40\]"):
            nm.quantize(dense, scheme)
        with pytest.raises(ValueError, match=r"^scale_dtype"):
            nm.quantize(dense, scheme, scale_dtype="float16")
