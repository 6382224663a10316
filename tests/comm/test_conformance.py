"""Every operation, on every transport, against plain PyTorch in one process."""

import asyncio
import contextlib
import functools
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import shardmesh as sm
from shardmesh.comm import channel

BACKENDS = ["simulated", "shm", "gloo"]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]
DTYPES = [torch.bool, *INTEGERS, *FLOATS, *COMPLEX]
SHAPES = [(), (0,), (1,), (7,), (3, 0, 2), (5, 7, 3), (70_001,)]


def conformance(fn):
    """Makes a test that runs `fn(world)` on each transport, with 1 to 4 ranks.

    Shared memory runs it twice, so that repeated calls take their shortcuts, and once more with shortcuts off.
    """

    @pytest.mark.parametrize("size", [1, 2, 3, 4])
    @pytest.mark.parametrize("backend", [*BACKENDS, "shm, no shortcuts"])
    def test(ranks, backend, size):
        if backend == "shm":
            ranks(with_shortcuts, size, fn, backend="shm")
        elif backend == "shm, no shortcuts":
            ranks(without_shortcuts, size, fn, backend="shm")
        else:
            ranks(fn, size, backend=backend)

    test.__doc__ = fn.__doc__
    return test


def with_shortcuts(world, fn):
    assert world._channel.shortcuts or world.size == 1
    fn(world)
    fn(world)


def without_shortcuts(world, fn):
    with mock.patch.object(channel, "shortcuts_for", return_value=None), world.duplicate("world") as group:
        assert group._channel.shortcuts is None
        fn(group)


def data(rank, shape, dtype=torch.float32):
    """Values of both signs that differ between ranks, and whose sums and products are exact in every dtype."""
    generator = torch.Generator().manual_seed(rank)
    x = torch.randint(-3, 4, shape, generator=generator)
    if dtype.is_complex:
        x = x + 1j * torch.randint(-3, 4, shape, generator=generator)
    elif dtype in (torch.float32, torch.float64) and len(shape) > 1:
        x = x + torch.randint(-8, 9, shape, generator=generator) / 8
    return x > 0 if dtype is torch.bool else x.to(dtype)


def everyone(world, shape, dtype=torch.float32):
    return [data(rank, shape, dtype) for rank in range(world.size)]


def reduced(parts, op):
    combine = {"sum": torch.add, "avg": torch.add, "product": torch.mul, "max": torch.maximum, "min": torch.minimum}
    total = functools.reduce(combine[op], parts)
    return total / len(parts) if op == "avg" else total


def ops_for(dtype):
    ops = ["sum", "product"] if dtype.is_complex else ["sum", "product", "max", "min"]
    return [*ops, "avg"] if dtype in FLOATS + COMPLEX else ops


def same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@conformance
def test_reductions_of_every_dtype(world):
    for dtype in DTYPES:
        for shape in [(11,), (9001,)]:
            parts = everyone(world, shape, dtype)
            for op in ops_for(dtype):
                x, expected = parts[world.rank].clone(), reduced(parts, op)
                check = assert_close if op == "avg" else same
                check(world.all_reduce(x, op), expected)
                check(world.reduce_scatter(x, sm.ReduceOp(op)), expected.tensor_split(world.size)[world.rank])
                same(x, parts[world.rank])


@conformance
def test_reductions_of_every_shape(world):
    root = world.size - 1
    for shape in SHAPES:
        parts = everyone(world, shape)
        x, expected = parts[world.rank].clone(), reduced(parts, "sum")
        same(world.all_reduce(x), expected)
        same(world.reduce(x, "sum", root), expected if world.rank == root else None)
        for dim in range(-len(shape), len(shape)):
            same(world.reduce_scatter(x, dim=dim), expected.tensor_split(world.size, dim)[world.rank])
        assert world.all_reduce_(x) is x
        same(x, expected)


