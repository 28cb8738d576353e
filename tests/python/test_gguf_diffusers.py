"""A GGUF file of a small Flux 2, under its maker's names, as a model of diffusers'."""

import pytest
import torch
from gguf_files import stored, write
from oracle import relative_error
from tiny_models import schemes_of

from nibblemm.torch import from_pretrained

diffusers = pytest.importorskip("diffusers")

SIZES = {"in_channels": 32, "joint_attention_dim": 32, "timestep_guidance_channels": 32}
SIZES |= {"num_layers": 1, "num_single_layers": 1, "mlp_ratio": 1.0, "guidance_embeds": False}
SIZES |= {"num_attention_heads": 2, "attention_head_dim": 32, "axes_dims_rope": (8, 8, 8, 8)}
QKV = "double_blocks.0.img_attn.qkv.weight"


def original_state():
    shapes = {"img_in": (64, 32), "txt_in": (64, 32), "single_stream_modulation.lin": (192, 64)}
    shapes |= {"time_in.in_layer": (64, 32), "time_in.out_layer": (64, 64)}
    shapes |= {"final_layer.linear": (32, 64), "final_layer.adaLN_modulation.1": (128, 64)}
    shapes |= {"single_blocks.0.linear1": (320, 64), "single_blocks.0.linear2": (64, 128)}
    norms = ["single_blocks.0"]
    for stream in ("img", "txt"):
        block = f"double_blocks.0.{stream}"
        shapes |= {f"{block}_attn.qkv": (192, 64), f"{block}_attn.proj": (64, 64)}
        shapes |= {f"{block}_mlp.0": (128, 64), f"{block}_mlp.2": (64, 64)}
        shapes[f"double_stream_modulation_{stream}.lin"] = (384, 64)
        norms.append(f"{block}_attn")
    state = {f"{name}.weight": torch.randn(shape) / 8 for name, shape in shapes.items()}
    return state | {
        f"{n}.norm.{x}_norm.scale": torch.rand(32) for n in norms for x in ("query", "key")
    }


def load(folder, state, **options):
    """`state` is left with the values in the file."""
    tensors = {n: stored(t, "BF16" if "_in." in n else "Q4_0") for n, t in state.items()}
    path, kind = write(folder / "m.gguf", "flux", {}, tensors), diffusers.Flux2Transformer2DModel
    kind(**SIZES).save_config(folder / "transformer")
    return from_pretrained(
        path, model_class=kind, config=folder, subfolder="transformer", **options
    )


def output_of(model):
    x = torch.randn(1, 6, 32, generator=torch.Generator().manual_seed(0)).to(model.dtype)
    places = torch.arange(24.0).view(6, 4)
    return model(x, x.flip(1), torch.tensor([0.5]), places, places).sample


def test_it_gives_what_diffusers_makes_of_the_decoded_tensors(tmp_path):
    model = load(tmp_path, state := original_state())
    twin = type(model).from_single_file(dict(state), config=str(tmp_path / "transformer"))
    assert len(schemes_of(model)) == 19
    assert all(torch.equal(w, twin.get_parameter(name)) for name, w in model.named_parameters())
    assert relative_error(output_of(model), output_of(twin)) < 1e-5
    model.save_pretrained(tmp_path / "ours")
    assert torch.equal(output_of(type(model).from_pretrained(tmp_path / "ours")), output_of(model))
    own_names = load(tmp_path, twin.state_dict(), dtype=torch.bfloat16)
    assert output_of(own_names).dtype == torch.bfloat16
    assert relative_error(output_of(own_names), output_of(twin)) < 5e-2


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({QKV: None}, {}, r"the tensor transformer_blocks\.0\.attn\.to_q\.weight is missing"),
        ({QKV: torch.ones(96, 64)}, {}, r"to_q\.weight: it is \[32, 64\], but the model needs"),
        ({"single_blocks.0.other.weight": torch.ones(3)}, {}, "converter .* finds no 'other'"),
        ({}, {"num_single_layers": 0}, r"single_transformer_blocks\.0\..* has no place for it"),
        ({}, {"layers": 2}, "layers is no option"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_by_name(changes, options, message, tmp_path):
    state = {name: t for name, t in (original_state() | changes).items() if t is not None}
    with pytest.raises(ValueError, match=message):
        load(tmp_path, state, **options)


@pytest.mark.parametrize("change", [lambda w: w.roll(w.shape[1] // 2, 1), lambda w: 2 * w, torch.t])
def test_a_converter_that_does_more_than_move_rows_is_refused(change, tmp_path, monkeypatch):
    from diffusers.loaders import single_file_utils

    monkeypatch.setattr(single_file_utils, "swap_scale_shift", lambda weight, _: change(weight))
    with pytest.raises(
        ValueError, match=r"norm_out\.linear\.weight: .* more than moving their rows"
    ):
        load(tmp_path, original_state())
