"""Which tensors of a GGUF file make each one of a transformers model, and how.

The names come from transformers' conversions where it has them, and else from the table in the
`gguf` package by which llama.cpp's converter chose them.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from nibblemm._files import blaming
from nibblemm.checkpoints._gguf_file import Contents
from nibblemm.torch._dense import holder_of, layout_of
from nibblemm.torch._gguf_config import ARCHITECTURES, architecture_of
from nibblemm.torch._gguf_rope import FACTORS
from nibblemm.torch._gguf_rows import Tracing
from nibblemm.torch._saved_names import SavedNames
from nibblemm.torch._slots import TransformersSlots

_STACK = re.compile(r"\.(?P<block>\d+)\.mlp\.experts\.(?P<part>gate_up|down)_proj(?P<bias>_bias)?$")
_HEAD = "output."


def _sources(key: str, table: Any, file: Contents) -> list[str]:
    """The file's names for the parts of one of the model's tensors."""
    if found := _STACK.search(key):
        member = "bias" if found["bias"] else "weight"
        name = f"blk.{found['block']}.ffn_{{}}_exps.{member}".format
        is_whole = name(found["part"]) in file.tensors
        return [*map(name, [found["part"]] if is_whole else found["part"].split("_"))]
    suffixed = key if key.endswith((".weight", ".bias")) else f"{key}.weight"
    names = (table.get_name(prefix + suffixed, (".weight", ".bias")) for prefix in ("", "model."))
    return [*filter(None, names)][:1]


def _as_in_model(model: Any, architecture: str, key: str, name: str, values: Tensor) -> Tensor:
    """Undoes what llama.cpp's converter did to the values."""
    if architecture == "llama" and re.search(r"\.attn_[qk]\.", name):
        # It puts the two halves of each head's rows in turn, for rotary embeddings on pairs.
        if len(values) % (head := model.config.head_dim or 1):
            raise ValueError(f"it has {len(values)} rows, but a head has {head}")
        return values.unflatten(0, (-1, head // 2, 2)).transpose(1, 2).flatten(0, 2)
    if architecture.startswith("gemma") and name.endswith("norm.weight"):
        return values.float() - 1
    if key.endswith("shared_expert_gate.weight") and values.ndim == 1:
        return values[None]
    if key.endswith("_proj_bias"):
        return layout_of(*holder_of(model, key.removesuffix("_bias"))).interleaved(values, -1)
    return values


def _fill_by_table(slots: TransformersSlots, file: Contents, tracing: Tracing) -> Iterator[str]:
    """Yields the names that it has dealt with."""
    import gguf

    model, architecture = slots.model, architecture_of(file)
    code = next(code for code, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table = gguf.get_tensor_name_map(code, model.config.num_hidden_layers)
    for key in slots.state:
        if key in model.all_tied_weights_keys or not (names := _sources(key, table, file)):
            continue
        if missing := [name for name in names if name not in file.tensors]:
            raise ValueError(f"the tensor {missing[0]} is missing")
        with blaming(" and ".join(names)):
            parts = [tracing.stand_in(name) for name in names]
            if len({(part.dtype, part.shape) for part in parts}) > 1 or parts[-1].ndim < len(parts):
                raise ValueError("the model joins them, so they must be alike")
            whole = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
            tracing.put(slots, key, _as_in_model(model, architecture, key, names[0], whole))
        yield from names


def _converted(saved: SavedNames, parts: dict[str, Tensor]) -> tuple[Tensor, Any]:
    """One of the model's tensors, and the permutation that its steps leave to X, or None."""
    first = next(iter(parts))
    if not saved.is_converted(first):
        if len(parts) > 1:
            raise ValueError("they are the same tensor of the model")
        return parts[first], None
    ((_, made),) = saved.convert(parts, parts.__getitem__)
    if made.numel() != sum(part.numel() for part in parts.values()):  # a reordering would cut it
        raise ValueError("it has more rows than the metadata says")
    steps = saved.converter_of(first).operations
    return made, next((s.input_permutation for s in steps if hasattr(s, "input_permutation")), None)


def _fill_by_steps(slots: TransformersSlots, file: Contents, tracing: Tracing) -> Iterator[str]:
    from transformers.integrations.gguf import get_gguf_conversion_mapping

    steps = get_gguf_conversion_mapping(architecture_of(file), slots.model.config)
    saved, sources = SavedNames(slots.model, slots.state, steps), defaultdict(list)
    for name in file.tensors:
        sources[saved.key_of(name)].append(name)
    for key, names in sources.items():
        with blaming(" and ".join(names)):
            if key not in slots.state:
                yield from names if slots.is_ignored(key) else ()
                continue
            tracing.put(slots, key, *_converted(saved, {n: tracing.stand_in(n) for n in names}))
        yield from names


def fill(slots: TransformersSlots, file: Contents) -> None:
    """A tensor that finds no place would have changed the results, unless it is another head's."""
    fill_by = _fill_by_table if architecture_of(file) in ARCHITECTURES else _fill_by_steps
    used = {*fill_by(slots, file, Tracing(file.tensors))}
    used.update(FACTORS if fill_by is _fill_by_table else ())
    for name in file.tensors:
        if name not in used:
            if not (slots.is_other_class and name.startswith(_HEAD)):
                raise ValueError(f"{name}: {type(slots.model).__name__} has no place for it")
            slots.unused.append(name)
