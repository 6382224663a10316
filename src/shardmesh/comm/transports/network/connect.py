"""Opening Gloo's connections between all members of a group."""

import ctypes
import ipaddress
import os
import socket
import stat
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shardmesh._torch.distributed import make_gloo
from shardmesh.comm.transports.base import Members
from shardmesh.errors import CommunicationError

_owned: "weakref.WeakSet[Connections]" = weakref.WeakSet()


class Connections:
    """A Gloo backend, and the sockets that it opened."""

    def __init__(self, members: Members) -> None:
        self._store, before = _Rendezvous(members), _sockets()
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
        address = _address(members, needed=not interface)
        try:
            with _without_preemption():
                device = dist.ProcessGroupGloo.create_device(address, interface, lazy_init=False)
            self.gloo = make_gloo(self._store, members.rank, members.size, device, patience(members))
        except CommunicationError:
            raise
        except RuntimeError as error:
            raise CommunicationError(
                f'rank {members.rank} of group "{members.name}" could not connect through {interface or address}: '
                f"{error}\nSet GLOO_SOCKET_IFNAME to an interface on which the hosts can reach each other.",
                rank=members.rank,
                backend=members.backend,
            ) from None
        finally:
            del self._store.exchange  # It refers to the parent group.
        self.sockets = _sockets() - before
        for descriptor, _ in self.sockets:
            with suppress(OSError):
                os.set_inheritable(descriptor, False)
        _owned.add(self)


def patience(members: Members) -> timedelta:
    """Gloo's own timeout. It names no rank, so it must come after ours."""
    return timedelta(seconds=min(members.config.timeout, 1e8) + 5)


class _Rendezvous(dist.Store):
    """Every rank sets its address and then reads all the others', which is one exchange among the members.

    Unlike the job's store, that notices a dead rank, and leaves no keys behind.
    """

    def __init__(self, members: Members) -> None:
        super().__init__()
        self.exchange = members.exchange
        self._values: dict[str, str] = {}

    def set(self, key: str, value: Any) -> None:
        self._values.update(self.exchange([key, value.hex()]))

    def get(self, key: str) -> bytes:
        return bytes.fromhex(self._values[key])

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        pass


def _address(members: Members, needed: bool) -> str:
    """This host's address on the way to the job's store. A host's name often stands for an address that is no use."""
    store: Any = members.store
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    own = _route(store.host if isinstance(store, dist.TCPStore) else socket.gethostname()) if needed else ""
    others = [other for other in members.exchange(own) if other and not ipaddress.ip_address(other).is_loopback]
    if own and others and own not in others:  # The store is on this host, under a name for its loopback.
        return _route(others[0])
    return own


def _route(host: str) -> str:
    """The local address from which packets would go to `host`. Connecting a datagram socket sends none."""
    with suppress(OSError):
        for family, kind, _, _, target in sorted(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                return probe.getsockname()[0]
    return "127.0.0.1"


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


def _sockets() -> set[tuple[int, int]]:
    """The descriptors of this process's sockets, each with its inode, since a descriptor may be reused."""
    found = set()
    for descriptor in map(int, os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ()):
        with suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                found.add((descriptor, status.st_ino))
    return found


def _disown() -> None:
    """A forked child's copies of the sockets would hide its parent's death from the other ranks."""
    inherited = _sockets() if _owned else set()
    for connections in _owned:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(connections))  # Gloo's destructor would wait for lost threads.
        for descriptor, _ in connections.sockets & inherited:
            os.close(descriptor)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
