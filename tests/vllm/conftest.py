"""These tests run the real vLLM: on a GPU if there is one, and else on the CPU."""

import gc
import logging
import os
from pathlib import Path

import pytest
import torch

# Without these, vLLM reports its use and probes an outside address.
os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
os.environ |= {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), os.getenv("PYTHONPATH", "")]),
}
if not torch.cuda.is_available():
    os.environ |= {
        "VLLM_TARGET_DEVICE": "cpu",
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",  # being empty, it keeps vLLM's Triton enabled
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    }


@pytest.fixture(scope="session", autouse=True)
def caches(tmp_path_factory):
    """Keeps compiled code out of the user's caches."""
    folder = tmp_path_factory.getbasetemp()
    os.environ.setdefault("NIBBLEMM_CACHE_DIR", str(folder / "kernels"))
    os.environ.setdefault("VLLM_CACHE_ROOT", str(folder / "vllm"))


@pytest.fixture(scope="session", autouse=True)
def imported(caches):
    """Each engine collects garbage many times, and walking all the modules would take seconds."""
    import vllm.model_executor.models.transformers
    import vllm.v1.engine.llm_engine  # noqa: F401

    gc.freeze()
    gc.freeze = gc.unfreeze = lambda: None


@pytest.fixture(scope="session")
def smol():
    """Its folder. SMOL_LM2 may name one, for a machine with no network."""
    from huggingface_hub import snapshot_download

    files = ["*.json", "model.safetensors"]
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return os.getenv("SMOL_LM2") or snapshot_download(name, allow_patterns=files)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def batch_invariant(monkeypatch):
    """vLLM would leave its own ops in place of torch's, and a CPU interprets them very slowly."""
    from vllm.model_executor.determinism import batch_invariant as mode

    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    yield
    mode._batch_invariant_LIB._destroy()
    mode._batch_invariant_MODE = False


@pytest.fixture
def log():
    """A list of the plug-in's lines. The first engine of a process would remove a handler."""

    def keep(record):
        lines.append(record.getMessage())
        return True

    lines, logger = [], logging.getLogger("vllm.plugins.nibblemm")
    logger.addFilter(keep)
    yield lines
    logger.removeFilter(keep)
