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


@pytest.mark.parametrize(
    "arguments",
    [
        ["llama_decode.py", "--tiny", "--backend=eager"],
        ["sd3_step.py", "--tiny"],
        ["host_time.py", "--width=32"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_a_model_benchmark_gives_a_row_for_its_scheme(arguments):
    script, *options = arguments
    output = run_python(ROOT / "bench" / script, *options, "--device=cpu", "--schemes=w4a8")
    row = next(line for line in output.splitlines() if line.startswith("w4a8"))
    assert float(row.split()[2]) > 0
