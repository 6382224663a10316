"""What is particular to shared memory: shortcuts, views, limits, and the machine around it."""

import ctypes
import gc
import os
import platform
import random
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

import shardmesh as sm
from benchmarks import stress
from shardmesh.comm.channel import Channel
from shardmesh.comm.pages import use_huge_pages
from shardmesh.comm.transports import shm
from shardmesh.comm.transports.shm import deadlocks, shortcuts
from tests.comm.test_conformance import data, everyone, same


@pytest.mark.parametrize("backend", ["shm", "simulated"])
def test_half_precision_accumulates_in_float32(ranks, backend):
    def run(world):
        for length in (4, 40_000):
            x = torch.full((length,), [256, 1, -256, 0.5][world.rank], dtype=torch.bfloat16)
            assert world.all_reduce(x).eq(1.5).all() and world.reduce_scatter(x).eq(1.5).all()
            assert world.all_reduce(torch.full((length,), 60_000, dtype=torch.float16), "avg").eq(60_000).all()
        for dtype in (torch.bfloat16, torch.float16):
            parts = torch.randn(4, 5001, generator=torch.Generator().manual_seed(0)).to(dtype)
            same(world.all_reduce(parts[world.rank]), sum(parts.float()).to(dtype))

    ranks(run, 4, backend=backend)


