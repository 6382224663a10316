import inspect
import time
from collections import OrderedDict

import pytest
import torch
from torch import nn

import shardmesh as sm
from tests.fsdp.parity import pair, plain_loss, stack


@pytest.mark.parametrize("backend", ["simulated", "shm", "gloo"])
def test_the_slow_rank_is_named_through_the_groups_that_pass_its_delay_on(ranks, backend):
    def run(world):
        mesh = sm.DeviceMesh((2, 2))
        with sm.trace() as t:
            for _ in range(3):
                time.sleep(0.15 * (world.rank == 2))
                for axis in range(2):
                    mesh.group(axis).all_reduce(torch.ones(3))
        return t.slowest, t.waited_for, str(t)

    for slowest, waited_for, text in ranks(run, 4, backend=backend):
        assert slowest == 2 and waited_for[2] > sum(waited_for.values()) / 2
        assert "wait most for rank 2" in text


@pytest.mark.parametrize("backend", ["simulated", "shm", "gloo"])
def test_a_slow_rank_under_fsdp(ranks, backend):
    def run(world):
        model, _ = pair(stack)
        model.module[1].register_forward_hook(lambda *_: time.sleep(0.3 * (world.rank == 1)))
        with sm.trace() as t:
            plain_loss(model, world.rank, 0).backward()
        assert t.collectives["FSDP unit 2", "reduce_scatter", ""].bytes == 8 * (35 + 7 + 35 + 5)
        return t.slowest

    assert ranks(run, 3, backend=backend) == [1] * 3


def test_collectives_of_forward_and_backward_belong_to_their_modules(ranks):
    def run(world):
        with sm.TensorParallel(world):
            mlp = nn.Sequential(sm.ColumnParallelLinear(4, 6), nn.GELU(), sm.RowParallelLinear(6, 4))
        model = nn.Sequential(OrderedDict({"[mlp]": mlp}))
        with sm.trace() as t:
            for _ in range(2):
                model(torch.ones(3, 4, requires_grad=True)).sum().backward()
            world.all_reduce(torch.ones(5), label="mine")
        world.barrier()
        found = {site.module: (n.count, n.bytes) for site, n in t.collectives.items() if site.operation == "all_reduce"}
        assert found == {"[mlp].0": (2, 96), "[mlp].2": (2, 96), "": (1, 20)}
        assert "[mlp].0" in str(t) and not t.fallbacks

    ranks(run, 2)
    assert not nn.modules.module._global_forward_hooks


def test_a_fallback_names_the_users_line(ranks):
    def run(world):
        x = sm.distribute(torch.eye(4).requires_grad_(), sm.DeviceMesh(2), [sm.Shard(0)])
        with sm.trace() as t:
            for _ in range(2):
                y, line = torch.linalg.det(x * 2), inspect.currentframe().f_lineno
                y.backward()
        assert t.fallbacks == {("linalg_det", f"{__file__}:{line}"): 2}
        assert f"linalg_det gathered 2× at {__file__}:{line}" in str(t)

    ranks(run, 2)


def test_the_spans_show_in_the_profiler(ranks):
    def run(world):
        model, _ = pair(stack)
        with torch.profiler.profile() as profile, sm.trace():
            world.all_reduce(torch.ones(3), label="mine")
            plain_loss(model, world.rank, 0).backward()
        return {event.name for event in profile.events() if event.name.startswith("shardmesh::")}

    for names in ranks(run, 2, backend="shm"):
        assert any("all_reduce" in name and "mine" in name for name in names)
        assert any("FSDP unit 1" in name for name in names)


def test_a_trace_on_one_rank_is_an_error(ranks):
    def run(world):
        with pytest.raises(sm.RankMismatchError, match="every rank must enter"):
            sm.trace().__enter__() if world.rank else world.all_reduce(torch.ones(1))

    ranks(run, 2)
