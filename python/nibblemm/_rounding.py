"""Choosing the codes and scales of a matrix for the least error in its product: GPTQ and more."""

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nibblemm import _native, _plain
from nibblemm._dtypes import F32, U8
from nibblemm._format import OF_X, SCALE_BLOCK, Format, make_format
from nibblemm._hessian import Hessian, Metric, as_dtype, in_basis, library_of
from nibblemm._place import Array, Place
from nibblemm._places import optional_on

_BLOCK = 128
"""Columns that the library rounds in one call. A matrix product carries their errors further."""
_MOST_FITTED_SCALES = 1 << 24
"""Elements in the normal equations of the rows that are solved at once."""
_SCALE_FACTORS = 0.8, 1.25
_SLAB_WEIGHTS = 1 << 26
"""Rows are rounded a slab at a time, in whole blocks of fp8-b128, since each has several copies."""


class Rounded(NamedTuple):
    plain: dict[str, Array]
    """With a code to a byte."""
    values: Array
    """What they stand for, in the order of rounding."""


class Rounder:
    """Improves, in place, on rows rounded to nearest. One changes only if its error falls.

    fmt, plain, wanted: of those rows, in the basis of the codes.
    """

    def __init__(
        self,
        place: Place,
        fmt: Format,
        plain: dict[str, Array],
        wanted: Array,
        metric: Metric,
        largest: float,
    ) -> None:
        self.place, self.xp, self.fmt = place, library_of(wanted), fmt
        self.metric, self.largest, self.shares_scales = metric, largest, "-b128" in fmt.scheme
        self.wanted = self._ordered(wanted)
        sizes = self.xp.amax(abs(self.wanted), 1)[:, None]
        self.sizes = sizes + (sizes == 0)  # squares of other sizes could leave fp32
        self.best = self._decoded(plain)
        self.losses = self._losses(self.best)

    def _ordered(self, matrix: Array) -> Array:
        ordered = self.place.empty(tuple(matrix.shape), F32)
        ordered[:] = matrix[:, self.metric.order]
        return ordered

    def _packed(self, plain: dict[str, Array]) -> Array:
        return _plain.pack(self.place, self.fmt, plain, byte_codes=True, unchecked=True)

    def _decoded(self, plain: dict[str, Array]) -> Rounded:
        return Rounded(plain, self._ordered(_plain.dequantize(self.fmt, self._packed(plain), F32)))

    def _losses(self, rounded: Rounded) -> Array:
        return self.metric.losses((self.wanted - rounded.values) / self.sizes)

    def _offer(self, plain: dict[str, Array]) -> None:
        offered = self._decoded(plain)
        losses = self._losses(offered)
        gains = (losses < self.losses) & (self.xp.amax(abs(offered.values), 1) <= self.largest)
        for name in plain.keys() - {"table"}:
            if plain[name] is not self.best.plain[name]:
                self.best.plain[name][gains] = plain[name][gains]
        self.best.values[gains], self.losses[gains] = offered.values[gains], losses[gains]

    def _searched(self) -> dict[str, Array]:
        """Scales for the least error that is left after each column's has been made up for."""
        if self.shares_scales:
            return self.best.plain
        place, back = self.place, self.xp.argsort(self.metric.order)
        packed = place.empty((self.fmt.packed_bytes,), U8)
        table = optional_on(place, "table", self.best.plain.get("table"))
        pivots = place.describe("pivots", self.metric.pivots[back])
        options = table, *[None] * len(OF_X), pivots, True
        dense, weight = (
            place.describe("dense", self.wanted[:, back]),
            place.weight(self.fmt, packed),
        )
        _native.quantize(place.context, place.stream(), dense, options, weight)
        return _plain.unpack(self.fmt, packed, byte_codes=True)

    def _round(
        self, plain: dict[str, Array], targets: Array, errors: Array, feedback: Array, costs: Array
    ) -> None:
        """`costs` weigh each column's error, for a sparse weight's choice of which to keep."""
        place, order = self.place, self.metric.order
        weight = place.weight(self.fmt, self._packed(plain))
        columns, codes = as_dtype(order, "int32"), place.empty(self.fmt.shape, U8)
        for start in range(0, self.fmt.k, _BLOCK):
            now, later = slice(start, start + _BLOCK), slice(start + _BLOCK, None)
            shares = place.empty(tuple(feedback[now, now].shape), F32)
            shares[:] = feedback[now, now]
            shares.reshape(-1)[:: len(shares) + 1] = costs[now]
            arrays = columns[now], shares, targets[:, now], errors[:, now], codes[:, now]
            operands = [place.describe("rounding", array) for array in arrays]
            _native.round_columns(place.context, place.stream(), weight, *operands)
            targets[:, later] += errors[:, now] @ feedback[now, later]
        self._offer(plain | {"codes": codes[:, self.xp.argsort(order)]})

    def round_in_turn(self) -> None:
        """GPTQ: each column makes up for the errors of those before it."""
        metric = self.metric
        self._round(
            self._searched(), self.wanted + 0, self.wanted + 0, metric.feedback, metric.pivots
        )

    def round_again(self) -> None:
        """Each column makes up for the errors of all the others. Pruned places stay pruned."""
        shares, values = self.metric.hessian / self.metric.hessian.diagonal(), self.best.values
        targets = values + (self.wanted - values) @ shares
        self._round(self.best.plain, targets, values + 0, shares, 0 * self.metric.pivots)

    def _scale_factors(self, rows: slice, groups: Array) -> Array:
        """By least squares. `groups` [K, G] marks the columns of each."""
        values = self.best.values[rows] / self.sizes[rows]
        errors, hessian = self.wanted[rows] / self.sizes[rows] - values, self.metric.hessian
        products = [(values[:, own] @ hessian[own] * values) @ groups for own in groups.T > 0]
        normal = self.xp.stack(products, 1)
        ridge = self.place.take(np.eye(len(products), dtype=np.float32))
        normal += ridge * (1e-4 * normal + 1e-12)
        pulls = (errors @ hessian * values) @ groups
        return (1 + self.xp.linalg.solve(normal, pulls[..., None])[..., 0]).clip(*_SCALE_FACTORS)

    def fit_scales(self) -> None:
        """To the codes that were chosen. Scales that rows share, and those of 8 bits, stay."""
        member = "row_scales" if "row_scales" in self.best.plain else "scales"
        scales, n = self.best.plain[member], self.fmt.n
        if self.fmt.members[member].dtype == U8 or self.shares_scales:
            return
        count = scales.reshape(n, -1).shape[1]
        group_of = self.metric.order // (self.fmt.group if count > 1 else self.fmt.k)
        groups = as_dtype(group_of[:, None] == self.place.take(np.arange(count)), "float32")
        fitted, step = as_dtype(scales, "float32"), max(1, _MOST_FITTED_SCALES // count**2)
        for rows in (slice(start, start + step) for start in range(0, n, step)):
            fitted[rows] *= self._scale_factors(rows, groups).reshape(fitted[rows].shape)
        stored = as_dtype(fitted, str(scales.dtype).removeprefix("torch."))
        self._offer(self.best.plain | {member: stored})


@contextlib.contextmanager
def exact_arithmetic(array: Array) -> Iterator[None]:
    """A candidate that overflows only loses."""
    if isinstance(array, np.ndarray):
        with np.errstate(all="ignore"):
            yield
    else:
        with library_of(array).autocast(array.device.type, enabled=False):
            yield


def _rows_of(fmt: Format, plain: dict[str, Array], rows: slice) -> dict[str, Array]:
    """Views."""
    blocks = slice(rows.start // SCALE_BLOCK, rows.stop // SCALE_BLOCK)
    cuts = {"table": slice(None), "scales": blocks if "-b128" in fmt.scheme else rows}
    return {name: member[cuts.get(name, rows)] for name, member in plain.items()}


def round_by_hessian(
    place: Place, fmt: Format, packed: Array, dense: Array, hessian: Hessian
) -> None:
    """`packed` is `dense` rounded to nearest, and gets the better weight."""
    plain = _plain.unpack(fmt, packed, byte_codes=True)
    of_x = {name: plain.pop(name) for name in OF_X if name in plain}
    factors = 1 / of_x["smoothing"] if "smoothing" in of_x else None
    scheme, scale_dtype = re.sub(r"-h\d+", "", fmt.scheme), fmt.members["scales"].dtype
    largest = float(library_of(packed).finfo(dense.dtype).max)
    step = max(_SLAB_WEIGHTS // fmt.k // SCALE_BLOCK, 1) * SCALE_BLOCK
    with exact_arithmetic(packed):
        metric = hessian.metric(fmt, of_x)
        for rows in (slice(start, start + step) for start in range(0, fmt.n, step)):
            wanted = as_dtype(dense[rows], "float32")
            wanted = in_basis(wanted, of_x.get("perm"), factors, fmt.hadamard)
            part = make_format(scheme, len(wanted), fmt.k, F32, scale_dtype)
            rounder = Rounder(place, part, _rows_of(fmt, plain, rows), wanted, metric, largest)
            rounder.round_in_turn()
            rounder.fit_scales()
            rounder.round_again()
    packed[:] = _plain.pack(place, fmt, plain | of_x, byte_codes=True)
