"""Joining a job, choosing a backend, the configuration, and watching calls."""

import logging
import os
import pickle
import socket
import threading

import pytest
import torch
import torch.distributed as dist

import shardmesh as sm
from shardmesh.comm import registry


@pytest.fixture
def environment(monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.delenv(name, raising=False)
    yield monkeypatch
    sm.shutdown()


def test_a_world_of_one(environment):
    with pytest.raises(RuntimeError, match=r"call shardmesh.init\(\)"):
        sm.world()
    world = sm.init("SiMuLaTeD")
    assert (world.rank, world.size, world.ranks, world.backend) == (0, 1, (0,), "simulated")
    assert sm.init() is world is sm.world()
    with pytest.raises(RuntimeError, match="call shutdown"):
        sm.init("gloo")
    sm.shutdown()
    sm.shutdown()
    with pytest.raises(sm.CommunicationError, match="is closed"):
        world.barrier()
    environment.setenv("WORLD_SIZE", "8")
    assert sm.init(rank=0, size=1).all_reduce(torch.ones(())) == 1


@pytest.mark.parametrize(
    ("variables", "arguments", "words"),
    [
        ({"RANK": "1"}, {}, "both RANK and WORLD_SIZE"),
        ({"RANK": "one", "WORLD_SIZE": "2"}, {}, "RANK must be an integer"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, {}, "needs MASTER_ADDR"),
        ({}, {"rank": 2, "size": 2}, "does not fit"),
        ({}, {"backend": "mpi"}, "unknown backend 'mpi': use one of .*shm"),
    ],
)
def test_a_job_that_is_described_wrongly(environment, variables, arguments, words):
    for name, value in variables.items():
        environment.setenv(name, value)
    with pytest.raises(ValueError, match=words):
        sm.init(**arguments)


def test_ranks_that_never_join_are_named(environment):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    for name, value in [
        ("MASTER_ADDR", "127.0.0.1"),
        ("MASTER_PORT", store.port),
        ("TORCHELASTIC_USE_AGENT_STORE", True),
    ]:
        environment.setenv(name, str(value))
    with pytest.raises(sm.CommunicationTimeoutError, match="ranks 1-2 did not join") as caught:
        sm.init(config=sm.CommunicationConfig(timeout=0.3), rank=0, size=3)
    assert caught.value.missing == [1, 2]


def test_joining_again_and_through_torch_distributed(ranks):
    def run(world):
        sm.shutdown()
        assert sm.init(rank=1 - world.rank).all_gather_object(world.rank) == [1, 0]
        sm.shutdown()
        dist.init_process_group("gloo")
        try:
            del os.environ["RANK"], os.environ["WORLD_SIZE"]
            joined = sm.init()
            return joined.rank, joined.backend, joined.all_reduce(torch.ones(())).item()
        finally:
            dist.destroy_process_group()

    assert ranks(run, 2, backend=None) == [(0, "shm", 2), (1, "shm", 2)]


class Preferred:
    name, priority, device_types = "Preferred", 1000, (sm.DeviceType.CPU,)

    def __init__(self, available):
        self.available = available

    def is_available(self):
        return self.available

    def create(self, members):
        return next(backend for backend in sm.backends() if backend.name == "shm").create(members)


def test_ranks_agree_on_the_best_backend_that_all_have(ranks):
    def run(world):
        sm.register_backend(Preferred(available=world.rank < 2))
        try:
            assert sm.backends()[0].name == "Preferred"
            pair, everyone = world.subgroup([0, 1]), world.duplicate("everyone")
            assert everyone.backend == "shm" and (pair.backend == "preferred" or not pair.is_member)
            assert pair.all_reduce(torch.ones(())) == max(pair.size, 1)
            with pytest.raises(sm.CommunicationError, match='"preferred" is not available on rank 2'):
                world.subgroup(range(3), backend="PREFERRED")
            with pytest.raises(sm.RankMismatchError, match="different backends"):
                world.subgroup(range(3), backend="gloo" if world.rank else "shm")
            world.barrier()
        finally:
            del registry._backends["preferred"]

    ranks(run, 3, backend=None)
    with pytest.raises(TypeError, match="lacks name, priority"):
        sm.register_backend(object())


def test_the_configuration_is_checked():
    assert sm.CommunicationConfig() == sm.CommunicationConfig(timeout=300, log=False, pinned_memory=True)
    for timeout in (0, -1, float("nan"), "5"):
        with pytest.raises((TypeError, ValueError), match="number of seconds"):
            sm.CommunicationConfig(timeout=timeout)
    with pytest.raises(TypeError, match="must be a CommunicationConfig"):
        sm.spawn(print, 1, config={"timeout": 5})


@pytest.mark.parametrize("backend", ["simulated", "shm"])
def test_the_log_has_every_call(ranks, backend):
    def run(world):
        lines, handler = [], logging.Handler()
        handler.emit = lambda record: lines.append(record.getMessage())
        logging.getLogger("shardmesh.comm").addHandler(handler)
        try:
            for _ in range(3):
                world.all_reduce(torch.ones(8), label="100%")
        finally:
            logging.getLogger("shardmesh.comm").removeHandler(handler)
        own = f'rank {world.rank} of "world": all_reduce for "100%", 32 bytes, '
        return sum(line.startswith(own) and line.endswith(" ms") for line in lines)

    assert ranks(run, 2, backend=backend, config=sm.CommunicationConfig(log=True)) == [3, 3]


def test_observers_learn_where_calls_were_issued(ranks):
    def run(world):
        calls, x, caller = [], torch.ones(2), threading.get_ident()
        with torch.profiler.profile() as profile, sm.comm.observe(calls.append, origin=threading.get_ident):
            world.all_reduce(x, label="now")
            world.broadcast(x, async_op=True).wait()
            world.submit(lambda: world.all_gather(x), label="later").wait()
        assert [(call.origin, call.ranks) for call in calls] == [(caller, (0, 1))] * 3
        assert calls[0].start < calls[1].start
        return {event.name for event in profile.events()}

    expected = {"shardmesh::all_reduce now", "shardmesh::broadcast", "shardmesh::submit later"}
    assert all(expected <= names for names in ranks(run, 2, backend="shm"))


def test_errors_keep_their_facts_when_pickled():
    for error in [
        sm.CommunicationTimeoutError("late", timeout=3, missing=[1], rank=0, backend="shm"),
        sm.RankMismatchError("differ", expected="a", actual="b", rank=1),
        sm.PeerLostError("gone", peer=2),
    ]:
        copy = pickle.loads(pickle.dumps(error))
        assert isinstance(copy, sm.CommunicationError)
        assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
