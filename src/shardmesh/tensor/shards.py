"""Working out and checking a layout from the shards that ranks bring."""

import itertools
from collections.abc import Sequence

from torch import Tensor

from shardmesh.comm.agreement import all_gather_json
from shardmesh.layout import DeviceMesh, Layout, Placement, Shard
from shardmesh.tensor.routes import remember

Coords = tuple[int, ...]


def layout_of_shards(
    local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int] | None
) -> Layout:
    """The layout in which each rank's shard is its `local`. If any shard does not fit, every rank raises."""
    placements = (placements,) if isinstance(placements, Placement) else tuple(placements)
    stated = Layout(mesh, placements, local.shape if shape is None else shape)
    mine = (tuple(local.shape), f"{local.dtype}, {list(placements)}, {shape and tuple(shape)}")
    seen = [(tuple(lengths), text) for lengths, text in all_gather_json(mesh.group(), "from_local", mine)]
    key = (layout_of_shards, stated, *seen)
    return mesh.plans.get(key) or remember(mesh, key, _checked(stated, placements if shape is None else None, seen))


def _checked(stated: Layout, placements: Sequence[Placement] | None, seen: list[tuple[Coords, str]]) -> Layout:
    """The layout that the ranks' shards make under `placements`, or with None, `stated`."""
    mesh = stated.mesh
    shards = dict(zip(itertools.product(*map(range, mesh.shape)), (entry[0] for entry in seen)))
    for rank, theirs in zip(mesh.ranks, seen):
        if theirs[1:] != seen[0][1:] or len(theirs[0]) != len(seen[0][0]):
            raise ValueError(
                f"Ranks disagree in from_local about (local shape, dtype, placements, shape):\n"
                f"  rank {mesh.ranks[0]}  {seen[0]}\n  rank {rank}  {theirs}"
            )
    layout = _infer(mesh, list(placements), stated.cutters, shards) if placements else stated
    for rank, (coords, actual) in zip(mesh.ranks, shards.items()):
        if actual != layout.local_shape_at(coords):
            raise ValueError(
                f"Rank {rank} passed a shard of shape {list(actual)} to from_local, but its part of {layout} has shape "
                f"{list(layout.local_shape_at(coords))}. The ranks passed {[list(s) for s in shards.values()]}."
            )
    return layout


def _infer(
    mesh: DeviceMesh, placements: list[Placement], cutters: dict[int, tuple[int, ...]], shards: dict[Coords, Coords]
) -> Layout:
    def lengths(dim: int, axis: int, free: Sequence[int]) -> list[int]:
        """What each rank of `axis` has of `dim`, summed over the axes `free`, at the first place of the others."""
        totals = [0] * mesh.shape[axis]
        for coords, shard in shards.items():
            if not any(index for other, index in enumerate(coords) if other not in free):
                totals[coords[axis]] += shard[dim]
        return totals

    shape = list(next(iter(shards.values())))
    for dim, axes in cutters.items():
        shape[dim] = sum(lengths(dim, axes[0], axes))
        for depth, axis in enumerate(axes):
            shard, sizes = placements[axis], lengths(dim, axis, axes[depth:])
            assert isinstance(shard, Shard)
            if not (shard.sizes or shard.segments) and (tuple(sizes),) != shard.cut(sum(sizes), len(sizes)):
                placements[axis] = Shard(dim, sizes, depth=shard.depth)
    return Layout(mesh, placements, shape)
