"""The package as users get it: built from the tracked sources, and run away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from oracle import run_python

ROOT = Path(__file__).parents[2]
MAIN_JOB = """
import numpy as np, nibblemm as nm
w = nm.quantize(np.ones((3, 64), np.float32), "nf4-g32")
print(nm.linear(np.ones(64, np.float32), w).tolist(), nm.__file__)
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository whose one commit is the working tree."""
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "test"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.mark.parametrize("route", ["git", "wheel"])
def test_the_package_and_the_command_run_once_installed(repository, route, tmp_path):
    # pip keeps the wheel that it builds from a named commit, so the two routes share one build.
    options = ["--no-deps", "--cache-dir", repository.parent / "pip-cache"]
    commit = run("git", "rev-parse", "HEAD", cwd=repository).strip()
    source = f"git+{repository.as_uri()}@{commit}#egg=nibblemm"
    if route == "wheel":
        run_python("-m", "pip", "wheel", *options, "--wheel-dir", tmp_path, source)
        (source,) = tmp_path.glob("nibblemm-*-cp311-abi3-*.whl")
    target = tmp_path / "site"
    run_python("-m", "pip", "install", *options, "--target", target, source)
    away = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(target)}}
    output = run(sys.executable, "-c", MAIN_JOB, **away)
    assert output == f"[64.0, 64.0, 64.0] {target}/nibblemm/__init__.py\n"
    shape = ["--device", "cpu", "--scheme", "w4a8", "--shape", "2x64x128"]
    assert "w4a8" in run(target / "bin/nibblemm", "bench", *shape, **away)
