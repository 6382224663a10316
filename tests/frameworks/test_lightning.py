"""Lightning and Fabric against themselves in one process, with the same global batch."""

import pytest

from tests.frameworks.compare import assert_same
from tests.frameworks.conftest import MESHES


def test_fit_validate_and_checkpoints(run, alone, mesh, tmp_path):
    assert_same(run("lightning.fit", mesh, tmp_path), alone("lightning.fit"))


@pytest.mark.parametrize("build", ["hook", "empty", "sharded"])
def test_configure_model(run, alone, tmp_path, build):
    assert_same(run("lightning.fit", MESHES["dp-tp"], tmp_path, build), alone("lightning.fit"))


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_precision(run, alone, mesh, tmp_path, precision):
    expected = alone("lightning.fit", "constructor", precision)["seen"]
    assert expected[0][0] == "torch.bfloat16"
    results = run("lightning.fit", mesh, tmp_path, "constructor", precision)
    assert_same([result["seen"] for result in results], expected, 2e-2)


def test_resuming_on_another_mesh(run, alone, tmp_path):
    run("lightning.fit", MESHES["tp"], tmp_path)
    results = run("lightning.fit", MESHES["dp-tp"], tmp_path, "empty", checkpoint=tmp_path / "epoch=1-step=2.ckpt")
    assert len(results[0]["seen"]) == 2
    assert_same([result["weights"] for result in results], alone("lightning.fit")["weights"])


def test_fabric(run, alone, mesh, tmp_path):
    expected = alone("lightning.fabric")
    assert_same(run("lightning.fabric", mesh, tmp_path), expected)
    other = MESHES["tp" if "dp" in mesh else "dp"]
    resumed = run("lightning.fabric", other, tmp_path, checkpoint=tmp_path / "state.ckpt")
    assert_same(resumed, expected | {"log": expected["log"][1:]})


def test_fabric_with_mixed_precision(run, alone, tmp_path):
    results = run("lightning.fabric", MESHES["dp-tp"], tmp_path, "bf16-mixed")
    assert_same([result["log"] for result in results], alone("lightning.fabric", "bf16-mixed")["log"], 2e-2)


def test_what_cannot_be_honoured_is_refused(run):
    run("lightning.refusals", MESHES["dp"])
