"""The functions of torch.distributed on `init_process_group("shardmesh")`, against plain PyTorch in one process."""

import functools
import os
import signal
import subprocess
import sys
import time
import tomllib
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import shardmesh as sm
from tests.comm.test_conformance import data, everyone, same


def in_torch_job(world, fn, *args, backend="shardmesh", **options):
    hook = sys.excepthook
    dist.init_process_group(backend, timeout=options.pop("timeout", timedelta(seconds=60)), **options)
    try:
        return fn(world, *args)
    finally:
        dist.destroy_process_group()
        sys.excepthook = hook


def torch_job(*sizes, transports=("shm",), **options):
    """Makes a test that runs `fn(world)` with torch.distributed initialised."""

    def decorate(fn):
        @pytest.mark.parametrize("size", sizes)
        @pytest.mark.parametrize("transport", transports)
        def test(ranks, transport, size):
            ranks(functools.partial(in_torch_job, pg_options=transport, **options), size, fn, backend="shm")

        return test

    return decorate


def call(fn, *args, async_op, **kwargs):
    work = fn(*args, async_op=async_op, **kwargs)
    if async_op:
        assert work.wait() and work.is_completed() and work.is_success()
        work.get_future().wait()


@torch_job(1, 3)
def test_reductions(world):
    rank, size = world.rank, world.size
    ops = {
        ReduceOp.SUM: torch.add,
        ReduceOp.PRODUCT: torch.mul,
        ReduceOp.MAX: torch.maximum,
        ReduceOp.MIN: torch.minimum,
        ReduceOp.BAND: torch.bitwise_and,
        ReduceOp.BOR: torch.bitwise_or,
        ReduceOp.BXOR: torch.bitwise_xor,
    }
    for async_op in (False, True):
        for op, combine in ops.items():
            parts = everyone(world, (2 * size, 5), torch.int32)
            expected = functools.reduce(combine, parts)
            call(dist.all_reduce, x := parts[rank].clone(), op, async_op=async_op)
            same(x, expected)
            call(dist.reduce, x := parts[rank].clone(), size - 1, op, async_op=async_op)
            same(x, expected if rank == size - 1 else parts[rank])
            out = torch.empty(5, 2, dtype=torch.int32).t()
            call(dist.reduce_scatter_tensor, out, parts[rank].view(size, 2, 5), op, async_op=async_op)
            same(out, expected.chunk(size)[rank])
            lengths = [3, 0, 3] if size == 3 else [2]
            out = torch.empty(lengths[rank], 5, dtype=torch.int32)
            call(dist.reduce_scatter, out, list(parts[rank].split(lengths)), op, async_op=async_op)
            same(out, expected.split(lengths)[rank])
    parts = everyone(world, (7,), torch.complex64)
    dist.all_reduce(x := parts[rank].clone(), ReduceOp.AVG)
    torch.testing.assert_close(x, sum(parts) / size)
    dist.all_reduce(x := parts[rank].real.clone(), dist._make_nccl_premul_sum(0.5))
    same(x, sum(parts).real / 2)
    dist.all_reduce(x := data(rank, (4, 3)).relu().to_sparse(1))
    same(x.to_dense(), sum(part.relu() for part in everyone(world, (4, 3))))


@torch_job(1, 3)
def test_moves(world):
    rank, size, root = world.rank, world.size, world.size - 1
    for async_op in (False, True):
        for shape in [(), (0,), (2, 3)]:
            parts = everyone(world, shape)
            call(dist.broadcast, x := parts[rank].clone(), root, async_op=async_op)
            same(x, parts[root])
            call(dist.all_gather, out := [torch.empty(shape) for _ in parts], parts[rank], async_op=async_op)
            same(out, parts)
            call(dist.all_gather_into_tensor, out := torch.empty(size, *shape), parts[rank], async_op=async_op)
            same(out, torch.stack(parts))
            out = [torch.empty(shape) for _ in parts] if rank == root else None
            call(dist.gather, parts[rank], out, root, async_op=async_op)
            same(out, parts if rank == root else None)
            call(dist.scatter, x := torch.empty(shape), out, root, async_op=async_op)
            same(x, parts[rank])
        ragged = [data(peer, (peer, 2)) for peer in range(size)]
        call(dist.all_gather, out := list(map(torch.empty_like, ragged)), ragged[rank], async_op=async_op)
        same(out, ragged)
        table = [[data(7 * s + t, ((s + 2 * t) % 3, 2)) for t in range(size)] for s in range(size)]
        column = [row[rank] for row in table]
        call(dist.all_to_all, out := list(map(torch.empty_like, column)), table[rank], async_op=async_op)
        same(out, column)
        out, sizes = torch.empty_like(torch.cat(column)), (list(map(len, column)), list(map(len, table[rank])))
        call(dist.all_to_all_single, out, torch.cat(table[rank]), *sizes, async_op=async_op)
        same(out, torch.cat(column))
        call(dist.all_to_all_single, out := torch.empty(size), torch.arange(size) + 10.0 * rank, async_op=async_op)
        same(out, 10.0 * torch.arange(size) + rank)
        call(dist.barrier, async_op=async_op)


