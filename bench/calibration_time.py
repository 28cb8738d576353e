"""The time and the GPU memory that calibrating takes, for blocks of Llama-3-8B's shape.

The weights are random, and stay on the CPU but for one block. Times are scaled to 32 blocks.
"""

import time

import torch
from timing import make_parser, start_on, wait_for
from transformers import LlamaConfig, LlamaModel

from nibblemm.torch import quantize_model

SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
TINY = {"hidden_size": 128, "intermediate_size": 192, "num_key_value_heads": 8}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--schemes", nargs="+", default=["w4a16-g128", "w4a8-h64"])
    parser.add_argument("--blocks", type=int, default=3)
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--tiny", action="store_true", help="a small model, on short samples")
    args = parser.parse_args()
    start_on(args.device)
    config = LlamaConfig(num_hidden_layers=args.blocks, **TINY if args.tiny else SIZES)
    samples = torch.randint(config.vocab_size, (args.samples, 8 if args.tiny else 2048)).split(4)
    print("scheme        seconds   for 32 blocks   peak GB")
    for scheme in args.schemes:
        model = LlamaModel._from_config(config, dtype=torch.bfloat16)
        start = time.perf_counter()
        quantize_model(model, scheme, calibration=samples, device=args.device)
        wait_for(args.device)
        seconds, peak = time.perf_counter() - start, 0.0
        if args.device.type == "cuda":
            peak = torch.cuda.max_memory_allocated() / 1e9
            torch.cuda.reset_peak_memory_stats()
        print(f"{scheme:12} {seconds:8.2f} {seconds * 32 / args.blocks:15.1f} {peak:9.1f}")


if __name__ == "__main__":
    main()
