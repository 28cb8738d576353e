"""Small fused models, and what the library is asked to run."""

import contextlib
import copy
from unittest import mock

import torch
from architectures import run
from oracle import relative_error
from tiny_models import IDS, tiny

from nibblemm import _native
from nibblemm.torch import fuse, quantize_model


@contextlib.contextmanager
def products():
    """Each product in words: the N of its weight, then its flags and its operands but the bias."""
    seen, launch = [], _native.linear
    roles = {rule[0]: name for name, rule in _native.OPERAND_RULES.items() if name != "bias"}

    def record(call, workspace):
        y, operands, _, flags = call[4:]
        words = [name for name, flag in _native.FEATURES.items() if flags & flag]
        words += [roles[role] for role, _ in operands if role in roles]
        if workspace is None:
            seen.append(" ".join([str(y[3] * (2 if "gated" in words else 1)), *sorted(words)]))
        return launch(call, workspace)

    with mock.patch.object(_native, "linear", record):
        yield seen


def products_of(model, inputs):
    with products() as seen:
        run(model, inputs)
    return seen


def twins(dense, scheme, device="cpu", **options):
    """The model quantized, and a copy of that fused."""
    quantize_model(dense.to(device), scheme, **options)
    fused = copy.deepcopy(dense)
    fused.report = fuse(fused)
    return dense, fused


def llama(scheme="w4a16-g32", device="cpu", kind="llama", **options):
    """One block, unfused and fused, and its inputs."""
    model = tiny(kind, pad_token_id=0, initializer_range=0.1, **options)
    del model.model.layers[1:]
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_()
    inputs = {"input_ids": IDS.to(device), "use_cache": False}
    return *twins(model, {"lm_head": None, "*": scheme}, device), inputs


def flux(scheme, device):
    from diffusers import FluxTransformer2DModel

    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 6, 6)}
    sizes |= {"joint_attention_dim": 32, "pooled_projection_dim": 32, "in_channels": 8}
    model = FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes).eval()
    shapes = {"hidden_states": (1, 16, 8), "encoder_hidden_states": (1, 6, 32), "timestep": (1,)}
    shapes |= {"pooled_projections": (1, 32), "img_ids": (16, 3), "txt_ids": (6, 3)}
    inputs = {name: torch.rand(shape, device=device) for name, shape in shapes.items()}
    return *twins(model, {"*blocks*": scheme}, device), inputs


def assert_agree(plain, fused, inputs):
    """A GPU rounds an fp32 X to bf16, so that a last bit of fp32 may become one of those."""
    got = run(fused, inputs)
    assert relative_error(got, run(plain, inputs)) < (2**-7 if got.is_cuda else 1e-5)


LLAMA = ["128", "64 residual", "192 gated silu", "64 residual"]
"""The products of a fused block."""