@torch_job(3)
def test_objects_groups_and_coalescing(world):
    rank, objects = world.rank, [{"rank": rank, "text": "é" * 300 * rank} for rank in range(3)]
    dist.all_gather_object(found := [None] * 3, objects[rank])
    assert found == objects
    dist.broadcast_object_list(found := [objects[rank]], 2)
    assert found == objects[2:]
    dist.gather_object(objects[rank], found := [None] * 3 if rank == 1 else None, 1)
    assert found == (objects if rank == 1 else None)
    dist.scatter_object_list(found := [None], objects if rank == 0 else None, 0)
    assert found == [objects[rank]]
    dist.send_object_list(objects[rank:], (rank + 1) % 3)
    dist.recv_object_list(found := [None] * (3 - (rank - 1) % 3), (rank - 1) % 3)
    assert found == objects[(rank - 1) % 3 :]

    for members in ([0, 2], [1, 2], [1]):
        group = dist.new_group(members)
        if rank in members:
            assert (dist.get_backend(group), group.name()) == ("shardmesh", "shardmesh")
            dist.all_reduce(x := torch.tensor(2.0**rank), group=group)
            assert x == sum(2.0**member for member in members)
            dist.destroy_process_group(group)
    dist.monitored_barrier(dist.new_group(backend="gloo"))

    xs = [torch.ones(2), torch.ones(3, dtype=torch.int64)]
    with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as batch:
        for x in xs:
            dist.all_reduce(x)
    batch.wait()
    dist.group.WORLD.allreduce(xs[0]).wait()
    assert [x.tolist() for x in xs] == [[9, 9], [3, 3, 3]]


@torch_job(3, transports=("shm", "gloo"))
def test_tagged_and_batched_messages(world):
    rank, after, before = world.rank, (world.rank + 1) % 3, (world.rank - 1) % 3
    for tag, length in [(1, 3), (2, 200_000), (1, 4)]:
        dist.send(data(rank + tag, (length,)), after, tag=tag)
    for tag, length in [(2, 200_000), (1, 3), (1, 4)]:
        x = torch.empty(length)
        assert dist.recv(x, before, tag=tag) == before
        same(x, data(before + tag, (length,)))

    inbox = torch.zeros(4, 3)
    receives = [dist.P2POp(dist.irecv, inbox[:, peer], peer) for peer in range(3)]
    sends = [dist.P2POp(dist.isend, data(3 * rank + peer, (4,)), peer) for peer in range(3)]
    for work in dist.batch_isend_irecv(receives + sends):
        work.wait()
    same(inbox, torch.stack([data(3 * peer + rank, (4,)) for peer in range(3)], 1))

    # Small receives are put off, and end however they are asked about, in any order.
    xs = torch.zeros(4, 1)
    works = [dist.irecv(x, before) for x in xs]
    for value in range(4):
        dist.send(torch.tensor([value + 1.0]), after)
    while not works[0].is_completed():
        time.sleep(0.001)
    assert works[2].wait() and works[1].wait() and works[3].get_future().wait()
    assert xs.flatten().tolist() == [1, 2, 3, 4]

    # A message does not wait behind a collective that its receiver has yet to join.
    if rank == 1:
        dist.recv(x := torch.empty(1), 0)
    work = dist.all_reduce(torch.ones(1), async_op=True)
    if rank == 0:
        dist.send(torch.ones(1), 1)
    work.wait()


@torch_job(2)
def test_a_receive_that_was_interrupted_can_be_waited_for_again(world):
    if world.rank == 0:
        work, before = dist.irecv(torch.zeros(1), 1), signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            work.wait()
        signal.signal(signal.SIGALRM, before)
        with pytest.raises(KeyboardInterrupt):
            work.wait(timedelta(seconds=5))
    world.barrier()


@torch_job(3, transports=("shm", "gloo"))
def test_receiving_from_any_source(world):
    if world.rank:
        time.sleep(0.1 * (world.rank - 1))  # Rank 1 has left by the time rank 2 sends.
        return dist.send(torch.tensor([world.rank]), 0, tag=5)
    x = torch.zeros(1, dtype=torch.int64)
    assert sorted((dist.recv(x, tag=5), int(x)) for _ in range(2)) == [(1, 1), (2, 2)]
    with pytest.raises(sm.PeerLostError, match="as did all the rest"):
        dist.recv(x)


