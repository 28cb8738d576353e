import copy

import pytest
import torch
from oracle import dequantized_twin, relative_error

from nibblemm.torch import dequantize_model, load_model, quantize_model, save_model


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


def flux():
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 6, 6)}
    sizes |= {"in_channels": 16, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    kind = pytest.importorskip("diffusers").FluxTransformer2DModel
    return kind(num_layers=1, num_single_layers=1, **sizes).eval()


@torch.no_grad()
def step(model):
    torch.manual_seed(1)
    shapes = [(1, 16, 16), (1, 8, 32), (1, 32), (1,), (16, 3), (8, 3)]
    place = model.x_embedder.bias
    device = getattr(model, "runs_on", place.device)
    return model(*(torch.rand(shape).to(device, place.dtype) for shape in shapes)).sample


def quantized_flux(scheme="w8a8"):
    model = flux()
    quantize_model(model, scheme)
    return model


def pipeline_of(transformer):
    from diffusers import FlowMatchEulerDiscreteScheduler, FluxPipeline

    parts = dict.fromkeys(("vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
    return FluxPipeline(FlowMatchEulerDiscreteScheduler(), transformer=transformer, **parts)


@pytest.mark.filterwarnings("ignore:a quantized weight was given values")
def test_a_pipeline_loads_fuses_and_saves_a_lora(tmp_path):
    model = quantized_flux("nf4-g32")
    twin, plain = dequantize_model(copy.deepcopy(model)), step(model)
    layer = "transformer.transformer_blocks.0.attn.to_v"
    shapes = {f"{layer}.lora_A.weight": (4, 32), f"{layer}.lora_B.weight": (32, 4)}
    lora = {name: torch.randn(shape) / 20 for name, shape in shapes.items()}
    pipeline = pipeline_of(model)
    for each in (pipeline, pipeline_of(twin)):
        each.load_lora_weights(dict(lora))
    effect = step(twin) - plain
    assert relative_error(step(model) - plain, effect) < 0.01
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    pipeline.save_pretrained(tmp_path)
    again = type(model).from_pretrained(tmp_path, subfolder="transformer")
    assert relative_error(step(again) - plain, effect) < 0.01


def test_fused_projections_keep_their_codes(tmp_path):
    model = quantized_flux()
    wanted = step(model)
    model.fuse_qkv_projections()
    attention = model.transformer_blocks[0].attn
    assert attention.to_qkv.weight.scheme == attention.to_added_qkv.weight.scheme == "w8a8"
    assert torch.equal(step(model), wanted)
    model.save_pretrained(tmp_path)
    assert torch.equal(step(type(model).from_pretrained(tmp_path)), wanted)


@pytest.mark.parametrize("way", ["memory", "disk", "stream"])
def test_group_offloading(way, device, tmp_path):
    if way == "stream" and device.type == "cpu":
        pytest.skip("streams need a GPU")
    model = quantized_flux()
    wanted = step(model.to(device))
    options = {"disk": {"offload_to_disk_path": str(tmp_path)}, "stream": {"use_stream": True}}
    model.cpu().runs_on = device
    model.enable_group_offload(device, num_blocks_per_group=1, **options.get(way, {}))
    for _ in range(2):
        assert torch.equal(step(model), wanted)
    if way == "disk":
        with pytest.raises(ValueError, match="offloaded"):
            model.save_pretrained(tmp_path / "saved")


def test_loading_in_bfloat16_keeps_fp32_scales(device, tmp_path):
    dense = flux()
    from nibblemm.torch.diffusers import NibblemmConfig

    dense.save_pretrained(tmp_path)
    options = {"torch_dtype": torch.bfloat16, "device_map": str(device)}
    config = NibblemmConfig("w8a8")
    model = type(dense).from_pretrained(tmp_path, quantization_config=config, **options)
    model.save_pretrained(tmp_path, max_shard_size="4KB")
    again = type(dense).from_pretrained(tmp_path, **options)
    assert again.proj_out.weight.scales().dtype == torch.float32
    assert (again.dtype, again.device) == (torch.bfloat16, device)
    assert torch.equal(step(again), step(model))
    again.dequantize().save_pretrained(tmp_path)
    assert "nibblemm" not in (tmp_path / "config.json").read_text()


def test_a_folder_of_offloaded_bytes_serves_one_format(tmp_path):
    cpu = torch.device("cpu")
    for model in (flux(), quantized_flux("nf4-g32"), quantized_flux("w4a16-g32")):
        wanted = step(model)
        model.enable_group_offload(cpu, num_blocks_per_group=1, offload_to_disk_path=str(tmp_path))
        assert torch.equal(step(model), wanted)
        with pytest.raises(ValueError, match="offloaded to disk"):
            quantize_model(model, "w8a8")


def test_a_pipeline_refuses_before_it_writes_any_part(tmp_path):
    from peft import LoraConfig

    model = quantized_flux()
    model.add_adapter(LoraConfig(target_modules=["to_q"]))
    with pytest.raises(ValueError, match="adapters"):
        pipeline_of(model).save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("build", [unet, pixart, sd3])
@torch.no_grad()
def test_calibration_lowers_the_error(build):
    dense, inputs = example(build)
    samples = [example(build)[1] for _ in range(8)]
    errors = []
    for calibration in (None, samples):
        model = copy.deepcopy(dense)
        quantize_model(model, "w3a16", calibration=calibration)
        errors.append(relative_error(model(**inputs).sample, dense(**inputs).sample))
    assert errors[1] < 0.8 * errors[0]


def test_a_call_of_the_pipeline_is_the_samples():
    pipeline = pipeline_of(flux())
    prompts = {"prompt_embeds": torch.rand(4, 32, 32), "pooled_prompt_embeds": torch.rand(4, 32)}
    size = {"height": 64, "width": 64, "num_inference_steps": 3, "output_type": "latent"}
    report = quantize_model(
        pipeline.transformer, "w4a8-h64", calibration=lambda: pipeline(**prompts, **size)
    )
    assert report.errors.keys() == report.quantized.keys()
