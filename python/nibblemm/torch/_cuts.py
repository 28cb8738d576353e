"""Parts of a quantized weight, with their codes unchanged."""

import torch
from torch import Tensor

from nibblemm import _plain
from nibblemm._format import SCALE_BLOCK, Format
from nibblemm._weight import Weight

_SUPER_BLOCK = 128


def byte_members(w: Weight) -> dict[str, Tensor]:
    return _plain.unpack(w._format, w._packed, byte_codes=True)


def rows_sharing_a_scale(w: Weight) -> int:
    return SCALE_BLOCK if "-b128" in w.scheme else 1


def take_rows(w: Weight, rows: Tensor) -> Weight:
    """W[rows]."""
    rows, block = rows.to(w.device), rows_sharing_a_scale(w)
    scale_rows = rows[::block] // block
    if (rows // block != scale_rows.repeat_interleave(block)[: len(rows)]).any():
        raise ValueError(f"its rows are cut inside a block of scales of {block}")
    plain = byte_members(w)
    plain["codes"] = plain["codes"][rows]
    for name in plain.keys() & {"scales", "zeros", "row_scales", "super_scales"}:
        plain[name] = plain[name][scale_rows]
    return Weight.from_codes(scheme=w.scheme, **plain)


def share(axis: str, size: int, rank: int, ranks: int, units: dict[str, int]) -> slice:
    """A rank's range. `units` gives the length of each thing that a cut must not cross."""
    if size % ranks:
        raise ValueError(f"{axis} = {size} does not divide among {ranks} ranks")
    length = size // ranks
    for what, unit in units.items():
        if ranks > 1 and unit and length % unit:
            raise ValueError(f"{axis} = {size} over {ranks} ranks cuts inside {what} of {unit}")
    return slice(rank * length, (rank + 1) * length)


def column_members(w: Weight, part: slice) -> dict[str, Tensor]:
    """The members for some columns, from the start of a group on. `perm` still counts all of K."""
    plain, group = byte_members(w), w._format.group

    def covering(unit: int) -> slice:
        return slice(part.start // unit, -(-part.stop // unit))

    plain["codes"] = plain["codes"][:, part]
    for name in plain.keys() & {"scales", "zeros"} if group else ():
        plain[name] = plain[name][:, covering(group)]
    if "super_scales" in plain:
        by_block = plain["super_scales"].unflatten(1, (-1, 1 + ("zeros" in plain)))
        plain["super_scales"] = by_block[:, covering(_SUPER_BLOCK)].flatten(1)
    return plain | {name: plain[name][part] for name in plain.keys() & {"smoothing", "perm"}}


def columns_sharing_a_scale(fmt: Format) -> int:
    """0 for a whole row."""
    return _SUPER_BLOCK if "super_scales" in fmt.members else fmt.group


def take_columns(w: Weight, rank: int, ranks: int) -> tuple[Weight, Tensor | None]:
    """A rank's share of K. If the permutation crosses a cut, on any rank, the share multiplies
    columns from all over X, and the second result lists them."""
    fmt = w._format
    units = {
        "a group": fmt.group,
        "a Hadamard block": fmt.hadamard,
        "a sparse run" if fmt.is_sparse else "a pair": fmt.tied_columns,
        "a super-block": columns_sharing_a_scale(fmt),
    }
    part = share("K", fmt.k, rank, ranks, units)
    plain, gathered = column_members(w, part), None
    if (perm := w.perm()) is not None:
        length = part.stop - part.start
        if (perm // length != torch.arange(fmt.k, device=perm.device) // length).any():
            gathered = plain.pop("perm").clone()
        else:
            plain["perm"] = plain["perm"] - part.start
    return Weight.from_codes(scheme=w.scheme, **plain), gathered
