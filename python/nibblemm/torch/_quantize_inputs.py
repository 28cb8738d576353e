"""`quantize_x` for a whole model."""

from torch import nn

from nibblemm._linear import product_flags
from nibblemm._quantize_x import MIN_ROWS, quantize_x_flags, refusal_of
from nibblemm.torch._experts import Experts
from nibblemm.torch._linear import Linear
from nibblemm.torch._parameter import format_of


def quantize_inputs(
    model: nn.Module,
    quantize_x: str | None = "int8",
    min_rows: int = MIN_ROWS,
    *,
    fast_accumulation: bool = False,
) -> list[str]:
    """Makes quantized layers run as with `nibblemm.linear`'s `quantize_x`, in calls with at least
    `min_rows` rows. For experts, that is the mean number of rows of one. None turns it off.
    `fast_accumulation` is that of `nibblemm.linear`, and acts on "fp8".

    Returns the names of the layers that take it. The others stay as they are, and if none can take
    it, that is an error. No weight changes, and no file holds the setting.
    """
    flags = quantize_x_flags(quantize_x, min_rows)
    if quantize_x == "fp8":
        flags |= product_flags(fast_accumulation, False, False)
    served, refusals = {}, []
    for name, module in model.named_modules():
        if isinstance(module, Linear | Experts):
            formats = [format_of(module._parameters.get(own)) for own in module._weight_names]
            own_refusals = [why for fmt in formats if fmt and (why := refusal_of(fmt, flags))]
            refusals += own_refusals
            if not flags or (all(formats) and not own_refusals):
                served[name] = module
    if flags and not served:
        raise ValueError(refusals[0] if refusals else "model has no quantized layer")
    for module in served.values():
        module.input_flags = flags
    return list(served)
