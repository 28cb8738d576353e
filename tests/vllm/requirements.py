"""Prints what the tests need: vLLM's requirements, less the large ones that they do not use."""

from importlib.metadata import requires

UNUSED = ("torchaudio", "torchcodec", "pynvvideocodec", "flashinfer", "tilelang", "nvidia-", "nvtx")
UNUSED += ("fastsafetensors", "instanttensor", "quack", "tokenspeed", "humming")

for line in [*requires("vllm"), "peft", "pytest"]:
    if "extra ==" not in line and not line.lower().startswith(UNUSED):
        print(line)
