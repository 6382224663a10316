"""Differentiable redistribution: the steps that take a shard from one layout to another.

The gradient of a replicated or partial value is whole on every rank. Each step is written beside its backward,
which is again a step, so that a route can be differentiated any number of times:

    forward                            backward
    slice           R -> S             all-gather
    all-gather      S -> R             slice
    all-to-all      S -> S             all-to-all
    all-reduce      P -> R             share, which does nothing and whose backward is an all-reduce
    reduce-scatter  P -> S             all-gather, whose backward is a reduce-scatter
    keep on first   R -> P             nothing
    pad with zeros  S -> P             slice
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardmesh._torch.autograd import in_transform
from shardmesh._torch.tensor import apply_directly, hide_from_compiler, is_symbolic_zero
from shardmesh.comm import Group
from shardmesh.layout import DeviceMesh, Layout, Partial, Placement, Replicate, Shard
from shardmesh.layout.placements import Cut

# Takes a shard and a label for collectives. None does nothing.
Kernel = Callable[[Tensor, str], Tensor] | None

# Plans and routes that one mesh remembers.
CACHE_SIZE = 8192


class Step(NamedTuple):
    forward: Kernel
    backward: Kernel
    # The backward of `backward`. It differs from `forward` for reductions other than a sum.
    again: Kernel


class Route:
    """Steps that autograd sees as one operation."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps
        self.kernels = [step.forward for step in steps if step.forward]

    @cached_property
    def reverse(self) -> Route:
        return Route([Step(step.backward, step.again, step.backward) for step in reversed(self.steps)])

    @hide_from_compiler
    def __call__(self, local: Tensor, label: str) -> Tensor:
        """The moved shard, which may alias `local`."""
        if self.steps and in_transform():
            raise RuntimeError(f"torch.func cannot transform the collectives of {label}. Use torch.autograd.grad.")
        if local.requires_grad and self.steps and torch.is_grad_enabled():
            return _move(local, self, label)
        for kernel in self.kernels:
            local = torch.zeros_like(local) if is_symbolic_zero(local) else local
            local = kernel(local, label)
        return local


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, route: Route, label: str) -> Tensor:
        ctx.route, ctx.label = route, label
        # Autograd forbids writing to a view that was made in here, but not to a detached one.
        return route(local, label).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.route.reverse(grad.to_dense() if grad.is_sparse else grad, f"backward of {ctx.label}"), None, None


_move = apply_directly(_Move)


class Split:
    """One dimension as the ranks of a group divide it."""

    def __init__(self, group: Group, dim: int, cut: Cut) -> None:
        self.group, self.dim, self.cut = group, dim, cut
        self.sizes = tuple(map(sum, zip(*cut)))
        self.rank = group.rank

    def by_rank(self, whole: Tensor) -> Tensor:
        """Reorders the segments of a whole tensor so that each rank's parts are together."""
        return self._transpose(whole, self.cut)

    def by_segment(self, whole: Tensor) -> Tensor:
        return self._transpose(whole, tuple(zip(*self.cut)))

    def _transpose(self, whole: Tensor, table: Cut) -> Tensor:
        if len(self.cut) == 1:
            return whole
        parts, width = whole.split_with_sizes([size for row in table for size in row], self.dim), len(table[0])
        return torch.cat([part for column in range(width) for part in parts[column::width]], self.dim)

    def slice(self, whole: Tensor, label: str = "") -> Tensor:
        if len(self.cut) == 1:
            return whole.narrow(self.dim, sum(self.sizes[: self.rank]), self.sizes[self.rank])
        parts = whole.split_with_sizes([size for row in self.cut for size in row], self.dim)
        return torch.cat(parts[self.rank :: len(self.sizes)], self.dim)

    def own(self, whole: Tensor, label: str) -> Tensor:
        """A slice with memory of its own, so that a gradient does not keep the whole one alive."""
        part = self.slice(whole)
        return part.clone(memory_format=torch.contiguous_format) if len(self.cut) == 1 else part

    def pad(self, local: Tensor, label: str) -> Tensor:
        whole = local.new_zeros(self._resized(local, sum(self.sizes)))
        whole.narrow(self.dim, sum(self.sizes[: self.rank]), self.sizes[self.rank]).copy_(local)
        return self.by_segment(whole)

    def gather(self, local: Tensor, label: str) -> Tensor:
        if local.is_meta:
            return local.new_empty(self._resized(local, sum(self.sizes)))
        return self.by_segment(self.group.all_gather(local, self.dim, sizes=self.sizes, label=label))

    def reduce_scatter(self, op: str) -> Kernel:
        return lambda whole, label: self.group.reduce_scatter(
            self.by_rank(whole), op, self.dim, sizes=self.sizes, label=label
        )

    def exchange(self, other: Split) -> Kernel:
        """All-to-all from this split to `other`."""
        sent, received = other.sizes, self.sizes
        if other.dim == self.dim:
            sent, received = _overlaps(self.sizes, other.sizes, self.rank), _overlaps(sent, received, self.rank)
        return lambda local, label: self.by_segment(
            self.group.all_to_all(
                other.by_rank(local), other.dim, self.dim, split_sizes=sent, concat_sizes=received, label=label
            )
        )

    def _resized(self, local: Tensor, length: int) -> tuple[int, ...]:
        return (*local.shape[: self.dim], length, *local.shape[self.dim + 1 :])


