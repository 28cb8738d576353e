"""The readers of one layer."""

import numpy as np
import pytest
import torch
from makers import CASES, assert_decodes_as_its_maker_does, layer_of, read

from nibblemm.checkpoints._config import reader_for

GPTQ, AWQ, NF4 = "gptq-v1-4bit-g32-act", "awq-g32", "bitsandbytes-nf4-b64-nested"
W8A8, AUTO_ROUND = "compressed-w8a8", "autoround-4bit"


@pytest.mark.parametrize("case", CASES)
def test_a_layer_decodes_to_the_bits_that_its_maker_gives(case):
    assert_decodes_as_its_maker_does(read(*layer_of(case)), case)


@pytest.mark.parametrize("case", [GPTQ, "gptq-v1-3bit-g32-act", AWQ, NF4, "compressed-fp8-static"])
def test_reading_on_a_gpu(gpu, case):
    weight = read(*layer_of(case, gpu))
    assert weight.device == gpu
    assert_decodes_as_its_maker_does(weight.to("cpu"), case)


@pytest.mark.parametrize(
    ("case", "key"),
    [
        (GPTQ, "w4a16-g32-zp 32x128 float16 perm"),
        ("gptq-v1-4bit-rows-sym", "w4a16 32x64 float16"),
        ("gptq-v2-2bit-g512", "w2a16-g256-zp 32x1024 float16"),
        (NF4, "nf4-g64 48x384 float32"),
        ("bitsandbytes-fp4-b128", "lut4-g128 16x256 float32"),
        ("compressed-w4a8", "w4a8-g32 20x160 bfloat16"),
        ("compressed-w8a8-static", "w8a8 20x64 bfloat16 x_scale"),
        ("compressed-fp8", "fp8 20x64 bfloat16"),
        ("compressed-fp8a16", "fp8a16 20x64 bfloat16"),
        ("compressed-fp8-b128", "fp8-b128 130x160 bfloat16"),
        ("fp8-block", "fp8-b128 130x160 float32"),
        ("modelopt-fp8-static", "fp8 20x64 float32 x_scale"),
        ("modelopt-fp8-rows", "fp8 20x64 float32"),
        ("modelopt-fp8-block", "fp8a16-g128 130x160 float32"),
        ("autoround-gptq-3bit-sym", "w3a16-g32 32x64 float16"),
        ("bitsandbytes-int8", "w8a16 20x64 float32"),
    ],
)
def test_the_scheme_rounds_activations_as_the_config_says(case, key):
    tensors, config = layer_of(case)
    weight = read(tensors, config)
    assert weight._format.key == key
    if "input_scale" in tensors:
        assert weight.x_scale() == tensors["input_scale"]


@pytest.mark.parametrize("case", CASES)
def test_each_missing_cut_or_cast_tensor_is_named(case):
    tensors, config = layer_of(case)
    for name, tensor in tensors.items():
        others = {key: value for key, value in tensors.items() if key != name}
        if name not in ("g_idx", "weight_format") or config.get("desc_act"):
            with pytest.raises(ValueError, match=f"{name.split('__')[0]}.* is missing"):
                read(others, config)
        with pytest.raises(ValueError, match=f"{name} is torch.float64"):
            read(others | {name: tensor.double()}, config)
        if name == "weight" and case.endswith("static"):
            continue  # one scale suits any shape
        with pytest.raises(ValueError, match=r"has the shape|words|bytes|block size"):
            read(others | {name: torch.cat([torch.atleast_1d(tensor)] * 9)}, config)


def in_group(part, **changes):
    def change(config):
        config["config_groups"]["group_0"][part].update(changes)

    return change


