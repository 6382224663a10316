"""Whatever goes wrong, every rank gets a prompt error that says what and who."""

import asyncio
import os
import signal
import threading
import time

import pytest
import torch

import shardmesh as sm

BACKENDS = ["simulated", "shm", "gloo"]
PROCESSES = ["shm", "gloo"]


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype)


def reducing(*shape, op="sum", dtype=torch.float32, **options):
    return lambda group: group.all_reduce_(zeros(*shape, dtype=dtype), op, **options)


# What most ranks call, what the last one calls, and the words for each.
MISMATCHES = [
    (reducing(8), reducing(9), "all_reduce(sum)  float32[8]", "all_reduce(sum)  float32[9]"),
    (reducing(0), reducing(8), "float32[0]", "float32[8]"),
    (reducing(2), reducing(10**6), "float32[2]", "float32[1000000]"),
    (reducing(2, 3), reducing(3, 2), "float32[2, 3]", "float32[3, 2]"),
    (reducing(8), reducing(8, dtype=torch.int32), "float32[8]", "int32[8]"),
    (reducing(8), reducing(8, op="max"), "(sum)", "(max)"),
    (reducing(8, label="loss"), reducing(8, label="norm"), '"loss"', '"norm"'),
    (lambda g: g.broadcast(zeros(8), 0), lambda g: g.broadcast(zeros(8), 1), "root=0", "root=1"),
    (lambda g: g.scatter(zeros(8), 0), lambda g: g.scatter(zeros(8), 1), "root=0", "root=1"),
    (reducing(8), lambda g: g.all_gather(zeros(8)), "all_reduce", "all_gather"),
    (lambda g: g.barrier(), lambda g: g.all_gather_list(zeros(8)), "barrier", "all_gather_list"),
    (lambda g: g.all_gather(zeros(2, 2), -1), lambda g: g.all_gather(zeros(2, 2), -2), "dim=1", "float32[2, 2]"),
    (lambda g: g.all_reduce([zeros(1), zeros(2)]), lambda g: g.all_reduce([zeros(2), zeros(1)]), "[1], f", "[2], f"),
    (lambda g: g.gather(zeros(1)), lambda g: g.gather(zeros(5)), "float32[1]", "float32[5]"),
    (lambda g: g.subgroup([0]), lambda g: g.subgroup([1]), "[0]", "[1]"),
    (lambda g: g.agree("this"), lambda g: g.agree("that"), "this", "that"),
]


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("backend", BACKENDS)
def test_mismatches_list_what_each_rank_called(ranks, backend, size):
    def run(world):
        for number, (usual, odd, usual_words, odd_words) in enumerate(MISMATCHES):
            group = world.duplicate("dp")
            for call in (usual, odd) * 2 if "gather" not in odd_words and usual_words != "float32[1]" else ():
                call(group)  # Calls that went well before are checked all the same.
            with pytest.raises(sm.RankMismatchError, match='of group "dp"') as caught:
                (odd if world.rank == size - 1 else usual)(group)
            error, (_, first, last, _) = caught.value, str(caught.value).splitlines()
            assert first.startswith("  ranks 0-1" if size == 3 else "  rank 0") and usual_words in first, number
            assert last.startswith(f"  rank {size - 1}") and odd_words in last, number
            assert usual_words in error.expected and odd_words in error.actual
            assert (error.rank, error.backend) == (world.rank, backend)
            with pytest.raises(sm.RankMismatchError) as again:
                usual(group)
            assert str(again.value) == str(error) and group.closed
        assert world.all_reduce(torch.ones(())) == size

    ranks(run, size, backend=backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_mismatch_writes_nothing_and_reaches_queued_handles(ranks, backend):
    def run(world):
        x = torch.ones(100_000 + world.rank)
        if world.rank:
            time.sleep(0.1)
        handles = [world.all_reduce_(x, async_op=True)]
        if not world.rank:
            handles.append(world.barrier(async_op=True))
        for handle in handles:
            with pytest.raises(sm.RankMismatchError):
                handle.try_wait(30)
        assert x.eq(1).all() and all(handle.done() for handle in handles)

    ranks(run, 2, backend=backend)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("backend", ["simulated", "shm"])
def test_bad_arguments_fail_before_anything_is_sent(ranks, backend, size):
    def run(world):
        x, freed = zeros(6), zeros(6)
        tail = freed[2:]
        for _ in range(2):
            world.all_reduce(freed)
            world.all_reduce(tail)
        freed.untyped_storage().resize_(0)
        for kind, words, call in [
            (ValueError, "cannot average", lambda: world.all_reduce(x.long(), "avg")),
            (ValueError, "no order", lambda: world.reduce_scatter(x.cfloat(), "max", async_op=True)),
            (ValueError, "unknown reduce op", lambda: world.all_reduce(x, "mean")),
            (ValueError, "outside the group", lambda: world.broadcast(x, size)),
            (ValueError, "outside the group", lambda: world.reduce(x, root=-1)),
            (ValueError, "outside the group", lambda: world.send(x, size)),
            (ValueError, "this rank itself", lambda: world.recv(world.rank)),
            (ValueError, "appear twice", lambda: world.subgroup([0, 0])),
            (ValueError, "was freed", lambda: world.all_reduce(freed)),
            (ValueError, "was freed", lambda: world.all_reduce(tail)),
            (ValueError, "op 'BAND'", lambda: world.all_reduce(x, torch.distributed.ReduceOp.BAND)),
            (ValueError, "expanded", lambda: world.all_reduce_(zeros(1).expand(6))),
            (ValueError, "out is float32", lambda: world.all_gather(x, out=zeros(5))),
            (ValueError, "zero or more seconds", lambda: world.try_barrier(-1)),
            (IndexError, "dim 1 is out of range", lambda: world.all_gather(x, 1)),
            (TypeError, "not list", lambda: world.all_reduce([[1.0]])),
            (TypeError, "dense", lambda: world.all_reduce(x.to_sparse())),
            (TypeError, "outside the transform", lambda: torch.vmap(world.all_reduce)(zeros(2, 6))),
            (TypeError, "outside the transform", lambda: torch.func.grad(world.all_reduce)(zeros())),
            (TypeError, "wider dtype", lambda: world.all_reduce(x.to(torch.float8_e5m2))),
        ]:
            if world.rank == 0:
                with pytest.raises(kind, match=words):
                    call()
        constant = torch.ones(4)[::2]
        assert torch.func.grad(lambda y: (y * world.all_reduce(constant)).sum())(zeros()) == 2 * size
        with pytest.raises(TypeError, match="cannot pickle the function of rank 0"):
            world.broadcast_object(lambda: None)
        with pytest.raises(TypeError, match="root of a scatter"):
            world.scatter(None)
        with pytest.raises(IndexError, match="out of range"):
            world.scatter(x if world.rank == 0 else None, dim=2)
        assert world.all_reduce(x + 1, "SUM")[0] == world.all_reduce(x + 1, torch.distributed.ReduceOp.SUM)[0] == size

    ranks(run, size, backend=backend)


@pytest.mark.parametrize("how", ["raises", "returns"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_rank_that_leaves_early_is_named(ranks, backend, how, tmp_path):
    def run(world):
        world.barrier()
        if world.rank == 1:
            if how == "raises":
                raise KeyError("the cause")
            return
        start = time.monotonic()
        with pytest.raises(sm.PeerLostError, match='rank 1 of group "world"') as caught:
            world.recv(1) if world.rank else world.all_reduce(zeros(3))
        assert caught.value.peer == 1 and time.monotonic() - start < 1
        (tmp_path / str(world.rank)).touch()

    if how == "raises":
        with pytest.raises(KeyError, match="the cause"):
            ranks(run, 3, backend=backend)
    else:
        ranks(run, 3, backend=backend)
    assert sorted(os.listdir(tmp_path)) == ["0", "2"]


def test_a_killed_rank_is_named_though_its_fork_lives_on(ranks, tmp_path):
    def run(world):
        x = zeros(2**20)
        world.all_reduce_(x)
        if world.rank == 2:
            if os.fork() == 0:
                time.sleep(30)
                os._exit(0)
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGKILL)).start()
        with pytest.raises(sm.PeerLostError, match="rank 2") as caught:
            while True:
                start = time.monotonic()
                world.all_reduce_(x, async_op=True).wait() if world.rank else world.all_reduce_(x)
        assert caught.value.peer == 2 and time.monotonic() - start < 1
        (tmp_path / str(world.rank)).touch()

    with pytest.raises(sm.PeerLostError, match="rank 2 of 3 was killed by signal 9"):
        ranks(run, 3, backend="shm")
    assert sorted(os.listdir(tmp_path)) == ["0", "1"]


@pytest.mark.parametrize(("backend", "how"), [("shm", "stopped"), ("shm", "late"), ("gloo", "late")])
def test_a_rank_that_is_stopped_or_late_is_named(ranks, backend, how):
    def run(world):
        pids, x = world.all_gather_object(os.getpid()), zeros(4)
        group = sm.comm.job.connect(world._channel.members.store, world.rank, 3, backend, world.config, "short")
        object.__setattr__(group.config, "timeout", 0.5)  # Only now, since making a group can take a busy machine long.
        group.all_reduce_(x)
        if world.rank == 1:
            os.kill(pids[1], signal.SIGSTOP) if how == "stopped" else time.sleep(1.2)
            if backend == "gloo":  # Its peers have hung up, so it cannot learn that it was the one that they missed.
                with pytest.raises(sm.PeerLostError, match="gave up waiting"):
                    group.all_reduce_(x)
                return
        start, cpu = time.monotonic(), time.process_time()
        with pytest.raises(sm.CommunicationTimeoutError, match=r'0.5 s waiting for rank 1 of group "short"') as caught:
            group.all_reduce_(x)
        assert (caught.value.missing, caught.value.timeout) == ([1], 0.5)
        assert time.process_time() - cpu < 0.1
        assert world.rank == 1 or time.monotonic() - start > 0.3
        os.kill(pids[1], signal.SIGCONT)

    ranks(run, 3, backend=backend)


def test_only_a_tried_barrier_is_spared_the_timeout(ranks):
    def run(world):
        patient, earlier, later = (world.duplicate(name) for name in "abc")
        object.__setattr__(world.config, "timeout", 0.2)
        if world.rank == 0:
            handle = earlier.all_reduce(zeros(1), async_op=True)
            assert not any(group.try_barrier(0) for group in (patient, earlier, later))
            for wait in (handle.wait, later.barrier):
                with pytest.raises(sm.CommunicationTimeoutError):
                    wait()
        else:
            time.sleep(1.2)
        assert patient.try_barrier(30)

    ranks(run, 2, backend="shm")


@pytest.mark.parametrize("backend", PROCESSES)
def test_ctrl_c_ends_a_wait_and_tells_the_peers(ranks, backend):
    def run(world):
        group, x = world.duplicate("interrupted"), zeros(4)
        group.all_reduce_(x)
        if world.rank == 0:
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
                group.all_reduce_(x)
        world.barrier()
        with pytest.raises(sm.CommunicationError, match="rank 0" if world.rank else "cut short by KeyboardInterrupt"):
            group.all_reduce_(x)

    ranks(run, 2, backend=backend)


def test_data_loader_workers_leave_the_rank_alone(ranks):
    def run(world):
        def collate(items):
            with pytest.raises(sm.CommunicationError, match="forked child"):
                sm.init().all_reduce(torch.ones(1))
            sm.shutdown()
            return torch.tensor(items)

        world.all_reduce(torch.ones(1), async_op=True).wait()
        world.all_reduce(torch.ones(1))
        loader = torch.utils.data.DataLoader([1.0], num_workers=1, collate_fn=collate, multiprocessing_context="fork")
        return [world.all_reduce(batch).item() for _ in range(2) for batch in loader]

    assert ranks(run, 2, backend="shm") == [[2, 2], [2, 2]]


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("backend", ["simulated", "shm"])
def test_a_deadlock_across_groups_is_reported(ranks, backend, async_op):
    def run(world):
        groups = [world.subgroup([0, 1], name="dp"), world.subgroup([1, 2], name="tp")]
        with pytest.raises(sm.RankMismatchError, match="deadlock") as caught:
            if world.rank == 2:
                world.recv(0)
            result = groups[world.rank].all_reduce(zeros(2), async_op=async_op)
            result.wait()
        return str(caught.value).splitlines()[1:4]

    assert ranks(run, 3, backend=backend) == 3 * [
        [
            '  rank 0  all_reduce(sum)  float32[2]  on group "dp"',
            '  rank 1  all_reduce(sum)  float32[2]  on group "tp"',
            '  rank 2  recv(source=0)  on group "world"',
        ]
    ]


def test_a_rank_with_a_thread_that_could_still_call_is_not_deadlocked(ranks):
    def run(world):
        groups = [world.duplicate(name) for name in ("dp", "tp", "one", "two")]
        if world.rank == 0:
            groups[0].barrier()
            groups[1].barrier()
        else:
            (late := threading.Timer(1, groups[0].barrier)).start()
            groups[1].barrier()
            late.join()
        (idle := threading.Timer(60, print)).start()
        object.__setattr__(world.config, "timeout", 1)
        with pytest.raises(sm.CommunicationTimeoutError) as caught:
            groups[2 + world.rank].barrier()
        idle.cancel()
        idle.join()
        object.__setattr__(world.config, "timeout", 60)
        world.barrier()  # a rank that left before the other's time was up would be reported as lost
        return str(caught.value).splitlines()[2]

    assert ranks(run, 2, backend="shm") == ['  rank 1  barrier  on group "two"', '  rank 0  barrier  on group "one"']


def test_simulated_ranks_that_poll_a_deadlock_time_out(ranks):
    async def receive(world):
        await world.recv(1 - world.rank, async_op=True)

    with pytest.raises(sm.CommunicationTimeoutError, match="recv"):
        ranks(lambda world: asyncio.run(receive(world)), 2, config=sm.CommunicationConfig(timeout=0.05))
