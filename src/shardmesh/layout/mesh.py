"""`DeviceMesh`: the ranks of a group as a grid with named axes."""

from __future__ import annotations

import itertools
import math
import operator
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, final

from shardmesh._torch.patches import DTENSOR_PATCHES
from shardmesh.comm import Group, world

Axis = str | int

SAME_BATCH_AXES = ("tp", "cp", "pp")
"""Ranks along these axes compute one result together. Along any other, they take batches of their own."""


@final
class DeviceMesh:
    """A row-major grid over the world, or over `group`. Every rank of that group makes it.

    `DeviceMesh({"dp": -1, "tp": 2})` names its axes, `DeviceMesh((2, 2))` calls them "axis0" and "axis1", and
    `DeviceMesh(group=g)` has one axis, which is `g` itself and costs no communication.
    """

    names: tuple[str, ...]
    shape: tuple[int, ...]
    ndim: int
    size: int
    coords: tuple[int, ...]
    # World ranks, row-major.
    ranks: tuple[int, ...]
    # Caches of what follows from the mesh alone. They live here, and so are never shared between ranks.
    layouts: weakref.WeakValueDictionary[Any, Any]
    plans: dict[Any, Any]

    def __init__(self, shape: Mapping[str, int] | Sequence[int] | int = -1, group: Group | None = None) -> None:
        group = world() if group is None else group
        if not group.is_member:
            raise ValueError("This rank is not a member of the group, so it has no place in a mesh over it.")
        if not isinstance(shape, Mapping):
            shape = {f"axis{i}": size for i, size in enumerate(shape if isinstance(shape, Sequence) else [shape])}
        for patch in DTENSOR_PATCHES:
            patch.apply_while_alive(self)
        self._root = self
        self._whole = group
        self._root_names = tuple(shape)
        self._root_shape = _resolve(shape, group.size)
        self._grid = list(itertools.product(*map(range, self._root_shape)))
        self._meshes: dict[tuple[int, ...], DeviceMesh] = {}
        self._groups: dict[tuple[int, ...], Group] = {}
        self.plans = {}
        self._become(self, tuple(range(len(shape))))
        # Every group is made now, while all ranks are here, so that using a sub-mesh involves only its own ranks.
        wide = self._wide(self._axes)
        self._groups[wide] = group
        for count in range(0 if len(wide) < self.ndim else 1, len(wide)):
            for axes in itertools.combinations(wide, count):
                name = "+".join(self.names[axis] for axis in axes) or "alone"
                self._groups[axes] = group.split(list(self._partition(axes).values()), name=name)

    def _become(self, root: DeviceMesh, axes: tuple[int, ...]) -> None:
        self._root, self._axes, self.plans = root, axes, root.plans
        self.names = tuple(root._root_names[axis] for axis in axes)
        self.shape = tuple(root._root_shape[axis] for axis in axes)
        self.ndim, self.size = len(axes), math.prod(self.shape)
        self.coords = tuple(root._grid[root._whole.rank][axis] for axis in axes)
        self.ranks = root._ranks_along(axes)
        self.layouts = weakref.WeakValueDictionary()
        self._lines = tuple(root._ranks_along((axis,)) for axis in axes)
        root._meshes[axes] = self

    def __getitem__(self, axes: Axis | tuple[Axis, ...]) -> DeviceMesh:
        """This rank's sub-mesh along these axes."""
        indices = [self._index(axis) for axis in (axes if isinstance(axes, tuple) else (axes,))]
        if not indices or indices != sorted(set(indices)):
            raise ValueError(f"Cannot take the axes {axes!r} of {self}. Name each once, in the mesh's order.")
        chosen = tuple(self._axes[index] for index in indices)
        if chosen not in self._root._meshes:
            object.__new__(DeviceMesh)._become(self._root, chosen)
        return self._root._meshes[chosen]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DeviceMesh) and (self.ranks, self.shape) == (other.ranks, other.shape)

    def __hash__(self) -> int:
        return hash((self.ranks, self.shape))

    def __repr__(self) -> str:
        return f"DeviceMesh({dict(zip(self.names, self.shape))})"

    def __deepcopy__(self, memo: Any) -> DeviceMesh:
        return self

    def __reduce__(self) -> Any:
        raise TypeError(f"{self} belongs to a running job and cannot be pickled. Make one on each rank.")

    def __enter__(self) -> DeviceMesh:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def root(self) -> DeviceMesh:
        """The mesh from which this sub-mesh was taken, or this mesh itself."""
        return self._root

    def group(self, *axes: Axis) -> Group:
        """The ranks that differ from this one only along these axes; with none, all ranks of the mesh."""
        chosen = sorted({self._axes[self._index(axis)] for axis in axes}) if axes else self._axes
        return self._root._groups[self._root._wide(chosen)]

    def close(self) -> None:
        """Closes the groups that this mesh made. A sub-mesh, and a mesh with one axis, made none."""
        if self._root is self:
            self.plans.clear()
            for group in self._groups.values():
                if group is not self._whole:
                    group.close()

    @property
    def data_axes(self) -> tuple[str, ...]:
        """The axes along which ranks take batches of their own."""
        return tuple(name for name in self.names if name not in SAME_BATCH_AXES)

    @property
    def data_size(self) -> int:
        """How many distinct batches the ranks take."""
        return math.prod(size for name, size in zip(self.names, self.shape) if name not in SAME_BATCH_AXES)

    @property
    def data_rank(self) -> int:
        """Which of the `data_size` batches this rank takes."""
        rank = 0
        for name, size, index in zip(self.names, self.shape, self.coords):
            if name not in SAME_BATCH_AXES:
                rank = rank * size + index
        return rank

    def axes_in(self, other: DeviceMesh) -> tuple[int, ...]:
        """For each axis of this mesh, the axis of `other` that runs over the same ranks."""
        axes = self._find_in(other)
        if axes is None:
            raise ValueError(_unrelated([self, other]))
        return axes

    @staticmethod
    def joint(meshes: Sequence[DeviceMesh]) -> DeviceMesh:
        """The smallest sub-mesh that contains all of these."""
        if all(mesh is meshes[0] for mesh in meshes):
            return meshes[0]
        for root in (mesh._root for mesh in meshes):
            found = [mesh._find_in(root) for mesh in meshes]
            if None not in found:
                return root[tuple(sorted({axis for axes in found for axis in axes or ()}))]
        raise ValueError(_unrelated(meshes))

    def _find_in(self, other: DeviceMesh) -> tuple[int, ...] | None:
        if self._root is other._root:
            return tuple(map(other._axes.index, self._axes)) if set(self._axes) <= set(other._axes) else None
        found: list[int] = []
        for name, line in zip(self.names, self._lines):
            matches = [axis for axis, theirs in enumerate(other._lines) if theirs == line and axis not in found]
            if not matches:
                return None
            # Axes of one rank all have the same line, and only their names tell them apart.
            found.append(next((axis for axis in matches if other.names[axis] == name), matches[0]))
        return tuple(found)

    def _index(self, axis: Axis) -> int:
        if axis in self.names:
            return self.names.index(axis)
        if isinstance(axis, int) and -self.ndim <= axis < self.ndim:
            return axis % self.ndim
        raise ValueError(f"{self} has no axis {axis!r}. Use one of {list(self.names)}, or an index below {self.ndim}.")

    def _wide(self, axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(axis for axis in axes if self._root_shape[axis] > 1)

    def _partition(self, axes: Sequence[int]) -> dict[tuple[int, ...], list[int]]:
        """The group's ranks, keyed by their coordinates outside `axes`."""
        parts: dict[tuple[int, ...], list[int]] = {}
        for rank, coords in enumerate(self._grid):
            parts.setdefault(tuple(c for axis, c in enumerate(coords) if axis not in axes), []).append(rank)
        return parts

    def _ranks_along(self, axes: Sequence[int]) -> tuple[int, ...]:
        mine = next(part for part in self._partition(axes).values() if self._whole.rank in part)
        return tuple(self._whole.ranks[rank] for rank in mine)


def _resolve(shape: Mapping[str, int], ranks: int) -> tuple[int, ...]:
    sizes = [operator.index(size) for size in shape.values()]
    if not sizes or sizes.count(-1) > 1 or any(size < 1 and size != -1 for size in sizes):
        raise ValueError(f"A mesh needs at least one axis, and positive sizes of which one may be -1; got {shape}.")
    known = math.prod(size for size in sizes if size != -1)
    if -1 in sizes and ranks % known:
        raise ValueError(f"The mesh {shape} does not fit {ranks} ranks: {ranks} is not a multiple of {known}.")
    if -1 not in sizes and known != ranks:
        raise ValueError(f"The mesh {shape} has {known} places, but there are {ranks} ranks. Make one size -1.")
    return tuple(ranks // known if size == -1 else size for size in sizes)


def _unrelated(meshes: Sequence[DeviceMesh]) -> str:
    listed = "".join(f"\n  {mesh} over ranks {list(mesh.ranks)}" for mesh in meshes)
    return (
        f"These meshes are not parts of one mesh:{listed}\n"
        'Take them from one DeviceMesh, as in mesh["tp"], or move a tensor with full_tensor() and distribute().'
    )
