"""Slices and splits. Elements stay on their ranks, so a slice across a sharded dimension is an uneven view."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from shardmesh.layout import Layout, Shard
from shardmesh.tensor.registry import rule
from shardmesh.tensor.rules.indexing import advanced, spelled_out
from shardmesh.tensor.rules.views import carried, view_of
from shardmesh.tensor.solver import Composite, Operand, Rule, Solution, Unsupported

_ALL = slice(None)


def _sliceable(layout: Layout, dim: int, step: int = 1) -> Layout:
    """`layout` without the axes under which a slice of `dim` would not be a slice of each shard."""
    axes = layout.cutters.get(dim, ())
    return layout.without(axes if axes and step > 1 and len(layout.cut(axes[0])) > 1 else axes[1:])


def _sliced(layout: Layout, dim: int, kept: range) -> tuple[Layout, slice]:
    """The layout of the positions `kept` along `dim`, and where they are in this rank's shard."""
    placements, local = layout.ordered_placements(), slice(kept.start, kept.stop, kept.step)
    for axis in layout.cutters.get(dim, ()):
        ranks, runs, start, held, positions = layout.mesh.shape[axis], [], 0, 0, []
        for owner, size in placements[axis].runs(layout.shape[dim], ranks):  # type: ignore[attr-defined]
            first, last = (len(range(kept.start, edge, kept.step)) for edge in (start, start + size))
            part = kept[first:last]
            runs.append((owner, len(part)))
            if owner == layout.mesh.coords[axis]:
                positions += [held + part[end] - start for end in (0, -1) if part]
                held += size
            start += size
        placements[axis] = Shard.from_runs(dim, runs, ranks)
        local = slice(positions[0], positions[-1] + 1, kept.step) if positions else slice(0, 0)
    return Layout(layout.mesh, placements, (*layout.shape[:dim], len(kept), *layout.shape[dim + 1 :])), local


def _is_basic(index: Sequence[Any]) -> bool:
    return all(item is None or type(item) in (int, slice) for item in index)


def _keeping_dims(index: Sequence[Any]) -> tuple[slice, ...]:
    """The same elements, with no dimension added or dropped."""
    return tuple(slice(i, i + 1 or None) if type(i) is int else i for i in index if i is not None)


@rule("__getitem__")
def getitem(func: Any, x: Operand, index: Any) -> Solution | Rule | Composite:
    if isinstance(index, Operand) and index.plain and index.dtype is torch.int64 and index.ndim == 0 < x.ndim:
        if x.plain or 0 in x.layout.cutters:
            raise Unsupported
        return Composite(lambda x, index: x[int(index)])  # As a loop over the experts that were chosen picks each.
    index = spelled_out(x, index)
    if not _is_basic(index):
        return advanced(x, index)
    view = view_of(Tensor.__getitem__, x, [tuple(index)], {})
    shape, source = view(x.meta()).shape, x.layout
    items = [item for item in index if item is not None]
    kept = {d: range(*item.indices(x.shape[d])) for d, item in enumerate(items) if type(item) is slice}
    kept = {d: positions for d, positions in kept.items() if len(positions) != x.shape[d]}
    picked = [d for d in source.cutters if type(items[d]) is int]
    if any(x.shape[d] > 1 for d in picked):  # Gather only what is picked.
        first, then = _keeping_dims(index), tuple(0 if type(i) is int else i and _ALL for i in index)
        return Composite(lambda x, *_, **__: x[first][then])
    source = source.without(axis for d in picked for axis in source.cutters[d])
    for d, positions in kept.items():
        source = _sliceable(source, d, positions.step)
    result = source
    local: list[Any] = []
    dims: list[int] = []
    for item in index:
        if item is not None:
            if len(dims) in kept:
                result, item = _sliced(result, len(dims), kept[len(dims)])
            elif type(item) is slice:
                item = _ALL
            dims.append(sum(type(earlier) is not int for earlier in local))
        local.append(item)
    while len(local) > 1 and local[-1] is _ALL:
        local.pop()
    key = tuple(local)
    return Solution({x: source}, results=[carried(result, dims, shape)], view=view, kernel=lambda y, *_, **__: y[key])


@rule("narrow")
def narrow(func: Any, x: Operand, dim: int, start: int, length: int) -> Any:
    view_of(func, x, [dim, start, length], {})(x.meta())
    start += x.shape[dim] * (start < 0)
    return getitem(func, x, (*[_ALL] * x.dim(dim), slice(start, start + length)))


@rule("select")
def select(func: Any, x: Operand, dim: int, index: int) -> Any:
    return getitem(func, x, (*[_ALL] * x.dim(dim), index))


@rule("__setitem__")
def setitem(func: Any, x: Operand, index: Any, value: Any) -> Composite:
    is_tensor = isinstance(value, Operand)
    if x.plain or not (is_tensor or isinstance(value, int | float)):
        raise Unsupported
    if isinstance(index, Operand) and index.dtype is torch.bool and index.shape == x.shape:
        if is_tensor:
            raise Unsupported
        return Composite(lambda x, mask, value: x.masked_fill_(mask, value))
    index = spelled_out(x, index)
    if not _is_basic(index):
        raise Unsupported
    shape, key = x.meta()[tuple(index)].shape, _keeping_dims(index)
    # The value loses the dimensions that None added, and gains those that an integer dropped.
    fit = tuple(None if type(i) is int else 0 if i is None else _ALL for i in index)

    def assign(x: Tensor, index: Any, value: Any) -> None:
        if not is_tensor:
            x[key].fill_(value)
            return
        if value.ndim:
            while value.ndim > len(shape) and value.shape[0] == 1:
                value = value[0]
            value = value.expand(shape)[fit]
        x[key].copy_(value)

    return Composite(assign)


@rule("split split_with_sizes chunk tensor_split")
def split(func: Any, x: Operand, *args: Any, **kwargs: Any) -> Solution:
    view, dim = view_of(func, x, args, kwargs), x.dim(args[1] if len(args) > 1 else kwargs.get("dim", 0))
    sizes = [part.shape[dim] for part in view(x.meta())]
    if sum(sizes) != x.shape[dim] or not sizes:
        raise Unsupported
    source = _sliceable(x.layout, dim)
    results = [_sliced(source, dim, range(end - size, end))[0] for size, end in zip(sizes, accumulate(sizes))]
    lengths = [result.local_shape[dim] for result in results]

    def kernel(local: Tensor, *_: Any, **__: Any) -> Any:
        return local.split_with_sizes(lengths, dim)

    return Solution({x: source}, results=results, view=view, kernel=kernel)


@rule("unbind")
def unbind(func: Any, x: Operand, dim: int = 0) -> Solution:
    dim = x.dim(dim)
    source = x.layout.without(x.layout.cutters.get(dim, ()))
    result = carried(source, [d - (d > dim) for d in range(x.ndim)], x.shape[:dim] + x.shape[dim + 1 :])
    return Solution({x: source}, results=[result] * x.shape[dim], view=view_of(func, x, [dim], {}))
