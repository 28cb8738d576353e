"""Checkpoints that compressed-tensors itself quantizes and writes."""

import pytest
import torch

maker = pytest.importorskip("compressed_tensors")


def _extremes(weight, arguments):
    rows, cols = arguments.block_structure or (1, arguments.group_size)
    blocks = weight.unflatten(1, (-1, cols)).unflatten(0, (-1, rows))
    return blocks.amin((1, 3)), blocks.amax((1, 3))


@torch.no_grad()
def calibrate(model, groups):
    """Afterwards the model computes with rounded weights."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    config = maker.quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    maker.quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if not hasattr(layer, "weight_scale"):
            continue
        arguments, overall = layer.quantization_scheme.weights, None
        if hasattr(layer, "weight_global_scale"):
            overall = layer.weight_global_scale.copy_(generate_gparam(*layer.weight.aminmax()))
        if hasattr(layer, "input_global_scale"):
            layer.input_global_scale.fill_(100)
        scale, zero = calculate_qparams(*_extremes(layer.weight, arguments), arguments, overall)
        layer.weight_scale.copy_(scale)
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.copy_(zero)


def save(model, folder, **options):
    compressor = maker.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, **options)
    compressor.update_config(folder)
