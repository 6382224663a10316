"""Settings, the plan, state dicts and closing."""

import gc
import os
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import shardmesh as sm
from tests.fsdp.parity import (
    assert_same,
    backward_both,
    block,
    check,
    data,
    everywhere,
    on_both,
    pair,
    plain_loss,
    stack,
    train,
)


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy": "zero3"},
        {"strategy": {"a": "half"}},
        {"strategy": {nn.Linear: "full"}},
        {"units": [nn.Linear(1, 1)]},
        {"always_gathered": [3]},
        {"compute_dtype": torch.int8},
        {"reduce_dtype": "float32"},
        {"offload": "yes"},
        {"bucket_mb": -1},
        {"bucket_mb": float("nan")},
        {"prefetch": 1.5},
    ],
)
def test_a_bad_configuration_is_refused_when_it_is_made(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        sm.FSDPConfig(**settings)


@pytest.mark.parametrize("settings", [{"units": "blocks.*"}, {"units": nn.LSTM}, {"strategy": {"head": "full"}}])
def test_a_pattern_that_matches_nothing_is_refused(ranks, settings):
    with pytest.raises(ValueError, match="matches nothing"):
        ranks(lambda world: pair(stack, **settings), 1)


@everywhere
@pytest.mark.parametrize(
    "strategy", ["layerwise", sm.ShardingStrategy.REPLICATE, {"*.bias": "replicate", "1": "layerwise"}]
)
def test_strategies(ranks, strategy, backend):
    ranks(check, 3, stack, plain_loss, {"strategy": strategy, "offload": True}, backend=backend)


@on_both
def test_replicate_by_shard(ranks, backend):
    def run(world):
        model, reference = pair(stack, sm.DeviceMesh({"hosts": 2, "cores": 2}))
        assert model.module[0][0].weight.placements == (sm.Replicate(), sm.Shard(0))
        train(model, reference)
        return [p.to_local().detach().clone() for p in model.parameters()]

    shards = ranks(run, 4, backend=backend)
    torch.testing.assert_close(shards[:2], shards[2:], rtol=0, atol=0)


def test_the_plan(ranks):
    def run(world):
        layers = nn.ModuleList(block(5, hidden) for hidden in (9, 4, 5, 1))
        model = nn.ModuleDict({"[embed]": nn.Embedding(7, 3).bfloat16(), "layers": layers})
        plan = sm.FSDP(model, sm.FSDPConfig({"layers": "layerwise"})).plan
        embed = plan["[embed].weight"]
        assert (embed.layer, embed.shape, embed.nbytes) == ("[embed]", (7, 3), 42)
        assert (embed.owners, embed.offsets, plan.always_gathered) == ((0, 1), (0, 4), ["[embed].weight"])
        assert [plan[f"layers.{index}.2.bias"].owners for index in range(4)] == [(0,), (1,), (1,), (0,)]
        assert layers[1][0].weight.to_local().shape == (4 * world.rank, 5)
        return str(plan)

    first, second = ranks(run, 2)
    assert first == second
    assert first.splitlines()[1].split() == [
        "[embed].weight",
        "[embed]",
        "[7,",
        "3]",
        "42",
        "full",
        "0,",
        "1",
        "0,",
        "4",
        "yes",
    ]


@pytest.mark.parametrize(("bucket_mb", "reductions"), [(0, 4), (1400 / 2**20, 2), (25, 1)])
def test_small_units_travel_together(ranks, bucket_mb, reductions):
    def run(world):
        model, _ = pair(lambda: stack(4), bucket_mb=bucket_mb)
        with sm.comm.record() as calls:
            plain_loss(model, world.rank, 0).backward()
        return sum(call.name == "reduce_scatter" for call in calls)

    assert ranks(run, 2) == [reductions] * 2


@everywhere
def test_state_dicts(ranks, backend):
    def run(world):
        model, reference = pair(lambda: nn.Sequential(block(), nn.BatchNorm1d(5)))
        assert list(model.state_dict()) == list(reference.state_dict())
        assert list(nn.ModuleDict({"a": model}).state_dict()) == [f"a.{name}" for name in reference.state_dict()]
        saved = {name: value.clone() for name, value in model.state_dict().items()}
        plain = {name: value.clone() for name, value in reference.state_dict().items()}
        for state in (saved, plain):
            train(model, reference)
            model.load_state_dict(state)
            reference.load_state_dict(plain)
            torch.testing.assert_close(model.eval()(data(0, 0)), reference.eval()(data(0, 0)))
            assert not model.training

    ranks(run, 3, backend=backend)


def test_modules_compute_on_plain_tensors_and_parameters_keep_their_identity(ranks):
    def run(world):
        inner, seen = stack(), []
        before = list(inner.parameters())
        inner[1][0].register_forward_pre_hook(lambda module, _: seen.append(module.weight))
        model = sm.FSDP(inner)
        model(torch.ones(5))
        assert not isinstance(seen[0], sm.DTensor) and seen[0].shape == (7, 5)
        assert all(a is b and isinstance(a, sm.DTensor) for a, b in zip(before, model.parameters(), strict=True))
        with pytest.raises(RuntimeError, match=r"(?i)shard"):
            model.half()

    ranks(run, 2)


def mapped():
    return [line for line in Path(f"/proc/{os.getpid()}/maps").read_text().splitlines() if "memfd" in line]


@on_both
@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's table of mappings")
def test_close_gives_back_an_ordinary_model(ranks, backend):
    def run(world):
        gc.collect()
        before = mapped()
        model, reference = pair(stack)
        inner = model.module
        with model:
            backward_both(model, reference, plain_loss, 0)
        assert mapped() == before
        assert all(type(p) is nn.Parameter and type(p.grad) is torch.Tensor for p in inner.parameters())
        assert [set(vars(each)) for each in inner.modules()] == [set(vars(each)) for each in reference.modules()]
        assert_same(inner, reference)
        for each in (inner, reference):
            plain_loss(each, world.rank, 1).backward()
        assert_same(inner, reference)
        with pytest.raises(RuntimeError, match="closed"):
            model(data(0, 0))
        model.close()

        inner.zero_grad()
        reference.zero_grad()
        train(sm.FSDP(inner), reference)
        gone = weakref.ref(inner)
        del model, inner, each
        gc.collect()
        assert gone() is None and mapped() == before

    ranks(run, 2, backend=backend)


def test_a_container_keeps_its_items(ranks):
    def run(world):
        model = sm.FSDP(stack())
        assert len(model) == 3 and list(model) == list(model.module) and model[-1] is model.module[2]
        assert sm.FSDP(nn.Linear(2, 2))

    ranks(run, 2)


@pytest.mark.parametrize(("backend", "held"), [("shm", False), ("gloo", False), ("shm", True)])
def test_to_empty_gives_memory_to_a_model_from_the_meta_device(ranks, backend, held):
    def build():
        return nn.Sequential(block(), nn.LayerNorm(5), nn.BatchNorm1d(5).eval()).double()

    def run(world):
        with torch.device("meta"):
            model = build()
        model, reference = sm.FSDP(model), build()
        outer = nn.Sequential(model) if held else model
        assert outer.to_empty(device="cpu") is outer
        for each in (model, reference):
            torch.manual_seed(1)
            for module in each.modules():
                getattr(module, "reset_parameters", lambda: None)()
        train(model, reference)

    ranks(run, 3, backend=backend)
