"""Ranks on several hosts: pretended ones for breadth, and network namespaces for the real thing."""

import json
import os
import sys
import threading
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import shardmesh as sm
from benchmarks import namespaces
from shardmesh.comm.transports.network import gloo
from tests.comm.test_conformance import everyone, same
from tests.net.support import conformance_cases, on_hosts

CASES = conformance_cases(without=["test_shared_buffer"])


@pytest.mark.parametrize("hosts", ["aab", "aabb", "abab", "abbb", "abca"])
def test_conformance(ranks, hosts):
    def run(world):
        with on_hosts(world, hosts) as group:
            assert group.backend == "hierarchical" and group.shared_buffer(8) is None
            for case in CASES:
                case(group)

    ranks(run, len(hosts), backend=None)


def test_each_group_gets_the_best_transport_for_its_ranks(ranks):
    def run(world):
        with on_hosts(world, "aabb") as group:
            found = [group.backend, group.split([[0, 1], [2, 3]]).backend, group.split([[0, 2], [1, 3]]).backend]
            # The ranks of one host look alike, but cannot map each other's memory.
            with mock.patch.object(os, "memfd_create", side_effect=OSError) if world.rank < 2 else nullcontext():
                assert group.duplicate("refused").all_reduce(torch.tensor(world.rank)) == 6
            return found

    assert ranks(run, 4, backend=None) == [["hierarchical", "shm", "gloo"]] * 4


@pytest.mark.parametrize("hosts", ["abcd", "aabb"])
def test_reductions_round_once_and_work_in_steps(ranks, hosts):
    def run(world):
        with on_hosts(world, hosts) as group, mock.patch.object(gloo, "_STEP", 1 << 18):
            for length in (4, 400_000):
                x = torch.full((length,), [256, 1, -256, 0.5][group.rank], dtype=torch.bfloat16)
                assert group.all_reduce(x).eq(1.5).all() and group.reduce_scatter(x).eq(1.5).all()
                assert group.all_reduce(torch.full((length,), 60_000, dtype=torch.float16), "avg").eq(60_000).all()
            parts = [everyone(group, (length,)) for length in (700_001, 3, 90_000)]
            same(group.all_reduce([each[group.rank] for each in parts]), list(map(sum, parts)))
            same(group.reduce(parts[0][group.rank], root=3), sum(parts[0]) if group.rank == 3 else None)

    ranks(run, 4, backend=None)


def test_a_rank_that_only_sends_keeps_no_messages(ranks):
    def run(world):
        x, before = torch.ones(50_000), psutil.Process().memory_info().rss
        for number in range(1000):
            assert world.recv(0).eq(number).all() if world.rank else world.send(x.fill_(number), 1) is None
        return psutil.Process().memory_info().rss - before

    assert ranks(run, 2, backend="gloo")[0] < 50 << 20


@pytest.mark.long
def test_a_tensor_of_over_2_gib_crosses_with_no_copy(ranks):
    def run(world):
        x = torch.empty(2**31 + 9, dtype=torch.uint8)  # The root never touches most of its pages.
        marks = x[:: 2**27]
        marks.copy_(torch.arange(len(marks)) + 100 * world.rank)
        before = psutil.Process().memory_info().rss
        world.broadcast_(x)
        assert psutil.Process().memory_info().rss - before < world.rank * x.nbytes + (64 << 20)
        return marks.tolist()

    assert ranks(run, 2, backend="gloo") == [list(range(17))] * 2


@pytest.mark.parametrize("hosts", ["abc", "aab"])
def test_closing_leaves_no_thread_or_socket(ranks, hosts):
    def run(world):
        def use():
            with on_hosts(world, hosts) as group:
                group.all_reduce(torch.ones(200_000), async_op=True).wait()
                listening = [c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"]
                assert set(listening) <= {"127.0.0.1"}

        def held():
            return threading.active_count(), len(psutil.Process().net_connections())

        before = held()
        for _ in range(3):
            use()
        deadline = time.monotonic() + 5
        while any(now > then for now, then in zip(held(), before)):
            assert time.monotonic() < deadline, (held(), before)
            time.sleep(0.01)

    ranks(run, 3, backend=None)


@pytest.mark.long
def test_torchrun_across_network_namespaces(tmp_path):
    if why := namespaces.obstacle():
        pytest.skip(why)
    env = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
    env |= {"REPORTS": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    with namespaces.two_hosts() as hosts:
        namespaces.torchrun(hosts, 2, ["-m", __name__], env)
    reports = [json.loads((tmp_path / str(rank)).read_text()) for rank in range(4)]
    for report in reports:
        assert report["backends"] == ["hierarchical", "shm", "gloo"]
        # Half of the tensor leaves each host as a sum of two ranks, and half as the result.
        assert 1 <= report["crossed"] < 1.1
    assert [report.get("lost") for report in reports] == [3, 3, 3, None]


def job_in_namespaces():
    def sent():
        world.barrier()
        count = psutil.net_io_counters(pernic=True)[namespaces.INTERFACE].bytes_sent
        world.barrier()
        return count

    world = sm.init()
    parts = ([[0, 1], [2, 3]], [[0, 2], [1, 3]])
    report = {"backends": [group.backend for group in (world, *map(world.split, parts))]}
    for case in CASES:
        case(world)
    x, before = torch.ones(1 << 22), sent()
    world.all_reduce_(x)
    report["crossed"] = (sent() - before) / x.nbytes

    dist.init_process_group("shardmesh")
    dist.all_reduce(x)
    assert x.eq(16).all()
    dist.destroy_process_group()

    path = Path(os.environ["REPORTS"], str(world.rank))
    if world.rank == 3:
        path.write_text(json.dumps(report))
        os._exit(0)
    with pytest.raises(sm.PeerLostError) as caught:
        world.barrier()
    path.write_text(json.dumps(report | {"lost": caught.value.peer}))


if __name__ == "__main__":
    job_in_namespaces()
