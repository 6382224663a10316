"""Trainer and TRL against themselves in one process, with the same global batch."""

import pytest

from tests.frameworks.compare import assert_same
from tests.frameworks.conftest import MESHES


def test_training_evaluation_and_saving(run, alone, mesh, tmp_path):
    assert_same(run("trainer.everything", mesh, tmp_path), alone("trainer.everything"))


@pytest.mark.parametrize("case", ["smoothing-checkpointing", "bf16", "own-loss", "classifier"])
def test_losses(run, alone, mesh, tmp_path, case):
    expected = alone("trainer.variant", case)
    assert expected["dtypes"] == (["torch.bfloat16"] if case == "bf16" else [])
    assert_same(run("trainer.variant", mesh, tmp_path, case), expected, 2e-2 if case == "bf16" else 1e-4)


@pytest.mark.parametrize("case", ["module", "stream", "model-init", "sharded-already"])
def test_other_models_and_data(run, alone, tmp_path, case, name):
    assert_same(run("trainer.variant", MESHES["dp-tp"], tmp_path, case, name), alone("trainer.variant", case, name))


def test_predict_with_generate(run, alone, mesh, tmp_path):
    assert_same(run("trainer.translation", mesh, tmp_path), alone("trainer.translation"))


def test_resuming_on_each_other_mesh(run, tmp_path):
    """Each run goes on from the one before: first in the middle of an epoch, and from a checkpoint of Trainer alone."""
    expected = run("trainer.resumable", None, before := tmp_path / "alone")
    for (name, mesh), step in zip(MESHES.items(), (2, 4, 6)):
        assert_same(run("trainer.resumable", mesh, tmp_path / name, before / f"checkpoint-{step}"), expected)
        before = tmp_path / name


def test_what_cannot_be_honoured_is_refused(run, tmp_path):
    run("trainer.refusals", MESHES["dp"], tmp_path)


@pytest.mark.parametrize(
    ("method", "given"),
    [("sft", "name"), ("sft", "name lora"), ("dpo", "name"), ("dpo", "model lora"), ("grpo", "name")],
)
def test_trl(run, alone, mesh, tmp_path, name, method, given):
    assert_same(run("trl.train", mesh, tmp_path, name, method, given), alone("trl.train", name, method, given))


@pytest.mark.parametrize(
    ("method", "given"),
    [
        ("sft", "sharded"),
        ("sft", "sharded lora"),
        ("dpo", "model reference"),
        ("dpo", "name lora precomputed"),
        ("grpo", "model lora"),
    ],
)
def test_other_ways_to_give_trl_a_model(run, alone, tmp_path, name, method, given):
    results = run("trl.train", MESHES["dp-tp"], tmp_path, name, method, given)
    assert_same(results, alone("trl.train", name, method, given))


@pytest.mark.long
def test_qlora(run, alone, tmp_path, name):
    results = run("trl.train", MESHES["dp"], tmp_path, name, "sft", "name lora 4-bit")
    expected = alone("trl.train", name, "sft", "name lora 4-bit")["log"]
    assert_same([result["log"] for result in results], expected, 2e-2)  # TRL keeps these adapters in bfloat16.


def test_adapters_resume_without_their_base(run, alone, tmp_path, name):
    run("trl.train", MESHES["dp"], tmp_path, name, "sft", "name lora")
    checkpoint = tmp_path / "checkpoint-2"
    assert "embed_tokens" not in (checkpoint / "sharded_state/manifest.json").read_text()
    results = run("trl.train", MESHES["tp"], tmp_path / "resumed", name, "sft", "name lora", checkpoint)
    assert_same([result["weights"] for result in results], alone("trl.train", name, "sft", "name lora")["weights"])


def test_ranks_of_one_batch_agree_on_samples_and_rewards(run, tmp_path, name):
    first, *others = run("trl.sample", MESHES["dp-tp"], tmp_path, name)
    assert first[0]["grad_norm"] > 0
    assert_same(others, first, 0)