@conformance
def test_max_and_min_propagate_nan(world):
    for dtype in FLOATS:
        for length in (world.size + 1, 20_000):
            parts = everyone(world, (length,), dtype)
            for rank, part in enumerate(parts):
                part[rank] = torch.nan
            for op in ("max", "min", "sum"):
                same(world.all_reduce(parts[world.rank], op), reduced(parts, op))


@conformance
def test_reductions_give_the_same_bits_everywhere(world):
    for length in (5, 3000, 300_000):
        x = torch.randn(length, generator=torch.Generator().manual_seed(world.rank))
        results = world.all_gather_list(world.all_reduce(x))
        for result in [*results, world.all_reduce(x)]:
            same(result, results[0])


@conformance
def test_moves_of_every_dtype_and_shape(world):
    root = world.size // 2
    for dtype, shape in [*((dtype, (5, 3)) for dtype in DTYPES), *((torch.float32, shape) for shape in SHAPES)]:
        parts = everyone(world, shape, dtype)
        x = parts[world.rank].clone()
        same(world.broadcast(x, root), parts[root])
        same(world.all_gather(x), torch.cat([torch.atleast_1d(part) for part in parts]))
        for dim in range(len(shape)):
            same(world.all_gather(x, dim), torch.cat(parts, dim))
            part = world.scatter(x if world.rank == root else None, root, dim)
            same(part, parts[root].tensor_split(world.size, dim)[world.rank])
            same(world.gather(part, root, dim), parts[root] if world.rank == root else None)
        same(x, parts[world.rank])
        assert world.broadcast_(x, root) is x
        same(x, parts[root])


@conformance
def test_all_gather_list(world):
    parts = [data(rank, [(2, 3), (0,), (), (9001, 5)][rank]) for rank in range(world.size)]
    same(world.all_gather_list(parts[world.rank]), parts)


@conformance
def test_all_to_all(world):
    for shape in [(5, 7, 2), (1, 2, 0), (300, 401, 1)]:
        parts = everyone(world, shape)
        for split, concat in [(0, 0), (0, 1), (1, 0), (1, 1), (2, -2)]:
            expected = torch.cat([part.tensor_split(world.size, split)[world.rank] for part in parts], concat)
            result = world.all_to_all(parts[world.rank], split, concat)
            same(result, expected)
            if split != concat:
                same(world.all_to_all(result, concat, split), parts[world.rank])


@conformance
def test_explicit_sizes(world):
    rank, sizes, other = world.rank, [2, 0, 5, 1][: world.size], [0, 3, 1, 4][: world.size]
    wholes = everyone(world, (sum(other), sum(sizes), 3))
    whole, part = wholes[0], wholes[0].split(sizes, 1)[rank]
    same(world.all_gather(part, 1, sizes=sizes), whole)
    same(world.scatter(whole, 0, 1, sizes=sizes), part)
    same(world.gather(part, 0, 1, sizes=sizes), whole if rank == 0 else None)
    same(world.reduce_scatter(wholes[rank], dim=1, sizes=sizes), sum(wholes).split(sizes, 1)[rank])
    same(world.all_to_all(part, 0, 1, split_sizes=other, concat_sizes=sizes), whole.split(other)[rank])

    table = [[(3 * source + target) % 4 for target in range(world.size)] for source in range(world.size)]
    ragged = [data(source, (sum(row), 2)) for source, row in enumerate(table)]
    expected = torch.cat([x.split(row)[rank] for x, row in zip(ragged, table)])
    column = [row[rank] for row in table]
    same(world.all_to_all(ragged[rank], split_sizes=table[rank], concat_sizes=column), expected)
    same(world.all_to_all(ragged[rank], split_sizes=table[rank]), expected)


