"""The example and the benchmarks, at sizes that take no time."""

import re
from pathlib import Path

import pytest
import torch
from oracle import run_python
from safetensors.torch import save_file

ROOT = Path(__file__).parents[2]


def test_the_example_reports_each_linear_layer(tmp_path):
    shapes = {"h.0.mlp.c_fc.weight": (96, 40), "proj.weight": (24, 64), "wte.weight": (50, 96)}
    path = tmp_path / "model.safetensors"
    save_file({name: torch.randn(shape) for name, shape in shapes.items()}, path)
    script = ROOT / "examples/quantize_layers.py"
    lines = run_python(script, path, "--device=cpu", "--schemes", "w8a8", "w4a4-h64").splitlines()
    assert [line for line in lines if not line.startswith(" ")] == [
        "h.0.mlp.c_fc.weight: N=40, K=96, M=1, cpu",
        "proj.weight: N=24, K=64, M=1, cpu",
    ]
    errors = [float(line.split()[4].rstrip("%")) for line in lines if "w8a8" in line]
    assert len(errors) == 2
    assert all(0 < error < 2 for error in errors)


def test_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    names = {}
    exec("".join(blocks), names)
    assert names["y"].shape == (8, 512)


def test_the_page_on_experts_runs():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/experts.md").read_text(), re.DOTALL)
    names = {}
    exec("".join(blocks[:2]), names)
    assert (names["y"].shape, names["h"].shape) == ((16, 512), (16, 256))


def test_the_page_on_calibration_runs():
    text = (ROOT / "docs/calibration.md").read_text()
    names = {}
    exec(re.findall(r"```python\n(.*?)```", text, re.DOTALL)[0], names)
    assert names["report"].errors.keys() == {"0", "2"}


def test_the_page_on_fusion_runs():
    names = {}
    exec(
        re.findall(r"```python\n(.*?)```", (ROOT / "docs/fusion.md").read_text(), re.DOTALL)[0],
        names,
    )
    assert names["report"].left == {}


def benchmark(script, *options):
    """The words of each row, after the first, under that one."""
    output = run_python(ROOT / "bench" / script, *options, "--device=cpu", "--schemes=w4a8")
    rows = {}
    for name, *words in map(str.split, output.splitlines()[2:]):
        rows.setdefault(name, []).append(words)
    return rows


def test_the_decoding_benchmark_runs_a_smaller_model():
    rows = benchmark("llama_decode.py", "--tiny", "--backend=eager")
    (dense,), (plain, overlapped) = rows["bf16"], rows["w4a8"]
    assert (len(plain), overlapped[4]) == (4, "overlapped")
    size, milliseconds, _, speedup = map(float, plain)
    assert 0.25 < size / float(dense[0]) < 0.7
    assert speedup == pytest.approx(float(dense[1]) / milliseconds, rel=0.05, abs=0.01)


def test_the_diffusion_benchmark_runs_a_smaller_model_that_agrees():
    rows = benchmark("sd3_step.py", "--tiny")
    (dense,), (quantized,) = rows["bf16"], rows["w4a8"]
    assert 0.25 < float(quantized[2]) / float(dense[2]) < 0.7
    assert dense[4] == "0.0%"
    assert 1 < float(quantized[4].rstrip("%")) < 30


def test_the_calibration_benchmark_scales_its_time_to_the_whole_model():
    rows = benchmark("calibration_time.py", "--tiny", "--blocks=2")
    ((warm_up, seconds, whole, _),) = rows["w4a8"]
    assert float(whole) == pytest.approx(float(warm_up) + 16 * float(seconds), abs=0.2)


def test_the_host_benchmark_compares_with_a_dense_layer_of_the_same_bias():
    rows = benchmark("host_time.py", "--width=32")
    assert [row[0] for row in rows["w4a8"]] == ["False", "True"]
    for (_, dense, _), (_, taken, ratio) in zip(rows["nn.Linear"], rows["w4a8"], strict=True):
        assert float(ratio) == pytest.approx(float(taken) / float(dense), rel=0.02, abs=0.01)


def test_the_benchmark_of_stock_models_compares_fused_with_unfused():
    rows = benchmark("models.py", "--tiny", "--backend=none", "--models", "llama-1", "flux")
    assert rows.keys() == {"llama-1", "flux"}
    for dense, plain, fused in rows.values():
        assert [row[:2] for row in (plain, fused)] == [["w4a8", "no"], ["w4a8", "yes"]]
        assert float(fused[2]) == pytest.approx(
            float(dense[4]) / float(fused[4]), rel=0.02, abs=0.01
        )
        assert 0 < float(fused[3].rstrip("%")) < 3