def _overlaps(mine: Sequence[int], theirs: Sequence[int], rank: int) -> tuple[int, ...]:
    start, stop = sum(mine[:rank]), sum(mine[: rank + 1])
    return tuple(max(0, min(stop, end) - max(start, end - size)) for size, end in zip(theirs, accumulate(theirs)))


def _all_reduce(group: Group, op: str) -> Kernel:
    return lambda local, label: local.clone() if local.is_meta else group.all_reduce(local, op, label=label)


def _keep_on_first(group: Group, op: str) -> Kernel:
    if op not in ("sum", "product") or group.rank == 0:
        return lambda whole, label: whole
    return lambda whole, label: torch.full_like(whole, 0 if op == "sum" else 1)


def share(group: Group, op: str = "sum") -> Step:
    """Hands a replicated value to work that differs between ranks, so that its gradient must be reduced."""
    return Step(None, _all_reduce(group, op), None)


def combined(group: Group) -> Step:
    """For a value that was made of all ranks' work outside autograd. Its gradient goes back to work that differs."""
    return Step(None, None, _all_reduce(group, "sum"))


def gather(split: Split) -> Step:
    return Step(split.gather, split.own, split.gather)


def stacked(part: Tensor, group: Group, label: str) -> Tensor:
    """Every rank's `part` along a new first dimension, for work that all ranks then do alike."""
    return Route([gather(Split(group, 0, ((1,) * group.size,)))])(part[None], label)


def remember(mesh: DeviceMesh, key: Any, value: Any) -> Any:
    if len(mesh.plans) >= CACHE_SIZE:
        mesh.plans.clear()
    mesh.plans[key] = value
    return value


def route(source: Layout, target: Layout, summed: tuple[int, ...] = ()) -> Route:
    """The route between two layouts on one mesh. The gradient is summed over the axes `summed` on its way back."""
    key = (source, target, summed)
    return source.mesh.plans.get(key) or remember(source.mesh, key, Route(_Router(source, target, summed).plan()))


