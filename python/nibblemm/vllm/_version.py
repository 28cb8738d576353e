"""vLLM's interfaces are internal, and change between its releases."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

TESTED = "0.36"

logger = logging.getLogger("vllm.plugins.nibblemm")  # vLLM prints the loggers under its own


def untested_version() -> str | None:
    from vllm import __version__

    return None if __version__.startswith(f"{TESTED}.") else __version__


@contextmanager
def fitting() -> Iterator[None]:
    """Blames an untested release for the errors that a changed interface raises."""
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        if not (version := untested_version()):
            raise
        raise RuntimeError(
            f"nibblemm was tested with vLLM {TESTED}, and does not fit vLLM {version}: {error}"
        ) from error
