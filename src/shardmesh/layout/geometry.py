"""`Layout`: a mesh, placements and a global shape, and from them the indices that any rank owns."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, final

import torch

from shardmesh.layout.mesh import DeviceMesh
from shardmesh.layout.placements import Cut, Placement, Replicate, Shard

# One slice for each dimension, with integer start and stop: `tensor[box]` is the piece.
Box = tuple[slice, ...]


@final
class Layout:
    """How a tensor lies on a mesh. Layouts are interned, so on one mesh `is` compares them.

    The placements are normalised: dimensions are not negative, and a split has its simplest spelling.
    """

    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    shape: torch.Size
    # For each dimension that is cut, the mesh axes that cut it, outermost first.
    cutters: dict[int, tuple[int, ...]]
    # Whether a reduction is pending on any axis.
    is_partial: bool

    def __new__(cls, mesh: DeviceMesh, placements: Sequence[Placement] | Placement, shape: Sequence[int]) -> Layout:
        if not isinstance(mesh, DeviceMesh):
            raise TypeError(f"Expected a DeviceMesh, got {type(mesh).__name__}. Make one with sm.DeviceMesh(...).")
        given = ((placements,) if isinstance(placements, Placement) else tuple(placements), torch.Size(shape))
        self = mesh.layouts.get(given)
        if self is None:
            normal, cutters = _normalise(mesh, *given)
            self = mesh.layouts.get((normal, given[1]))
            if self is None:
                self = mesh.layouts[normal, given[1]] = super().__new__(cls)
                self.mesh, self.placements, self.shape, self.cutters = mesh, normal, given[1], cutters
                self.is_partial = any(p.is_partial() for p in normal)
            mesh.layouts[given] = self
        return self

    def __deepcopy__(self, memo: Any) -> Layout:
        return self

    def __repr__(self) -> str:
        axes = ", ".join(f"{n}={size}: {p}" for n, size, p in zip(self.mesh.names, self.mesh.shape, self.placements))
        return f"{list(self.shape)} {{{axes}}}"

    @cached_property
    def local_shape(self) -> torch.Size:
        """The shape of this rank's shard."""
        return self.local_shape_at(self.mesh.coords)

    @cached_property
    def is_replicated(self) -> bool:
        """Whether every rank holds the whole value."""
        return all(p.is_replicate() or size == 1 for p, size in zip(self.placements, self.mesh.shape))

    @cached_property
    def gradient(self) -> Layout:
        """The layout of a gradient: the same, but whole where the value is partial."""
        return Layout(self.mesh, [Replicate() if p.is_partial() else p for p in self.placements], self.shape)

    @cached_property
    def replicated(self) -> Layout:
        """The layout in which every rank holds the whole value."""
        return Layout.whole(self.mesh, self.shape)

    @staticmethod
    def whole(mesh: DeviceMesh, shape: Sequence[int]) -> Layout:
        """The layout of a replicated tensor."""
        return Layout(mesh, (Replicate(),) * mesh.ndim, shape)

    def axes(self, dims: Iterable[int]) -> list[int]:
        """The mesh axes, of more than one rank, that cut any of `dims`."""
        return sorted(axis for dim in dims for axis in self.cutters.get(dim, ()) if self.mesh.shape[axis] > 1)

    def replaced(self, axis: int, placement: Placement) -> Layout:
        """This layout with another placement on `axis`, which as a shard is the innermost."""
        placements = self.ordered_placements()
        placements[axis] = placement.moved(placement.dim, self.mesh.ndim) if isinstance(placement, Shard) else placement
        return Layout(self.mesh, placements, self.shape)

    def without(self, axes: Iterable[int]) -> Layout:
        """This layout, but replicated over `axes`."""
        layout = self
        for axis in axes:
            layout = layout.replaced(axis, Replicate())
        return layout

    def ordered_placements(self) -> list[Placement]:
        """The placements with each shard's depth spelled out, so that they keep their order among others."""
        pairs = enumerate(self.placements)
        return [p.moved(p.dim, self.cutters[p.dim].index(axis)) if isinstance(p, Shard) else p for axis, p in pairs]

    def local_shape_at(self, coords: Sequence[int]) -> torch.Size:
        """The shape of the shard at these mesh coordinates."""
        shape = list(self.shape)
        for dim in self.cutters:
            shape[dim] = sum(stop - start for start, stop in self.spans(dim, coords))
        return torch.Size(shape)

    def spans(self, dim: int, coords: Sequence[int] | None = None) -> list[tuple[int, int]]:
        """The global (start, stop) ranges of `dim` that a rank owns, in the order in which it stores them."""
        coords = self.mesh.coords if coords is None else coords
        spans = [(0, self.shape[dim])] if self.shape[dim] else []
        for axis in self.cutters.get(dim, ()):
            length = sum(stop - start for start, stop in spans)
            spans = _select(spans, self._shard(axis).cut(length, self.mesh.shape[axis]), coords[axis])
        return spans

    def cut(self, axis: int) -> Cut:
        """How `axis` divides what the axes outside it have left to this rank."""
        dim = self._shard(axis).dim
        length = self.shape[dim]
        for outer in self.cutters[dim]:
            cut = self._shard(outer).cut(length, self.mesh.shape[outer])
            if outer == axis:
                break
            length = sum(row[self.mesh.coords[outer]] for row in cut)
        return cut

    def pieces(self, coords: Sequence[int] | None = None) -> list[tuple[Box, Box]]:
        """A rank's shard as pairs (global box, local box), so that `full[g]` is `local[l]`. None is empty."""
        by_dim = []
        for dim in range(len(self.shape)):
            offset, pairs = 0, []
            for start, stop in self.spans(dim, coords):
                pairs.append((slice(start, stop), slice(offset, offset + stop - start)))
                offset += stop - start
            by_dim.append(pairs)
        return [(tuple(g for g, _ in box), tuple(loc for _, loc in box)) for box in itertools.product(*by_dim)]

    def is_first_replica(self, coords: Sequence[int] | None = None) -> bool:
        """Whether a rank is the first of those that hold the same shard."""
        coords = self.mesh.coords if coords is None else coords
        return all(index == 0 for index, p in zip(coords, self.placements) if p.is_replicate())

    def on(self, mesh: DeviceMesh) -> Layout:
        """The same shards on a mesh that contains this one, replicated over its other axes."""
        if mesh is self.mesh:
            return self
        return Layout(mesh, self._spread(mesh), self.shape)

    def nest(self, mesh: DeviceMesh, placements: Sequence[Placement]) -> Layout:
        """The layout on the joint mesh in which the axes of `mesh` split each of these shards further."""
        joint = DeviceMesh.joint([self.mesh, mesh])
        if joint.ndim != self.mesh.ndim + mesh.ndim:
            raise ValueError(f"Cannot split {self} further over {mesh}: the two meshes share an axis.")
        _check(mesh, placements, self.shape)
        merged = self._spread(joint)
        for axis, p in zip(mesh.axes_in(joint), placements):
            merged[axis] = p.moved(p.dim, p.depth + joint.ndim) if isinstance(p, Shard) else p
        return Layout(joint, merged, self.shape)

    def _spread(self, mesh: DeviceMesh) -> list[Placement]:
        placements: list[Placement] = [Replicate()] * mesh.ndim
        for axis, p in zip(self.mesh.axes_in(mesh), self.ordered_placements()):
            placements[axis] = p
        return placements

    def _shard(self, axis: int) -> Shard:
        return self.placements[axis]  # type: ignore[return-value]


