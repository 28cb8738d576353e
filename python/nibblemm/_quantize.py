"""From dense matrices to weights."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from nibblemm import _native
from nibblemm._dtypes import F32, I32, SCALE_DTYPES, U8, dtype_id
from nibblemm._files import blaming
from nibblemm._format import Format, make_format
from nibblemm._hessian import hessian_of
from nibblemm._place import Array, Operand, Place
from nibblemm._places import optional_on, place_of
from nibblemm._plain import count_experts, expert_bytes
from nibblemm._rounding import round_by_hessian
from nibblemm._weight import Weight, matrix_shape, table_to_store, wrap


def format_for(dense: Array, scheme: str, scale_dtype: Any = None, **options: Any) -> Format:
    """The format that `quantize` gives `dense`."""
    n, k = matrix_shape("dense", dense)
    dense_dtype = dtype_id("dense", dense.dtype)
    scales = 0 if scale_dtype is None else dtype_id("scale_dtype", scale_dtype, SCALE_DTYPES)
    experts = count_experts("dense", dense) if dense.ndim == 3 else 0
    given = {name for name, value in options.items() if value is not None}
    return make_format(scheme, n, k, dense_dtype, scales, given, experts)


def _by_expert(fmt: Format, **options: Any) -> Iterator[dict[str, Any]]:
    """Each option is one for all the experts, or has a leading axis of them."""
    axes = {name: len(member.shape) for name, member in fmt.members.items()} | {"hessian": 3}
    given = {name: value for name, value in options.items() if value is not None}
    if np.ndim(given.get("x_scale", 0)) == 1 and len(given["x_scale"]) > 1:
        axes["x_scale"] = 1
    own = [name for name, value in given.items() if np.ndim(value) == axes.get(name, 2)]
    for name in own:
        if (count := len(given[name])) != fmt.experts:
            raise ValueError(f"{name} is for {count} experts, but dense has {fmt.experts}")
    for expert in range(fmt.experts):
        yield given | {name: given[name][expert] for name in own}


def _options(
    place: Place, search: bool, given: dict[str, Any]
) -> tuple[Operand | bool | None, ...]:
    def operand(name: str, dtype: int = F32) -> Operand | None:
        return optional_on(place, name, place.small(name, given.get(name), dtype))

    of_x = operand("perm", I32), operand("x_scale"), operand("smoothing")
    return operand("table"), *of_x, operand("importance"), search


def _check_one_measure(importance: Any, hessian: Array | None) -> None:
    if hessian is not None and importance is not None:
        raise ValueError("give hessian or importance, not both: the first holds the second")


def _fill(
    place: Place, fmt: Format, packed: Array, dense: Array, search: bool, given: dict[str, Any]
) -> None:
    given = given | {"table": table_to_store(fmt.scheme, given.get("table"))}
    if (hessian := given.get("hessian")) is not None:
        hessian = hessian_of(place, hessian, fmt.k)
    matrix, options = place.describe("dense", dense), _options(place, search, given)
    _native.quantize(place.context, place.stream(), matrix, options, place.weight(fmt, packed))
    if hessian is not None:
        round_by_hessian(place, fmt, packed, dense, hessian)


def quantize(
    dense: Array,
    scheme: str,
    table: Any = None,
    scale_dtype: Any = None,
    *,
    perm: Any = None,
    x_scale: Any = None,
    smoothing: Any = None,
    search: bool = False,
    importance: Any = None,
    hessian: Array | None = None,
) -> Weight:
    """Quantizes a floating-point [N, K] matrix on its own device. All devices give the same bytes.

    [E, N, K] gives a stack of experts. An array among the options may then have an axis of E too.

    table: for the `lut` schemes, 2^bits values or [4^bits, 2] pairs. See `fit_table`.
    scale_dtype: by default that of `dense` for group scales, unless it cannot hold them, and
        float32 for the others. The FP4 schemes have their own.
    perm: a permutation of K. Groups are formed over the columns `dense[:, perm]`.
    x_scale: one fixed scale for the activations, where the scheme quantizes them.
    smoothing: there too, a factor [K] from 2^-16 to 1 for each column of X. W is divided by it, so
        X's large columns round better, as in SmoothQuant. Not with `perm`.
    search: try several scales for each group, and keep the one with the least squared error.
    importance: with `search` or under `-s24`, the weight [K] of each column's squared error.
    hessian: XᵀX [K, K], for samples X of the layer's input. Codes and scales are then chosen for
        the least error in the product, as by GPTQ. Devices may then differ in some codes.
    """
    _check_one_measure(importance, hessian)
    place = place_of("dense", dense)
    options = {"table": table, "perm": perm, "x_scale": x_scale, "smoothing": smoothing}
    options |= {"importance": importance, "hessian": hessian}
    fmt = format_for(dense, scheme, scale_dtype, **options)
    packed = place.empty((fmt.packed_bytes,), U8)
    try:
        if fmt.experts and place.name != "meta":
            one = fmt.expert
            for e, own in enumerate(_by_expert(fmt, **options)):
                with blaming(f"expert {e}"):
                    _fill(place, one, expert_bytes(fmt, packed, e), dense[e], search, own)
        elif place.name != "meta":
            _fill(place, fmt, packed, dense, search, options)
    except ValueError as refusal:
        if scale_dtype is not None or not str(refusal).endswith("use fp32 scales"):
            raise
        return quantize(dense, scheme, scale_dtype="float32", search=search, **options)
    return wrap(fmt, packed)


def fit_table(
    dense: Array,
    scheme: str,
    *,
    scale_dtype: Any = None,
    perm: Any = None,
    search: bool = False,
    importance: Any = None,
    hessian: Array | None = None,
) -> Array:
    """The float32 table that suits `dense` under a `lut` scheme. The options are `quantize`'s."""
    place = place_of("dense", dense)
    fmt = format_for(dense, scheme, scale_dtype, perm=perm)
    if "table" not in fmt.members:
        raise ValueError(f"scheme is {fmt.scheme}; only the lut schemes take a table")
    table = place.empty(fmt.members["table"].shape, F32)
    _check_one_measure(importance, hessian)
    options = {"perm": perm, "importance": importance, "hessian": hessian}
    matrices = [(dense, table, options)]
    if fmt.experts:
        matrices = list(zip(dense, table, _by_expert(fmt, **options), strict=True))
    for matrix, found, own in matrices:
        if hessian is not None:
            own["importance"] = hessian_of(place, own["hessian"], fmt.k).matrix.diagonal()
            search = True
        _native.fit_table(
            place.context,
            place.stream(),
            fmt.expert.raw,
            place.describe("dense", matrix),
            _options(place, search, own),
            place.describe("table", found),
        )
    return table
