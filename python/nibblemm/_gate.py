"""The activation function and the gate that may follow a product."""

from nibblemm import _native
from nibblemm._format import Format

ACTIVATIONS = {
    name: _native.FEATURES[name] for name in ("relu", "relu2", "silu", "gelu", "gelu_tanh")
}
"""The flag of each."""
GATED = _native.FEATURES["gated"]
GATE_FLAGS = sum(ACTIVATIONS.values()) | GATED


def activation_flag(activation: str) -> int:
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        names = ", ".join(ACTIVATIONS)
        raise ValueError(f"activation is {activation!r}; it must be one of {names}")
    return ACTIVATIONS[activation]


def gate_flags(activation: str | None, gated: bool) -> int:
    return (0 if activation is None else activation_flag(activation)) | (GATED if gated else 0)


def output_cols(fmt: Format, flags: int) -> int:
    if not flags & GATED:
        return fmt.n
    if fmt.n % 2:
        raise ValueError(f"gated: N is {fmt.n}; it must be even")
    return fmt.n // 2
