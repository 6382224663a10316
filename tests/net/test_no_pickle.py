"""Nothing from another host is unpickled, except in the program's own object collectives."""

import pickle
from unittest import mock

import pytest
import torch

import shardmesh as sm
from tests.parallel.support import backward, build


def test_a_whole_job_between_hosts_unpickles_nothing(ranks, tmp_path):
    def job(world):
        mesh = sm.DeviceMesh({"dp": 2, "tp": 2})
        with sm.empty_init():
            model = build().double()
        model = sm.materialize(sm.shard(model, mesh))
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(2):
            with sm.trace():
                backward(model, step)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        sm.save(tmp_path / "checkpoint", model, optimizer, {"step": 2})
        assert sm.load(tmp_path / "checkpoint", model, optimizer) == {"step": 2}
        sm.export(tmp_path / "exported", model)

        x = torch.ones(4)
        world.gather(world.scatter(x if world.rank == 0 else None))
        world.all_gather_list(x[: world.rank])
        world.all_to_all(x, split_sizes=[1] * 4)
        line = sm.DeviceMesh({"dp": 4})
        assert sm.DTensor.from_local(x[: world.rank], line, [sm.Shard(0)]).full_tensor().shape == (6,)
        with pytest.raises(sm.RankMismatchError):
            world.duplicate("odd").all_reduce(x[: world.rank])

    def run(world):
        with mock.patch.object(pickle, "loads", side_effect=pickle.loads) as loads:
            job(world)
            assert not loads.called
            assert world.all_gather_object(world.rank) == [0, 1, 2, 3] and loads.call_count == 4

    ranks(run, 4, backend="gloo")
