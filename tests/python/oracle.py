"""What the schemes mean, in float64 torch on the CPU, from a weight's codes and scales alone."""

import copy
import functools
import re
import subprocess
import sys

import torch

import nibblemm as nm

# One of each kind of decoder, scale and activation.
SCHEMES = [
    "w4a4",
    "w4a4-h32",
    "w4a8",
    "w4a8-g64",
    "w8a8",
    "fp8",
    "fp8-b128",
    "fp8a16",
    "w2a16-g32",
    "w3a16-g128-zp",
    "w4a16-g64",
    "w8a16-zp",
    "nf4-g256-h16",
    "lut3-g64",
    "lut4x2-g128",
]


def bits_of(scheme):
    return int(re.search(r"\d", scheme)[0])


def suffix(scheme, letter):
    found = re.search(rf"-{letter}(\d+)", scheme)
    return int(found[1]) if found else 0


def quantizes_activations(scheme):
    return re.match(r"w\da[48]|fp8(?!a16)", scheme) is not None


def make_weight(scheme, n, k, device="cpu", dtype=torch.bfloat16, **options):
    if scheme.startswith("lut") and "table" not in options:
        entries = 2 ** bits_of(scheme)
        table = torch.randn((entries**2, 2) if "x2" in scheme else (entries,))
        options["table"] = table.bfloat16().float()
    return nm.quantize(torch.randn(n, k).to(device, dtype), scheme, **options)


def rotate(rows, block):
    if not block:
        return rows
    matrix = torch.ones(1, 1, dtype=torch.float64)
    while len(matrix) < block:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return (rows.reshape(-1, block) @ matrix / block**0.5).reshape(rows.shape)


def _values(w):
    codes, bits = w.codes().cpu(), bits_of(w.scheme)
    if w.scheme.startswith("fp8"):
        return codes.view(torch.float8_e4m3fn).double()
    codes = codes.long()
    if w.scheme.startswith("nf"):
        every_code = torch.arange(2**bits, dtype=torch.uint8)[None]
        table = nm.Weight.from_codes(every_code, torch.ones(1), f"nf{bits}").dequantize()[0]
        return table.double()[codes]
    if "x2" in w.scheme:
        padded = torch.nn.functional.pad(codes, (0, codes.shape[1] % 2))
        pairs = w.table().cpu().double()[padded[:, ::2] << bits | padded[:, 1::2]]
        return pairs.flatten(1)[:, : codes.shape[1]]
    if w.scheme.startswith("lut"):
        return w.table().cpu().double()[codes]
    return codes.double() - (0 if "-zp" in w.scheme else 2 ** (bits - 1))


def in_code_basis(w):
    n, k = w.shape
    block = suffix(w.scheme, "b")

    def spread(per_group):
        rows = per_group.cpu().double().repeat_interleave(block or 1, 0)[:n]
        return rows.repeat_interleave(suffix(w.scheme, "g") or block or k, 1)[:, :k]

    zeros = spread(w.zeros()) if "-zp" in w.scheme else 0
    return (_values(w) - zeros) * spread(w.scales())


def dense_of(w):
    dense = rotate(in_code_basis(w), suffix(w.scheme, "h"))
    return dense if w.perm() is None else dense[:, w.perm().cpu().argsort()]


def product(x, w, bias=None):
    """Where X is quantized it starts from the library's codes, which have tests of their own."""
    if quantizes_activations(w.scheme):
        codes, scales = (t.cpu().double() for t in nm.quantize_activations(x, w))
        span = suffix(w.scheme, "b") or w.shape[1]
        y = codes * scales.repeat_interleave(span, -1)[..., : w.shape[1]] @ in_code_basis(w).T
    else:
        y = x.cpu().double() @ dense_of(w).T
    return y if bias is None else y + bias.cpu().double()


def _fake_w8a8(w, bias, x):
    """The scales are applied after the sum, as the scheme says. Folded into the operands, they
    change last bits, which flip some roundings in the next layer and grow from there."""
    scales = x.abs().amax(-1, keepdim=True) / torch.tensor(127.5)
    codes = (x / scales).nan_to_num().round().clamp(-128, 127)
    y = (codes.double() @ _values(w).T).float() * scales * w.scales().T
    return y if bias is None else y + bias


def dequantized_twin(dense, quantized):
    """A copy of the dense model with the other's weights, and under w8a8 its rounding of X."""
    twin = copy.deepcopy(dense)
    for name, module in quantized.named_modules():
        if isinstance(w := getattr(module, "weight", None), nm.Weight):
            layer = twin.get_submodule(name)
            matrix = w.dequantize(layer.weight.dtype)
            layer.weight.data = matrix if isinstance(layer, torch.nn.Linear) else matrix.T
            if w.scheme == "w8a8":
                layer.forward = functools.partial(_fake_w8a8, w, layer.bias)
    for name, w in quantized.named_parameters():
        if isinstance(w, nm.Weight) and w.ndim == 3:
            twin.get_parameter(name).data = w.dequantize(twin.get_parameter(name).dtype)
    return twin


def relative_error(got, wanted):
    got, wanted = got.detach().cpu().double(), wanted.detach().cpu().double()
    assert got.shape == wanted.shape
    return ((got - wanted).norm() / wanted.norm()).item()


def tolerance(y):
    """Of the relative error: twice the unit roundoff of the coarsest type on the way to `y`."""
    if y.dtype == torch.bfloat16 or (y.is_cuda and y.dtype == torch.float32):
        return 2**-7
    return 2**-10 if y.dtype == torch.float16 else 2**-19


def assert_right(y, wanted):
    error = relative_error(y, wanted)
    assert error < tolerance(y), error


def assert_same_weight(a, b):
    assert (a.scheme, a.shape) == (b.scheme, b.shape)
    for member in ("codes", "scales", "zeros", "table", "perm", "x_scale"):
        first, second = getattr(a, member)(), getattr(b, member)()
        torch.testing.assert_close(first, second, rtol=0, atol=0, check_device=False)


def run_python(*arguments, **options):
    """The output of a fresh interpreter, which must succeed."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