@pytest.mark.parametrize(
    ("case", "change", "message"),
    [
        (GPTQ, {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (GPTQ, {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ, {"rotation": "hadamard"}, "rotation"),
        (GPTQ, {"pack_dtype": "int16"}, "pack_dtype is 'int16'"),
        (GPTQ, {"bits": 5}, "bits is 5"),
        (GPTQ, {"group_size": 0}, "group size is 0"),
        (GPTQ, {"group_size": 33}, "g_idx does not put 33 columns"),
        (GPTQ, {"dynamic": {"-:.*mlp": {}}}, "says it is not"),
        (AWQ, {"version": "GEMV"}, "version is 'gemv'"),
        (AWQ, {"group_size": 40}, "group size is 40; it must be a multiple of 32"),
        (AUTO_ROUND, {"packing_format": "auto_round:llm_compressor"}, "packing_format is"),
        (AUTO_ROUND, {"packing_format": None}, "the config has no packing_format"),
        (AUTO_ROUND, {"data_type": "mx_fp"}, "data_type is 'mx_fp'"),
        (AUTO_ROUND, {"rotation_config": {"block_size": 32}}, "rotation_config"),
        (AUTO_ROUND, {"extra_config": {".*mlp.*": {"act_bits": 8}}}, "act_bits is 8"),
        (AUTO_ROUND, {"extra_config": {"model.mlp": {"bits": 16}}}, "says it is not"),
        ("modelopt-fp8-block", {"group_size": 64}, "group_size is 64"),
        ("fp8-block", {"weight_block_size": [64, 64]}, "weight_block_size"),
        ("fp8-block", {"activation_scheme": "static"}, "activation_scheme is 'static'"),
        (W8A8, in_group("input_activations", symmetric=False), "asymmetric activations"),
        (W8A8, in_group("input_activations", strategy="tensor"), "by tensor with dynamic=True"),
        (W8A8, in_group("input_activations", type="float"), "int8 weights with float8"),
        (W8A8, in_group("weights", symmetric=False), "asymmetric weights"),
        (W8A8, {"transform_config": {"config_groups": {}}}, "transform_config"),
        (W8A8, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse"),
        (W8A8, {"ignore": ["re:.*mlp"]}, "ignores it"),
    ],
)
def test_an_unsupported_config_is_refused(case, change, message):
    tensors, config = layer_of(case)
    (change if callable(change) else lambda config: config.update(change))(config)
    with pytest.raises(ValueError, match=message):
        read(tensors, config, "model.mlp")
    with pytest.raises(ValueError, match=message.replace("g_idx does not put 33 columns", "is 33")):
        reader_for(config).check(config, "model.mlp")


@pytest.mark.parametrize("case", [case for case in CASES if "bitsandbytes" not in case])
def test_a_supported_config_passes_its_check(case):
    _, config = layer_of(case)
    assert reader_for(config).check(config, "model.mlp") is None


def test_the_config_is_that_of_the_layers_name():
    tensors, config = layer_of(GPTQ)
    config |= {"bits": 8, "dynamic": {"+:.*attn": {"bits": 2}, "+:.*mlp": {"bits": 4}}}
    assert_decodes_as_its_maker_does(read(tensors, config, "model.mlp"), GPTQ)
    tensors, config = layer_of(W8A8)
    groups = config["config_groups"]
    groups["group_1"] = groups["group_0"] | {"targets": ["re:.*mlp"], "input_activations": None}
    assert read(tensors, config, "model.mlp").scheme == "w8a16"
    assert read(tensors, config, "model.attn").scheme == "w8a8"


@pytest.mark.parametrize(
    "overrides",
    [
        {".*mlp.*": {"bits": 2}, "model.mlp.gate_proj": {"bits": 4, "group_size": None}},
        {".*attn.*": {"bits": 2}, ".*gate.*": {"bits": 4}, ".*proj": {"bits": 3}},
        {"model.mlp.gate": {"bits": 16}, "gate_proj": {"bits": 4}},
    ],
)
def test_autorounds_overrides_go_by_name_and_then_by_pattern(overrides):
    tensors, config = layer_of(AUTO_ROUND)
    config |= {"bits": 8, "extra_config": overrides}
    assert_decodes_as_its_maker_does(read(tensors, config, "model.mlp.gate_proj"), AUTO_ROUND)


def test_autorounds_zeros_under_the_wrong_packing_are_refused():
    tensors, config = layer_of("autoround-gptq-3bit-sym")
    with pytest.raises(ValueError, match="correct the config's packing_format"):
        read(tensors, config | {"packing_format": "auto_round"})


def words(word, *shape):
    return torch.from_numpy(np.full(shape, word, np.uint32).view(np.int32))


@pytest.mark.parametrize(("layout", "zero_word"), [("gptq", 0x77777777), ("gptq_v2", 0x88888888)])
def test_each_version_of_gptq_means_its_own_zero_point(layout, zero_word):
    tensors = {
        "qweight": words(0x88888888, 4, 8),
        "qzeros": words(zero_word, 1, 1),
        "scales": torch.ones(1, 8, dtype=torch.float16),
        "g_idx": torch.zeros(32, dtype=torch.int32),
    }
    config = layer_of(GPTQ)[1] | {"checkpoint_format": layout, "format": layout}
    assert torch.equal(read(tensors, config).dequantize(), torch.zeros(8, 32))


def test_zeros_that_autogptq_may_have_lost_are_refused():
    tensors, config = layer_of(GPTQ)
    with pytest.raises(ValueError, match="zero points of 0"):
        read(tensors, config | {"meta": None})


@pytest.mark.parametrize(("layout", "zero_word"), [("gptq", 0x88888888), ("gptq_v2", 0x77777777)])
def test_symmetric_zeros_of_the_other_version_are_refused(layout, zero_word):
    tensors = {
        "qweight": words(0, 4, 8),
        "qzeros": words(zero_word, 1, 1),
        "scales": torch.ones(1, 8),
    }
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "format": layout}
    with pytest.raises(ValueError, match="correct the config's format"):
        read(tensors, config)


@pytest.mark.parametrize("version", ["0.9.0", "6.0.3", "7.0.0"])
def test_three_bit_zeros_by_the_release_of_gptqmodel(version):
    def pack(values):
        bits = (values[..., None] >> torch.arange(3) & 1).flatten(-2).unflatten(-1, (-1, 32))
        return (bits << torch.arange(32)).sum(-1)

    codes, zeros = torch.randint(8, (64, 128)), torch.randint(8, (1, 64))
    by_word = pack(zeros) - torch.tensor([0x24924924, 0x92492492, 0x49249249] * 2)
    stored = pack(zeros - 1) if version == "7.0.0" else by_word
    tensors = {"qweight": pack(codes).int().T, "qzeros": stored.int(), "scales": torch.ones(1, 64)}
    meta = {"quantizer": [f"gptqmodel:{version}"]}
    config = {"quant_method": "gptq", "bits": 3, "group_size": 128, "sym": False, "meta": meta}
    assert torch.equal(read(tensors, config).dequantize(), (codes - zeros.T).float())


@pytest.mark.parametrize(
    ("settings", "factor"),
    [
        ({}, 4),
        ({"weight_scale_semantics": "inverse"}, 0.25),
        ({"weight_scale_method": "block"}, 0.25),
    ],
)
def test_block_fp8_scales_multiply_or_divide(settings, factor):
    codes = torch.randn(128, 128).to(torch.float8_e4m3fn)
    tensors = {"weight": codes, "weight_scale_inv": torch.full((1, 1), 4.0)}
    config = {"quant_method": "fp8", "weight_block_size": [128, 128], **settings}
    assert torch.equal(read(tensors, config).dequantize(), codes.float() * factor)


@pytest.mark.parametrize(
    "names", [("weight_scale", "input_scale"), ("weight_scale_inv", "activation_scale")]
)
def test_fp8_with_one_scale_for_the_tensor(names):
    codes = torch.randn(24, 40).to(torch.float8_e4m3fn)
    tensors = {"weight": codes, names[0]: torch.tensor(0.25), names[1]: torch.tensor([3.0])}
    static = read(tensors, {"quant_method": "fp8", "activation_scheme": "static"})
    assert torch.equal(static.dequantize(), codes.float() / 4)
    assert (static.scheme, static.x_scale().item()) == ("fp8", 3)
    assert read(tensors, {"quant_method": "fp8"}).x_scale() is None
    with pytest.raises(ValueError, match=f"{names[0]} has the shape"):
        read(tensors | {names[0]: torch.ones(2, 1)}, {"quant_method": "fp8"})


def test_blocks_that_cross_rows():
    tensors, config = layer_of(NF4)
    key = "weight.quant_state.bitsandbytes__nf4"
    text = bytes(tensors[key].tolist()).replace(b"[48, 384]", b"[192, 96]")
    narrow = read(tensors | {key: torch.tensor(list(text), dtype=torch.uint8)}, config)
    assert torch.equal(narrow.dequantize(), read(tensors, config).dequantize().view(192, 96))
    text = text.replace(b"[192, 96]", b"[384, 48]")
    with pytest.raises(ValueError, match="blocks of 64 cross rows"):
        read(tensors | {key: torch.tensor(list(text), dtype=torch.uint8)}, config)


def test_llm_int8_in_a_tiled_order_is_refused():
    tensors, config = layer_of("bitsandbytes-int8")
    with pytest.raises(ValueError, match="weight_format is not 0"):
        read(tensors | {"weight_format": torch.tensor(2, dtype=torch.uint8)}, config)


def test_w4afp8_has_signed_nibbles_with_the_even_column_low():
    from nibblemm.checkpoints import w4afp8

    pairs = torch.tensor([[0x7F, 0x18] * 32], dtype=torch.uint8).view(torch.int8)
    w = w4afp8.read({"weight": pairs, "weight_scale_inv": torch.full((1, 1), 0.5)}, {})
    assert w.dequantize().tolist() == [[-0.5, 3.5, -4, 0.5] * 32]