class _Router:
    """Walks from one layout to another. Steps that shrink the data go before those that grow it.

    The axes that cut a dimension form a stack: only the innermost can leave, and they enter in the target's order.
    """

    def __init__(self, source: Layout, target: Layout, summed: tuple[int, ...]) -> None:
        self.mesh = source.mesh
        self.now, self.target = _without_lone_axes(source), _without_lone_axes(target)
        self.summed = {axis for axis in summed if self.mesh.shape[axis] > 1}
        self.steps: list[Step] = []
        reductions = {p for p in self.now.placements + self.target.placements if p.is_partial()}
        self.mixed = len(reductions) > 1

    def plan(self) -> list[Step]:
        if self.mixed and self.now is not self.target:
            # Different reductions do not commute: they are applied in mesh order, and made in the reverse.
            for axis, p in enumerate(self.now.placements):
                if p.is_partial():
                    self._reduce([axis])
        while self._enter() or self._reduce(self._reducible()) or self._leave():
            pass
        for axis, p in reversed(list(enumerate(self.target.placements))):
            if isinstance(p, Partial) and self.now.placements[axis] != p:
                group = self.mesh.group(axis)
                self.steps.append(Step(_keep_on_first(group, p.op), None, _keep_on_first(group, "sum")))
        if self.summed:
            self.steps.append(share(self.mesh.group(*self.summed)))
        return self.steps

    def _settled(self, layout: Layout, dim: int) -> bool:
        """Whether the axes that cut `dim` are the target's outermost."""
        axes = layout.cutters.get(dim, ())
        same = all(_same_split(layout.placements[axis], self.target.placements[axis]) for axis in axes)
        return same and axes == self.target.cutters.get(dim, ())[: len(axes)]

    def _may_enter(self, layout: Layout, axis: int) -> bool:
        dim = self.target.placements[axis].shard_dim
        if dim is None or not self._settled(layout, dim):
            return False
        return self.target.cutters[dim].index(axis) == len(layout.cutters.get(dim, ()))

    def _enter(self) -> bool:
        ready = [a for a, p in enumerate(self.now.placements) if not p.is_shard() and self._may_enter(self.now, a)]
        if not ready:
            return False
        axis = min(ready, key=lambda axis: self.now.placements[axis].is_partial())
        before, split = self.now.placements[axis], _split(self.target, axis)
        if isinstance(before, Partial):
            self.steps.append(Step(split.reduce_scatter(before.op), split.gather, split.reduce_scatter("sum")))
        else:
            self.steps.append(Step(split.slice, split.gather, split.slice))
        self.now = self.now.replaced(axis, self.target.placements[axis])
        return True

    def _reducible(self) -> list[int]:
        pairs = enumerate(zip(self.now.placements, self.target.placements))
        return [axis for axis, (now, target) in pairs if now.is_partial() and target.is_replicate()]

    def _reduce(self, axes: list[int]) -> bool:
        if axes:
            group, op = self.mesh.group(*axes), self.now.placements[axes[0]].op  # type: ignore[attr-defined]
            self.steps.append(Step(_all_reduce(group, op), None, _all_reduce(group, "sum")))
            for axis in axes:
                self.now = self.now.replaced(axis, Replicate())
        return bool(axes)

    def _leave(self) -> bool:
        leaving = [axes[-1] for dim, axes in self.now.cutters.items() if not self._settled(self.now, dim)]
        if not leaving:
            return False
        for axis in leaving:
            whole = self.now.replaced(axis, Replicate())
            if self._may_enter(whole, axis):
                old, new = _split(self.now, axis), _split(self.target, axis)
                if old.dim != new.dim or len(old.cut) == len(new.cut) == 1:
                    self.steps.append(Step(old.exchange(new), new.exchange(old), old.exchange(new)))
                    self.now = whole.replaced(axis, self.target.placements[axis])
                    return True
        # An axis that ends up sharded waits, in the hope of an all-to-all.
        axis = min(leaving, key=lambda axis: self.target.placements[axis].is_shard())
        split, after = _split(self.now, axis), self.target.placements[axis]
        if after == Partial() and not self.mixed:
            self.steps.append(Step(split.pad, split.own, split.pad))
        else:
            after = Replicate()
            fused = Step(split.gather, split.reduce_scatter("sum"), split.gather)
            self.steps.append(fused if axis in self.summed else gather(split))
            self.summed.discard(axis)
        self.now = self.now.replaced(axis, after)
        return True


def _split(layout: Layout, axis: int) -> Split:
    return Split(layout.mesh.group(axis), layout.placements[axis].dim, layout.cut(axis))  # type: ignore[attr-defined]


def _same_split(first: Placement, second: Placement) -> bool:
    return isinstance(first, Shard) and first.moved(first.dim, getattr(second, "depth", 0)) == second


def _without_lone_axes(layout: Layout) -> Layout:
    return layout.without(axis for axis, size in enumerate(layout.mesh.shape) if size == 1)
