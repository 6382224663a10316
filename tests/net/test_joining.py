"""Meeting again after a restart, starting under Slurm, and leaving."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardmesh as sm
from shardmesh.comm import environment, job
from shardmesh.comm.rendezvous import Rendezvous

TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE")


def test_ranks_meet_again_whatever_the_restart_counts_and_the_size(ranks):
    def run(world):
        store, found = dist.PrefixStore("agent", world._channel.members.store), []
        for attempt, size in enumerate([2, 2, 3, 2]):  # A restart, then a host is added, then one is removed.
            if world.rank < size:
                with mock.patch.dict(os.environ, TORCHELASTIC_RESTART_COUNT=str(attempt * world.rank)):
                    rank = (world.rank + attempt) % size
                    with job.connect(store, rank, size, "gloo", world.config) as group:
                        found.append(group.all_reduce(torch.tensor(attempt)).item())
            world.barrier()
        return found

    assert ranks(run, 3, backend=None) == [[0, 2, 6, 6], [0, 2, 6, 6], [6]]


@pytest.mark.parametrize("survivors", [[0], [1], [0, 2], [0, 1, 2]])
def test_an_attempt_that_was_cut_short_misleads_nobody(survivors):
    store = dist.HashStore()

    def attempt(rank, timeout):
        meeting = Rendezvous(store, rank, 3, timeout)
        return meeting.key, meeting.exchange([rank, timeout])

    with ThreadPoolExecutor(3) as pool:
        for earlier in [pool.submit(attempt, rank, 0.1) for rank in survivors]:
            with suppress(sm.CommunicationTimeoutError):
                earlier.result()
        early = [pool.submit(attempt, rank, 30) for rank in (1, 2)]
        with pytest.raises(TimeoutError):
            early[0].result(0.1)
        results = [attempt(0, 30), *(each.result() for each in early)]
    assert results == [(results[0][0], [[0, 30], [1, 30], [2, 30]])] * 3


def test_a_missing_first_rank_is_named():
    with pytest.raises(sm.CommunicationTimeoutError, match="ranks 0, 2 did not join"):
        Rendezvous(dist.HashStore(), 1, 3, 0.05)


def srun(rank, size, **more):
    variables = {"JOB_ID": 4711, "STEP_ID": 0, "PROCID": rank, "LOCALID": rank % 2, "NTASKS": 64}
    variables |= {"STEP_NUM_TASKS": size, "STEP_NODELIST": "127.0.0.[1-2]", **more}
    kept = {name: value for name, value in os.environ.items() if name not in TORCHRUN}
    slurm = {f"SLURM_{name}": str(value) for name, value in variables.items() if value is not None}
    return mock.patch.dict(os.environ, kept | slurm, clear=True)


def test_a_job_starts_under_srun(ranks):
    def run(world):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = world.broadcast_object(probe.getsockname()[1])
        sm.shutdown()
        with srun(world.rank, 3), mock.patch.dict(os.environ, MASTER_PORT=str(port)):
            joined = sm.init()
            return joined.rank, joined.all_reduce(torch.tensor(1)).item(), os.environ["LOCAL_RANK"]

    assert ranks(run, 3, backend=None) == [(0, 3, "0"), (1, 3, "1"), (2, 3, "0")]


def test_slurm_variables():
    for nodes, first in [("gpu[003-010,012],a1", "gpu003"), ("a,b[1-2]", "a"), ("r[2,4]n[07-09]", "r2n07")]:
        with srun(5, 8, STEP_NODELIST=nodes):
            assert environment.position(None, None) == (5, 8) and os.environ["MASTER_ADDR"] == first
            assert 1024 < int(os.environ["MASTER_PORT"]) < 32768
    with srun(0, None, STEP_ID=None, STEP_NODELIST=None):  # A batch script.
        assert environment.position(None, None) == (0, 1)
    with srun(1, 2), mock.patch.dict(os.environ, RANK="9", WORLD_SIZE="16", LOCAL_RANK="0"):  # srun torchrun
        assert (environment.position(None, None), environment.local_rank()) == ((9, 16), 0)


def test_the_gpu_is_chosen_only_when_cuda_starts():
    queued = []
    fakes = {"device_count": lambda: 4, "is_initialized": lambda: False, "_lazy_call": queued.append}
    with srun(3, 1), mock.patch.multiple(torch.cuda, **fakes), mock.patch.object(torch.cuda, "set_device") as choose:
        sm.init("gloo")
        sm.shutdown()
        assert not choose.called
        queued.pop()()
        choose.assert_called_once_with(1)
