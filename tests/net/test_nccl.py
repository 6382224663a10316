"""The NCCL transport: its results, its number of launches, and the end of its communicators."""

import dataclasses
import gc
import time
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardmesh as sm
from shardmesh.comm.transports.network import nccl
from tests.comm.test_conformance import DTYPES, everyone, ops_for, reduced, same
from tests.emulated_cuda import open_communicators, watch
from tests.net.support import conformance_cases

pytestmark = pytest.mark.cuda


def needs_gpus(count):
    if torch.cuda.device_count() < count:
        pytest.skip(f"NCCL needs a GPU for each of {count} ranks")


def by_way_of_gpu(host, method, call, inputs, outputs):
    """Runs a GPU transport's `method` on copies that overlap as the CPU tensors do."""
    device, storages = torch.device("cuda", host.rank), {}

    def on_gpu(x):
        storage = x.untyped_storage()
        if storage.data_ptr() not in storages:
            storages[storage.data_ptr()] = storage.to(device=device)
        return x.new_empty(0, device=device).set_(storages[storage.data_ptr()], x.storage_offset(), x.shape, x.stride())

    host.barrier(call)
    sources, targets = list(map(on_gpu, inputs)), list(map(on_gpu, outputs))
    method(call, sources, targets)
    for output, target in zip(outputs, targets):
        output.data.copy_(target)


@contextmanager
def through_nccl(world):
    """A group whose CPU tensors go as GPU tensors do: the header over the host's transport, then the data."""
    with world.duplicate("world") as group:
        host, members = group._channel.host, group._channel.child()
        transport = nccl.NcclBackend().create(dataclasses.replace(members, device=torch.device("cuda", world.rank)))
        for name in ("broadcast", "all_reduce", "reduce_scatter", "all_gather", "all_to_all"):
            setattr(host, name, partial(by_way_of_gpu, host, getattr(transport, name)))
        yield group
        transport.close(None)


@pytest.mark.parametrize(("size", "pads"), [(3, True), (2, False)])
def test_conformance(gpus, size, pads):
    def run(world):
        with through_nccl(world) as group, mock.patch.object(nccl, "_pads_well", lambda tensors: pads):
            for case in conformance_cases(without=["test_shared_buffer"]):
                case(group)

    needs_gpus(size)
    gpus(run, size, backend="gloo")


@pytest.mark.parametrize("rows", [(8, 4, 12), (6, 7, 25), (1, 2, 1)], ids=["even", "uneven", "mostly on rank 0"])
def test_a_list_takes_one_launch_each_way(gpus, rows):
    def run(world):
        xs = [torch.arange(count * 3.0, device="cuda").view(count, 3) for count in rows]
        sizes = [[len(part) for part in x.tensor_split(world.size)] for x in xs]
        world.all_reduce(xs[0])
        with mock.patch.object(nccl, "_PADDING", 0), watch() as activity:
            gathered = world.all_gather(world.reduce_scatter(xs, "avg"), sizes=sizes)
        assert activity.nccl_calls == ["reduce_scatter", "all_gather"] and activity.host_waits == []
        assert all(map(torch.equal, gathered, xs))

    gpus(run, 4)


def test_padding_takes_no_kernel_for_each_rank():
    sizes = [3] * 1365 + [1] + [0] * 2730
    x = nccl._Divided(torch.arange(4096.0), None, sizes)
    blocks = list(nccl._blocks(x, rows := torch.zeros(4096, 3)))
    for block, in_rows in blocks:
        in_rows.copy_(block)
    assert len(blocks) == 2 and rows.flatten()[:4096].equal(x.whole)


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


@pytest.mark.parametrize("shared", [True, False])
def test_collectives_on_gpus(ranks, shared):
    needs_gpus(1 if shared else 2)
    ranks(on_gpus, 2, shared, backend=None)


def wait_until_none_is_open(world):
    """Those of earlier tests in this process end too."""
    torch.cuda.synchronize()
    deadline = time.monotonic() + 20
    while open_communicators():
        assert time.monotonic() < deadline, "a communicator has leaked"
        time.sleep(0.05)
        gc.collect()  # Autograd's thread may let go of a model a moment after backward has returned.
    world.barrier()


def test_ranks_close_their_groups_in_any_order_and_wait_for_nobody(gpus):
    def run(world):
        groups = [world.duplicate(name) for name in "abc"]
        results = [group.all_reduce(torch.ones(2, device="cuda"), async_op=True) for group in groups]
        for turn in range(2):
            if world.rank == turn:
                for group in groups[:: 1 - 2 * turn]:
                    group.close()
            world.barrier()
        assert all(handle.wait().eq(2).all() for handle in results)
        wait_until_none_is_open(world)

    gpus(run, 2)


def test_a_dropped_model_frees_its_communicator(gpus):
    def run(world):
        with world.duplicate("model") as group:
            model = sm.shard(torch.nn.Linear(4, 4).cuda(), group)
            model(torch.ones(4, device="cuda")).sum().backward()
            assert open_communicators() > 0
            del model
        wait_until_none_is_open(world)

    gpus(run, 2)


def test_a_job_exits_cleanly_though_nccl_is_slow_to_end(capfd):
    def run(world):
        end = dist.ProcessGroup.abort
        dist.ProcessGroup.abort = lambda group: (time.sleep(2.5), end(group), print("ended", flush=True))
        return world.all_reduce(torch.ones(1, device="cuda")).item()

    needs_gpus(2)
    assert sm.spawn(run, 2) == [2, 2]
    output = capfd.readouterr()
    assert output.out.count("ended") == 2 and "terminate" not in output.err
