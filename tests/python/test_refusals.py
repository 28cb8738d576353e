"""Bad input raises ValueError or TypeError, with a message that names the operand."""

import numpy as np
import pytest
import torch
from oracle import make_weight

import nibblemm as nm


class Operands:
    def __init__(self, device):
        self.dense = torch.randn(8, 64, device=device)
        self.x = torch.randn(3, 64, device=device)
        self.w = nm.quantize(self.dense, "w4a8")
        self.codes, self.scales = self.w.codes(), self.w.scales()
        self.x_codes = torch.zeros(3, 64, dtype=torch.int8, device=device)

    def quantize(self, scheme, *arguments, **options):
        return nm.quantize(self.dense, scheme, *arguments, **options)

    def with_nan(self):
        self.dense[5, 7] = torch.nan
        return self.dense


from_codes = nm.Weight.from_codes

VALUE_ERRORS = [
    ("w5a8", lambda o: o.quantize("w5a8")),
    ("48", lambda o: o.quantize("nf4-g48")),
    ("128", lambda o: o.quantize("w4a4-h128")),
    (r"dense has the shape \(64,\)", lambda o: nm.quantize(o.dense[0], "w4a8")),
    ("N", lambda o: nm.quantize(o.dense[:0], "w4a8")),
    (r"dense.*5, 7", lambda o: nm.quantize(o.with_nan(), "w4a8")),
    ("table", lambda o: o.quantize("lut4")),
    ("table", lambda o: o.quantize("lut4", range(15))),
    ("table", lambda o: o.quantize("w4a8", range(16))),
    ("table", lambda o: o.quantize("w4a8", [])),
    ("perm", lambda o: o.quantize("w4a8", perm=[0] * 64)),
    ("perm", lambda o: o.quantize("w4a8", perm=np.arange(64) + 2**32)),
    ("x_scale", lambda o: o.quantize("nf4", x_scale=1.0)),
    ("importance", lambda o: o.quantize("nf4", importance=[1.0] * 64)),
    ("importance", lambda o: o.quantize("nf4", search=True, importance=[1.0] * 63)),
    ("lut schemes", lambda o: nm.fit_table(o.dense, "nf4")),
    ("codes.*16", lambda o: from_codes(torch.full_like(o.codes, 16), o.scales, "w4a8")),
    ("scales", lambda o: from_codes(o.codes, o.scales[:-1], "w4a8")),
    ("zeros", lambda o: from_codes(o.codes, o.scales, "w4a16-zp")),
    ("zeros", lambda o: from_codes(o.codes, o.scales, "w4a16", o.codes[:, :1])),
    ("x has the shape.*K = 64", lambda o: nm.linear(o.x[:, :63], o.w)),
    ("x has the shape", lambda o: nm.linear(o.x[0, 0], o.w)),
    ("bias", lambda o: nm.linear(o.x, o.w, o.x[0, :7])),
    ("bias", lambda o: nm.linear(o.x, o.w, o.x[0, :0])),
    ("bias is on meta", lambda o: nm.linear(o.x, o.w, o.x[0, :8].to("meta"))),
    ("x is on meta", lambda o: nm.linear(o.x.to("meta"), o.w)),
    ("the weight is on meta", lambda o: nm.linear(o.x, o.w.to("meta"))),
    ("x_scales", lambda o: nm.linear(o.x_codes, o.w)),
    ("x_scales", lambda o: nm.linear(o.x_codes, o.w, x_scales=o.x[:2, 0])),
    ("x_scales", lambda o: nm.linear(o.x, o.w, x_scales=o.x[:, 0])),
    ("no-such-config", lambda o: nm.linear(o.x, o.w, config="no-such-config")),
    ("nf4", lambda o: nm.quantize_activations(o.x, o.quantize("nf4"))),
    ("pack", lambda o: nm.quantize_activations(o.x, o.w, pack=True)),
    ("m is 0", lambda o: nm.configs(o.w, 0)),
    ("empty", lambda o: nm.concat([])),
    (r"\[1\].*scheme", lambda o: nm.concat([o.w, o.quantize("w8a8")])),
    (r"\[1\].*table", lambda o: nm.concat(o.quantize("lut2", [i, 2, 3, 4]) for i in (0, 1))),
    ("meta device", lambda o: o.w.to("meta").dequantize()),
]

TYPE_ERRORS = [
    ("dense is a list", lambda o: nm.quantize([[1.0]], "w4a8")),
    ("dense is float64", lambda o: nm.quantize(o.dense.double(), "w4a8")),
    ("scheme is a int", lambda o: o.quantize(4)),
    ("scale_dtype is int8", lambda o: o.quantize("w4a8", scale_dtype=torch.int8)),
    ("perm is float", lambda o: o.quantize("w4a8", perm=torch.arange(64.0))),
    ("codes is torch.int64", lambda o: from_codes(o.codes.long(), o.scales, "w4a8")),
    ("scales is uint8", lambda o: from_codes(o.codes, o.codes[:, 0], "w4a8")),
    ("x is a list", lambda o: nm.linear([1.0] * 64, o.w)),
    ("x is torch.float64", lambda o: nm.linear(o.x.double(), o.w)),
    ("x is torch.sparse", lambda o: nm.linear(o.x.to_sparse(), o.w)),
    ("w is a Tensor", lambda o: nm.linear(o.x, o.dense)),
    ("bias is a float", lambda o: nm.linear(o.x, o.w, 1.0)),
    ("out_dtype is int32", lambda o: nm.linear(o.x, o.w, out_dtype=np.int32)),
    ("NumPy", lambda o: nm.linear(np.ones(64, np.float32), o.w, out_dtype="bfloat16")),
    (r"weights\[1\] is a Tensor", lambda o: nm.concat([o.w, o.dense])),
    ("from_codes", lambda o: nm.Weight()),
]

CASES = [(ValueError, *case) for case in VALUE_ERRORS] + [(TypeError, *c) for c in TYPE_ERRORS]


@pytest.mark.parametrize(("error", "message", "call"), CASES)
def test_refusal(device, error, message, call):
    operands = Operands(device)
    with pytest.raises(error, match=message):
        call(operands)


def test_operands_on_two_devices_are_named(gpu):
    w, x = make_weight("w4a8", 8, 64, gpu), torch.randn(3, 64)
    codes, scales = nm.quantize_activations(x.to(gpu), w)
    calls = {
        "x": lambda: nm.linear(x.numpy(), w),
        "bias": lambda: nm.linear(x.to(gpu), w, x[0, :8]),
        "x_scales": lambda: nm.linear(codes, w, x_scales=scales.cpu()),
        "scales": lambda: from_codes(w.codes(), w.scales().cpu(), "w4a8"),
        r"weights\[1\]": lambda: nm.concat([w, w.to("cpu")]),
    }
    for name, call in calls.items():
        with pytest.raises(ValueError, match=f"^{name} is on cpu, but the weight is on cuda:0"):
            call()
