"""The plug-in for vLLM. Nothing outside this package knows vLLM."""

from nibblemm.vllm._version import fitting, logger


def register() -> None:
    """Every process of vLLM's calls this, so it only adds a name to its quantization methods."""
    try:
        with fitting():
            import nibblemm.vllm._config  # noqa: F401
    except RuntimeError as misfit:
        logger.warning("%s", misfit)
