"""What a save writes, and what it need not: frozen weights that the folder holds, and entries for every rank."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import shardmesh as sm
from benchmarks import planning as benchmark
from tests.checkpoint.common import assert_equal, gathered, shard, snapshot
from tests.checkpoint.test_failures import flip


def half_frozen(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(*[nn.Linear(100, 100) for _ in range(3)], nn.Linear(100, 2))
    model[:3].requires_grad_(False)
    return model


def frozen_files(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.glob("*-frozen.safetensors")}


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("axes", [{"dp": 2}, {"copies": 2, "dp": 1}], ids=str)
def test_frozen_weights_are_written_again_only_if_the_folder_has_other_bytes(ranks, tmp_path, axes, async_op):
    def run(world):
        def new_files():
            before = frozen_files(tmp_path)
            if handle := sm.save(tmp_path, model, async_op=async_op):
                handle.wait()
            sm.load(tmp_path, loaded := half_frozen(1))
            assert_equal(snapshot(loaded), snapshot(model))
            assert len(os.listdir(tmp_path)) == 5
            return len(frozen_files(tmp_path).items() - before.items())

        model = shard(half_frozen(), axes)
        counts = [new_files()]
        with torch.no_grad():
            model[3].weight.add_(1)
        counts += [new_files(), new_files()]
        for layer in (model[0], model[1]):
            layer.weight.to_local().numpy()[0, 0] = 7  # A write that PyTorch does not count.
        counts.append(new_files())
        world.barrier()
        if world.rank == 0:
            flip(tmp_path / min(frozen_files(tmp_path)), 5000)
        return [*counts, new_files()]

    assert ranks(run, 2) == [[2, 0, 0, 2, 1]] * 2


def test_a_failed_save_keeps_the_frozen_file_that_it_would_have_shared(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    sm.save(tmp_path, half_frozen(), extra="last")
    with monkeypatch.context() as patch, pytest.raises(sm.CheckpointError, match="No space left"):
        patch.setattr("shardmesh.checkpoint.manifest.render", full)
        sm.save(tmp_path, half_frozen())
    assert sm.load(tmp_path, half_frozen(1)) == "last"
    sm.save(tmp_path, half_frozen().requires_grad_())
    assert len(os.listdir(tmp_path)) == 2


def test_five_axes_and_ranks_that_hold_nothing(ranks, tmp_path):
    whole = torch.randn(80, 70)
    placements = {
        "staged": [sm.Shard(0, (0, 1)), sm.Replicate(), sm.Shard(1), sm.Replicate(), sm.Shard(0)],
        "early": [sm.Shard(0, (1, 0)), sm.Shard(1), sm.Replicate(), sm.Replicate(), sm.Replicate()],
    }

    def run(world):
        mesh, model = sm.DeviceMesh((2, 1, 2, 1, 2)), nn.Module()
        for name, each in placements.items():
            model.register_buffer(name, sm.distribute(whole, mesh, each))
        model.register_buffer("common", sm.distribute(whole, mesh["axis2"], [sm.Shard(0)]))
        model.register_buffer("own", sm.distribute(whole + mesh.coords[0], mesh["axis4"], [sm.Shard(1)]))
        expected = gathered(model.state_dict())
        sm.save(tmp_path, model)
        for x in model.buffers():
            x.zero_()
        sm.load(tmp_path, model)
        assert_equal(gathered(model.state_dict()), expected)

    ranks(run, 8)
    tensors = json.loads((tmp_path / "manifest.json").read_text())["contents"]["tensors"]
    assert [len(tensors[f"model/{name}"]) for name in ("staged", "early", "common", "own")] == [1, 1, 1, 2]
    data = [x for path in tmp_path.glob("*.safetensors") for name, x in load_file(path).items() if "model" in name]
    assert sum(x.numel() for x in data) == 5 * whole.numel()


def test_the_manifest_grows_by_under_two_kibibytes_a_rank():
    """At that rate Llama-3-405B on 16,384 ranks takes an eighth of the limit."""
    assert benchmark.measure(64, 1)[-1] - benchmark.measure(32, 1)[-1] < 32 * 2048


@pytest.mark.cuda
def test_deferred_frozen_weights_on_gpus_are_saved_once_and_exported(gpus, tmp_path):
    def run(world):
        with sm.empty_init():
            model = half_frozen()
        sm.materialize(sm.shard(model, config=sm.FSDPConfig(device="cuda")))
        sm.save(tmp_path / "checkpoint", model)
        before = frozen_files(tmp_path / "checkpoint")
        sm.save(tmp_path / "checkpoint", model, async_op=True).wait()
        assert frozen_files(tmp_path / "checkpoint") == before and model[0].weight.is_cuda
        sm.load(tmp_path / "checkpoint", model)
        sm.export(tmp_path / "out", model)

    gpus(run, 2)
    assert_equal(load_file(tmp_path / "out/model.safetensors"), snapshot(half_frozen())["model"])
