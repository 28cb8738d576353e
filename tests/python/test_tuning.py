"""nm.tune and nm.tuning. Each test has a layer of its own size, since winners are remembered."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import nibblemm as nm
from nibblemm import _tuning
from nibblemm.torch import Linear, quantize_model


def winners(n, k):
    """The cache's entries for one layer, by their bucket of M, with their files' identities."""
    found = {}
    for path in Path(os.environ["NIBBLEMM_CACHE_DIR"], "winners").glob("?" * 16):
        key, value = path.read_bytes()[:-8].decode().split("\0")
        m, *layer = key.split("\n")[1].split()[1].rstrip(",").split("x")
        if layer == [str(n), str(k)]:
            found[int(m)] = (value.split()[0], path.stat().st_ino)
    return found


def size_on(device, n):
    return n + 8 * (device.type == "cuda")


def test_the_winner_is_returned_used_and_kept(device):
    n = size_on(device, 192)
    w = nm.quantize(torch.randn(n, 1024, device=device), "nf4-g64")
    x = torch.randn(3, 1024, device=device, dtype=torch.float16)
    nm.linear(x, w)
    name = nm.tune(w, 3, x.dtype)
    assert name in nm.configs(w, 3, x.dtype)
    kept = winners(n, 1024)
    assert kept[4][0] == name
    assert torch.equal(nm.linear(x, w), nm.linear(x, w, config=name))
    assert nm.tune(w, 4, x.dtype) == name
    assert winners(n, 1024) == kept


def test_tuning_measures_each_bucket_once_and_leaves_the_caller_alone(device):
    n = size_on(device, 208)
    w = nm.quantize(torch.randn(n, 256, device=device), "w8a8")
    x = torch.randn(16, 256, device=device)
    before, expected, state = x.clone(), nm.linear(x, w), torch.get_rng_state()
    with nm.tuning():
        assert torch.equal(nm.linear(x, w), expected)
        kept = winners(n, 256)
        assert torch.equal(nm.linear(x[:9], w), expected[:9])
    nm.linear(x[:2], w)
    assert list(kept) == [16]
    assert winners(n, 256) == kept
    assert torch.equal(x, before)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_block_covers_other_threads_and_ends_with_an_exception():
    w = nm.quantize(np.ones((224, 128), np.float32), "w4a8")
    with pytest.raises(KeyError), nm.tuning():
        with nm.tuning(exhaustive=True):
            pass
        thread = threading.Thread(target=nm.linear, args=(np.ones((1, 128), np.float32), w))
        thread.start()
        thread.join()
        raise KeyError
    nm.linear(np.ones((2, 128), np.float32), w)
    assert list(winners(224, 128)) == [1]


def small_model(n, device):
    model = torch.nn.Sequential(torch.nn.Linear(128, n), torch.nn.ReLU()).to(device)
    quantize_model(model, "w8a8")
    assert isinstance(model[0], Linear)
    return model


@pytest.mark.parametrize("has_graphs", [False, True])
@torch.no_grad()
def test_a_compiled_model_is_tuned(has_graphs, monkeypatch):
    monkeypatch.setattr(_tuning, "_has_recorded_graphs", lambda: has_graphs)
    n, runs = 240 + has_graphs, []

    def backend(graph, _):
        runs.append("compiled")
        return lambda *inputs: (runs.append("ran"), graph(*inputs))[1]

    torch.compiler.reset()
    model = torch.compile(small_model(n, "cpu"), backend=backend, fullgraph=True)
    x = torch.randn(5, 128)
    expected = model(x)
    with nm.tuning():
        assert torch.equal(model(x), expected)
    assert list(winners(n, 128)) == [8]
    assert torch.equal(model(x), expected)
    assert runs == ["compiled", "ran", "compiled" if has_graphs else "ran", "ran"]


@torch.no_grad()
def test_a_model_that_replays_graphs_is_tuned(gpu):
    torch.compiler.reset()
    model = torch.compile(small_model(256, gpu), mode="reduce-overhead")
    x = torch.randn(5, 128, device=gpu)
    expected = [model(x).clone() for _ in range(3)][-1]
    with nm.tuning():
        model(x)
    assert list(winners(256, 128)) == [8]
    assert all(torch.equal(model(x), expected) for _ in range(3))


def test_a_capture_uses_the_tree(gpu):
    w = nm.quantize(torch.randn(272, 256, device=gpu), "w8a8")
    x = torch.randn(5, 256, device=gpu)
    graph = torch.cuda.CUDAGraph()
    with nm.tuning():
        with torch.cuda.graph(graph):
            y = nm.linear(x, w)
            with pytest.raises(ValueError, match="captured"):
                nm.tune(w, 5)
        assert not winners(272, 256)
        expected = nm.linear(x, w)
    assert list(winners(272, 256)) == [8]
    graph.replay()
    assert torch.equal(y, expected)


def test_the_environment_turns_tuning_on():
    program = (
        "import numpy as np, nibblemm as nm; ones = np.ones((288, 128), np.float32); "
        "nm.linear(ones[:2], nm.quantize(ones, 'w4a8'))"
    )
    subprocess.run(
        [sys.executable, "-c", program], env={**os.environ, "NIBBLEMM_TUNE": "1"}, check=True
    )
    assert list(winners(288, 128)) == [2]


def test_bad_arguments_are_refused():
    w = nm.quantize(np.ones((8, 128), np.float32), "nf4")
    with pytest.raises(ValueError, match="m is 0"):
        nm.tune(w, 0)
    with pytest.raises(ValueError, match="x: "):
        nm.tune(w, 1, "int8")
    with pytest.raises(TypeError, match="w "):
        nm.tune(np.ones((8, 128)), 1)
    with pytest.raises(ValueError, match="seconds is -1"), nm.tuning(seconds=-1):
        pass
