"""FSDP's private groups. The user's own collectives can never come between its rounds."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardmesh.comm import Group
from shardmesh.layout import DeviceMesh


@dataclass(frozen=True)
class Groups:
    """`shards` hold different parts of the weights, `replicas` hold the same part, and `everyone` is both."""

    everyone: Group
    shards: Group
    replicas: Group | None

    @classmethod
    def over(cls, mesh: DeviceMesh, shard_axes: tuple[str, ...]) -> "Groups":
        """The axes of `mesh` outside `shard_axes` keep copies. Those in it cut the rows in its order."""
        everyone = mesh.group().duplicate("fsdp")
        copy_axes = [axis for axis, size in zip(mesh.names, mesh.shape) if axis not in shard_axes and size > 1]
        grid = mesh[tuple(axis for axis in mesh.names if axis in shard_axes)]
        order = np.arange(grid.size).reshape(grid.shape).transpose(list(map(grid.names.index, shard_axes))).ravel()
        if not copy_axes and grid.names == shard_axes:
            return cls(everyone, everyone, None)
        shards = grid.group().subgroup(order, name="fsdp shards")
        return cls(everyone, shards, mesh.group(*copy_axes).duplicate("fsdp replicas") if copy_axes else None)

    @cached_property
    def settled(self) -> "Groups":
        """For collectives that an exchange has shown every rank to make, which need no check of their own."""
        replicas = None if self.replicas is None else self.replicas.settled()
        return Groups(self.everyone.settled(), self.shards.settled(), replicas)

    def close(self) -> None:
        for group in (self.everyone, self.shards, self.replicas):
            if group is not None:
                group.close()

    def abort(self, cause: BaseException) -> None:
        for group in filter(None, (self.everyone, self.shards, self.replicas)):
            group.abort(cause)
