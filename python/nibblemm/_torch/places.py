"""Places of torch tensors."""

from typing import Any

import numpy as np
import torch

from nibblemm._dtypes import FLOATS, NAMES
from nibblemm._place import BF16_BITS, Array, Operand, Place, unknown_dtype

TORCH_DTYPES: dict[int, torch.dtype] = {i: getattr(torch, name) for i, name in NAMES.items()}
DTYPE_IDS = {dtype: i for i, dtype in TORCH_DTYPES.items()}
FLOAT_DTYPES = tuple(TORCH_DTYPES[i] for i in FLOATS)
_SIZES = {i: dtype.itemsize for i, dtype in TORCH_DTYPES.items()}


class TorchPlace(Place):
    def __init__(self, device: Any) -> None:
        device = torch.device(device)
        if device.type == "cuda":
            self.index = torch.cuda.current_device() if device.index is None else device.index
            self.device = torch.device("cuda", self.index)
        elif device.type in ("cpu", "meta"):
            self.index = -1
            self.device = torch.device(device.type)
        else:
            raise ValueError(f"the device is {device}; it must be the CPU or an NVIDIA GPU")
        self.name = str(self.device)

    def stream(self) -> int:
        if self.index < 0:
            # A new thread's OpenMP setting follows torch.set_num_threads() only after this call.
            torch.get_num_threads()
            return 0
        # torch.cuda.current_stream() builds an object, at the cost of a kernel launch.
        return torch._C._cuda_getCurrentRawStream(self.index)

    def describe(self, name: str, array: Array) -> Operand:
        dtype = DTYPE_IDS.get(array.dtype)
        if dtype is None:
            raise unknown_dtype(name, array)
        if array.layout is not torch.strided:
            raise TypeError(f"{name} is {array.layout}; it must be a dense tensor")
        shape = array.shape
        cols = shape[-1] if shape else 1
        address = array.data_ptr()
        if address % _SIZES[dtype]:  # a file with a header of odd length, or a layer's weight
            return self.describe(name, array.detach().clone())
        if array.is_contiguous():
            rows = array.numel() // cols if cols else shape[:-1].numel()
            return (address, dtype, rows, cols, 0, 0, array)
        array = array.detach().resolve_neg().reshape(-1, cols)
        if 0 in array.stride():
            array = array.clone(memory_format=torch.contiguous_format)
        row_stride, col_stride = array.stride()
        return (array.data_ptr(), dtype, len(array), cols, row_stride, col_stride, array)

    def address(self, array: Array) -> int:
        return array.data_ptr()

    def empty(self, shape: tuple[int, ...], dtype: int) -> Array:
        # By keyword: torch parses a positional tuple a microsecond slower.
        return torch.empty(size=shape, dtype=TORCH_DTYPES[dtype], device=self.device)

    def take(self, array: Array) -> Array:
        if isinstance(array, np.ndarray):
            if array.dtype == BF16_BITS:
                array = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
            else:
                array = torch.from_numpy(array)
        return array.to(self.device)


def has_fp8_cores(device: torch.device) -> bool:
    """That the library uses: those of sm_100 to sm_110 take other instructions."""
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    return (8, 9) <= capability < (10, 0) or capability >= (12, 0)
