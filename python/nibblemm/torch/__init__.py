"""Quantized layers and models for PyTorch.

`nibblemm.torch.transformers`, `.diffusers` and `.parallel` are imported apart.
"""

from nibblemm.torch import _patches
from nibblemm.torch._dequantize import dequantize_model
from nibblemm.torch._files import load_model, save_model
from nibblemm.torch._fusion.model import Fusions, fuse, unfuse
from nibblemm.torch._linear import Linear, overlap_launches
from nibblemm.torch._pretrained import from_pretrained
from nibblemm.torch._quantize import Report, quantize_model
from nibblemm.torch._quantize_inputs import quantize_inputs
from nibblemm.torch._schemes import choose_schemes
from nibblemm.torch._sparsity import use_sparsity

__all__ = [
    "Fusions",
    "Linear",
    "Report",
    "choose_schemes",
    "dequantize_model",
    "from_pretrained",
    "fuse",
    "load_model",
    "overlap_launches",
    "quantize_inputs",
    "quantize_model",
    "save_model",
    "unfuse",
    "use_sparsity",
]

_patches.install()