@conformance
def test_lists_of_mixed_dtypes(world):
    small = [((3,), torch.bfloat16), ((0, 2), torch.float32), ((5, 3), torch.float64), ((1,), torch.float16)]
    for specs in (small, [*small, ((701, 301), torch.float32), *small, ((90_001,), torch.bfloat16)], []):
        parts = [everyone(world, *spec) for spec in specs]
        xs, totals = [each[world.rank].clone() for each in parts], [reduced(each, "sum") for each in parts]
        same(world.broadcast(xs, world.size - 1), [each[-1] for each in parts])
        same(world.all_reduce(xs), totals)
        same(world.all_gather(xs), [torch.cat(each) for each in parts])
        sizes = [[len(part) for part in total.tensor_split(world.size)][::-1] for total in totals]
        shards = world.reduce_scatter(xs, "avg", sizes=sizes)
        assert_close(shards, [(total / world.size).split(own)[world.rank] for total, own in zip(totals, sizes)])
        out = [torch.empty_like(x) for x in xs]
        world.all_gather(shards, out=out, sizes=sizes)
        assert_close(out, [total / world.size for total in totals])
        world.all_reduce_(xs)
        same(xs, totals)


@conformance
def test_views_as_inputs_and_outputs(world):
    """Each rank uses another layout, and elements outside a view stay as they were."""
    views = [
        lambda b: b[:4, :6],
        lambda b: b[2:8, 1:5].t(),
        lambda b: b.view(-1)[5:29].view(4, 6),
        lambda b: b[::3, ::2],
    ]
    parts = everyone(world, (4, 6))
    sizes = [part.shape[1] for part in parts[0].tensor_split(world.size, 1)]
    for shift in range(4):
        view = views[(world.rank + shift) % 4]
        for write, expected in [
            (world.all_reduce_, sum(parts)),
            (world.broadcast_, parts[0]),
            (lambda x: world.all_gather(parts[0].tensor_split(world.size, 1)[world.rank], 1, x, sizes=sizes), parts[0]),
            (lambda x: world.reduce_scatter(x.repeat(world.size, 1), out=x), sum(parts)),
        ]:
            base, reference = torch.full((12, 12), 99.0), torch.full((12, 12), 99.0)
            view(base).copy_(parts[world.rank])
            view(reference).copy_(expected)
            same(world.all_gather(view(base)), torch.cat(parts))
            write(view(base))
            same(base, reference)


