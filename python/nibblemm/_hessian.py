"""The Hessian XᵀX of a layer's squared error, made fit for rounding. NumPy and torch both serve."""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from nibblemm._dtypes import F32
from nibblemm._format import Format
from nibblemm._place import NUMPY, Array, Place
from nibblemm._places import place_of

_DAMPING, _FLOOR = 0.05, 0.01
"""Of each column's own variance, and of the median one. GPTQ damps by the mean, which a few huge
columns can raise until it drowns all the others."""
_JITTERS, _LEAST_PIVOT = (1e-4, 1e-3, 1e-2), 30
"""Sums in fp32 leave a singular matrix slightly indefinite, so it gets the first jitter that mends
that. A column whose pivot is then under so many jitters adds nothing to the others."""


def library_of(array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def as_dtype(array: Array, name: str) -> Array:
    if isinstance(array, np.ndarray):
        return array.astype(name)
    return array.detach().to(getattr(library_of(array), name), copy=True)


def in_basis(rows: Array, perm: Array | None, factors: Array | None, hadamard: int) -> Array:
    """Gathers, scales and rotates the columns, as a product does those of X."""
    xp = library_of(rows)
    rows = rows if perm is None else rows[:, perm]
    rows = rows if factors is None else rows * factors
    for distance in (1 << bit for bit in range(hadamard.bit_length() - 1)):
        pairs = rows.reshape(len(rows), -1, 2, distance)
        first, second = pairs[:, :, 0], pairs[:, :, 1]
        rows = xp.stack([first + second, first - second], 2).reshape(rows.shape) * 0.5**0.5
    return rows


def _add_to_diagonal(place: Place, matrix: Array, amount: Array) -> Array:
    each = place.take(np.arange(len(matrix)))
    matrix[each, each] += amount
    return matrix


def _unseen_share(place: Place, hessian: Array) -> float:
    """Of the directions in which no sample varies, such as those of dead columns."""
    deviations = hessian.diagonal() ** 0.5
    deviations = deviations + (deviations == 0)
    correlations = hessian / deviations / deviations[:, None]
    linalg = library_of(hessian).linalg
    for jitter in _JITTERS:
        with contextlib.suppress(linalg.LinAlgError):
            pivots = linalg.cholesky(_add_to_diagonal(place, correlations, jitter)).diagonal()
            return float((pivots**2 < _LEAST_PIVOT * jitter).sum()) / len(hessian)
    raise ValueError("hessian is not XᵀX of any X: it has a negative eigenvalue")


def _checked(place: Place, given: Array, k: int) -> Array:
    place_of("hessian", given)
    if (shape := tuple(given.shape)) != (k, k):
        raise ValueError(f"hessian has the shape {shape}; it must be [K, K], with K = {k}")
    if not str(given.dtype).endswith(("float32", "float64")):
        raise TypeError(f"hessian is {given.dtype}; it must be float32 or float64")
    if place is NUMPY and not isinstance(given, np.ndarray):
        given = given.detach().cpu().numpy()
    hessian = as_dtype(place.take(given), "float64")
    if not library_of(hessian).isfinite(hessian).all() or (hessian.diagonal() < 0).any():
        raise ValueError("hessian must be finite, with no negative value on its diagonal")
    return (hessian + hessian.T) / 2


class Metric(NamedTuple):
    """A Hessian in the basis of the codes, with its columns in the order of rounding."""

    order: Array
    hessian: Array
    feedback: Array
    """Its row j gives the share of column j's error that each later column makes up for."""
    pivots: Array
    """What each column's squared error then costs."""

    def losses(self, errors: Array) -> Array:
        return (errors @ self.hessian * errors).sum(1)


def _rounding_order(variances: Array, tied: int) -> Array:
    """The columns that matter most go first, while many others can still make up for them."""
    whole = len(variances) // tied * tied
    runs = np.argsort(-variances[:whole].reshape(-1, tied).sum(1), kind="stable")
    return np.append(tied * runs[:, None] + np.arange(tied), np.arange(whole, len(variances)))


def _metric_of(place: Place, hessian: Array, fmt: Format, of_x: Mapping[str, Array]) -> Metric:
    basis = of_x.get("perm"), of_x.get("smoothing"), fmt.hadamard
    hessian = in_basis(in_basis(hessian, *basis).T, *basis)
    variances = NUMPY.small("hessian", hessian.diagonal(), F32)
    order = place.take(_rounding_order(variances, fmt.tied_columns))
    hessian, backward = hessian[order][:, order], place.take(np.arange(fmt.k)[::-1].copy())
    # H = V Vᵀ with V upper triangular, which spares GPTQ its inverse.
    upper = library_of(hessian).linalg.cholesky(hessian[backward][:, backward])
    upper = upper[backward][:, backward]
    parts = hessian, upper / upper.diagonal(), upper.diagonal() ** 2
    return Metric(order, *(as_dtype(part, "float32") for part in parts))


class Hessian:
    """It keeps its factors, for the weights and the schemes that share it."""

    matrix: Array
    """In float64, with a diagonal of about 1. The less of the space the samples saw, the nearer it
    is to the identity, under which each weight is rounded to nearest."""

    def __init__(self, place: Place, given: Array, k: int) -> None:
        matrix = _checked(place, given, k)
        live = matrix.diagonal()[matrix.diagonal() > 0]
        matrix /= float(library_of(live).median(live)) if len(live) else 1
        self.unseen = _unseen_share(place, matrix)
        matrix *= 1 - self.unseen
        damping = _DAMPING * matrix.diagonal() + _FLOOR + self.unseen
        self._place, self.matrix = place, _add_to_diagonal(place, matrix, damping)
        self._metrics: dict[tuple[int, int], Metric] = {}

    def metric(self, fmt: Format, of_x: Mapping[str, Array]) -> Metric:
        known, key = {} if of_x else self._metrics, (fmt.hadamard, fmt.tied_columns)
        if key not in known:
            known[key] = _metric_of(self._place, self.matrix, fmt, of_x)
        return known[key]


def hessian_of(place: Place, given: Array | Hessian, k: int) -> Hessian:
    return given if isinstance(given, Hessian) else Hessian(place, given, k)
