"""Choosing what each module's layers fuse, and setting it up."""

from collections import Counter, defaultdict
from typing import Any

from torch import nn

from nibblemm.torch._fusion import sites
from nibblemm.torch._fusion.calls import read
from nibblemm.torch._fusion.flow import Flow, Value
from nibblemm.torch._fusion.scope import Kind, Site, fused_forward
from nibblemm.torch._fusion.watch import expect, has_hook, is_adapter, is_patched, obstacle
from nibblemm.torch._fusion.wrapper import unwrap, wrap
from nibblemm.torch._joint import Part, join
from nibblemm.torch._linear import Linear, is_quantized

_STEPS = {
    Kind.GATE: sites.gates_itself,
    Kind.ACTIVATION: sites.has_activation,
    Kind.RESIDUAL: sites.has_residual,
}


class Planner:
    def __init__(self, model: nn.Module) -> None:
        self.done: dict[nn.Module, set[Kind]] = defaultdict(set)
        self.reasons: dict[nn.Module, str] = {}
        """For each layer, in case that nothing is done for it."""
        layers: list[Any] = [layer for layer in model.modules() if is_quantized(layer)]
        self._holders = Counter(layer.weight._storage for layer in layers)
        self._sharing: set[frozenset[nn.Module]] = set()
        self._seen: set[nn.Module] = set()
        self._found: list[tuple[Kind, list[Value]]] = []

    def plan(self, module: nn.Module) -> None:
        """Its submodules come first, so that a site belongs to the least module that holds it."""
        layers = [layer for layer in module.modules() if is_quantized(layer)]
        if module in self._seen or not layers or module is layers[0]:
            return
        self._seen.add(module)
        if is_adapter(module):
            self.reasons |= dict.fromkeys(layers, "it has an adapter")
            return
        for child in module.children():
            self.plan(child)
        if type(module).forward is nn.Module.forward:
            return
        name = type(module).__name__
        if has_hook(module):
            self._explain(layers, f"its {name} has a hook")
        if is_patched(module):
            return
        if flow := read(module):
            self._fuse(module, flow)
        else:
            self._explain(layers, f"the code of {name} cannot be read")

    def why_left(self, layer: nn.Module) -> str:
        found = obstacle(layer)
        return f"it has {found}" if found else self.reasons.get(layer, "no call of it was read")

    def _explain(self, layers: list[Any], reason: str) -> None:
        for layer in layers:
            self.reasons.setdefault(layer, reason)

    def _fuse(self, module: nn.Module, flow: Flow) -> None:
        products, self._found = sites.products_of(flow), []
        self._explain(
            [p.thing for p in products if p.thing.kernel_config], "it has a kernel_config"
        )
        self._explain([p.thing for p in flow.values if p.kind == "product"], "nothing to fuse")
        products = [product for product in products if not product.thing.kernel_config]
        self._move_steps(module, flow, [p for p in products if sites.may_wait(flow, p)])
        for run in sites.sharing_x(flow, products):
            self._share(module, run)
        for product in filter(sites.follows_norm, products):
            product.thing.follows_norm = True
            self._note(Kind.NORM, [product])
        if self._found:
            self._install(module, flow)

    def _is_free(self, product: Value) -> bool:
        return self.done[product.thing].isdisjoint((Kind.JOIN, *_STEPS))

    def _note(self, kind: Kind, products: list[Value]) -> None:
        if kind is not Kind.NORM:
            self._found.append((kind, products))
        for product in products:
            self.done[product.thing].add(kind)
            product.thing.is_fused = True

    def _join(self, module: nn.Module, products: list[Value]) -> bool:
        storages = [product.thing.weight._storage for product in products]
        if any(self._holders[s] > 1 or type(s) is Part or s.memory.is_meta for s in storages):
            self.reasons |= {p.thing: "a weight to join is tied or on meta" for p in products}
            return False
        try:
            join(storages, module)
        except ValueError:
            self.reasons |= {p.thing: "the weights of its X cannot be joined" for p in products}
            return False
        self._note(Kind.JOIN, products)
        return True

    def _move_steps(self, module: nn.Module, flow: Flow, products: list[Value]) -> None:
        for gate in products:
            up = sites.up_of(flow, gate)
            if up not in products or not up or up.thing.out_features != gate.thing.out_features:
                continue
            if self._is_free(gate) and self._is_free(up) and self._join(module, [gate, up]):
                self._note(Kind.GATE, [gate, up])
        for product in products:
            for kind, is_found in _STEPS.items():
                if self._is_free(product) and is_found(flow, product):
                    self._note(kind, [product])

    def _share(self, module: nn.Module, run: list[Value]) -> None:
        alike = defaultdict(list)
        for product in filter(self._is_free, run):
            fmt = product.thing.weight._format
            alike[fmt.resized(1, fmt.k).key].append(product)
        for group in alike.values():
            if len(group) > 1:
                self._join(module, group)
        layers = frozenset(product.thing for product in run)
        weights = {getattr(layer.weight._storage, "joint", layer) for layer in layers}
        if len(weights) > 1 and layers not in self._sharing:
            self._sharing.add(layers)
            self._note(Kind.CODES, run)

    def _install(self, module: nn.Module, flow: Flow) -> None:
        places: dict[Any, int] = {path: place for place, path in enumerate(flow.followed)}
        followed = list(flow.followed.items())[1:]
        expected = tuple(expect(places[path[:-1]], path[-1], thing) for path, thing in followed)
        found = tuple(Site(kind, tuple(places[p.path] for p in run)) for kind, run in self._found)
        wrap(module, fused_forward(type(module).forward, expected, found))


def uninstall(module: Any) -> None:
    unwrap(module)
    if isinstance(module, Linear):
        vars(module).pop("is_fused", None)
        vars(module).pop("follows_norm", None)
    if is_quantized(module):
        module.weight._storage.separate()
