"""Shared memory never shows: writes that FSDP cannot see, slow ranks and forked children get one process's answer."""

import os
import time

import pytest
import torch
from torch import nn

from tests.fsdp.parity import assert_same, data, pair, stack, train

in_both_precisions = pytest.mark.parametrize("compute_dtype", [None, torch.float32])


def evaluate(model, dtype=None):
    with torch.no_grad():
        return model(data(0, 9).to(dtype or torch.float64)).double()


def assert_evaluates_alike(model, reference):
    torch.testing.assert_close(evaluate(model), evaluate(reference), rtol=1e-4, atol=1e-5)


def train_a_step(model, reference):
    train(model, reference, steps=1, rtol=1e-4, atol=1e-5, check_dtype=False)


SHARDS = {
    "to_local": lambda p: p.to_local(),
    "to_local, then data": lambda p: p.to_local().data,
    "data, then to_local": lambda p: p.data.to_local(),
    "numpy": lambda p: torch.from_numpy(p.detach().to_local().numpy()),
    "a view": lambda p: p.detach().unsqueeze(-1).to_local(),
}


@in_both_precisions
@pytest.mark.parametrize("kept", [False, True])
@pytest.mark.parametrize("shard", SHARDS)
def test_writes_through_a_shard_by_ranks_that_are_out_of_step(ranks, shard, kept, compute_dtype):
    def run(world):
        model, reference = pair(stack, compute_dtype=compute_dtype)
        earlier = [SHARDS[shard](p) for p in model.parameters()] if kept else None
        for late in range(2):
            train_a_step(model, reference)
            for limit in (0.3, 0.2):
                time.sleep(0.01 * (world.rank == late))  # the other rank writes while this one has yet to evaluate
                assert_evaluates_alike(model, reference)
                time.sleep(0.01 * (world.rank != late))
                with torch.no_grad():
                    for x in [*(earlier or map(SHARDS[shard], model.parameters())), *reference.parameters()]:
                        x.mul_(1.5).clamp_(-limit, limit)
        train_a_step(model, reference)

    ranks(run, 2, backend="shm")


@in_both_precisions
def test_one_rank_may_read_its_shards_and_one_may_evaluate(ranks, compute_dtype):
    def run(world):
        model, reference = pair(stack, compute_dtype=compute_dtype)
        state = model.state_dict()
        for alone in (0, 1, 0):
            if world.rank == 0:
                assert all(p.to_local().isfinite().all() for p in model.parameters())
            train_a_step(model, reference)
            for p in (*model.parameters(), *reference.parameters()):
                p.data.mul_(0.9)
            if world.rank == alone:
                assert_evaluates_alike(model, reference)
            world.barrier()
        torch.testing.assert_close(
            {name: x.full_tensor() for name, x in state.items()}, dict(reference.state_dict()), rtol=1e-4, atol=1e-5
        )

    ranks(run, 2, backend="shm")


@pytest.mark.parametrize("shard", ["to_local", "data, then to_local"])
def test_a_write_that_leaves_some_ranks_rows_as_they_were(ranks, shard):
    def run(world):
        model, reference = pair(lambda: nn.Linear(5, 1))
        with torch.no_grad():
            time.sleep(0.01 * (world.rank == 0))
            SHARDS[shard](model.bias).add_(1)
            reference.bias.add_(1)
        assert_evaluates_alike(model, reference)
        assert_same(model, reference)

    ranks(run, 3, backend="shm")


def test_a_forked_child_gets_the_weights_as_of_the_fork_or_an_error(ranks):
    def run(world):
        model, reference = pair(stack)
        train_a_step(model, reference)
        to_child, to_parent = os.pipe(), os.pipe()
        if (child := os.fork()) == 0:
            status = 1
            try:
                assert_evaluates_alike(model, reference)
                os.write(to_parent[1], b".")
                os.read(to_child[0], 1)
                for use in (lambda: evaluate(model), lambda: model[0][0].weight.to_local()):
                    with pytest.raises(RuntimeError, match="forked from a rank"):
                        use()
                status = 0
            finally:
                os._exit(status)
        os.close(to_parent[1])
        os.read(to_parent[0], 1)
        train_a_step(model, reference)
        os.write(to_child[1], b".")
        assert os.waitpid(child, 0)[1] == 0
        for end in (*to_child, to_parent[0]):
            os.close(end)

    ranks(run, 2, backend="shm")
