"""Deep copies of a sharded model, as moving averages and reference models make them."""

import copy
import functools
import gc
import os
import pickle
import types
import weakref

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import shardmesh as sm
from tests.fsdp.parity import assert_same, block, data, everywhere, on_both, pair, plain_loss, stack, train


def tied():
    model = nn.Sequential(block(), block(), nn.Linear(5, 5))
    model[1][0].weight = model[0][0].weight
    model[2].bias.requires_grad = False
    return model


@everywhere
@pytest.mark.parametrize("strategy", ["full", "layerwise", "replicate"])
def test_a_copy_trains_apart_from_its_original(ranks, strategy, backend):
    def run(world):
        model, reference = pair(tied, strategy=strategy)
        train(model, reference, steps=1)
        twin, twin_reference = copy.deepcopy((model, reference))
        assert type(twin) is sm.FSDP and dict(twin.plan) == dict(model.plan)
        assert twin[1][0].weight is twin[0][0].weight and not twin[2].bias.requires_grad
        train(twin, twin_reference)
        assert_same(model, reference)
        train(model, reference, steps=1)
        twin.close()
        assert_same(twin.module, twin_reference)
        assert [set(vars(each)) for each in twin.modules()] == [set(vars(each)) for each in reference.modules()]

    ranks(run, 3, backend=backend)


def test_the_inner_model_with_its_optimizer_and_each_ranks_buffers(ranks):
    def run(world):
        model, _ = pair(lambda: nn.Sequential(block(), nn.BatchNorm1d(5)), dtype=torch.float32)
        pairs = [(torch.optim.Adam(model.parameters()), model.module)]
        for step in range(2):
            for optimizer, inner in pairs:
                inner(data(world.rank, step, dtype=torch.float32)).sin().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            pairs.append(copy.deepcopy(pairs[0]))
        ours, theirs = pairs[1][1].state_dict(), model.state_dict()
        assert all(torch.equal(ours[name], theirs[name]) for name in theirs)
        with pytest.raises(TypeError, match=r"sm\.save"):
            pickle.dumps(model.module)

    ranks(run, 2)


def test_a_moving_average_under_tensor_parallelism(ranks):
    def run(world):
        mesh = sm.DeviceMesh({"dp": 2, "tp": 2})
        torch.manual_seed(0)
        reference = stack(2).double()
        split = sm.parallelize(copy.deepcopy(reference), mesh["tp"], {"*.0": "colwise", "*.2": "rowwise"})
        model = sm.FSDP(split, mesh=mesh["dp"])
        averages = [AveragedModel(each, multi_avg_fn=get_ema_multi_avg_fn(0.7)) for each in (model, reference)]
        for _ in range(3):
            train(model, reference, steps=1)
            for average, source in zip(averages, (model, reference)):
                average.update_parameters(source)
        assert_same(*averages)
        torch.testing.assert_close(*(plain_loss(average, mesh["dp"].coords[0], 0) for average in averages))

    ranks(run, 4)


@on_both
@pytest.mark.skipif(not os.path.exists("/proc/self/fd"), reason="reads Linux's table of open files")
def test_copies_that_are_dropped_leave_nothing_behind(ranks, backend):
    def run(world):
        model, _ = pair(stack)
        files = []
        for step in range(4):
            plain_loss(copy.deepcopy(model), world.rank, step).backward()
            world.barrier()
            gc.collect()
            files.append(len(os.listdir("/proc/self/fd")))
        assert files[-1] <= files[0]

    ranks(run, 2, backend=backend)


def test_copies_that_are_dropped_do_not_wait_for_the_collector(ranks):
    def run(world):
        model, _ = pair(stack)
        copies = [weakref.ref(copy.deepcopy(model).module) for _ in range(2)]
        assert copies[0]() is None

    ranks(run, 2, backend="shm")


def test_a_model_that_was_changed_after_sharding(ranks):
    def run(world):
        model, reference = pair(lambda: stack(4), strategy="layerwise")
        for each, inner in ((model, model.module), (reference, reference)):
            inner[0] = nn.Identity()
            inner[1].forward = functools.partial(lambda forward, x: 2 * forward(x), inner[1].forward)
            inner.trainer = types.SimpleNamespace(model=each)
        twin, twin_reference = copy.deepcopy((model.module, reference))
        assert twin.trainer.model.module is twin
        train(twin.trainer.model, twin_reference)
        train(model, reference)

    ranks(run, 2, backend="shm")


class Holder(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __getattr__(self, name):
        return self._modules["inner"] if name == "inner" else getattr(vars(self).get("_modules", {}).get("inner"), name)


def test_a_holder_that_passes_attributes_on_is_copied_too(ranks):
    def run(world):
        model, reference = pair(block)
        first, second = copy.deepcopy([Holder(model), Holder(model.module)])
        assert type(first) is type(second) is Holder and first.inner.module is second.inner is not model.module
        train(first.inner, copy.deepcopy(reference))
        train(copy.copy(model), reference)

        model, reference = pair(lambda: nn.utils.parametrizations.weight_norm(nn.Linear(5, 5)))
        train(*copy.deepcopy((model, reference)))  # this class has a __deepcopy__ of its own

    ranks(run, 2, backend="shm")
