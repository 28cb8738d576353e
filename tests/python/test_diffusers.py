import copy

import pytest
import torch
from oracle import dequantized_twin, relative_error

from nibblemm.torch import load_model, quantize_model, save_model


def unet(diffusers):
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
        cross_attention_dim=40,
        use_linear_projection=True,
    )
    return model, {"sample": torch.randn(2, 4, 8, 8)}


SIZES = {"sample_size": 8, "in_channels": 4, "num_attention_heads": 2, "attention_head_dim": 32}


def pixart(diffusers):
    model = diffusers.PixArtTransformer2DModel(
        num_layers=1, cross_attention_dim=64, caption_channels=40, **SIZES
    )
    conditions = {"resolution": None, "aspect_ratio": None}
    return model, {"hidden_states": torch.randn(2, 4, 8, 8), "added_cond_kwargs": conditions}


def sd3(diffusers):
    model = diffusers.SD3Transformer2DModel(
        num_layers=2,
        joint_attention_dim=40,
        caption_projection_dim=64,
        pooled_projection_dim=24,
        pos_embed_max_size=8,
        **SIZES,
    )
    return model, {
        "hidden_states": torch.randn(2, 4, 8, 8),
        "pooled_projections": torch.randn(2, 24),
    }


def example(build):
    dense, inputs = build(pytest.importorskip("diffusers"))
    inputs |= {"encoder_hidden_states": torch.randn(2, 5, 40), "timestep": torch.tensor([1.0, 9.0])}
    return dense.eval(), inputs


@pytest.mark.parametrize("build", [unet, pixart, sd3])
@torch.no_grad()
def test_quantize_compile_save_and_reload(build, tmp_path):
    import accelerate

    dense, inputs = example(build)
    model = copy.deepcopy(dense)
    report = quantize_model(model, "w8a16-g32-h64")
    linear = {name for name, m in dense.named_modules() if isinstance(m, torch.nn.Linear)}
    assert report.quantized.keys() == linear

    output = model(**inputs).sample
    assert relative_error(output, dequantized_twin(dense, model)(**inputs).sample) < 1e-5
    assert 1e-5 < relative_error(output, dense(**inputs).sample) < 2e-2

    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert relative_error(compiled(**inputs).sample, output) < 1e-5

    save_model(model, tmp_path / "model.safetensors")
    with accelerate.init_empty_weights():
        empty = type(model).from_config(model.config).eval()
    load_model(empty, tmp_path / "model.safetensors")
    assert torch.equal(empty(**inputs).sample, output)
    assert empty.dtype == torch.float32


@pytest.mark.parametrize("build", [unet, pixart, sd3])
@torch.no_grad()
def test_on_a_gpu_in_float16(build, gpu):
    dense, inputs = example(build)
    model = copy.deepcopy(dense).to(gpu, torch.float16)
    quantize_model(model, "w8a16-g32-h64")
    moved = {k: v.to(gpu, torch.float16) if torch.is_tensor(v) else v for k, v in inputs.items()}
    wanted = dense(**inputs).sample
    for run in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        assert relative_error(run(**moved).sample, wanted) < 2e-2
