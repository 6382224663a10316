"""The known backends, and how the members of a group agree on one."""

import dataclasses

import torch

from shardmesh.comm.calls import name_ranks, tabulate
from shardmesh.comm.transports.base import Backend, DeviceType, Members, Transport
from shardmesh.comm.transports.network.gloo import GlooBackend
from shardmesh.comm.transports.network.hierarchical import HierarchicalBackend
from shardmesh.comm.transports.network.nccl import NcclBackend
from shardmesh.comm.transports.shm import ShmBackend
from shardmesh.comm.transports.simulated import SimulatedBackend
from shardmesh.comm.transports.simulator import is_simulated
from shardmesh.errors import CommunicationError, RankMismatchError

_BUILT_IN: list[Backend] = [
    ShmBackend(),
    HierarchicalBackend(),
    GlooBackend(),
    NcclBackend(),
    SimulatedBackend(),
]
_backends = {backend.name: backend for backend in _BUILT_IN}


def register_backend(factory: Backend) -> None:
    """Adds a backend, or replaces the one of the same name. Groups that are made afterwards can choose it."""
    fields = ("name", "priority", "device_types", "is_available", "create")
    if missing := [field for field in fields if not hasattr(factory, field)]:
        raise TypeError(f"a backend factory needs {', '.join(fields)}; {factory!r} lacks {', '.join(missing)}")
    _backends[factory.name.lower()] = factory


def backends() -> list[Backend]:
    """The registered factories, highest priority first."""
    return sorted(_backends.values(), key=lambda backend: (-backend.priority, backend.name))


def added_backends() -> list[Backend]:
    """The factories that the program registered, which spawned ranks need too."""
    return [backend for backend in _backends.values() if backend not in _BUILT_IN]


def resolve(name: str | None) -> str | None:
    """The registered spelling of a backend's name."""
    if name is not None and (not isinstance(name, str) or name.lower() not in _backends):
        raise ValueError(f"unknown backend {name!r}: use one of {', '.join(sorted(_backends))}, or None to choose one")
    return name and name.lower()


def connect(members: Members, requested: str | None) -> Transport | None:
    """Makes the members' transport for `members.device`. None means that GPU tensors must go through the CPU's.

    A request for a GPU backend leaves the choice for the CPU open, since headers need a CPU channel.
    """
    on_cpu = members.device.type == "cpu"
    if is_simulated():
        return _create(members, "simulated") if on_cpu else None
    kind = DeviceType.CPU if on_cpu else DeviceType.ROCM if torch.version.hip else DeviceType.CUDA
    available = [backend.name.lower() for backend in backends() if backend.is_available()]
    requests, offers = zip(*members.exchange([requested, available]))
    if len(set(requests)) > 1:
        table = tabulate({rank: f"backend={request!r}" for rank, request in enumerate(requests)})
        message = f'ranks ask for different backends for group "{members.name}"\n{table}\nPass the same on every rank.'
        actual = next(request for request in requests if request != requests[0])
        raise RankMismatchError(message, expected=requests[0], actual=actual, rank=members.rank, backend=requested)
    if requested and (lacking := [rank for rank, offer in enumerate(offers) if requested not in offer]):
        raise _refusal(members, requested, f"is not available on {name_ranks(lacking)}")
    if requested and kind in _backends[requested].device_types:
        if (transport := _create(members, requested)) is None:
            raise _refusal(members, requested, f'cannot join the ranks of group "{members.name}"')
        return transport
    if requested and not on_cpu:
        return None
    for name in offers[0]:  # The first rank's priorities decide.
        usable = all(name in offer for offer in offers) and kind in _backends[name].device_types
        if usable and (transport := _create(members, name)) is not None:
            return transport
    if on_cpu:
        raise CommunicationError(f'no backend can join the ranks of group "{members.name}"', rank=members.rank)
    return None


def _create(members: Members, name: str) -> Transport | None:
    return _backends[name].create(dataclasses.replace(members, backend=name, key=f"{members.key}/{name}"))


def _refusal(members: Members, name: str, why: str) -> CommunicationError:
    needs = {
        "shm": " It needs Linux, and ranks that run on one host as one user.",
        "hierarchical": " It needs Linux, and a host with more than one rank.",
        "nccl": " It needs a GPU for each rank.",
        "simulated": ' Simulated ranks come from spawn(fn, size, backend="simulated").',
    }
    message = f'backend "{name}" {why}.{needs.get(name, "")} Pass backend=None to use the best one that works.'
    return CommunicationError(message, rank=members.rank, backend=name)
