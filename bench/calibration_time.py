"""The time and the GPU memory that calibrating takes, for blocks of Llama-3-8B's shape.

The weights are random, and stay on the CPU but for one block. Times are scaled to 32 blocks. A
small model first loads the libraries and compiles the kernels, and that warm-up counts once.
"""

import time

import torch
from timing import make_parser, start_on, wait_for
from transformers import LlamaConfig, LlamaModel

from nibblemm.torch import quantize_model

SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
TINY = {"hidden_size": 128, "intermediate_size": 192, "num_key_value_heads": 8}


def calibrate(
    scheme: str, config: LlamaConfig, tokens: torch.Tensor, device: torch.device
) -> float:
    """Returns the seconds."""
    with device:  # a CPU is slow to draw the weights
        model = LlamaModel._from_config(config, dtype=torch.bfloat16).cpu()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    quantize_model(model, scheme, calibration=tokens.split(4), device=device)
    wait_for(device)
    return time.perf_counter() - start


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--schemes", nargs="+", default=["w4a16-g128", "w4a8-h64"])
    parser.add_argument("--blocks", type=int, default=3)
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--tiny", action="store_true", help="a small model, on short samples")
    args = parser.parse_args()
    start_on(args.device)
    config = LlamaConfig(num_hidden_layers=args.blocks, **TINY if args.tiny else SIZES)
    tokens = torch.randint(config.vocab_size, (args.samples, 8 if args.tiny else 2048))
    print("scheme        warm-up   seconds   for 32 blocks   peak GB")
    for scheme in args.schemes:
        small = LlamaConfig(num_hidden_layers=1, **TINY)
        warm_up = calibrate(scheme, small, tokens[:4, :128], args.device)
        seconds = calibrate(scheme, config, tokens, args.device)
        peak = torch.cuda.max_memory_allocated() / 1e9 if args.device.type == "cuda" else 0
        whole = warm_up + seconds * 32 / args.blocks
        print(f"{scheme:12} {warm_up:8.2f} {seconds:9.2f} {whole:15.1f} {peak:9.1f}", flush=True)


if __name__ == "__main__":
    main()
