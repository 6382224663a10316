"""What a rank holds, and when it may read shared weights."""

import gc
import random
import time
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim.optimizer import register_optimizer_step_post_hook

import shardmesh as sm
from tests.fsdp.parity import data, pair, plain_loss, stack

DEPTH = 10


def alive(references):
    return len({key for key, reference in references if not reference.expired()})


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("prefetch", [0, 2])
def test_over_gloo_a_rank_holds_only_the_units_in_use_or_prefetched(ranks, prefetch, recompute):
    def run(world):
        model, _ = pair(lambda: stack(DEPTH), prefetch=prefetch, activation_checkpointing=recompute)
        gathered, counts = [], []
        original = sm.Group.all_gather

        def all_gather(group, x, *args, **kwargs):
            result = original(group, x, *args, **kwargs)
            if isinstance(result, list):
                gathered.extend((kwargs["label"], StorageWeakRef(each.untyped_storage())) for each in result)
            return result

        def count(*_):
            counts.append(alive(gathered))

        for each in model.module:
            each[0].register_forward_hook(lambda _, args, output: (count(), output.register_hook(count), None)[2])
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sm.Group, "all_gather", all_gather)
            gc.disable()
            try:
                plain_loss(model, world.rank, 0).backward()
            finally:
                gc.enable()
        assert len(gathered) == 4 * (2 * DEPTH - 1)
        assert 1 <= max(counts) <= 1 + prefetch
        assert alive(gathered) == 0

    ranks(run, 2, backend="gloo")


@pytest.mark.parametrize(
    ("settings", "gathers"), [({"reshard_after_forward": False}, 3), ({"always_gathered": "a"}, 4)]
)
def test_weights_that_are_kept_are_gathered_once(ranks, settings, gathers):
    def run(world):
        model, _ = pair(lambda: nn.Sequential(OrderedDict(zip("abc", stack()))), **settings)
        with sm.comm.record() as calls:
            plain_loss(model, world.rank, 0).backward()
        return sum(call.name == "all_gather" and "unit" in call.label for call in calls)

    assert ranks(run, 2, backend="gloo") == [gathers] * 2


def test_in_shared_memory_nothing_is_gathered_and_whole_gradients_do_not_pile_up(ranks):
    def run(world):
        model, _ = pair(lambda: stack(DEPTH))
        gradients, counts = [], []

        def seen(gradient):
            gradients.append((len(gradients), StorageWeakRef(gradient.untyped_storage())))
            counts.append(alive(gradients))
            time.sleep(0.01 * world.rank)

        for each in model.module:
            each[0].register_forward_pre_hook(lambda module, _: (module.weight.register_hook(seen), None)[1])
        with sm.comm.record() as calls:
            plain_loss(model, world.rank, 0).backward()
        assert not [call for call in calls if call.name == "all_gather" and "unit" in call.label]
        assert len(counts) == DEPTH and max(counts) <= 3
        assert alive(gradients) == 0

    ranks(run, 2, backend="shm")


class Spread(nn.Module):
    """Returns the least and the greatest weight, read slowly."""

    def __init__(self, pause):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(7, 3) for _ in range(3))
        self.pause = pause

    def forward(self, _):
        seen = torch.stack([(self.pause(), weight.clone())[1] for weight in self.weights])
        return torch.stack([seen.min(), seen.max()]) + 0 * seen.sum()


@pytest.mark.parametrize("compute_dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("write", ["loop", "foreach", "fused", "data", "state_dict", "to_local"])
def test_no_rank_reads_half_updated_weights(ranks, write, compute_dtype):
    def run(world):
        chance = random.Random(world.rank)

        def pause():
            time.sleep(chance.choice([0, 0, 0.002]))

        model = sm.FSDP(Spread(pause), sm.FSDPConfig(compute_dtype=compute_dtype))
        optimizer = torch.optim.SGD(model.parameters(), lr=1, foreach=write == "foreach", fused=write == "fused")
        for step in range(8):
            output = model(data(0, 0))
            assert output.tolist() == [step, step]
            output.sum().backward()
            for parameter in model.parameters():
                parameter.grad.fill_(-1)
                pause()
                if write == "data":
                    parameter.data.add_(1)
                elif write == "to_local":
                    parameter.detach().to_local().add_(1)
            if write == "state_dict":
                model.load_state_dict({name: value + 1 for name, value in model.state_dict().items()})
            elif write not in ("data", "to_local"):
                optimizer.step()
            with torch.no_grad():
                for _ in range(1 if write == "to_local" else chance.randint(0, 2)):
                    assert model(None).tolist() == [step + 1, step + 1]

    ranks(run, 3, backend="shm")


class Stumbling(torch.optim.Optimizer):
    """Adds 1 to each weight, runs its closure, and adds 1 again."""

    def __init__(self, parameters, pause):
        super().__init__(parameters, {})
        self.pause = pause

    def step(self, closure):
        for then in (closure, self.pause):
            for parameter in self.param_groups[0]["params"]:
                self.pause()
                parameter.detach().add_(1)
            then()


def test_a_step_may_read_between_its_writes_or_raise(ranks):
    def run(world):
        def pause():
            time.sleep(0.002 * world.rank)

        model = sm.FSDP(Spread(lambda: None))
        optimizer, seen = Stumbling(model.parameters(), pause), []

        @torch.no_grad()
        def read():
            seen.extend(model(None).tolist())

        with sm.comm.record() as calls:
            optimizer.step(lambda: None)
        assert len(calls) == 2
        optimizer.step(read)
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        read()
        optimizer.step(read)
        if world.rank == 0:
            read()
        assert seen == [3, 3, 5, 5, 6, 6, 7, 7][: 6 if world.rank else 8]

    ranks(run, 3, backend="shm")


def test_one_rank_may_read_after_a_hook_that_ends_a_step_has_written(ranks):
    def run(world):
        model = sm.FSDP(Spread(lambda: None))
        optimizer = Stumbling(model.parameters(), lambda: None)
        optimizer.step(lambda: None)
        with register_optimizer_step_post_hook(lambda *_: [p.detach().add_(1) for p in model.parameters()]):
            optimizer.step(lambda: None)
        if world.rank == 0:
            with torch.no_grad():
                assert model(None).tolist() == [5, 5]
        world.barrier()

    ranks(run, 2, backend="shm")
