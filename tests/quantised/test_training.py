"""LoRA on a quantised base gives what the library's own layers give in one process."""

import pytest

import shardmesh as sm
from shardmesh.tensor import local_of
from tests.quantised.support import (
    MESHES,
    add_lora,
    assert_all_close,
    assert_same_state,
    load_plain,
    load_sharded,
    size_of,
    train,
)

CASES = [(name, "even", mesh) for name in ("nf4-double", "torchao", "llm-int8") for mesh in MESHES] + [
    ("nf4", "even", "dp-tp"),
    ("fp4-bf16", "even", "tp"),
    ("nf4-double", "odd", "dp-tp"),
    ("fp4", "gpt2", "tp"),
    ("torchao-groups", "even", "tp"),
    ("torchao-tensor", "odd", "tp"),
    ("llm-int8", "gpt2", "tp"),
]


def quantised_bytes(model):
    """Of the codes and scales: on this rank, and in all."""
    parts = [p for name, p in model.named_parameters() if name.endswith(("_codes", "_scales"))]
    return sum(local_of(p).nbytes for p in parts), sum(p.numel() * p.itemsize for p in parts)


@pytest.mark.parametrize(("name", "model", "mesh"), CASES)
def test_loading_and_training(ranks, folders, name, model, mesh):
    folder, mesh = folders[model], MESHES[mesh]

    def run(world):
        model = load_sharded(folder, mesh, name)
        held, total = quantised_bytes(model)
        assert 0 < held < 1.5 * total / world.size
        weights = train(model)
        assert_same_state(sm.unshard(model).unload(), base)
        return weights

    base = load_plain(folder, name)
    expected = train(add_lora(load_plain(folder, name)), batches=mesh.get("dp", 1))
    assert_all_close(ranks(run, size_of(mesh)), expected)


@pytest.mark.parametrize("mesh", MESHES.values(), ids=MESHES)
@pytest.mark.parametrize("name", ["nf4-double", "torchao", "llm-int8"])
def test_a_model_that_is_quantised_already(ranks, folders, name, mesh):
    def run(world):
        model = sm.shard(add_lora(load_plain(folders["even"], name)), mesh)
        held, total = quantised_bytes(model)
        assert 0 < held < 1.1 * total / world.size
        return train(model)

    expected = train(add_lora(load_plain(folders["even"], name)), batches=mesh.get("dp", 1))
    assert_all_close(ranks(run, size_of(mesh)), expected)


@pytest.mark.parametrize(
    ("name", "model"), [("nf4-double", "odd"), ("fp4-bf16", "even"), ("torchao", "odd"), ("llm-int8", "odd")]
)
def test_a_folder_that_is_stored_quantised(ranks, folders, tmp_path, name, model):
    load_plain(folders[model], name).save_pretrained(tmp_path)
    expected = train(add_lora(load_plain(tmp_path)), batches=2)
    assert_all_close(ranks(lambda world: train(load_sharded(tmp_path, MESHES["dp-tp"])), 4), expected)


@pytest.mark.parametrize("mesh", [{"cp": 2}, {"cp": 2, "tp": 2}], ids=str)
def test_with_a_shared_sequence(ranks, folders, mesh):
    expected = train(add_lora(load_plain(folders["even"], "nf4-double")), batches=1)
    assert_all_close(ranks(lambda _: train(load_sharded(folders["even"], mesh, "nf4-double")), size_of(mesh)), expected)
