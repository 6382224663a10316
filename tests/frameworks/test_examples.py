"""The examples, and the launchers that Lightning brings."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/frameworks/*.py")), ids=lambda path: path.stem)
def test_examples(run, example, name, tmp_path):
    run("common.script", {"dp": 2}, example, name, tmp_path)
    assert [*tmp_path.rglob("*.safetensors"), *tmp_path.rglob("*.ckpt")]


@pytest.mark.long
def test_lightning_starts_the_processes(tmp_path):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    script = ROOT / "tests/frameworks/launched.py"
    subprocess.run([sys.executable, script], cwd=tmp_path, env=environment, check=True, timeout=110)
