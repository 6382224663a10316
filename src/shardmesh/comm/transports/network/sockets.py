"""This process's own sockets: choosing their address, opening them within its limits, and keeping them from a fork."""

import errno
import ipaddress
import os
import socket
import weakref
from contextlib import suppress

import psutil
import torch.distributed as dist

from shardmesh.comm.transports.base import Members
from shardmesh.errors import CommunicationError

OUT_OF_FILES = (errno.EMFILE, errno.ENFILE)

_open: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def adopt(sock: socket.socket) -> socket.socket:
    """Makes `sock` one of ours: it never blocks, and sends small messages at once."""
    _open.add(sock)
    sock.setblocking(False)
    with suppress(OSError):  # Some systems refuse this once the peer has hung up.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def new_socket(ip: str) -> socket.socket:
    return adopt(socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET))


def too_many_files(members: Members, rank: int) -> CommunicationError:
    return CommunicationError(
        f'rank {rank} of group "{members.name}" needs more connections than its limit on open files allows.\n'
        "Raise the limit before the job starts, as with `ulimit -n 65536`.",
        rank=members.rank,
        backend=members.backend,
    )


def unreachable(members: Members, problem: str) -> CommunicationError:
    return CommunicationError(
        f'{problem}, in group "{members.name}".\n'
        "Set GLOO_SOCKET_IFNAME to an interface on which the hosts can reach each other.",
        rank=members.rank,
        backend=members.backend,
    )


def own_ip(members: Members) -> str:
    """This rank's address on the interface that GLOO_SOCKET_IFNAME names, or else on the way to the job's store.

    Every member calls this. A host's name is no use here: it often stands for a loopback address.
    """
    store = members.store
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]:
        own = _ip_of(interface)
    else:
        own = _route(store.host if isinstance(store, dist.TCPStore) else socket.gethostname())
    ips = members.exchange(own)
    if None in ips:
        raise unreachable(members, f"rank {ips.index(None)} has no address on the interface that it was given")
    assert own is not None
    if not interface and _is_loopback(own):  # The store is on this host, under a name for its loopback.
        return next((_route(ip) for ip in ips if not _is_loopback(ip)), own)
    return own


def _is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback


def _ip_of(interface: str) -> str | None:
    """IPv4 if the interface has both."""
    found = sorted(psutil.net_if_addrs().get(interface, ()), key=lambda address: address.family)
    return next((each.address for each in found if each.family in (socket.AF_INET, socket.AF_INET6)), None)


def _route(host: str) -> str:
    """The local address from which packets would go to `host`. Connecting a datagram socket sends none."""
    with suppress(OSError):
        for family, kind, _, _, target in sorted(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                return probe.getsockname()[0]
    return "127.0.0.1"


def _disown() -> None:
    """A forked child's copies of the sockets would hide its parent's death from the other ranks."""
    for sock in list(_open):
        sock.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
