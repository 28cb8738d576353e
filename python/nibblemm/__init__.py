"""Low-bit matrix products, Y = X @ W.T + bias, on CPUs and NVIDIA GPUs.

NumPy arrays or torch tensors go in, and the same kind comes out. `nibblemm.torch` has layers.
"""

from nibblemm._experts import grouped_linear, moe
from nibblemm._files import load, save
from nibblemm._linear import configs, linear, quantize_activations
from nibblemm._native import VERSION
from nibblemm._prepare import prepare
from nibblemm._quantize import fit_table, quantize
from nibblemm._tuning import tune, tuning
from nibblemm._weight import Weight, as_sparse, concat, stack

__version__ = VERSION
__all__ = [
    "Weight",
    "as_sparse",
    "concat",
    "configs",
    "fit_table",
    "grouped_linear",
    "linear",
    "load",
    "moe",
    "prepare",
    "quantize",
    "quantize_activations",
    "save",
    "stack",
    "tune",
    "tuning",
]