@torch_job(3)
def test_mismatches_raise_on_every_rank(world):
    odd = world.rank == 2
    for fn, shown in [
        (lambda group: dist.all_reduce(torch.ones(8 + odd), group=group), r"rank 2 .*float32\[9\]"),
        (lambda group: dist.all_reduce(torch.ones(1), ReduceOp.MAX if odd else ReduceOp.SUM, group), r"\(max\)"),
        (lambda group: dist.all_reduce(torch.tensor(1), ReduceOp.BOR if odd else ReduceOp.BAND, group), "band"),
        (lambda group: dist.broadcast(torch.ones(1), int(odd), group, async_op=True).wait(), "root=1"),
        (lambda group: dist.barrier(group) if odd else dist.all_gather_object([0] * 3, 1, group), "barrier"),
        (
            lambda group: dist.scatter(torch.ones(2 + odd), None if world.rank else [torch.ones(2)] * 3, 0, group),
            r"float32\[3\]",
        ),
    ]:
        with pytest.raises(sm.RankMismatchError, match=shown):
            fn(dist.new_group())
    with pytest.raises(RuntimeError, match="ranks disagree"):
        dist.all_reduce(torch.ones(1 + odd), group=dist.new_group(), async_op=True).get_future().wait()
    with pytest.raises(sm.RankMismatchError, match=r"sent float32\[2\] with tag 0, but rank 2 .* float32\[3\]"):
        if world.rank == 0:
            dist.send(torch.ones(2), 2)
        dist.recv(torch.ones(3), 0) if odd else dist.barrier()


@torch_job(2)
def test_bad_arguments_leave_the_group_open(world):
    x = torch.ones(3)
    for fn, shown in [
        (lambda: dist.all_gather_into_tensor(torch.empty(5), x), "as many elements"),
        (lambda: dist.reduce_scatter_tensor(x, torch.empty(6, dtype=torch.float64)), "must be torch.float32"),
        (lambda: dist.all_gather([x], x), "each of the 2 ranks"),
        (lambda: dist.all_to_all_single(x, x), "cannot split 3 rows"),
        (lambda: dist.all_reduce(x, ReduceOp.BOR), "takes integers"),
        (lambda: dist.all_reduce(x.long(), ReduceOp.AVG), "cannot average"),
        (lambda: dist.send(x, group_dst=2), "outside the group"),
    ]:
        with pytest.raises(ValueError, match=shown):
            fn()
    dist.all_reduce(x)
    assert x.tolist() == [2, 2, 2]


@torch_job(2)
def test_waits_can_be_limited_and_autograd_sees_no_write(world):
    weight, x = torch.ones(2, requires_grad=True), torch.ones(2)
    loss = (weight * x).sum()
    if world.rank:
        world.barrier()
    work = dist.all_reduce(x, async_op=True)
    if not world.rank:
        with pytest.raises(sm.CommunicationTimeoutError):
            work.wait(timedelta(milliseconds=10))
        assert not work.is_completed()
        world.barrier()
    same(work.get_future().wait(), [torch.full((2,), 2.0)])
    loss.backward()


@pytest.mark.parametrize("backend", ["gloo", "cpu:gloo", "shardmesh"])
def test_init_joins_torch_distributed(ranks, backend):
    def join(_):
        assert dist.group.WORLD.name() == backend.removeprefix("cpu:")
        sm.shutdown()
        port = os.environ.pop("MASTER_PORT")
        total = sm.init().all_reduce(torch.tensor(dist.get_rank() + 1))
        sm.shutdown()
        dist.all_reduce(total)
        os.environ["MASTER_PORT"] = port
        return int(total)

    # Any other plugin leaves "cpu:gloo" without a name, and PyTorch registers one in pooled ranks that import enough.
    start = sm.spawn if backend == "cpu:gloo" else ranks
    assert start(functools.partial(in_torch_job, backend=backend), 3, join, backend="shm") == [18] * 3


def test_the_entry_point_registers_the_backend_and_loads_nothing_else(tmp_path):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (info := tmp_path / "shardmesh-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: shardmesh\nVersion: 0\n")
    target = project["entry-points"]["torch.backends"]["shardmesh"]
    (info / "entry_points.txt").write_text(f"[torch.backends]\nshardmesh = {target}\n")
    program = """
assert "shardmesh.comm" not in sys.modules
import torch.distributed as dist
dist.init_process_group("shardmesh", store=dist.HashStore(), rank=0, world_size=1)
dist.barrier()
"""
    for first in ("torch", "shardmesh"):
        subprocess.run([sys.executable, "-c", f"import sys, {first}{program}"], cwd=tmp_path, check=True)


def test_monitored_barrier_passes_or_names_the_missing_rank(ranks):
    def run(world):
        dist.monitored_barrier()
        dist.monitored_barrier(dist.group.WORLD, timedelta(seconds=30), wait_all_ranks=True)
        dist.monitored_barrier(dist.new_group(backend="gloo"))
        if dist.get_rank() == 1:
            world.barrier()
            with pytest.raises(sm.CommunicationError):
                dist.barrier()
            return
        with pytest.raises(sm.CommunicationTimeoutError, match=r"rank 1 .* monitored_barrier within 0.2 s") as caught:
            dist.monitored_barrier(timeout=timedelta(seconds=0.2))
        assert list(caught.value.missing) == [1]
        world.barrier()

    ranks(in_torch_job, 3, run, backend="shm")
