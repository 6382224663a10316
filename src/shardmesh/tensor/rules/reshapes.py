"""Reshapes. A rank keeps its elements if some dimension of the new shape can describe which they are."""

from collections.abc import Sequence
from itertools import groupby
from math import prod
from operator import itemgetter
from typing import Any

import torch

from shardmesh.layout import Layout, Placement, Replicate, Shard
from shardmesh.tensor.registry import rule
from shardmesh.tensor.rules.views import view_of
from shardmesh.tensor.solver import MAX_SEGMENTS, Operand, Solution, Unsupported


@rule("view reshape flatten unflatten ravel squeeze unsqueeze")
def reshape(func: Any, x: Operand, *args: Any, **kwargs: Any) -> Solution:
    view = view_of(func, x, args, kwargs)
    whole, mesh = view(x.meta()), x.layout.mesh
    if whole.dtype != x.dtype:
        if whole.shape != x.shape or x.layout.is_partial:
            raise Unsupported
        return Solution({x: x.layout}, results=[x.layout], view=view)
    if 0 in x.shape:
        raise Unsupported
    before = x.layout.ordered_placements()
    after, taken = list(before), set[int | None]()
    for dim, axes in sorted(x.layout.cutters.items()):
        free = sorted(set(range(whole.ndim)) - taken, key=lambda new: (prod(whole.shape[new:]), abs(new - dim)))
        tail = x.shape[dim], prod(x.shape[dim:])
        same = next((new for new in free if (whole.shape[new], prod(whole.shape[new:])) == tail), None)
        for axis in axes:
            shard = before[axis]
            assert isinstance(shard, Shard)
            if same is not None:
                after[axis] = shard.moved(same)
            elif axis == axes[0]:
                before[axis], after[axis] = _follow(shard, mesh.shape[axis], x.shape, whole.shape, free)
            else:
                before[axis] = after[axis] = Replicate()
        taken.add(after[axes[0]].shard_dim)
    result = Layout(mesh, after, whole.shape)
    local_shape = tuple(result.local_shape)
    return Solution(
        {x: Layout(mesh, before, x.shape)},
        results=[result],
        view=view,
        compacts=True,
        kernel=lambda local, *_, **__: torch.reshape(local, local_shape),
    )


def _follow(
    shard: Shard, ranks: int, old: Sequence[int], new: Sequence[int], dims: list[int]
) -> tuple[Placement, Placement]:
    """The placement that the operand needs, and that of the result, which may use one of `dims`."""
    inner, cut = prod(old[shard.dim + 1 :]), shard.cut(old[shard.dim], ranks)
    # In the flattened tensor, ownership repeats this pattern of (owner, elements).
    rows = next(cut[:n] for n in range(1, len(cut) + 1) if len(cut) % n == 0 and cut[n:] == cut[:-n])
    pattern = [(owner, size * inner) for row in rows for owner, size in enumerate(row) if size]
    period = sum(size for _, size in pattern)
    for dim in dims:
        repeats, left = divmod(prod(new[dim:]), period)
        if not left and repeats * len(rows) <= MAX_SEGMENTS:
            runs = [(owner, sum(n for _, n in run)) for owner, run in groupby(pattern * repeats, itemgetter(0))]
            unit = prod(new[dim + 1 :])
            if all(size % unit == 0 for _, size in runs):
                return shard, Shard.from_runs(dim, [(owner, size // unit) for owner, size in runs], ranks)
    # The split runs through the middle of a row, such as an attention head. Moving its edges is enough.
    for dim in dims:
        if new[dim] > 1 and prod(new[dim:]) == old[shard.dim] * inner and old[shard.dim] % new[dim] == 0:
            return Shard(shard.dim, Shard(dim).cut(new[dim], ranks)[0]), Shard(dim)
    return Replicate(), Replicate()
