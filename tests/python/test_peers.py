"""bench/peers.py and bench/experts.py, at sizes that take no time."""

import csv
import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from oracle import run_python

SCRIPT = Path(__file__).parents[2] / "bench/peers.py"
SVG = "{http://www.w3.org/2000/svg}"

# Stands in for bitsandbytes, and goes wrong in another way at each M.
BROKEN_PEER = """
import os, types
functional = types.SimpleNamespace(QuantState=types.SimpleNamespace)
def matmul_4bit(x, packed, state):
    if len(x) == 2:
        raise RuntimeError("no kernel")
    if len(x) == 3:
        os._exit(7)
    return x.new_zeros(len(x), state.shape[0])
"""
WRONG_AT_ONE_TOKEN = """
import torch
right = torch._grouped_mm
torch._grouped_mm = lambda x, w, offs: right(x, w, offs) * (len(x) > 2)
"""


def finding(folder):
    """The options of a process that finds the packages in `folder`."""
    path = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])
    return {"cwd": folder, "env": os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}}


def test_every_scheme_is_checked_and_timed_beside_a_broken_peer(tmp_path):
    (tmp_path / "bitsandbytes.py").write_text(BROKEN_PEER)
    (tmp_path / "bitsandbytes-1.dist-info").mkdir()
    (tmp_path / "bitsandbytes-1.dist-info/METADATA").write_text("Name: bitsandbytes\nVersion: 1\n")
    run_python(
        SCRIPT,
        "--device=cpu",
        *[f"--shape={m}x64x256" for m in (1, 2, 3)],
        *["--libraries", "bitsandbytes", "nibblemm", "torch"],
        **finding(tmp_path),
    )
    rows = list(csv.DictReader((tmp_path / "peers.csv").read_text().splitlines()))

    def statuses(library, scheme=None):
        return [
            r["status"] for r in rows if r["library"] == library and scheme in (None, r["scheme"])
        ]

    assert statuses("bitsandbytes", "nf4-g128") == [
        "wrong",
        "failed: RuntimeError: no kernel",
        "failed: the process ended with status 7",
    ]
    assert statuses("nibblemm") == ["ok"] * 11 * 3
    for scheme in "bf16", "w8a8", "w4a16-g128":
        assert statuses("torch", scheme) == ["ok"] * 3
    for scheme in "fp8", "fp8-b128", "w8a8-s24", "fp8-s24":
        assert statuses("torch", scheme) == ["unsupported: needs a GPU"] * 3
    assert "nf4-g128" in (tmp_path / "peers.svg").read_text()


def test_a_peer_inside_vllm_is_found_and_only_the_chosen_cases_run(tmp_path):
    (tmp_path / "vllm/third_party").mkdir(parents=True)
    (tmp_path / "vllm/__init__.py").write_text("raise ImportError")
    (tmp_path / "vllm/third_party/deep_gemm.py").write_text("__version__ = '2.9'")
    chosen = "--schemes", "fp8-b128", "--libraries", "nibblemm", "deep_gemm"
    run_python(SCRIPT, "--device=cpu", "--shape=3x200x384", *chosen, **finding(tmp_path))
    rows = list(csv.DictReader((tmp_path / "peers.csv").read_text().splitlines()))
    assert [(row["library"], row["scheme"], row["status"]) for row in rows] == [
        ("torch", "bf16", "ok"),
        ("nibblemm", "fp8-b128", "ok"),
        ("deep_gemm", "fp8-b128", "unsupported: needs a GPU"),
    ]
    assert rows[-1]["version"] == "2.9"


def test_experts_leave_blank_cells_for_peers_that_fail_or_are_wrong(tmp_path):
    (tmp_path / "humming.py").write_text("raise RuntimeError('no compiler')")
    (tmp_path / "sitecustomize.py").write_text(WRONG_AT_ONE_TOKEN)
    chosen = "--libraries humming torch nibblemm --models tiny --routings skewed --tokens 1 70"
    command = [sys.executable, SCRIPT.with_name("experts.py"), "--device=cpu", *chosen.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True, **finding(tmp_path))
    _, _, names, *lines = done.stdout.splitlines()
    assert names.split()[3:] == ["nibblemm", "torch", "humming", "nibblemm"]
    ends = [name.end() for name in re.finditer(r"\S+", names)][3:]
    assert [[line[end - 1].isdigit() for end in ends] for line in lines] == [
        [True, False, False, True],
        [True, True, False, True],
    ]
    assert "RuntimeError: no compiler" in done.stderr
    assert "Y is off by" in done.stderr


def test_an_earlier_run_gives_geometric_means_of_its_right_results(tmp_path):
    lines = ["library,version,scheme,shapes,M,N,K,device,us,error,status"]
    shapes = ["llm,1,8,8", "llm,1,16,8", "llm,16,8,8", "diffusion,1,8,8"]
    for library, scheme, times in [
        ("torch", "bf16", [8, 16, 8, 8]),
        ("nibblemm", "w8a8", [4, 2, 4, 16]),
        ("torch", "w8a8", [8, 4, 8, 8]),
        ("humming", "w8a8", [2, 0.5, 16, 4]),
    ]:
        for shape, us in zip(shapes, times, strict=True):
            lines.append(f"{library},1,{scheme},{shape},A&B,{us},0,{'wrong' if us < 1 else 'ok'}")
    (tmp_path / "run.csv").write_text("\n".join(lines))
    output = run_python(SCRIPT, "--read", tmp_path / "run.csv")
    table = [[cell.strip() for cell in line.split("|")[2:-1]] for line in output.splitlines()]
    assert [line for line in table if line and line[0] != "---"] == [
        ["library", "M=1", "M=16", "diffusion"],
        ["nibblemm", "4.00", "2.00", "0.50"],
        ["torch", "2.00", "1.00", "1.00"],
        ["humming", "4.00 (1)", "0.50", "2.00"],
        ["best peer", "4.00", "1.00", "2.00"],
    ]
    picture = ElementTree.parse(tmp_path / "run.svg")
    heights = {}
    for name in ("nibblemm", "torch", "humming"):
        dots = picture.findall(f".//*[@id='w8a8.{name}']//{SVG}use")
        heights[name] = [float(dot.get("y")) for dot in dots]
    two, one = heights["torch"]
    speedups = [[round(1 + (one - y) / (one - two), 2) for y in ys] for ys in heights.values()]
    assert speedups == [[4, 2], [2, 1], [0.5]]
    assert any("on A&B," in text.text for text in picture.iter(f"{SVG}text"))
