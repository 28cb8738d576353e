"""The places in a flow where products can share their work, or take over that of their users."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from nibblemm.torch._fusion.flow import Flow, Value


def _is_held_until(flow: Flow, product: Value, user: Value) -> bool:
    """Whether the product may wait for that user, and still find the same X."""
    return flow.keeps(product.operands[0], product, user)


def products_of(flow: Flow) -> list[Value]:
    """Those of the layers that are called at one place alone."""
    products = [value for value in flow.values if value.kind == "product"]
    calls = Counter(id(product.thing) for product in products)
    return [p for p in products if calls[id(p.thing)] == 1 and len(p.operands) == 1]


def may_wait(flow: Flow, product: Value) -> bool:
    """Whether the call that was read is the layer's only one."""
    path = product.path or ()
    return not any(path[:end] in flow.escaped for end in range(len(path) + 1))


def sharing_x(flow: Flow, products: list[Value]) -> Iterator[list[Value]]:
    """Runs of two or more products of one X, in the order of their calls."""
    runs: dict[tuple[Value, int], list[list[Value]]] = defaultdict(list)
    for product in products:
        own = runs[product.operands[0], product.branch]
        if not own or not _is_held_until(flow, own[-1][0], product):
            own.append([])
        own[-1].append(product)
    return (run for own in runs.values() for run in own if len(run) > 1)


def _next(value: Value, kind: str) -> Value | None:
    user = value.only_user
    return user if user and user.kind == kind and user.operands[0].origin is value else None


def _partner(value: Value, kind: str) -> Value | None:
    """The other operand, if all that happens to the value is that sum or product."""
    if not (user := value.only_user) or user.kind != kind:
        return None
    other = next(operand.origin for operand in user.operands if operand.origin is not value)
    return None if other.kind == "known" else other


def _gated_by(flow: Flow, product: Value, gate: Value) -> Value | None:
    """`up`, in activation(gate) * up."""
    if (activation := _next(gate, "activation")) and (up := _partner(activation, "*")):
        user = up.only_user
        return up if user and _is_held_until(flow, product, user) else None
    return None


def up_of(flow: Flow, gate: Value) -> Value | None:
    """The product that this one gates, if both have one X."""
    up = _gated_by(flow, gate, gate)
    if up and up.kind == "product" and up.operands == gate.operands and up.branch == gate.branch:
        return up if up.only_user and _is_held_until(flow, up, up.only_user) else None
    return None


def gates_itself(flow: Flow, product: Value) -> bool:
    """Whether the first half of its columns gates the second."""
    if not (whole := _next(product, "chunk")):
        return False
    gate, up = whole.users
    return _gated_by(flow, product, gate) is up


def has_activation(flow: Flow, product: Value) -> bool:
    activation = _next(product, "activation")
    return activation is not None and _is_held_until(flow, product, activation)


def has_residual(flow: Flow, product: Value) -> bool:
    """Of two products in one sum, the later takes the other as its residual."""
    if not (other := _partner(product, "+")) or not (total := product.only_user):
        return False
    is_earlier = other.kind == "product" and other.step > product.step
    return not is_earlier and _is_held_until(flow, product, total)


def follows_norm(product: Value) -> bool:
    """Whether X is the result of a norm, perhaps scaled and shifted."""

    def is_normed(value: Value, depth: int) -> bool:
        if value.kind == "norm":
            return True
        is_light = value.kind in ("+", "*", "cast", "dropout") and depth < 6
        return is_light and any(is_normed(operand, depth + 1) for operand in value.operands)

    return is_normed(product.operands[0], 0)
