"""Whatever goes wrong on one host, every rank of every host hears of it, and of the rank at fault."""

import os
import signal
import threading
import time

import psutil
import pytest
import torch

from shardmesh.errors import CommunicationTimeoutError, PeerLostError, RankMismatchError
from tests.net.support import on_hosts

layouts = pytest.mark.parametrize("hosts", ["abcd", "aabb"])


@pytest.mark.parametrize("hosts", ["abcd", "aabb", "abbb"])
def test_mismatches_reach_every_rank_and_write_nothing(ranks, hosts):
    def run(world):
        for odd, length in [({0}, 8), ({3}, 8), ({2, 3}, 8), ({1}, 300_000), ({2, 3}, 300_000)]:
            for call in (
                lambda group, x, is_odd: group.all_reduce_(x, "max" if is_odd else "sum"),
                lambda group, x, is_odd: group.broadcast_(x, int(is_odd)),
                lambda group, x, is_odd: group.barrier() if is_odd else group.all_gather(x[:2], out=x[:8]),
            ):
                x = torch.arange(length) + world.rank
                with on_hosts(world, hosts) as group, pytest.raises(RankMismatchError) as caught:
                    call(group, x, world.rank in odd)
                assert ("ranks 2-3  " if len(odd) > 1 else f"rank {min(odd)}  ") in str(caught.value)
                assert x.equal(torch.arange(length) + world.rank)

    ranks(run, 4, backend=None)


@layouts
def test_a_rank_that_leaves_is_named(ranks, hosts):
    def run(world):
        for leaver in (0, 3):
            with on_hosts(world, hosts) as group:
                if world.rank != leaver:
                    with pytest.raises(PeerLostError) as caught:
                        group.all_reduce(torch.ones(3))
                    assert (caught.value.peer, caught.value.rank) == (leaver, world.rank)

    ranks(run, 4, backend=None)


@layouts
def test_a_late_rank_is_named_and_does_not_succeed_alone(ranks, hosts):
    def run(world):
        with on_hosts(world, hosts) as group:
            object.__setattr__(group.config, "timeout", 0.3)  # Only now, since connecting may take longer.
            while world.rank == 2 and not world.try_barrier(1):
                pass
            with pytest.raises(PeerLostError if world.rank == 2 else CommunicationTimeoutError) as caught:
                group.all_reduce(torch.ones(3))
            object.__setattr__(group.config, "timeout", 60)
            if world.rank != 2:
                world.barrier()
                assert caught.value.missing == [2]

    ranks(run, 4, backend=None)


@layouts
def test_a_stopped_rank_is_named(ranks, hosts):
    def run(world):
        with on_hosts(world, hosts) as group:
            pid = world.broadcast_object(os.getpid(), 1)
            others = world.subgroup([0, 2, 3])
            if world.rank == 1:
                return os.kill(pid, signal.SIGSTOP)
            while psutil.Process(pid).status() != psutil.STATUS_STOPPED:
                time.sleep(0.01)
            others.barrier()
            object.__setattr__(group.config, "timeout", 0.3)
            try:
                with pytest.raises(CommunicationTimeoutError) as caught:
                    group.all_reduce(torch.ones(300_000))
                object.__setattr__(group.config, "timeout", 60)
                others.barrier()
            finally:
                os.kill(pid, signal.SIGCONT)
            assert caught.value.missing == [1]

    ranks(run, 4, backend=None)


@pytest.mark.parametrize(("hosts", "midway"), [("abcd", True), ("aabb", True), ("aabb", False)])
def test_a_killed_rank_is_named(ranks, tmp_path, hosts, midway):
    """The rank leaves a forked child, which stays until the others have noticed, so it must not hide the death."""

    def run(world):
        def die():
            os.kill(os.getpid(), signal.SIGKILL)

        with on_hosts(world, hosts) as group:
            x = torch.ones(1 << 22)
            if world.rank == 2:
                if os.fork() == 0:
                    deadline = time.monotonic() + 90
                    while len(list(tmp_path.iterdir())) < 3 and time.monotonic() < deadline:
                        time.sleep(0.05)
                    os._exit(0)
                threading.Timer(0.1, die).start() if midway else die()
            with pytest.raises(PeerLostError) as caught:
                while True:
                    group.all_gather(x)
            (tmp_path / str(world.rank)).write_text(str(caught.value.peer))

    with pytest.raises(PeerLostError):
        ranks(run, 4, backend=None)
    assert [(tmp_path / str(rank)).read_text() for rank in (0, 1, 3)] == ["2"] * 3
