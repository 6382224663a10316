"""Gloo's connections, which move large tensors straight from and into their memory.

A wait in Gloo cannot be polled or interrupted, and is never woken by a peer that dies in the middle of a message. So
only a helper thread calls Gloo, and the caller waits for that.
"""

import ctypes
import ipaddress
import os
import socket
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from queue import Empty, SimpleQueue

import psutil
import torch.distributed as dist

from shardmesh._torch.distributed import make_gloo
from shardmesh.comm.runtime import Worker
from shardmesh.comm.transports.base import Members, Tensors
from shardmesh.comm.transports.network import sockets
from shardmesh.comm.transports.network.links import TICK

_SPARE_FILES = 16
"""For Gloo's own use, and for telling the other ranks of a failure."""

_all: "weakref.WeakSet[Connections]" = weakref.WeakSet()


class Connections:
    """A Gloo backend that connects two members when they first need it. It is ready once it has all `addresses`.

    Attributes:
        own_address: The key and the value, as JSON can hold them, that Gloo needs every other member to have.
        peers: The members that it has connected to.
    """

    def __init__(self, members: Members, ip: str) -> None:
        self._members, self._store = members, _Addresses()
        try:
            with _without_preemption():
                device = dist.ProcessGroupGloo.create_device(ip, "", lazy_init=True)
            self._gloo = make_gloo(self._store, members.rank, members.size, device, patience(members))
        except RuntimeError as error:
            raise sockets.unreachable(members, f"rank {members.rank} cannot use Gloo at {ip}: {error}") from None
        ((key, self._listening),) = self._store.values.items()
        self.own_address = [key, self._listening.hex()]
        self.peers: set[int] = set()
        self._helper = Worker(f"shardmesh {members.name} gloo")
        self._is_busy = False
        _all.add(self)

    def learn(self, addresses: Collection[list[str]]) -> None:
        """Takes every member's `own_address`."""
        self._store.values.update({key: bytes.fromhex(value) for key, value in addresses})

    def transfer(
        self,
        outgoing: Mapping[int, Tensors],
        incoming: Mapping[int, Tensors],
        tag: int,
        watch: Callable[[float, Collection[int]], None],
    ) -> int | None:
        """Sends and receives tensors, by peer. Returns the peer whose connection ended first, if one did.

        `watch` runs at every tick. It takes when the last tensor arrived and the peers that are still awaited.
        """
        gloo, store, timeout = self._gloo, self._store, patience(self._members)
        # Connecting blocks until the peer does too. In ascending order, no ranks can wait for each other in a circle.
        peers = sorted({*outgoing, *incoming})
        operations = deque(
            (peer, start, x)
            for peer in peers
            for start, tensors in ((gloo.recv, incoming), (gloo.send, outgoing))
            for x in tensors.get(peer, ())
        )
        outcome: SimpleQueue[int | None] = SimpleQueue()

        def run(_: object = store) -> None:  # Gloo reads the store as it connects, but does not keep it alive.
            works, peer = [], None
            try:
                for peer, start, x in list(operations):
                    works.append((peer, start([x], peer, tag)))
                for peer, work in works:  # noqa: B007
                    work.wait(timeout)
                    operations.popleft()
                peer = None
            except RuntimeError:
                pass
            outcome.put(peer)

        self._is_busy = True
        self._helper.run(run)
        started, left = time.monotonic(), len(operations)
        while True:
            with suppress(Empty):
                ended = outcome.get(timeout=TICK)
                break
            if len(pending := operations.copy()) < left:
                started, left = time.monotonic(), len(pending)
            watch(started, {peer for peer, _, _ in pending})
        self._is_busy = ended is not None
        if not self.peers.issuperset(peers):
            self.peers.update(peers)
            for descriptor in self.descriptors():
                with suppress(OSError):
                    os.set_inheritable(descriptor, False)
        return ended

    def descriptors(self) -> list[int]:
        """Gloo's sockets. It does not list them, but each has an end at an address that a member has published."""
        published = b"".join(self._store.values.values())
        return [
            each.fd
            for each in psutil.Process().net_connections("tcp")
            if _is_named_in(self._listening, *each.laddr) or (each.raddr and _is_named_in(published, *each.raddr))
        ]

    def close(self) -> None:
        """Ends a transfer that is under way, so that it writes to no tensor after its call has raised."""
        if not self._is_busy:
            self._helper.stop()
            return
        with suppress(OSError):
            for descriptor in self.descriptors():
                with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
                    if not connection.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                        connection.shutdown(socket.SHUT_RDWR)
        time.sleep(2 * TICK)  # A thread that leaves Gloo only while the interpreter ends would abort the process.


def check_room(members: Members, count: int) -> None:
    """Raises unless `count` more connections fit within the limit on open files: Gloo would abort the process."""
    probes: list[int] = []
    try:
        probes.append(os.open(os.devnull, os.O_RDONLY))
        while len(probes) < count + _SPARE_FILES:
            probes.append(os.dup(probes[0]))
    except OSError:
        raise sockets.too_many_files(members, members.rank) from None
    finally:
        for probe in probes:
            os.close(probe)


def patience(members: Members) -> timedelta:
    """Gloo's own timeout. It names no rank, so it must come after ours."""
    return timedelta(seconds=min(members.config.timeout, 1e8) + 5)


class _Addresses(dist.Store):
    """In place of the job's store, which would not notice a dead rank, and would keep the keys."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[str, bytes] = {}

    def set(self, key: str, value: bytes) -> None:  # type: ignore[override]
        self.values[key] = value

    def get(self, key: str) -> bytes:
        return self.values[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        pass


def _is_named_in(published: bytes, ip: str, port: int) -> bool:
    """Whether `published` holds this port and address as a C sockaddr does. For IPv6, a flow label lies between."""
    address = ipaddress.ip_address(ip)
    pattern = port.to_bytes(2) + bytes(4 if address.version == 6 else 0) + address.packed
    return not address.is_unspecified and pattern in published


@contextmanager
def _without_preemption() -> Iterator[None]:
    """Threads that start here never push another off its core when they wake.

    Gloo's I/O thread spins on a lock that a sender holds. If it has displaced that sender, it spins for a whole time
    slice: milliseconds for a message that takes microseconds.
    """
    changed = False
    with suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _disown() -> None:
    """A forked child's copies of Gloo's sockets would keep its parent's peers sending to nobody."""
    for connections in list(_all):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(connections))  # Gloo's destructor would wait for lost threads.
        for descriptor in connections.descriptors():
            os.close(descriptor)
    _all.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
