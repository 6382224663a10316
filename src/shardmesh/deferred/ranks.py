"""Who takes part in a save, a load or `materialize`."""

from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist

from shardmesh.comm import CommunicationConfig, Group, RankLocal, world
from shardmesh.comm.job import connect
from shardmesh.tensor import DTensor

_alone: RankLocal[Group | None] = RankLocal(lambda: None)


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
