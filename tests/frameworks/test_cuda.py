"""Each framework on GPUs, where it takes NCCL for its own messages, and float16 brings a gradient scaler."""

import pytest

from tests.frameworks.compare import assert_same
from tests.frameworks.conftest import MESHES

pytestmark = pytest.mark.cuda


def test_trainer(run, alone, tmp_path):
    expected = alone("trainer.resumable", None, True)["log"]
    results = run("trainer.resumable", MESHES["dp"], tmp_path, None, True)
    results += run("trainer.resumable", MESHES["tp"], tmp_path / "resumed", tmp_path / "checkpoint-4", True)
    assert_same([result["log"] for result in results], expected, 2e-2)


def test_accelerate(run, alone, tmp_path):
    assert_same(run("accelerate.loop", MESHES["dp"], tmp_path), alone("accelerate.loop"))


def test_lightning(run, alone, tmp_path):
    assert_same(run("lightning.fit", MESHES["dp"], tmp_path), alone("lightning.fit"))


def test_fabric(run, alone, tmp_path):
    assert_same(run("lightning.fabric", MESHES["tp"], tmp_path), alone("lightning.fabric"))
