"""The NCCL transport. Without a GPU, Gloo stands in for NCCL on CPU tensors, and is held to NCCL's limits."""

import dataclasses
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardmesh as sm
from shardmesh.comm.transports.network import nccl
from tests.comm.test_conformance import DTYPES, everyone, ops_for, reduced, same
from tests.net.support import conformance_cases

NCCL_DTYPES = set(DTYPES) - {torch.int16, torch.complex64, torch.complex128}


class StandIn(dist.ProcessGroupGloo):
    """Takes the constructor arguments of ProcessGroupNCCL."""

    class Options:
        def __init__(self, is_high_priority_stream):
            self._timeout = None

    def __init__(self, store, rank, size, options):
        assert isinstance(options._timeout, timedelta)
        super().__init__(store, rank, size, options._timeout)


def as_strict_as_nccl(find, launches):
    def operation(group, name):
        def run(*arguments):
            *operands, options = arguments
            tensors = [x for each in operands for x in (each if isinstance(each, list) else [each])]
            tensors = [x for x in tensors if isinstance(x, torch.Tensor)]
            assert options.asyncOp and all(x.is_contiguous() for x in tensors)
            assert len({x.dtype for x in tensors}) == 1 and tensors[0].dtype in NCCL_DTYPES
            assert name == "all_to_all_single" or all(x.numel() for x in tensors)
            if "reduce" in name and tensors[0].is_floating_point():
                assert options.reduceOp not in (dist.ReduceOp.MAX, dist.ReduceOp.MIN), "NCCL would drop NaN"
            if name == "reduce" and options.rootRank != group.rank():
                operands = [[tensors[0].clone()]]  # Gloo overwrites the input of every rank, and NCCL the root's alone.
            launches.append(name)
            return find(group, name)(*operands, options)

        return run

    return operation


@contextmanager
def through_stand_in(world, gpu):
    """A group whose CPU tensors go as GPU tensors do: the header over the host's transport, then the data."""
    launches = []
    with ExitStack() as stack:
        for patch in (
            mock.patch.object(dist, "ProcessGroupNCCL", StandIn, create=True),
            mock.patch.object(nccl, "identify", lambda device: [gpu]),
            mock.patch.object(nccl, "operation", as_strict_as_nccl(nccl.operation, launches)),
        ):
            stack.enter_context(patch)
        group = stack.enter_context(world.duplicate("world"))
        host = group._channel.host
        transport = nccl.NcclBackend().create(dataclasses.replace(group._channel.child(), backend="nccl"))
        if transport is not None:
            stack.callback(transport.close, None)
            for name in ("broadcast", "all_reduce", "reduce_scatter", "all_gather", "all_to_all"):
                method = getattr(transport, name)
                setattr(host, name, lambda call, *args, method=method: (host.barrier(call), method(call, *args)))
        yield group if transport else None, launches


@pytest.mark.parametrize(("size", "padding"), [(2, 1 << 20), (3, 0)])
def test_conformance_with_a_stand_in(ranks, size, padding):
    def run(world):
        with through_stand_in(world, f"gpu {world.rank}") as (group, launches):
            with mock.patch.object(nccl, "_PADDING", padding):
                for case in conformance_cases(without=["test_shared_buffer"]):
                    case(group)
            assert len(set(launches)) == 5 + (not padding)
            launches.clear()
            xs = [torch.ones(length, 3) for length in (6, 7, 12, 25)]
            sizes = [[len(part) for part in x.tensor_split(size)] for x in xs]
            group.all_gather(group.reduce_scatter(xs, "avg"), sizes=sizes)
            assert len(launches) == 2

    ranks(run, size, backend="gloo")


def test_ranks_that_share_a_gpu_decline_nccl(ranks):
    def run(world):
        with through_stand_in(world, f"gpu {world.rank % 2}") as (group, _):
            return group is None

    assert ranks(run, 3, backend="gloo") == [True] * 3


def on_gpus(world, shared):
    device = torch.device("cuda", 0 if shared else world.rank)
    torch.cuda.set_device(device)
    for dtype in DTYPES:
        for length in (0, 1, 9001):
            parts = everyone(world, (length,), dtype)
            x = parts[world.rank].to(device)
            for op in ops_for(dtype):
                expected = reduced(parts, op)
                torch.testing.assert_close(world.all_reduce(x, op).cpu(), expected)
                torch.testing.assert_close(world.reduce_scatter(x, op).cpu(), expected.tensor_split(2)[world.rank])
            same(world.all_gather(x).cpu(), torch.cat(parts))
            same(world.broadcast(x, 1).cpu(), parts[1])
            same(world.all_to_all(x).cpu(), torch.cat([part.tensor_split(2)[world.rank] for part in parts]))
    assert world._channel._devices[device].__class__.__name__ == ("Staged" if shared else "NcclTransport")

    # The input is still being made on a side stream when the call is issued.
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(1 << 20, device=device)
        torch.cuda._sleep(200_000_000)
        x += world.rank + 1
        if not shared:
            torch.cuda.set_sync_debug_mode("error")
        handle = world.all_reduce(x, async_op=True)
        torch.cuda.set_sync_debug_mode("default")
    assert handle.wait().eq(3).all()
    with pytest.raises(sm.RankMismatchError):
        world.all_reduce(torch.ones(8 + world.rank, device=device))


@pytest.mark.cuda
@pytest.mark.parametrize("shared", [True, False])
def test_collectives_on_gpus(ranks, shared):
    if not shared and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    ranks(on_gpus, 2, shared, backend=None)
