"""Which threads keep ranks that wait for each other from being called deadlocked."""

import _thread
import threading
import time
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import shardmesh as sm
from shardmesh.comm.transports.shm import deadlocks


@contextmanager
def little_patience():
    with mock.patch.object(deadlocks, "IDLE_SECONDS", 0.3):
        yield


@contextmanager
def logger_thread(first=lambda: None):
    """A thread that calls `first`, and then only wakes now and again."""

    def log():
        first()
        ready.set()
        while not stop.wait(0.05):
            pass

    ready, stop = threading.Event(), threading.Event()
    (thread := threading.Thread(target=log)).start()
    ready.wait()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def test_a_norm_on_one_rank_is_reported_despite_an_idle_thread(ranks):
    def run(world):
        torch.manual_seed(0)
        layer = torch.nn.Linear(4, 4)
        model = sm.FSDP(torch.nn.Sequential(layer))
        model(torch.ones(4)).sum().backward()
        start = time.monotonic()
        with logger_thread(), pytest.raises(sm.RankMismatchError, match="deadlock"):
            if world.rank == 0:
                layer.weight.grad.norm().item()
            model(torch.ones(4)).sum().backward()
        return time.monotonic() - start

    assert max(ranks(run, 2, backend="shm")) < 15


def test_an_idle_thread_with_a_group_of_its_own_does_not_count(ranks):
    def run(world):
        groups = [world.duplicate(name) for name in ("dp", "tp", "metrics")]
        with little_patience(), logger_thread(groups[2].barrier), pytest.raises(sm.RankMismatchError, match="deadlock"):
            groups[world.rank].barrier()

    ranks(run, 2, backend="shm")


@pytest.mark.parametrize("kind", ["has used the group", "computes", "is the main thread"])
def test_a_thread_that_calls_much_later_is_waited_for(ranks, kind):
    def run(world):
        first, second, x = world.duplicate("first"), world.duplicate("second"), torch.ones(1)
        first.all_reduce(x)  # The thread's own call then repeats this one, and must be noticed all the same.

        def later():
            if kind == "has used the group":
                first.all_reduce(x)
            deadline = time.monotonic() + 2
            while time.monotonic() < deadline:
                time.sleep(0 if kind == "computes" else 0.1)
                sum(range(1000))
            first.barrier()

        with little_patience():
            if world.rank == 0:
                if kind == "has used the group":
                    first.all_reduce(x)
                first.barrier()
                second.barrier()
            elif kind == "is the main thread":
                handle = second.barrier(async_op=True)
                later()
                handle.wait()
            else:
                (thread := threading.Thread(target=later)).start()
                second.barrier()
                thread.join()

    ranks(run, 2, backend="shm")


def test_a_thread_that_c_code_started_gets_the_same_patience(ranks):
    def run(world):
        first, second = world.duplicate("first"), world.duplicate("second")
        if world.rank == 0:
            first.barrier()
        else:
            _thread.start_new_thread(lambda: (time.sleep(1.2), first.barrier()), ())
        second.barrier()

    ranks(run, 2, backend="shm")
