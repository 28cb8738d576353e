"""`flute.integrations.higgs`: from indices into a grid to the operands of `qgemm_v2`."""

from typing import TypeAlias

import torch
from torch import Tensor

from nibblemm.compat.flute.tune import TuneMetaData, tune_and_pack
from nibblemm.compat.flute.utils import make_qmap2_from_qmap

Prepared: TypeAlias = tuple[Tensor, Tensor, Tensor, Tensor, TuneMetaData]
"""weight, scales, table, table2 and metadata."""


def prepare_data_transposed(
    weight_original: Tensor,
    scales_original: Tensor,
    grid: Tensor,
    num_bits: int,
    group_size: int,
    vector_size: int,
    dtype: torch.dtype,
    device: torch.device,
    example_batch_size: int | None = None,
    check_correctness: bool = True,
) -> Prepared:
    """`weight_original` is uint8 [N, K / vector_size], and picks rows of `grid`, which has 1 or 2
    columns. `scales_original` is [N, K / group_size]."""
    if vector_size not in (1, 2):
        raise ValueError(f"vector_size is {vector_size}; it must be 1 or 2")
    if weight_original.ndim != 2 or weight_original.dtype != torch.uint8:
        raise TypeError("weight_original must be a uint8 matrix")
    n, k, entries = len(weight_original), weight_original.shape[1] * vector_size, 1 << num_bits
    for name, tensor, shape in (
        ("scales_original", scales_original, (n, -(-k // group_size))),
        ("grid", grid, (entries**vector_size, vector_size)),
    ):
        if (tensor.dtype, tensor.shape) != (dtype, shape):
            raise ValueError(
                f"{name} is {tensor.dtype} {tuple(tensor.shape)}; it must be {dtype} {shape}"
            )
    if vector_size == 1:
        codes, table = weight_original, grid[:, 0]
        table2 = make_qmap2_from_qmap(table)
    else:
        codes = torch.stack([weight_original >> num_bits, weight_original % entries], -1).flatten(1)
        table = torch.arange(entries, dtype=dtype, device=device)  # which no product reads
        table2 = grid.contiguous().view(entries, entries, 2).view(torch.float32)
    inputs = torch.empty(example_batch_size or 1, k, dtype=dtype, device=device)
    weight, metadata = tune_and_pack(inputs, codes.T, num_bits, group_size)
    return weight, scales_original.contiguous(), table, table2, metadata


def prepare_data(
    weight_original: Tensor,
    scales_original: Tensor,
    grid: Tensor,
    num_bits: int,
    group_size: int,
    vector_size: int,
    dtype: torch.dtype,
    device: torch.device,
    example_batch_size: int | None = None,
    check_correctness: bool = True,
) -> Prepared:
    """The same for [K / vector_size, N] and [K / group_size, N]."""
    sizes = (num_bits, group_size, vector_size)
    return prepare_data_transposed(
        weight_original.T, scales_original.T, grid, *sizes, dtype, device, example_batch_size
    )
