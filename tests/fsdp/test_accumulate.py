"""`sm.accumulate` moves less, and gives what the plain loop gives."""

from collections import Counter, OrderedDict

import pytest
import torch
from torch import nn

import shardmesh as sm
from shardmesh.parallel.fsdp import accumulation
from tests.fsdp.parity import assert_same, everywhere, on_both, pair, plain_loss, stack

BATCHES = range(4)


def accumulate_reference(reference, size):
    sum(plain_loss(reference, rank, batch) / size for rank in range(size) for batch in BATCHES).backward()


@pytest.mark.parametrize("sized", [False, True])
@pytest.mark.parametrize(
    ("settings", "small", "gathers", "reductions"),
    [
        ({"reshard_after_forward": False}, False, 3, 3),
        ({"always_gathered": "a"}, False, 1 + 4 * 3, 1 + 4 * 2),
        ({}, False, 4 * 5, 4 * 3),
        ({}, True, 4 * 5, 3),
    ],
)
def test_what_is_gathered_and_reduced(ranks, settings, small, gathers, reductions, sized):
    def run(world):
        model, reference = pair(lambda: nn.Sequential(OrderedDict(zip("abc", stack()))), **settings)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(accumulation, "_SMALL", 2**20 if small else 0)
            for _ in range(3):
                with sm.comm.record() as calls:
                    sm.accumulate(
                        model, lambda b: plain_loss(model, world.rank, b), BATCHES if sized else iter(BATCHES)
                    )
                moved = Counter(call.name for call in calls if "FSDP unit" in call.label)
                assert (moved["all_gather"], moved["reduce_scatter"]) == (gathers, reductions)
                accumulate_reference(reference, world.size)
                assert_same(model, reference)

    ranks(run, 2, backend="gloo")


def test_converted_weights_in_shared_memory_are_made_once(ranks):
    def run(world):
        model, _ = pair(stack, compute_dtype=torch.float32)
        with sm.comm.record() as calls:
            sm.accumulate(model, lambda batch: plain_loss(model, world.rank, batch), BATCHES)
        assert sum("mixed precision" in call.label for call in calls) == 1

    ranks(run, 2, backend="shm")


@torch.no_grad()
def shrink(model, shard=lambda p: p):
    for parameter in model.parameters():
        (shard(parameter) if isinstance(parameter, sm.DTensor) else parameter).mul_(0.9)


def step(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer.step()
    optimizer.zero_grad()


ASIDES = {
    "a write": shrink,
    "an unseen write": lambda model: shrink(model, lambda p: p.to_local().data),
    "an evaluation": torch.no_grad()(lambda model: plain_loss(model, 0, 9)),
    "a forward that is dropped": lambda model: plain_loss(model, 0, 9),
    "a step": step,
    "freezing": lambda model: model[0].requires_grad_(False),
}


@everywhere
@pytest.mark.parametrize("settings", [{}, {"reshard_after_forward": False, "compute_dtype": torch.float32}])
def test_whatever_the_loss_function_does(ranks, settings, backend):
    def run(world):
        for aside in ASIDES.values():
            model, reference = pair(stack, **settings)

            def loss(batch, model=model, aside=aside):
                if batch in (1, 2):
                    aside(model)
                return plain_loss(model, world.rank, batch) + plain_loss(model, world.rank, batch + 4)

            sm.accumulate(model, loss, BATCHES)
            for batch in BATCHES:
                if batch in (1, 2):
                    aside(reference)
                sum(plain_loss(reference, rank, batch + at) / 2 for rank in range(2) for at in (0, 4)).backward()
            assert_same(model, reference, rtol=1e-4, atol=1e-5)

    ranks(run, 2, backend=backend)


@on_both
def test_an_exception_keeps_the_gradients_of_the_batches_before_it(ranks, backend):
    def run(world):
        model, reference = pair(stack, reshard_after_forward=False)
        with pytest.raises(ZeroDivisionError):
            sm.accumulate(model, lambda batch: plain_loss(model, world.rank, batch) + 0 / (4 - batch), range(6))
        accumulate_reference(reference, world.size)
        assert_same(model, reference)

    ranks(run, 2, backend=backend)


@on_both
def test_a_hook_sees_the_mean_gradient_of_each_batch(ranks, backend):
    def run(world):
        model, reference = pair(stack, reshard_after_forward=False)
        for each in (model, reference):
            each[1][0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        sm.accumulate(model, lambda batch: plain_loss(model, world.rank, batch), BATCHES)
        for batch in BATCHES:
            sum(plain_loss(reference, rank, batch) / 2 for rank in range(2)).backward()
        assert_same(model, reference)

    ranks(run, 2, backend=backend)