FLOAT16 = """
import ctypes, torch, shardmesh as sm
from shardmesh.comm.transports.shm import kernels
assert not kernels._CONVERTS_FLOAT16
every = torch.arange(2**16 + 3).short().view(torch.float16)
for op, reference in {"sum": torch.add, "product": torch.mul}.items():
    kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(kernels.kernel(torch.float16, sm.ReduceOp(op)))
    for other in (every.roll(1), every.roll(1024), every[torch.randperm(len(every))], torch.ones_like(every)):
        out, sources = torch.empty_like(every), torch.tensor([every.data_ptr(), other.data_ptr()])
        kernel(out.data_ptr(), 0, sources.data_ptr(), 2, out.nbytes)
        expected = reference(every.float(), other.float()).half()
        assert ((out.view(torch.int16) == expected.view(torch.int16)) | (out.isnan() & expected.isnan())).all()
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other processors all convert float16")
@pytest.mark.long
def test_float16_on_a_processor_without_f16c(tmp_path):
    env = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", FLOAT16], env=env, check=True)


def test_a_group_may_be_freed_while_its_reports_are_read(ranks):
    def run(world):
        groups, read = [world.duplicate(name) for name in "ab"], deadlocks._read

        def free_and_read(place):
            while groups:
                groups.pop().close()
                gc.collect()
            return read(place)

        with mock.patch.object(deadlocks, "_read", free_and_read):
            while world.rank == 0 and not world.try_barrier(0.05):
                if not groups:
                    world.send(torch.ones(1), 1)
                    return world.barrier()
        world.recv(0)
        world.barrier()

    ranks(run, 2, backend="shm")


def test_a_repeated_call_takes_its_shortcut_and_leaks_nothing(ranks):
    def run(world):
        x, out, big, label = torch.ones(3), torch.ones(6), torch.ones(2**16), f"step {world.size}"
        calls = [
            lambda: world.all_reduce(x, label=label),
            lambda: world.broadcast_(big, 1),
            lambda: world.all_gather(x, out=out),
            lambda: world.reduce_scatter(out, sm.ReduceOp.MAX, sizes=[1, 5]),
        ]
        for call in calls:
            call()
        before, plan, Channel.plan = [sys.getrefcount(item) for item in (x, out, big, label)], Channel.plan, None
        try:
            gc.collect()
            blocks = sys.getallocatedblocks()
            for number in range(2000):
                if number < 4 and world.rank:
                    time.sleep(0.1)  # The other rank's wait goes back to Python.
                calls[number % 4]()
            gc.collect()
            assert sys.getallocatedblocks() - blocks < 400
        finally:
            Channel.plan = plan
        assert [sys.getrefcount(item) for item in (x, out, big, label)] == before

    ranks(run, 2, backend="shm")


def test_shortcuts_tell_calls_apart(ranks):
    def run(world):
        parts = everyone(world, (4, 4))
        x, total = parts[world.rank], sum(parts)
        for _ in range(3):
            for view in (lambda t: t, torch.t, torch.flatten, torch._neg_view, lambda t: t[:2], lambda t: t[::2]):
                same(world.all_reduce(view(x)), view(total))
            same(world.all_reduce(x.view(torch.int32)), sum(part.view(torch.int32) for part in parts))
            same(world.all_reduce(torch.nn.Parameter(x), "max"), torch.maximum(*parts))
            for dim in (0, 1, -1, -2):
                same(world.all_gather(x, dim), torch.cat(parts, dim))
            root = torch.tensor(0)
            for value in (0, 1):
                same(world.broadcast(x, root.fill_(value)), parts[value])
            for offset in (32, 0, 16, 7):
                base = torch.zeros(48)
                base[offset : offset + 16] = x.flatten()
                same(world.all_gather(base[offset : offset + 16], out=base[:32]), torch.cat(parts).flatten())
            with torch.device("meta"):
                same(world.all_reduce(x), total)
                assert world.all_reduce(torch.empty(4, 4)).is_meta

    ranks(run, 2, backend="shm")


def test_shortcuts_leak_no_reference_on_any_path(ranks):
    """Compiled code counts references by hand: when it serves a call, declines it, or ends it with an error."""

    def run(world):
        group, x, base, label = world.duplicate("leaks"), torch.ones(3), torch.ones(8), f"step {world.size}"
        weight, negated, unhashable = torch.nn.Parameter(torch.ones(3)), torch._neg_view(torch.ones(3)), ["sum"]
        watched = [x, base, label, weight, negated, unhashable, group._channel.shortcuts._known]

        def calls():
            results = [group.all_reduce(item, label=label) for item in (x, weight, negated)]
            results.append(group.all_reduce(x, label=label, async_op=True).wait())
            results += [group.all_gather(part, out=base[:6]) for part in (x, base[1:4])]  # The second overlaps.
            with pytest.raises((TypeError, ValueError)):
                group.all_reduce(x, unhashable)
            return list(map(weakref.ref, results))

        def counts():
            gc.collect()
            return list(map(sys.getrefcount, watched))

        calls()
        before, singletons = counts(), [sys.getrefcount(item) for item in (None, True, False)]
        results = [result for _ in range(200) for result in calls()]
        assert counts() == before and not any(result() is not None for result in results)
        assert all(abs(sys.getrefcount(item) - then) < 100 for item, then in zip((None, True, False), singletons))
        with pytest.raises(sm.RankMismatchError):
            group.all_reduce(x, label=label) if world.rank else group.all_gather(x, out=base[:6])
        left = [weakref.ref(item) for item in (x, base, group._channel)]
        group = x = base = watched = None
        gc.collect()
        assert [item() is None for item in left] == [True] * 3

    ranks(run, 2, backend="shm")


def test_a_shortcut_leaves_autograd_to_the_ordinary_way(ranks):
    def run(world):
        x = torch.ones(3)
        world.all_reduce(x)
        with mock.patch.object(Channel, "plan", autospec=True, side_effect=Channel.plan) as plan:
            with torch.no_grad():
                world.all_reduce(x.requires_grad_())
            assert plan.call_count == 0
            for _ in range(3):
                plan.reset_mock()
                world.all_reduce(x)
                assert plan.call_count

    ranks(run, 2, backend="shm")


def test_shortcuts_step_aside_for_a_pytorch_without_dlpacks_c_interface(monkeypatch):
    assert shortcuts._tensor_reader()
    monkeypatch.setattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    assert not shortcuts._tensor_reader()


def test_a_repeated_call_treats_autograd_as_the_first_did(ranks):
    class Marked(torch.Tensor):
        pass

    def run(world):
        for _ in range(3):
            weight = torch.nn.Parameter(torch.ones(3))
            loss = weight.square().sum()
            with torch.no_grad():
                assert not world.all_reduce(weight).requires_grad
            assert type(world.all_reduce(torch.ones(3).as_subclass(Marked))) is Marked
            assert world.all_reduce_(weight) is weight
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
            with torch.inference_mode():
                assert world.all_reduce_(torch.ones(3)).eq(2).all() and world.all_reduce(weight).is_inference()
            assert world.all_reduce(torch.ones(1).expand(3)).tolist() == [2, 2, 2]
            assert world.all_gather(torch.full((2**22,), world.rank, dtype=torch.int32)).sum() == 2**22

    ranks(run, 2, backend="shm")


def test_messages_overflow_their_ring_and_give_the_memory_back(ranks):
    def run(world):
        sizes, descriptor = random.Random(0), world._channel.host.segment.descriptor
        source = torch.randint(256, (2**23,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        for wait in (True, False) * 3:
            parts = [source[start:][: sizes.choice([1, 4097, 2**19 - 512, 2**19, 3_000_001])] for start in range(12)]
            for part in parts if world.rank else ():
                world.send(part, 0)
            if wait:
                world.barrier()
            assert world.rank or all(world.recv(1).equal(part) for part in parts)
        world.barrier()
        return os.fstat(descriptor).st_blocks * 512

    assert max(ranks(run, 2, backend="shm")) < 5 * 2**20


def test_threads_take_turns_on_one_group(ranks):
    def run(world):
        def work(_):
            return all(world.all_reduce(torch.ones(5000)).eq(2).all() for _ in range(300))

        with ThreadPoolExecutor(3) as pool:
            assert all(pool.map(work, range(3)))

    ranks(run, 2, backend="shm")


def strided(values, generator):
    """A view with these values, whose dimensions lie in a random order with random gaps, and the memory under it."""
    order = generator.sample(range(values.ndim), values.ndim)
    steps = [generator.choice([1, 1, 2]) for _ in order]
    base = torch.zeros([values.shape[dim] * step + generator.randrange(2) for dim, step in zip(order, steps)])
    base = base.to(values.dtype)
    view = base[tuple(slice(0, values.shape[dim] * step, step) for dim, step in zip(order, steps))]
    return view.permute([order.index(dim) for dim in range(values.ndim)]).copy_(values), base


@pytest.mark.parametrize("size", [2, 3])
def test_random_layouts(ranks, size):
    def run(world):
        shared, own = random.Random(0), random.Random(world.rank + 1)
        for _ in range(120):
            shape = [shared.choice([1, 2, 3, 7]) for _ in range(shared.randint(1, 3))]
            shape[shared.randrange(len(shape))] = shared.choice([0, 5, 64, 9001])
            dtype = shared.choice([torch.int8, torch.bfloat16, torch.float32, torch.complex128])
            dim, other = shared.randrange(len(shape)), shared.randrange(len(shape))
            parts = everyone(world, shape, dtype)
            x, total = strided(parts[world.rank], own)[0], sum(parts)
            for call, expected in [
                (world.all_gather, torch.cat(parts, dim)),
                (world.reduce_scatter, total.tensor_split(size, dim)[world.rank]),
            ] * 2:
                out, base = strided(torch.ones_like(expected), own)
                same(call(x, dim=dim, out=out), expected)
                assert (base != 0).sum() == (expected != 0).sum()
            expected = torch.cat([part.tensor_split(size, dim)[world.rank] for part in parts], other)
            same(world.all_to_all(x, dim, other), expected)
            same(world.broadcast(x, 1), parts[1])
            same(world.all_reduce_(x), total)

    ranks(run, size, backend="shm")


def peak_bytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


@pytest.mark.skipif(psutil.virtual_memory().available < 8 * 2**30, reason="needs 8 GiB of free memory")
@pytest.mark.long
def test_gibibytes_need_no_more_memory(ranks):
    """Over 2 GiB and 2**31 elements, and 1 GiB in pieces, within 64 MiB beyond the tensors themselves."""

    def run(world):
        x = torch.full((2**31 + 2**13,), world.rank + 1, dtype=torch.int8)
        x[-1] = -5
        with open("/proc/self/clear_refs", "w") as peak:
            peak.write("5")
        before = peak_bytes()
        world.all_reduce_(x)
        words = x[:-8].view(torch.int64)
        assert x[-1] == -10 and x[-2] == 3 and words.min() == words.max() == 0x0303030303030303
        whole, part = x[: 2**30].view(-1, 2**12), x[2**30 : 2**30 + 2**29].view(-1, 2**11)
        world.reduce_scatter(whole, dim=1, out=part)
        world.all_gather(part.add_(world.rank), 1, out=whole)
        assert whole[-1, [0, -1]].tolist() == [6, 7]
        world.broadcast_(x[: 2**31].view(-1, 2**12)[:, 2**11 :])
        return peak_bytes() - before

    assert max(ranks(run, 2, backend="shm")) < 64 * 2**20


def test_an_asynchronous_call_ends_while_its_caller_computes(ranks):
    def run(world):
        x = torch.ones(2**20)
        world.all_reduce_(x, async_op=True)
        deadline = time.monotonic() + 30
        while x[-1] != 2 and time.monotonic() < deadline:
            pass
        return x[-1].item()

    assert ranks(run, 2, backend="shm") == [2, 2]


def test_forgotten_groups_release_everything(ranks):
    def run(world):
        def held():
            gc.collect()
            with open("/proc/self/maps") as maps:
                return psutil.Process().num_fds(), maps.read().count("memfd:shardmesh"), threading.active_count()

        before = held()
        for _ in range(200):
            group = world.duplicate("forgotten")
            buffer = group.shared_buffer(4096)
            group.all_reduce(buffer)
            assert group.all_reduce(torch.ones(1), async_op=True).wait() == 2
        del group, buffer
        deadline = time.monotonic() + 10
        while any(now > then for now, then in zip(held(), before)):
            assert time.monotonic() < deadline, (held(), before)

    ranks(run, 2, backend="shm")


@pytest.mark.parametrize(("size", "calls"), [(2, 20_000), (3, 10_000)])
def test_stress(ranks, size, calls):
    assert all(len(memory) == 10 for memory in ranks(stress.run, size, calls, size, backend="shm"))


def test_eight_ranks_on_two_cores(ranks):
    def run(world):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        world.barrier()
        start = time.process_time()
        for step in range(1000):
            assert world.all_reduce(torch.tensor([step + world.rank])) == 8 * step + 28
        return time.process_time() - start

    assert max(ranks(run, 8, backend="shm")) < 1  # Spinning through its time slices would cost a rank many seconds.


def test_a_rank_that_others_may_not_inspect():
    def run(world):
        if os.geteuid() == 0:
            os.setuid(65534)  # The kernel refuses root nothing.
        ctypes.CDLL(None).prctl(4, ctypes.c_ulong(world.rank != 0))  # PR_SET_DUMPABLE
        pids = world.all_gather_object(os.getpid())
        if world.rank:
            with pytest.raises(PermissionError):
                os.readlink(f"/proc/{pids[0]}/fd/0")
        group = world.duplicate("again")
        assert group.all_reduce(data(world.rank, (300_000,))).equal(sum(everyone(world, (300_000,))))
        return group.backend, group.shared_buffer(8) is not None

    assert sm.spawn(run, 3, backend="shm") == [("shm", True)] * 3


def test_a_rank_that_compiles_for_long_makes_no_peer_time_out(ranks):
    def run(world):
        group = world.duplicate("impatient")
        object.__setattr__(group.config, "timeout", 1)
        with ThreadPoolExecutor(1) as pool:
            loading = pool.submit(time.sleep, 2 * world.rank)
            with mock.patch.object(shm, "_start_loading", lambda: loading):
                return group.duplicate("compiling").all_reduce(torch.ones(1)).item()

    assert ranks(run, 2, backend="shm") == [2, 2]


LOCKED_DOWN = """
mount -t tmpfs -o size=64k tmpfs /dev/shm && mount --bind -o ro "$1" "$1" && mount -t tmpfs -o ro tmpfs "$2" || exit 77
NUMBA_CACHE_DIR="$2" XDG_CACHE_HOME="$2" TMPDIR=/dev/shm NUMBA_DISABLE_JIT=1 exec "$0" -c '
import os, torch, shardmesh as sm
assert sm.spawn(lambda world: world.all_reduce(torch.ones(2**24)).min().item(), 2, backend="shm") == [2, 2]
assert not os.listdir("/dev/shm")'
"""


@pytest.mark.long
def test_a_tiny_dev_shm_and_a_read_only_install(tmp_path):
    command = ["unshare", "--mount", "sh", "-c", LOCKED_DOWN, sys.executable, sm.__path__[0], tmp_path]
    if subprocess.run([*command[:2], "true"], capture_output=True).returncode:
        pytest.skip("needs the privilege to make a mount namespace")
    (tmp_path / ".numba_config.yaml").write_text("disable_jit: 1\n")
    assert subprocess.run(command, cwd=tmp_path).returncode == 0


def _mapped_bytes():
    lines = [line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines() if "shardmesh-" in line]
    return sum(int(end, 16) - int(start, 16) for start, end in (line.split("-") for line in lines))


def test_a_buffer_of_several_huge_pages_is_zeroed_shared_and_unmapped(ranks):
    def run(world):
        before, buffer = _mapped_bytes(), world.shared_buffer(nbytes := 9 * 2**20 + 17)
        use_huge_pages(buffer[world.rank * 2**20 + 5 :])
        assert len(buffer) == nbytes and not buffer.any() and _mapped_bytes() >= before + nbytes
        world.barrier()
        buffer[world.rank :: world.size] = world.rank + 1
        world.barrier()
        assert torch.equal(buffer, (torch.arange(nbytes) % world.size + 1).byte())
        del buffer
        assert _mapped_bytes() <= before

    ranks(run, 3, backend="shm")