@conformance
def test_lazy_views_and_autograd(world):
    for shape in [(1,), (3,)]:
        parts = everyone(world, shape, torch.complex64)
        for _ in range(2):
            same(world.all_reduce(parts[world.rank]), sum(parts))
            same(world.all_reduce(parts[world.rank].conj()), sum(parts).conj())
            same(world.all_reduce(parts[world.rank].imag), sum(parts).imag)
            same(world.all_reduce(parts[world.rank].conj().imag), -sum(parts).imag)
    same(world.all_reduce(torch.ones(1).expand(5)), torch.full((5,), float(world.size)))
    for _ in range(3):
        weight, x = torch.ones(3, requires_grad=True), torch.ones(3)
        assert not world.all_reduce(weight.detach()).requires_grad and world.all_reduce(weight).requires_grad
        loss = (weight * x).sum()
        world.all_reduce_(x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        with torch.inference_mode():
            same(world.all_reduce_(torch.ones(3), async_op=True).wait(), x)
            same(world.all_reduce_(torch.ones(3)), x)


@conformance
def test_outputs_that_overlap_inputs(world):
    for length in (3, 3, 100_000, 100_000):
        parts = everyone(world, (length,))
        for slot in (world.rank, 0):
            out = torch.zeros(world.size, length)
            out[slot] = parts[world.rank]
            same(world.all_gather(out[slot], out=out.view(-1)), torch.cat(parts))
            wholes = everyone(world, (world.size * length,))
            x = wholes[world.rank].clone()
            same(world.reduce_scatter(x, out=x.view(-1, length)[slot]), sum(wholes).view(-1, length)[world.rank])
        x = parts[world.rank].clone()
        world.all_reduce_([x, x, x[1:]])
        same(x, sum(parts))


@conformance
def test_messages(world):
    """Everybody sends before anybody receives, large messages too."""
    if world.size == 1:
        return
    after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    specs = [((), torch.int64), ((0, 3), torch.bool), ((1_000_003,), torch.float32), ((5, 4), torch.bfloat16)] * 2
    for spec in specs:
        x = data(world.rank, *spec)
        with torch.inference_mode():
            world.send(x.t(), after)
        x.zero_()
    world.barrier()
    for spec in specs:
        same(x := world.recv(before), data(before, *spec).t())
        assert not x.is_inference()
    handle = world.recv(before, async_op=True)
    x = torch.ones(2)
    world.all_reduce_(x, async_op=True)
    world.send(x, after, async_op=True)
    same(handle.wait(), torch.full((2,), float(world.size)))


@conformance
def test_out_takes_any_layout_and_a_wrong_one_loses_nothing(world):
    size, rank = world.size, world.rank
    for rows in (3, 9000):
        parts = everyone(world, (size * 2, rows))
        x, first = parts[rank], parts[0].tensor_split(size)[rank]

        def recv(out, x=x):
            world.send(x, (rank + 1) % size)
            return world.recv((rank - 1) % size, out=out)

        calls = [
            (functools.partial(world.scatter, x), first),
            (functools.partial(world.all_to_all, x), torch.cat([part.tensor_split(size)[rank] for part in parts])),
            (functools.partial(world.gather, x), None if rank else torch.cat(parts)),
            *[(recv, parts[rank - 1])] * (size > 1),
        ]
        for call, expected in calls:
            shape = (1, 1) if expected is None else expected.shape
            for out in (torch.zeros(shape, requires_grad=True), torch.zeros(shape[::-1]).t()):
                result = call(out=out)
                assert result is None if expected is None else (result is out and out._version)
                same(result, expected)
            with contextlib.nullcontext() if expected is None else pytest.raises(ValueError, match="out is int64"):
                call(out=torch.zeros(shape, dtype=torch.int64))
        if size > 1:
            same(world.recv((rank - 1) % size), parts[rank - 1])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_message_passes_a_collective_that_does_not_write_it(ranks, backend):
    def run(world):
        x = torch.ones(4)
        if world.rank == 0:
            handle = world.all_reduce_(x, async_op=True)
            world.send(torch.tensor(7), 1)
            world.send(x[2:], 1)
        else:
            assert world.recv(0) == 7
            handle = world.all_reduce_(x, async_op=True)
            assert world.recv(0).tolist() == [2, 2]
        assert handle.wait().tolist() == [2] * 4

    ranks(run, 2, backend=backend, config=sm.CommunicationConfig(timeout=20))


@pytest.mark.parametrize("backend", ["simulated", "shm"])
def test_a_callback_may_make_blocking_calls(ranks, backend):
    def run(world):
        seen, gate = [], world.duplicate("gate")
        if world.rank:
            gate.barrier()
            return [world.all_reduce(torch.tensor(value)).item() for value in (1, 2, 3)]
        first, last = (world.all_reduce(torch.tensor(value), async_op=True) for value in (1, 3))
        first.add_done_callback(lambda done: seen.extend([done.result(), world.all_reduce(torch.tensor(2))]))
        gate.barrier()
        assert last.try_wait(20)
        return [x.item() for x in (*seen, last.result())]

    assert ranks(run, 2, backend=backend) == [[2, 4, 6]] * 2


@conformance
def test_asynchronous_calls_keep_their_order(world):
    a, b, c = (everyone(world, (50_000,), torch.float64)[world.rank] * scale for scale in (1, 2, 3))
    total = sum(everyone(world, (50_000,), torch.float64))
    first = world.all_reduce(a, async_op=True)
    second = world.all_reduce(b)
    third = world.all_reduce_(c, async_op=True)
    fourth = world.submit(lambda: world.all_reduce(c) + world.broadcast(c, async_op=True).wait())
    same(fourth.wait(), 3 * total * (world.size + 1))
    same([third.wait(), second, first.wait()], [3 * total, 2 * total, total])
    assert first.done() and first.try_wait(0) and first.result() is first.wait()

    async def gather():
        return await world.all_gather_object(world.rank, async_op=True)

    assert asyncio.run(gather()) == list(range(world.size))


@conformance
def test_waiting_tells_the_truth(world):
    """The last rank holds back until the others, on another group, let it go."""
    if world.size == 1:
        assert world.try_barrier(0)
        return
    with world.duplicate("gate") as gate:
        early = world.rank < world.size - 1
        if early:
            assert not world.try_barrier(0.01) and not world.try_barrier(0)
        gate.barrier()
        assert world.try_barrier(30) if world.rank % 2 else world.barrier() is None
        if not early:
            gate.barrier()
        handle = world.all_reduce(torch.ones(1), async_op=True)
        if early:
            assert not handle.try_wait(0.01) and not handle.done()
            with pytest.raises(RuntimeError, match="not finished"):
                handle.result()
            gate.barrier()
        while not handle.done():
            pass
        assert handle.result().item() == world.size


@conformance
def test_objects(world):
    objects = [{"rank": rank, "text": "é" * 700 * rank} for rank in range(world.size)]
    assert world.all_gather_object(objects[world.rank]) == objects
    assert world.broadcast_object(objects[world.rank], world.size - 1) == objects[-1]
    world.agree("the same", "a value")


@conformance
def test_subgroups(world):
    x = torch.tensor([2.0**world.rank])
    parts = [part for part in ([*range(0, world.size, 2)], [*range(1, world.size, 2)][::-1]) if part]
    with world.split(parts, name="halves") as half:
        own = parts[world.rank % 2]
        assert (list(half.ranks), half.rank, half.name) == (own, own.index(world.rank), "halves")
        assert half.all_gather(x).tolist() == [2.0**rank for rank in own]
        with half.subgroup([half.size - 1]) as last:
            assert list(last.ranks) == own[-1:]
    overlapping = [world.subgroup(members) for members in ([0, 1][: world.size], range(world.size // 2, world.size))]
    for group in overlapping:
        if world.rank in group.ranks:
            assert group.all_reduce(x).item() == sum(2.0**rank for rank in group.ranks)
        else:
            assert (group.is_member, group.rank, group.size) == (False, -1, 0)
            assert group.all_reduce(x) is x and group.all_gather(x, async_op=True).wait() is x
            group.barrier()
        group.close()
    assert world.all_reduce(x).item() == 2**world.size - 1


@conformance
def test_shared_buffer(world):
    with world.duplicate("owner") as group:
        buffer, empty = group.shared_buffer(5000), group.shared_buffer(0)
    if world.backend == "gloo" and buffer is None:
        return
    assert buffer.shape == (5000,) and empty.shape == (0,) and not buffer.any()
    world.barrier()
    buffer[world.rank] = world.rank + 1
    world.barrier()
    assert buffer[: world.size].tolist() == list(range(1, world.size + 1))


@conformance
def test_record(world):
    x = torch.ones(4)
    for _ in range(3):
        world.all_reduce_(x, label="loss")
    with world.duplicate("other") as other, sm.comm.record() as calls:
        world.all_reduce_(x, label="loss")
        other.all_gather(x, async_op=True).wait()
        world.gather(x)
    world.barrier()
    assert [(call.group, call.name, call.label, call.bytes) for call in calls] == [
        ("world", "all_reduce", "loss", 16),
        ("other", "all_gather", "", 16 * world.size),
        ("world", "gather", "", 16 * world.size),
    ]
    assert all(call.seconds > 0 for call in calls)
