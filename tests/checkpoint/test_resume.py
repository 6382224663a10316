"""What is saved comes back bit for bit: on the same mesh, on any other, and for any optimizer."""

import collections
import copy
import math
import random
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import shardmesh as sm
from tests import models
from tests.checkpoint.common import (
    adamw,
    assert_equal,
    gathered,
    load_plain,
    net,
    save_trained,
    shard,
    snapshot,
    train,
    whole,
)

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def matrices(model):
    return [p for p in model.parameters() if p.ndim == 2 and p.numel()]


class Odd(torch.optim.Optimizer):
    """State of every kind that PyTorch's own load_state_dict would cast or mangle."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": torch.tensor(0.1), "mode": "signed"})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                if not state:
                    state.update(count=0, note="text", master=p.double(), signs=torch.zeros_like(p, dtype=torch.int8))
                    state.update(history=[], sums=torch.zeros_like(p.sum(-1)))
                state["count"] += 1
                state["history"] = [*state["history"][-1:], p.grad.clone()]
                state["signs"] += p.grad.sign().to(torch.int8)
                state["sums"] += p.grad.sum(-1)
                state["master"] -= group["lr"] * sum(state["history"]) * state["sums"].mean().cos() / state["count"]
                p.copy_(state["master"])


OPTIMIZERS = {
    "adamw": adamw,
    "fused": lambda m: torch.optim.AdamW(m.parameters(), fused=True, amsgrad=True),
    "groups": lambda m: torch.optim.SGD([{"params": matrices(m), "lr": 0.3}, {"params": [m.scale]}], momentum=0.9),
    "nadam": lambda m: torch.optim.NAdam(m.parameters(), foreach=True),
    "adagrad": lambda m: torch.optim.Adagrad(m.parameters()),
    "adafactor": lambda m: torch.optim.Adafactor(m.parameters()),
    "muon": lambda m: [torch.optim.Muon(matrices(m)), torch.optim.AdamW([m.scale, m.up.bias])],
    "odd": lambda m: Odd(m.parameters()),
}


def resume(world, path, name, axes, device="cpu"):
    def start(seed):
        model = shard(net(seed, dropout=0.3).to(device), axes)
        return model, OPTIMIZERS[name](model)

    def state(model, optimizer):
        return [snapshot(model, each) for each in (optimizer if isinstance(optimizer, list) else [optimizer])]

    model, optimizer = start(0)
    train(model, optimizer, 6)
    expected = state(model, optimizer)
    model, optimizer = start(0)
    train(model, optimizer, 3)
    sm.save(path, model, optimizer)
    model, optimizer = start(1)
    for _ in range(2):  # into a fresh optimizer, and then into one that has state
        sm.load(path, model, optimizer)
        train(model, optimizer, 3)
        assert_equal(state(model, optimizer), expected)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("axes", [{"dp": 3}, {"dp": 2, "tp": 2}], ids=str)
def test_three_steps_and_three_more_equal_six(ranks, tmp_path, name, axes):
    ranks(resume, math.prod(axes.values()), tmp_path, name, axes)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_resuming_in_processes(ranks, tmp_path, backend, device):
    ranks(resume, 2, tmp_path / "a folder" / "with spaces", "fused", {"dp": 2}, device, backend=backend)


@pytest.mark.parametrize("name", ["adafactor", "odd", "nadam"])
def test_state_of_any_shape_goes_on_training_on_another_mesh(ranks, tmp_path, name):
    def run(world, axes, source, target):
        model = shard(net().double(), axes) if world else net().double()
        optimizer = OPTIMIZERS[name](model)
        if source:
            sm.load(tmp_path / source, model, optimizer)
        for _ in range(2):
            model(torch.arange(11)).sin().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        sm.save(tmp_path / target, model, optimizer)
        return gathered(model.state_dict())

    run(None, None, None, "1")
    run(None, None, "1", "2")
    expected = run(None, None, "2", "3")
    ranks(run, 4, {"dp": 2, "tp": 2}, "1", "b")
    torch.testing.assert_close(ranks(run, 3, {"dp": 3}, "b", "c")[0], expected)


@pytest.mark.parametrize("name", ["adafactor", "odd", "fused"])
def test_state_follows_its_parameter_when_an_axis_is_added(ranks, tmp_path, name):
    def run(world, axes, source, target):
        model = shard(net().double(), axes) if world else net().double()
        optimizer = OPTIMIZERS[name](model)
        if source:
            sm.load(tmp_path / source, model, optimizer)
        whole(model(torch.arange(11))).sin().mean().backward()
        optimizer.step()
        sm.save(tmp_path / target, model, optimizer)
        return gathered(model.state_dict())

    for source, target in (None, "1"), ("1", "2"), ("2", "3"):
        expected = run(None, None, source, target)
    ranks(run, 2, {"dp": 2}, "1", "b")
    torch.testing.assert_close(ranks(run, 4, {"dp": 2, "tp": 2}, "b", "c")[0], expected)


def test_state_is_not_read_into_memory_that_something_else_shares(tmp_path):
    def start(state_of):
        model = nn.Linear(2, 2, bias=False)
        optimizer = torch.optim.SGD(model.parameters())
        optimizer.state[model.weight] = dict(zip("abcd", state_of(model.weight.detach(), torch.zeros(2, 2))))
        return model, optimizer

    saved = start(lambda weight, zeros: [torch.randn(2, 2) for _ in range(4)])
    sm.save(tmp_path, *saved)
    loaded = start(lambda weight, zeros: [weight, zeros, zeros, torch.zeros(()).expand(2, 2)])
    sm.load(tmp_path, *loaded)
    assert_equal(snapshot(*loaded), snapshot(*saved))


def test_state_of_local_shards_is_refused_on_another_number_of_ranks(ranks, tmp_path):
    def run(world, saving):
        model = shard(nn.Linear(2, 4, bias=False))
        optimizer, (weight,) = torch.optim.SGD(model.parameters()), model.parameters()
        if saving:
            optimizer.state[weight]["blocks"] = torch.full((3,), world.rank)
            return sm.save(tmp_path, model, optimizer)
        sm.load(tmp_path, model, optimizer)
        return optimizer.state[weight]["blocks"].tolist()

    ranks(run, 2, True)
    assert ranks(run, 2, False) == [[0] * 3, [1] * 3]
    with pytest.raises(sm.CheckpointError, match=r"weight/blocks.*Load on 2 ranks"):
        ranks(run, 3, False)


def test_the_moments_of_a_scalar_take_its_new_dtype(tmp_path):
    model = net()
    optimizer = adamw(model)
    train(model, optimizer, 1)
    sm.save(tmp_path, model, optimizer)
    sm.load(tmp_path, model.double(), optimizer)
    assert [x.dtype for x in optimizer.state[model.scale].values()] == [torch.float32, torch.float64, torch.float64]


def test_a_save_before_the_first_step_changes_nothing(ranks, tmp_path):
    def run(world, saving):
        model = shard(net(dropout=0.3))
        optimizer = adamw(model)
        if saving:
            sm.save(tmp_path, model, optimizer)
            assert not optimizer.state and all(p.grad is None for p in model.parameters())
        train(model, optimizer, 2)
        after = snapshot(model, optimizer)
        if saving:
            sm.load(tmp_path, model, optimizer)
            assert not optimizer.state
        return after

    assert_equal(ranks(run, 2, True), ranks(run, 2, False))


def load_sharded(world, path, axes, strategy, empty=False):
    with sm.empty_init() if empty else torch.no_grad():
        model = net(5)
    model = shard(model, axes, strategy)
    optimizer = adamw(model)
    assert sm.load(path, model, optimizer) == {"seed": 0}
    loaded = snapshot(model, optimizer)
    train(model, optimizer, 1)
    return loaded


def test_saved_on_two_by_two_and_loaded_on_three_two_and_one(ranks, tmp_path):
    expected = ranks(save_trained, 4, tmp_path, {"dp": 2, "tp": 2})[0]
    for size in (3, 2, 1):
        assert_equal(ranks(load_sharded, size, tmp_path, {"dp": size}, "full"), [expected] * size)
    assert_equal(load_plain(tmp_path), expected)


MESHES = st.sampled_from(
    [{"dp": n} for n in (1, 2, 3, 4)]
    + [{"tp": 2}, {"tp": 3}, {"dp": 2, "tp": 2}, {"tp": 3, "dp": 2}, {"copies": 2, "dp": 2}, {"a": 2, "b": 1, "tp": 2}]
)
STRATEGIES = st.sampled_from(["full", "layerwise", "replicate", {"up.*": "replicate", "down": "layerwise"}])


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(MESHES, STRATEGIES, MESHES, STRATEGIES, st.booleans())
def test_any_mesh_and_strategy_loads_into_any_other(ranks, source, before, target, after, empty):
    with tempfile.TemporaryDirectory() as path:
        expected = ranks(save_trained, math.prod(source.values()), path, source, before)[0]
        for loaded in ranks(load_sharded, math.prod(target.values()), path, target, after, empty):
            assert_equal(loaded, expected)


@st.composite
def placements(draw):
    sizes = st.none() | st.tuples(st.integers(0, 3), st.integers(1, 3))
    cut = st.builds(sm.Shard, st.integers(0, 2), sizes, st.sampled_from([None, (2, 1)]), depth=st.integers(0, 1))
    return draw(st.lists(cut | st.just(sm.Replicate()), min_size=2, max_size=2))


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(1, 7), min_size=3, max_size=3), placements(), placements())
def test_any_placements_load_into_any_others(ranks, shape, before, after):
    full = torch.randn(shape, generator=torch.Generator().manual_seed(0))

    def run(world, path):
        mesh, first, second = sm.DeviceMesh((2, 2)), nn.Module(), nn.Module()
        first.register_buffer("x", sm.distribute(full, mesh, before))
        second.register_buffer("x", sm.distribute(torch.zeros(shape, dtype=torch.float64), mesh, after))
        sm.save(path, first)
        sm.load(path, second)
        assert torch.equal(second.x.full_tensor(), full.double())

    with tempfile.TemporaryDirectory() as path:
        ranks(run, 4, path)


def test_tensors_of_several_blocks_and_long_rows(ranks, tmp_path):
    wholes = {"tall": torch.randn(2100, 1025), "wide": torch.randn(3, 70_001), "flat": torch.randn(1_100_000)}

    def run(world, dim, saving):
        model, mesh = nn.Module(), sm.DeviceMesh()
        for name, x in wholes.items():
            model.register_buffer(name, sm.distribute(x if saving else x * 0, mesh, [sm.Shard(dim)]))
        (sm.save if saving else sm.load)(tmp_path, model)
        assert_equal(gathered(model.state_dict()), wholes)

    ranks(run, 2, 0, True)
    ranks(run, 3, -1, False)


def test_fused_projections_keep_their_order(ranks, tmp_path):
    torch.manual_seed(0)
    reference = models.gpt2()
    ranks(lambda world: sm.save(tmp_path, shard(copy.deepcopy(reference), {"dp": 2, "tp": 2}, plan=None)), 4)
    model = models.gpt2()
    sm.load(tmp_path, model)
    assert_equal(snapshot(model), snapshot(reference))


def test_copies_are_written_once_and_the_work_is_shared(ranks, tmp_path):
    def run(world):
        torch.manual_seed(0)
        sm.save(tmp_path, nn.Sequential(*[nn.Linear(200, 200) for _ in range(6)]))

    ranks(run, 3)
    assert [path.stat().st_size // 160_000 for path in tmp_path.glob("*.safetensors")] == [2, 2, 2]


def test_what_differs_between_ranks_goes_back_to_each(ranks, tmp_path):
    def build():
        return shard(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))

    def draws():
        return [torch.rand(2), random.random(), np.random.rand()]

    def save(world):
        model = build()
        torch.manual_seed(world.rank), random.seed(world.rank), np.random.seed(world.rank)
        model(torch.randn(4, 3))
        extra = {"position": 10 * world.rank, "seen": torch.arange(world.rank), "same": torch.ones(2)}
        sm.save(tmp_path, model, extra=extra | ({"only": torch.eye(2)} if world.rank == 1 else {}))
        return gathered(model.module[1].running_mean), draws()

    def load(world):
        model = build()
        torch.manual_seed(100)
        extra = sm.load(tmp_path, model)
        return model.module[1].running_mean, draws(), extra

    saved = ranks(save, 3)
    assert not torch.equal(saved[0][0], saved[1][0])
    for size in (3, 2, 4):
        for rank, (mean, drawn, extra) in enumerate(ranks(load, size)):
            origin = rank if rank < 3 else 0
            assert_equal(mean, saved[origin][0])
            assert (extra["position"], len(extra["seen"]), "only" in extra) == (10 * origin, origin, origin == 1)
            if rank < 3:
                assert_equal(drawn, saved[rank][1])
            else:
                assert_equal(drawn[0], torch.rand(2, generator=torch.Generator().manual_seed(100)))


def test_extra_keeps_types(tmp_path):
    model = net()
    scheduler = torch.optim.lr_scheduler.MultiStepLR(adamw(model), [2, 2, 5])
    values = {
        "scheduler": scheduler.state_dict(),
        "keys": {1: "one", (2, 3): None, "$tensor": "text", "a/b": True},
        "numbers": [2**80, -0.0, math.inf, 1e-320, 1 + 2j, np.float32(0.1), np.int64(3)],
        "containers": [
            (1,),
            {2},
            frozenset({3}),
            collections.deque([4], 3),
            torch.Size([5]),
            collections.OrderedDict(),
        ],
        "others": [b"\0\xff", "naïve \ud800 [red]", torch.bfloat16, torch.device("cpu"), Path("a/b")],
    }
    dtypes = [torch.bool, torch.uint8, torch.bfloat16, torch.complex128, torch.int64, torch.float8_e4m3fn]
    tensors = [torch.arange(6).view(2, 3).T.to(dtype) for dtype in dtypes] + [torch.tensor(1j).conj(), torch.empty(0)]
    sm.save(tmp_path, model, extra=[values, tensors, np.eye(2)[::-1], torch.eye(2).to_sparse(), math.nan])
    loaded, their_tensors, array, sparse, nan = sm.load(tmp_path, model)
    assert repr(loaded) == repr(values)
    assert_equal(their_tensors, tensors)
    assert array.tolist() == [[0, 1], [1, 0]] and torch.equal(sparse.to_dense(), torch.eye(2)) and math.isnan(nan)


def test_sharded_tensors_in_extra(ranks, tmp_path):
    def run(world, axes):
        model = shard(net(), axes)
        average = {name: 2 * p.detach() for name, p in model.named_parameters()}
        if axes == {"dp": 2}:
            partial = sm.DTensor.from_local(torch.tensor([1.0 + world.rank]), model.mesh, [sm.Partial()])
            sm.save(tmp_path, model, extra=[average, partial])
        loaded, total = sm.load(tmp_path, model)
        assert isinstance(loaded["up.weight"], sm.DTensor) == (axes == {"dp": 2})
        assert_equal(gathered([loaded, total]), gathered([average, torch.tensor([3.0])]))

    ranks(run, 2, {"dp": 2})
    ranks(run, 3, {"dp": 3})


class Stateful(nn.Linear):
    def __init__(self, note):
        super().__init__(2, 3)
        self.note = note
        self.register_buffer("positions", torch.arange(4).expand(2, 4) if note else torch.zeros(4).long().expand(2, 4))

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


def test_extra_state_strided_tensors_and_compiled_layers(tmp_path):
    def build(note):
        return nn.Sequential(Stateful(note), nn.Conv2d(2, 3, 2))

    first, second = build("kept"), build("").to(memory_format=torch.channels_last)
    expected = snapshot(first)
    first[1] = nn.ModuleDict({"_orig_mod": first[1]})  # what torch.compile makes of a layer
    sm.save(tmp_path, first)
    sm.load(tmp_path, second)
    assert_equal(snapshot(second), expected)


def test_one_rank_of_a_job_may_load_or_save_alone(ranks, tmp_path):
    def run(world):
        expected, first = save_trained(world, tmp_path / "all"), world.subgroup([1])
        if world.rank == 1:
            assert_equal(load_plain(tmp_path / "all"), expected)
            sm.save(tmp_path / "one", net(), group=first)

    ranks(run, 2)
    assert len(list((tmp_path / "one").iterdir())) == 2


def test_subgroups_save_their_own_models(ranks, tmp_path):
    def run(world):
        half = world.rank // 2
        model = sm.FSDP(net(half), mesh=world.split([[0, 1], [2, 3]]))
        sm.save(tmp_path / str(half), model, extra=world.rank)
        assert sm.load(tmp_path / str(half), model) == world.rank

    ranks(run, 4)
    model = net(7)
    sm.load(tmp_path / "1", model)
    assert_equal(snapshot(model), snapshot(net(1)))


@pytest.mark.parametrize("backend", ["simulated", "shm"])
def test_an_asynchronous_save_holds_the_values_at_the_call(ranks, tmp_path, backend):
    def run(world):
        model = shard(net())
        optimizer, extra, expected = adamw(model), {"total": torch.zeros(1), "steps": []}, []
        for name in "ab":
            train(model, optimizer, 1)
            expected.append(snapshot(model, optimizer))
            handle = sm.save(tmp_path / name, model, optimizer, extra, async_op=True)
            extra["total"] += 1
            extra["steps"].append(name)
            train(model, optimizer, 2)
            assert world.all_reduce(torch.ones(())) == 2
        assert isinstance(handle, sm.Handle) and handle.wait() is None and handle.done()
        sm.save(tmp_path / "unawaited", model, async_op=True)
        return expected

    expected = ranks(run, 2, backend=backend)[0]
    assert_equal([load_plain(tmp_path / name) for name in "ab"], expected)
    assert_equal(sm.load(tmp_path / "b", net()), {"total": torch.ones(1), "steps": ["a"]})
    assert sm.load(tmp_path / "unawaited", net()) is None
