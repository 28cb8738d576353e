import copy
import pickle

import pytest
import torch
from oracle import SCHEMES, assert_same_weight, dense_of, make_weight, relative_error

import nibblemm as nm
from nibblemm import _plain
from nibblemm._places import torch_place


@pytest.mark.parametrize("scheme", SCHEMES)
def test_dequantize_follows_the_equation(device, scheme):
    w = make_weight(scheme, 133, 288, device, perm=torch.randperm(288))
    dense = w.dequantize()
    assert (w.shape, w.scheme, w.device) == ((133, 288), scheme, device)
    assert (dense.dtype, dense.device) == (torch.float32, device)
    assert relative_error(dense, dense_of(w)) < 2**-21
    assert torch.equal(w.dequantize(torch.float16), dense.half())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_from_codes_inverts_the_accessors(device, scheme):
    w = make_weight(scheme, 133, 288, device, perm=torch.randperm(288))
    again = nm.Weight.from_codes(w.codes(), w.scales(), scheme, w.zeros(), w.table(), w.perm())
    assert_same_weight(again, w)


@pytest.mark.parametrize("search", [False, True])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_gpu_quantizes_as_the_cpu_does(gpu, scheme, search):
    weights = []
    for where in ("cpu", gpu):
        torch.manual_seed(1)
        weights.append(make_weight(scheme, 133, 288, where, search=search))
    on_cpu, on_gpu = weights
    assert_same_weight(on_gpu, on_cpu)
    assert_same_weight(on_gpu.to("cpu"), on_cpu)
    assert_same_weight(on_cpu.to("cuda"), on_cpu)
    assert on_cpu.to("cuda").device == gpu


def test_uniform_codes_are_rounded_ratios(device):
    dense = torch.randn(70, 192)
    w = nm.quantize(dense.to(device), "W4A16-G64")
    groups = dense.view(70, 3, 64)
    scales = groups.abs().amax(-1) / torch.tensor(7.5)
    codes = (groups / scales[..., None]).round().clamp(-8, 7) + 8
    assert w.scheme == "w4a16-g64"
    assert torch.equal(w.scales().cpu(), scales)
    assert torch.equal(w.codes().cpu(), codes.view(70, 192).to(torch.uint8))
    assert (w.zeros(), w.table(), w.perm(), w.x_scale()) == (None,) * 4


@pytest.mark.parametrize(
    ("scheme", "asked", "wanted"),
    [
        ("w4a16-g64", None, torch.bfloat16),
        ("w4a8", None, torch.float32),
        ("w4a8", torch.float16, torch.float16),
        ("nf4-g64", "float32", torch.float32),
    ],
)
def test_scale_dtype(scheme, asked, wanted):
    assert make_weight(scheme, 8, 128, scale_dtype=asked).scales().dtype == wanted


def test_from_codes_takes_row_scales_as_a_vector_and_fp8_codes(device):
    values, scales = torch.randn(9, 40).to(torch.float8_e4m3fn), torch.rand(9)
    w = nm.Weight.from_codes(values.to(device), scales.to(device), "fp8", x_scale=0.25)
    assert torch.equal(w.dequantize().cpu(), values.float() * scales[:, None])
    assert w.x_scale().tolist() == [0.25]


def test_a_transposed_matrix_gives_the_same_weight(device):
    dense = torch.randn(160, 70, device=device).T
    assert_same_weight(nm.quantize(dense, "nf4-g32"), nm.quantize(dense.contiguous(), "nf4-g32"))


def test_a_tensor_that_is_not_aligned_to_its_elements():
    dense = torch.randn(8, 64)
    memory = bytearray(b"." + dense.numpy().tobytes())
    unaligned = torch.frombuffer(memory, dtype=torch.float32, offset=1).view(8, 64)
    assert_same_weight(nm.quantize(unaligned, "w4a8"), nm.quantize(dense, "w4a8"))


def test_search_lowers_the_error_where_it_matters(device):
    dense = torch.randn(64, 256, device=device)
    importance = torch.where(torch.arange(256) % 16 == 0, 100.0, 1.0).to(device)

    def errors(**options):
        squared = (nm.quantize(dense, "w3a16-g64", **options).dequantize() - dense) ** 2
        return squared.sum(), (squared * importance).sum()

    plain, searched = errors(), errors(search=True)
    assert searched[0] < plain[0]
    assert errors(search=True, importance=importance)[1] < searched[1]


@pytest.mark.parametrize(("scheme", "shape"), [("lut3-g64", (8,)), ("lut3x2-g64", (64, 2))])
def test_a_fitted_table_beats_normal_float_on_flat_weights(device, scheme, shape):
    dense = torch.rand(32, 256, device=device) * 2 - 1
    table = nm.fit_table(dense, scheme)
    assert (table.shape, table.device) == (shape, device)
    fitted, normal = nm.quantize(dense, scheme, table), nm.quantize(dense, "nf3-g64")
    assert relative_error(fitted.dequantize(), dense) < relative_error(normal.dequantize(), dense)


def test_concat_joins_rows(device):
    parts = [make_weight("w3a16-g32-zp", n, 100, device) for n in (70, 1, 64)]
    joined = nm.concat(iter(parts))
    assert torch.equal(joined.dequantize(), torch.cat([part.dequantize() for part in parts]))


def test_copies_hold_the_same_weight_and_pickles_the_plain_form(device):
    w = make_weight("lut3-g64", 5, 100, device, perm=torch.randperm(100))
    assert_same_weight(copy.deepcopy(w), w)
    assert_same_weight(pickle.loads(pickle.dumps(w)), w)
    *_, plain = w.__reduce__()[1]
    assert plain["codes"].shape == (5, 38)


def test_codes_are_dense_in_memory():
    sizes = {bits: make_weight(f"w{bits}a16-g128", 256, 1024).nbytes for bits in (2, 3, 4, 8)}
    max_scales = 256 * 2  # a bf16 a row: see src/portable/layout.h
    assert sizes == {bits: 256 * (1024 * bits // 8 + 8 * 2) + max_scales for bits in sizes}


@pytest.mark.parametrize("scheme", ["w4a8", "w3a16-g128-zp", "nf4-g64", "lut4x2-g128"])
def test_packing_without_checks_gives_the_same_bytes(device, scheme):
    w = make_weight(scheme, 70, 192, device, x_scale=0.5 if scheme == "w4a8" else None)
    plain = _plain.unpack(w._format, w._packed)
    packed = _plain.pack(torch_place(device), w._format, plain, unchecked=True)
    assert torch.equal(packed, w._packed)


def test_a_permutation_is_never_trusted():
    w = make_weight("w4a16", 8, 32, perm=torch.randperm(32))
    plain = _plain.unpack(w._format, w._packed)
    with pytest.raises(ValueError, match="permutation, which must be checked"):
        _plain.pack(torch_place("cpu"), w._format, plain, unchecked=True)


@pytest.mark.parametrize("scheme", ["nf2", "nf3-g32", "nf4-g64"])
def test_an_nf_weight_gives_its_table_and_takes_it_back(device, scheme):
    w = make_weight(scheme, 5, 64, device)
    values = w.table()[w.codes().long()].unflatten(1, (w.scales().shape[1], -1))
    assert torch.equal((values * w.scales()[..., None]).flatten(1), w.dequantize())
    assert nm.quantize(w.dequantize(), scheme, w.table()).scheme == scheme
    with pytest.raises(ValueError, match="table"):
        nm.Weight.from_codes(w.codes(), w.scales(), scheme, table=2 * w.table())
