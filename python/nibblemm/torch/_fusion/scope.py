"""What layers may do during a call of the module in whose code they were found."""

import enum
import functools
import threading
from typing import Any, NamedTuple

from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling

from nibblemm.torch._fusion.pending import Pending
from nibblemm.torch._fusion.products import Call, Group, needs_gradient
from nibblemm.torch._fusion.watch import Expected, find
from nibblemm.torch._joint import Part
from nibblemm.torch._parameter import runs_packed
from nibblemm.torch._tracing import is_exporting


class Kind(enum.Enum):
    JOIN = "joined"
    GATE = "gated"
    ACTIVATION = "activation"
    RESIDUAL = "residual"
    CODES = "shared codes"
    NORM = "codes with the norm"


_JOIN, _GATE, _CODES = Kind.JOIN, Kind.GATE, Kind.CODES  # faster to look up


class Site(NamedTuple):
    kind: Kind
    layers: tuple[int, ...]
    """Their places in what `find` gives."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.open: tuple[tuple[nn.Module, Kind, Group], ...] = ()
        """The layers of the sites of all the calls that are under way."""


_thread = _Thread()


def _opened(module: nn.Module, expected: tuple[Expected, ...], sites: tuple[Site, ...]) -> Any:
    found, has_adapters = find(module, expected)
    if found is None:
        return ()
    opened = []
    for kind, places in sites:
        if not has_adapters or kind is _JOIN or kind is _CODES:
            group = Group([found[place] for place in places])
            opened += [(layer, kind, group) for layer in group.layers]
    return tuple(opened)


def _forbids_state(module: nn.Module, *arguments: Any) -> bool:
    """torch traces no change to `_thread` in an export, or in a call that is checkpointed."""
    tensors = (argument for argument in arguments if isinstance(argument, Tensor))
    return is_exporting() or (is_grad_enabled() and module.training) or needs_gradient(*tensors)


@functools.cache
def fused_forward(forward: Any, expected: tuple[Expected, ...], sites: tuple[Site, ...]) -> Any:
    """Like blocks get the same function, and so torch compiles them once."""

    @functools.wraps(forward)
    def fused(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        present = type(module).forward
        if present is not forward or (
            is_dynamo_compiling() and _forbids_state(module, *args, *kwargs.values())
        ):
            return present(module, *args, **kwargs)
        outer = _thread.open
        _thread.open = outer + _opened(module, expected, sites)
        try:
            return forward(module, *args, **kwargs)
        finally:
            _thread.open = outer

    # torch keeps compiled code, and its limit on recompiling, with a function's code object.
    made: Any = fused
    made.__code__ = made.__code__.replace(co_name=forward.__qualname__.replace(".", "_"))
    made.fused = made
    made.__name__ = "forward"  # a pickle looks this name up, and so gets the class's own
    return made


def run_layer(layer: Any, x: Any) -> Any:
    """The forward of a fused layer."""
    if type(x) is Pending:
        x = x.tensor()
    weight = layer._parameter("weight")
    if type(x) is not Tensor or x.is_nested or not runs_packed(weight):
        return layer._multiply(x, layer._parameter("bias"))
    joined = sharers = step = None
    for each, kind, group in _thread.open:
        if each is not layer:
            continue
        if kind is _JOIN:
            joined = group
        elif kind is _CODES:
            sharers = sharers or group  # an outer one has more layers
        else:
            step = kind
    call = Call(layer, weight, x, sharers)
    if step is not None and layer.kernel_config is None:
        layers = [layer] if joined is None else joined.layers
        if not (is_grad_enabled() and needs_gradient(x, *(each.bias for each in layers))):
            return Pending(call, step is _GATE)
    if type(call.storage) is not Part:
        return call.alone()
    y = None if joined is None else call.columns(joined)
    return layer._multiply(x, call.bias) if y is None else y
