"""Each scheme's error on a language model's weights and activations, as a Markdown table.

The error is |got - exact| / |exact| in the Frobenius norm, averaged over linear layers. Each layer
gets the inputs that it has in the dense model. Importance is each column's mean square over the
first window of the text, and the errors are measured on the others.
"""

import statistics
from typing import Any

import language_model
import torch
from timing import make_parser, start_on

import nibblemm as nm

SCHEMES = [
    *("w8a16", "w8a8", "w8a8-h64", "fp8a16", "fp8", "fp8-b128"),
    *("w4a16", "w4a16-g128", "w4a16-g64", "w4a16-g32", "w4a16-g64-zp", "w4a16-g64-h64"),
    *("nf4-g64", "lut4-g64", "lut4x2-g64", "w4a8", "w4a8-h64", "w4a8-g64", "w4a4", "w4a4-h64"),
    *("w3a16-g64", "w3a16-g64-zp", "nf3-g64", "lut3-g64", "lut3x2-g64"),
    *("w2a16-g64", "w2a16-g64-zp", "nf2-g64", "lut2-g64", "lut2x2-g64"),
]


def layer_inputs(model: Any, ids: torch.Tensor, every: int) -> list[tuple[torch.Tensor, ...]]:
    """The weight and the input of each linear layer, in every so many blocks."""
    found: list[tuple[torch.Tensor, ...]] = []
    for block in model.base_model.layers[::every]:
        for module in block.modules():
            if isinstance(module, torch.nn.Linear):
                module.register_forward_pre_hook(lambda m, x: found.append((m.weight, x[0])))
    model.base_model(ids)
    return found


def errors(scheme: str, dense: torch.Tensor, inputs: torch.Tensor) -> list[float]:
    def error(got: torch.Tensor, wanted: torch.Tensor) -> float:
        return float((got - wanted).norm() / wanted.norm())

    stored = dense.bfloat16()  # gives group scales their usual 16 bits
    table = nm.fit_table(stored, scheme) if scheme.startswith("lut") else None
    importance, x = inputs[0].square().mean(0), inputs[1:]
    options: list[dict[str, Any]] = [
        {},
        {"search": True},
        {"search": True, "importance": importance},
    ]
    weights = [nm.quantize(stored, scheme, table, **option) for option in options]
    exact = x @ dense.T
    return [
        error(weights[0].dequantize(), dense),
        *(error(nm.linear(x, w), exact) for w in weights),
    ]


def main() -> None:
    parser = make_parser(__doc__)
    language_model.add_options(parser, tokens=1024)
    parser.add_argument("--schemes", nargs="+", default=SCHEMES)
    parser.add_argument("--every", type=int, default=10, help="measure every so many blocks")
    args = parser.parse_args()
    start_on(args.device)
    layers = layer_inputs(*language_model.load(args), args.every)
    print(f"{args.model}, {len(layers)} layers\n")
    print("| scheme | W | Y | Y, `search` | Y, `search` and `importance` |")
    print("| --- | --: | --: | --: | --: |")
    for scheme in args.schemes:
        columns = zip(*(errors(scheme, *layer) for layer in layers), strict=True)
        cells = " | ".join(f"{statistics.mean(column):.1%}" for column in columns)
        print(f"| `{scheme}` | {cells} |", flush=True)


if __name__ == "__main__":
    main()
