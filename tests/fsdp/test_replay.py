"""A step that repeats the last needs few exchanges, and one that does not is still right."""

import random
from unittest import mock

import pytest
import torch
from torch import nn

import shardmesh as sm
from shardmesh.parallel.fsdp.buckets import Bucket
from tests.fsdp.parity import NCCL, assert_same, everywhere, pair, plain_loss, stack, train
from tests.fsdp.test_control_flow import PATHS, Routed, along


def exchanges(calls):
    return [call.label for call in calls if "FSDP unit" not in call.label]


@pytest.mark.parametrize("settings", [{}, {"activation_checkpointing": True}, {"reshard_after_forward": False}])
def test_a_steady_step_has_at_most_six_exchanges(ranks, settings):
    def run(world):
        model, _ = pair(lambda: stack(9), **settings)
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(3):
            with sm.comm.record() as calls:
                plain_loss(model, world.rank, step).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            assert step == 0 or len(exchanges(calls)) <= 6, exchanges(calls)

    ranks(run, 2, backend="gloo")


@pytest.mark.parametrize("path", ["an expert each", "opposite orders", "repeated"])
def test_paths_that_differ_but_stay_are_replayed_with_the_same_collectives(ranks, path):
    def run(world):
        model, _ = pair(Routed)
        steps = []
        for _ in range(4):
            model.zero_grad()
            with sm.comm.record() as calls:
                along(PATHS[path])(model, world.rank, 0).backward()
            moved = [(call.name, call.label) for call in calls if "FSDP unit" in call.label]
            steps.append((moved, len(exchanges(calls)), [p.grad.to_local().clone() for p in model.parameters()]))
        assert steps[3][0] == steps[1][0] and steps[3][1] < steps[0][1]
        torch.testing.assert_close(steps[3][2], steps[1][2], rtol=0, atol=0)

    ranks(run, 2, backend="gloo")


@everywhere
@pytest.mark.parametrize("bucket_mb", [0, 25])
def test_paths_that_change_after_they_were_steady(ranks, bucket_mb, backend):
    def path(rank, step):
        chance = random.Random(f"{rank} {step // 3}")
        return [0, 1, 2] if step // 3 % 2 == 0 else [chance.randrange(3) for _ in range(chance.randint(0, 2))]

    def run(world):
        mesh = sm.DeviceMesh((2, 2)) if world.size == 4 else world
        model, reference = pair(lambda: Routed(3), mesh, bucket_mb=bucket_mb)
        train(model, reference, along(path), steps=12)

    ranks(run, 4 if bucket_mb else 2, backend=backend)


@everywhere
@pytest.mark.parametrize("fault", ["exception", "no backward"])
def test_errors_in_a_replayed_step_reach_every_rank(ranks, fault, backend):
    def run(world):
        model, reference = pair(stack)
        train(model, reference, steps=3)
        if fault == "no backward":
            with pytest.raises(sm.RankMismatchError, match=r"ranks \[1\] began a training forward"):
                for step in range(2):
                    loss = plain_loss(model, world.rank, step)
                    if world.rank == 0:
                        loss.backward()
            return
        hook = lambda module, args, output: (world.rank and output.register_hook(lambda _: 1 / 0), None)[1]  # noqa: E731
        handle = model[1].register_forward_hook(hook)
        with pytest.raises(ZeroDivisionError if world.rank else RuntimeError):
            plain_loss(model, world.rank, 0).backward()
        handle.remove()
        model.zero_grad()
        train(model, reference)
        assert_same(model, reference)

    ranks(run, 2, backend=backend)


@everywhere
@pytest.mark.parametrize("axes", [{"dp": 2}, {"replica": 2, "dp": 2}], ids="-".join)
def test_a_rank_that_runs_out_of_memory_within_a_round_fails_all(ranks, axes, backend):
    def run(world):
        model, _ = pair(stack, sm.DeviceMesh(axes))
        plain_loss(model, world.rank, 0).backward()
        loss, reduce = plain_loss(model, world.rank, 1), Bucket.reduce

        def reduce_or_fail(bucket, *arguments):
            if world.rank == 1 and bucket.index == 2:
                raise torch.OutOfMemoryError("out of memory")
            return reduce(bucket, *arguments)

        with mock.patch.object(Bucket, "reduce", reduce_or_fail), pytest.raises(Exception) as caught:
            loss.backward()
        with pytest.raises(sm.CommunicationError):
            plain_loss(model, world.rank, 2)
        assert world.rank == 1 or isinstance(caught.value, sm.CommunicationError)
        return str(caught.value)

    messages = ranks(run, 2 ** len(axes), backend=backend)
    assert "out of memory" in messages[1]
    # NCCL names nobody, and a rank that was not waiting for rank 1 names the one that it was waiting for.
    assert backend == NCCL or "rank 1" in messages[0], messages
