"""vLLM's whole layer on Marlin's kernels, which are its default before Hopper."""

import functools

from mixture import with_vllm

contenders = functools.partial(with_vllm.contenders, backend="marlin")