def _select(spans: list[tuple[int, int]], cut: Cut, rank: int) -> list[tuple[int, int]]:
    """The part of `spans`, laid end to end, that `cut` gives to `rank`."""
    selected: list[tuple[int, int]] = []
    index = passed = position = 0
    for row in cut:
        low = position + sum(row[:rank])
        high = low + row[rank]
        position += sum(row)
        while low < high:
            start, stop = spans[index]
            if low >= passed + stop - start:
                index, passed = index + 1, passed + stop - start
                continue
            first, last = start + low - passed, min(stop, start + high - passed)
            low += last - first
            if selected and selected[-1][1] == first:
                first = selected.pop()[0]
            selected.append((first, last))
    return selected


def _check(mesh: DeviceMesh, placements: Sequence[Placement], shape: torch.Size) -> None:
    if len(placements) != mesh.ndim:
        raise ValueError(
            f"Got {len(placements)} placements, {list(placements)}, for {mesh}, which has {mesh.ndim} axes. "
            "Give one placement for each mesh axis."
        )
    for p in placements:
        if not isinstance(p, Placement):
            raise TypeError(f"{p!r} is not a placement. Use sm.Replicate(), sm.Shard(dim) or sm.Partial(op).")
        if isinstance(p, Shard) and not -len(shape) <= p.dim < len(shape):
            raise ValueError(f"{p} is out of range for shape {list(shape)}, which has {len(shape)} dimensions.")


def _normalise(
    mesh: DeviceMesh, placements: tuple[Placement, ...], shape: torch.Size
) -> tuple[tuple[Placement, ...], dict[int, tuple[int, ...]]]:
    _check(mesh, placements, shape)
    shards = {axis: p for axis, p in enumerate(placements) if isinstance(p, Shard)}
    cutters: dict[int, tuple[int, ...]] = {}
    for axis in sorted(shards, key=lambda axis: shards[axis].depth):
        dim = shards[axis].dim % len(shape)
        cutters[dim] = (*cutters.get(dim, ()), axis)
    normal = list(placements)
    for dim, axes in cutters.items():
        in_mesh_order = list(axes) == sorted(axes)
        for depth, axis in enumerate(axes):
            shard, ranks = shards[axis], mesh.shape[axis]
            if shard.sizes or shard.segments:
                runs = shard.runs(shape[dim], ranks)
                # An inner split meets a different length in each outer shard, so it stays a proportion.
                if depth == 0:
                    shard = Shard.from_runs(dim, runs, ranks)
            normal[axis] = shard.moved(dim, 0 if in_mesh_order else depth)
    return tuple(normal), cutters
