"""Deals a parameter's elements out to its ranks in whole blocks, for optimizers that quantise their state by block.

A block is a run of consecutive elements of the whole parameter, as in one process. Where shards end on the edges of
blocks, each rank keeps its own elements and nothing is sent.
"""

import itertools
import math

from torch import Tensor

from shardmesh.layout import DeviceMesh, Layout, Shard
from shardmesh.tensor import DTensor, shard_as, wrap
from shardmesh.tensor.routes import remember, route

_LABEL = "the step of an 8-bit optimizer"


class Blocks:
    """The blocks of the tensors that have one layout.

    Attributes:
        scales: The layout of a vector with an entry for each block.
    """

    def __init__(self, layout: Layout, size: int) -> None:
        mesh, shape = layout.mesh, layout.shape
        by_rows = [_along_rows(p) if isinstance(p, Shard) else p for p in layout.placements]
        self._layout = layout
        self._rows = layout if set(layout.cutters) <= {0} else Layout(mesh, by_rows, shape)
        self.scales = Layout(mesh, by_rows, (math.ceil(shape.numel() / size),))
        self._axes = [axis for axis, p in enumerate(layout.placements) if p.is_shard()]
        # Both ways of dealing the elements out, as cuts of one vector among the ranks that hold different ones.
        line = DeviceMesh(group=mesh.group(*self._axes)) if self._axes else None
        self._ends = line and (self._flat(line, self._rows, shape[1:].numel()), self._flat(line, self.scales, size))

    @staticmethod
    def of(layout: Layout, size: int) -> "Blocks":
        key = (Blocks, layout, size)
        return layout.mesh.plans.get(key) or remember(layout.mesh, key, Blocks(layout, size))

    def take(self, x: Tensor) -> Tensor:
        """A copy of this rank's blocks of `x`, as a vector."""
        flat = shard_as(x.detach(), self._rows, _LABEL).reshape(-1)
        return (route(*self._ends)(flat, _LABEL) if self._ends else flat).clone()

    def give(self, x: DTensor, blocks: Tensor) -> None:
        """Writes every rank's blocks into `x`."""
        flat = route(*self._ends[::-1])(blocks, _LABEL) if self._ends else blocks
        rows = wrap(flat.view(self._rows.local_shape), self._rows)
        x.copy_(wrap(shard_as(rows, self._layout, _LABEL), self._layout))

    def _flat(self, line: DeviceMesh, layout: Layout, width: int) -> Layout:
        """`layout`, which cuts only its first dimension, if each index of that stands for `width` elements."""
        total, coords, spans = self._layout.shape.numel(), list(layout.mesh.coords), []
        for owner, place in enumerate(itertools.product(*(range(layout.mesh.shape[axis]) for axis in self._axes))):
            for axis, index in zip(self._axes, place):
                coords[axis] = index
            spans += [(start * width, min(stop * width, total), owner) for start, stop in layout.spans(0, coords)]
        runs = [(owner, stop - start) for start, stop, owner in sorted(spans)]
        return Layout(line, [Shard.from_runs(0, runs, line.size)], (total,))


def _along_rows(shard: Shard) -> Shard:
    return Shard(0, None if shard.segments else shard.sizes, depth=shard.depth)
