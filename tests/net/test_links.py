"""What groups between hosts cost, and how news gets around when ranks have few links."""

import gc
import math
import os
import resource
import socket
import threading
import time
from contextlib import ExitStack
from unittest import mock

import psutil
import pytest
import torch

import shardmesh as sm
from shardmesh.comm.transports.network import connect, peers
from shardmesh.comm.transports.network.links import Link
from shardmesh.comm.transports.network.tree import Node
from tests.net.support import on_hosts

LARGE = 400_000


def held():
    return psutil.Process().num_threads(), psutil.Process().num_fds()


@pytest.mark.parametrize("size", [*range(1, 20), 512, 1000])
def test_the_tree_takes_every_rank_once_and_in_order(size):
    ranks = [3 * index for index in range(size)]
    nodes = {rank: Node.of(rank, ranks) for rank in ranks}

    def subtree(rank):
        assert all(nodes[child].parent == rank for child in nodes[rank].children)
        return [rank, *(below for child in nodes[rank].children for below in subtree(child))]

    roots = [rank for rank, node in nodes.items() if node.half is not None or node.parent is None]
    assert [rank for root in roots for rank in subtree(root)] == ranks
    assert size == 1 or [(nodes[root].half, nodes[root].parent) for root in roots] == [(0, roots[1]), (1, roots[0])]
    assert max(len(node.neighbours) for node in nodes.values()) <= math.ceil(math.log2(size))


@pytest.mark.parametrize(("hosts", "messages"), [("abcd", [2, 1, 2, 1]), ("aabb", [1, 0, 1, 0])])
def test_a_small_call_takes_a_message_for_each_neighbour_and_no_gloo(ranks, hosts, messages):
    def run(world):
        counting = mock.patch.object(Link, "write", autospec=True, side_effect=Link.write)
        with on_hosts(world, hosts) as group, counting as write:
            assert group.all_reduce(torch.tensor([group.rank, -group.rank]), "max").tolist() == [3, 0]
            assert group._channel.host._connections is None
            return write.call_count

    assert ranks(run, 4, backend=None) == messages


def test_groups_that_are_never_used_take_no_thread_or_socket(ranks):
    def run(world):
        world.barrier()
        before = held()
        with sm.DeviceMesh({"dp": 2, "tp": 2}), world.duplicate("unused"):
            during = held()
            world.barrier()
        assert all(now <= then for now, then in zip(during, before))

    ranks(run, 4, backend="gloo")


@pytest.mark.parametrize(("hosts", "leaver", "busy"), [("abcd", 3, 2), ("abcd", 1, 0), ("aabb", 3, 2)])
def test_news_passes_through_a_rank_that_is_busy(ranks, hosts, leaver, busy):
    def run(world):
        with on_hosts(world, hosts) as group:
            group.barrier()
            if world.rank == leaver:
                group.close()
            elif world.rank != busy:
                with pytest.raises(sm.PeerLostError) as caught:
                    group.barrier()
                assert caught.value.peer == leaver
            world.barrier()

    ranks(run, 4, backend=None)


@pytest.mark.parametrize("hosts", ["abcd", "aabc"])
def test_a_timeout_says_what_the_missing_ranks_wait_in(ranks, hosts):
    def run(world):
        with on_hosts(world, hosts) as group, group.duplicate("dp") as dp:
            dp.barrier()
            if world.rank == 3:
                return group.barrier(label="next step")
            deadline = time.monotonic() + 1
            dp._channel.host.expired = lambda started: time.monotonic() > deadline  # The timeout of this group alone.
            with pytest.raises(sm.CommunicationTimeoutError) as caught:
                dp.all_reduce(torch.ones(1))
            group.barrier(label="next step")
            return caught.value.missing, str(caught.value).splitlines()[2]

    assert ranks(run, 4, backend=None)[:3] == [([3], '  rank 3  barrier  for "next step"  on group "world"')] * 3


def test_a_fork_closes_our_sockets_and_no_others(ranks):
    def run(world):
        def make_gloo(*arguments):
            thread = threading.Thread(target=open_sockets)
            thread.start()
            thread.join()
            return real(*arguments)

        def open_sockets():
            server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            own.extend([server, stack.enter_context(socket.create_connection(server.getsockname()))])
            own.append(stack.enter_context(server.accept()[0]))

        def new_descriptors():
            return {each.fd for each in psutil.Process().net_connections("tcp") if (each.laddr, each.raddr) not in old}

        real, own = connect.make_gloo, []
        old = {(each.laddr, each.raddr) for each in psutil.Process().net_connections("tcp")}
        with ExitStack() as stack, on_hosts(world, "ab") as group, mock.patch.object(connect, "make_gloo", make_gloo):
            group.all_reduce(torch.ones(LARGE))
            assert len(own) == 3 and len(new_descriptors()) > 6
            if (child := os.fork()) == 0:
                os._exit(new_descriptors() != {sock.fileno() for sock in own})
            assert os.waitpid(child, 0)[1] == 0
            assert group.all_reduce(torch.ones(LARGE)).eq(2).all()

    ranks(run, 2, backend=None)


@pytest.mark.parametrize(("spare", "length"), [(0, 1), (1, 1), (10, LARGE)])
def test_a_limit_on_open_files_gives_a_clear_error(ranks, spare, length):
    def run(world):
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        with on_hosts(world, "ab") as group, ExitStack() as stack:
            if world.rank == 0:
                gc.collect()  # Later, it would free the files of earlier tests.
                highest = max(map(int, os.listdir("/proc/self/fd")))
                while stack.enter_context(open(os.devnull)).fileno() < highest:
                    pass
                stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
                in_use = stack.enter_context(open(os.devnull)).fileno() + 1
                resource.setrlimit(resource.RLIMIT_NOFILE, (in_use + spare, limits[1]))
            world.barrier()
            with pytest.raises(sm.CommunicationError, match="rank 0" if world.rank else "ulimit -n"):
                group.all_reduce(torch.ones(length))
                group.barrier()

    ranks(run, 2, backend=None)


def test_a_stray_connection_does_no_harm(ranks):
    def run(world):
        address = world._channel.host._peers._address
        for data in (b"", b"GET / HTTP/1.0\r\n\r\n", b"\0\0\0\2[]", b"\0\0\0\2{}", b"\0\0\0\1\xff"):
            with socket.create_connection((address.ip, address.port)) as stray:
                stray.sendall(data)
        return world.all_reduce(torch.tensor(1)).item()

    assert ranks(run, 2, backend="gloo") == [2, 2]


def test_ranks_that_write_to_each_other_need_no_listener(ranks):
    def run(world):
        peer, x = 1 - world.rank, torch.arange(1 << 22)
        with mock.patch.dict(peers._REST, {peers.Lane.MAIL: 3600}), on_hosts(world, "ab") as group:
            group.send(x[:1], peer)
            group.recv(peer)  # From now on, the listener rests.
            group.send(x, peer)
            assert group.recv(peer).equal(x)

    ranks(run, 2, backend=None)
