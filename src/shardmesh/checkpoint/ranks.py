"""Who takes part in a save or load, and how a failure on one rank reaches all."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch.distributed as dist

from shardmesh.comm import CommunicationConfig, Group, RankLocal, world
from shardmesh.comm.job import connect
from shardmesh.errors import CheckpointError, CommunicationError
from shardmesh.tensor import DTensor

T = TypeVar("T")

_alone: RankLocal[Group | None] = RankLocal(lambda: None)


class CheckpointNotFoundError(CheckpointError, FileNotFoundError):
    """No save has been completed at this path."""


class CheckpointTypeError(CheckpointError, TypeError):
    """A value cannot be saved without pickling it."""


# An error is rebuilt on other ranks as the first of these that it is an instance of.
_KINDS = (CheckpointNotFoundError, CheckpointTypeError, CheckpointError, OSError, TypeError, ValueError, ImportError)


def alone() -> Group:
    """A group of this rank only, which needs no job."""
    group = _alone.get()
    if group is None or group.closed:
        group = connect(dist.HashStore(), 0, 1, None, CommunicationConfig(), "checkpoint")
        _alone.set(group)
    return group


def everyone() -> Group:
    try:
        return world()
    except RuntimeError:
        return alone()


def holders(tensors: Iterable[Any], group: Group | None, otherwise: Callable[[], Group] = everyone) -> Group:
    """`group`, or else the group over which the meshes of these tensors were made."""
    if not isinstance(group, Group | None):
        raise TypeError(f"group must be an sm.Group, not {type(group).__name__}. A mesh has mesh.group().")
    roots = {id(x.mesh): x.mesh.root for x in tensors if isinstance(x, DTensor)}.values()
    if group is not None:
        if not group.is_member:
            raise ValueError(f"This rank is not a member of {group}. Only its members make this call.")
        return group
    if not roots:
        return otherwise()
    widest = max(roots, key=lambda mesh: mesh.size)
    return widest.group() if all(set(mesh.ranks) <= set(widest.ranks) for mesh in roots) else everyone()


def together(group: Group, label: str, step: Callable[[], T]) -> list[T]:
    """Every rank's `step()`. If it raises on any rank, this raises on all, and the group stays open."""
    result, failure, own = None, None, None
    try:
        result = step()
    except CommunicationError:
        raise
    except Exception as error:
        own, failure = error, (next((kind for kind in _KINDS if isinstance(error, kind)), RuntimeError), str(error))
    reports = [(result, failure)] if group.size == 1 else group.all_gather_object((result, failure), label=label)
    failed: list[Any] = [(rank, *failure) for rank, (_, failure) in zip(group.ranks, reports) if failure]
    if not failed:
        return [result for result, _ in reports]  # type: ignore[misc]
    missing = [rank for rank, kind, _ in failed if kind is CheckpointNotFoundError]
    if 0 < len(missing) < group.size:  # Or some ranks would take this for a first run.
        raise CheckpointError(
            f"Ranks {missing} do not see the checkpoint that the others see. "
            "Give every rank the same path, on a file system that all hosts share."
        ) from own
    rank, kind, message = failed[0]
    raise own or kind(f"{message} (on rank {rank})")


def on_first(group: Group, label: str, step: Callable[[], T]) -> T:
    """The result of `step()`, which only the first rank runs."""
    return together(group, label, step if group.rank == 0 else lambda: None)[0]  # type: ignore[arg-type, return-value]
