"""A few blocks of stock transformers and diffusers models: in bf16, quantized, and then fused.

The weights are random. Each block is compiled, and a step is one CUDA graph. `eager` is the same
step with neither. The difference is that of the fused model's output from the unfused one's. The
last columns count the compiled step's kernels, and say where its time goes. Times are in µs.

A scheme such as w4a16-g128+int8 adds quantize_inputs. A CPU's profile misses eager products.
"""

import gc
import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from timing import make_parser, microseconds, microseconds_on_host, start_on, wait_for
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

from nibblemm.torch import fuse, overlap_launches, quantize_inputs, quantize_model

KINDS = {
    "attention": r"^(?!triton).*(flash|fmha|sdpa|attention)",
    "passes": r"^(rows|held_|nibblemm::quantize)",
    "products": r"^(product|reduce_split_k|gate|nibblemm::|aten::(add)?mm)"
    r"|^(?!triton).*(gem[mv]|nvjet|cutlass|cublas|splitK)",
    "other": "",
}
"""By the name of a GPU's kernel, or of an op on the CPU. The first match counts."""


class Case(NamedTuple):
    model: nn.Module
    blocks: list[nn.Module]
    step: Callable[[], Tensor]


def language_model(kind: str, sizes: dict[str, int], tokens: int, tiny: bool) -> Case:
    """The blocks alone, since transformers builds another mask while a graph is captured."""
    from transformers import AutoConfig, AutoModel

    if tiny:
        sizes = {
            name: min(size, 128 if name.endswith("size") else 2) for name, size in sizes.items()
        }
        sizes, tokens = sizes | {"head_dim": 64}, min(tokens, 128)
    config = AutoConfig.for_model(kind, num_hidden_layers=1 if tiny else 4, vocab_size=8, **sizes)
    model = AutoModel.from_config(config, dtype=torch.bfloat16)
    x = torch.randn(1, tokens, config.hidden_size)
    angles = model.rotary_emb(x, torch.arange(tokens)[None])

    def step() -> Tensor:
        y = x
        for block in model.layers:
            y = block(y, position_embeddings=angles)
        return y

    return Case(model, list(model.layers), step)


def flux(tiny: bool) -> Case:
    from diffusers import FluxTransformer2DModel

    sizes: dict[str, Any] = {"num_layers": 2, "num_single_layers": 4}
    image, text = (16, 8) if tiny else (4096, 512)
    if tiny:
        sizes = dict.fromkeys([*sizes, "num_attention_heads"], 1) | {"joint_attention_dim": 64}
    model = FluxTransformer2DModel(**sizes)
    inputs = {
        "hidden_states": torch.randn(1, image, model.config.in_channels),
        "encoder_hidden_states": torch.randn(1, text, model.config.joint_attention_dim),
        "pooled_projections": torch.randn(1, model.config.pooled_projection_dim),
        "timestep": torch.ones(1),
        "img_ids": torch.zeros(image, 3),
        "txt_ids": torch.zeros(text, 3),
    }
    blocks = [*model.transformer_blocks, *model.single_transformer_blocks]
    return Case(model, blocks, lambda: model(**inputs, return_dict=False)[0])


LLAMA_3_8B = {"hidden_size": 4096, "intermediate_size": 14336}
LLAMA_3_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8}
QWEN3_30B = {"hidden_size": 2048, "moe_intermediate_size": 768, "head_dim": 128}
QWEN3_30B |= {"num_attention_heads": 32, "num_key_value_heads": 4}
QWEN3_30B |= {"num_experts": 128, "num_experts_per_tok": 8}
llama = partial(language_model, "llama", LLAMA_3_8B)
MODELS: dict[str, tuple[Callable[[bool], Case], str]] = {
    "llama-prefill": (
        partial(llama, 4096),
        "w4a8 w4a8-h64 w8a8-h64 w4a8-g128 fp8-b128 w4a16-g128+int8",
    ),
    "llama-1": (partial(llama, 1), "w4a16-g128 w4a8"),
    "llama-64": (partial(llama, 64), "w4a16-g128 w4a8"),
    "flux": (flux, "w4a8 w8a8-h64 fp8"),
    "qwen-moe-16": (partial(language_model, "qwen3_moe", QWEN3_30B, 16), "w4a16-g128"),
}
"""What builds each, and its schemes."""


def where_time_goes(step: Callable[[], Tensor], device: torch.device) -> list[float]:
    """The number of kernels, and the time of each of KINDS."""
    on_gpu = device.type == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as trace:
        step()
        wait_for(device)
    events = [
        event for event in trace.events() or () if event.device_type.name == device.type.upper()
    ]
    spent: dict[str, float] = Counter()  # type: ignore[assignment]
    for event in events:
        kind = next(kind for kind, pattern in KINDS.items() if re.search(pattern, event.name))
        spent[kind] += event.device_time if on_gpu else event.self_cpu_time_total
    return [len(events), *(spent[kind] for kind in KINDS)]


def measure(case: Case, device: torch.device, backend: str) -> tuple[Tensor, list[float]]:
    """The compiled step's output and time, the eager time, and where the former goes."""
    with torch.compiler.set_stance("force_eager"):
        case.step()
        eager = microseconds_on_host(case.step, device)
    torch.compiler.reset()
    for block in case.blocks if backend != "none" else ():
        block.compile(dynamic=False, backend=backend)
    output = case.step().float()
    return output, [microseconds(case.step, device, 15), eager, *where_time_goes(case.step, device)]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--schemes", nargs="+", help="in place of each model's own")
    parser.add_argument("--overlap", action="store_true", help="overlap the launches")
    parser.add_argument("--backend", default="inductor", help='of torch.compile, or "none"')
    parser.add_argument("--tiny", action="store_true", help="small models, to try the script")
    args = parser.parse_args()
    start_on(args.device)
    torch.set_default_dtype(torch.bfloat16)
    titles = "".join(f"{title:>10}" for title in ("µs", "eager", "kernels", *KINDS))
    print(f"{'model':<15}{'scheme':<17}{'fused':>5}{'speed-up':>10}{'difference':>12}{titles}")
    for name in args.models:
        build, schemes = MODELS[name]
        dense_time = None
        for scheme in ["bf16", *(args.schemes or schemes.split())]:
            torch.manual_seed(0)
            with args.device:
                case = build(args.tiny)
            if scheme != "bf16":
                weights, _, inputs = scheme.partition("+")
                quantize_model(case.model, weights)
                quantize_inputs(case.model, inputs or None)
            overlap_launches(case.model.eval(), args.overlap)
            outputs = []
            for is_fused in ("no",) if scheme == "bf16" else ("no", "yes"):
                if is_fused == "yes":
                    fuse(case.model)
                output, figures = measure(case, args.device, args.backend)
                outputs.append(output)
                dense_time = dense_time or figures[0]
                difference = (output - outputs[0]).norm() / outputs[0].norm()
                print(
                    f"{name:<15}{scheme:<17}{is_fused:>5}{dense_time / figures[0]:>10.2f}"
                    f"{difference:>12.2%}{''.join(f'{figure:>10.0f}' for figure in figures)}",
                    flush=True,
                )
            del case
            gc.collect()  # a compiled or fused block refers to itself


if __name__ == "__main__":
    main()
