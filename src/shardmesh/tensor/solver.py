"""Sharding rules as data, and the solver that picks placements for a call.

The solver uses only global facts, so every rank picks the same.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shardmesh.layout import Layout, Partial, Placement, Replicate, Shard

# One factor for each dimension, as in einsum. None marks a dimension that must stay whole.
Labels = Sequence[Hashable]
# Where an operand is in a call: a position or keyword, then an index if that argument is a list.
Slot = tuple[int | str, int | None]

_REPLICATE, _SUM = Replicate(), Partial()
# A collective's fixed cost, in elements.
_LATENCY = 1024
# A result that would need more segments than this is gathered instead.
MAX_SEGMENTS = 4096


class Unsupported(Exception):
    """A rule does not cover this call, which then takes the fallback."""


class Operand:
    """What a rule sees of a tensor argument. A plain tensor is replicated."""

    # Those of a view in one process. Only rules that are not `exact` see them.
    strides: tuple[int, ...] | None = None

    def __init__(self, slot: Slot, layout: Layout, dtype: torch.dtype, plain: bool) -> None:
        self.slot, self.layout, self.dtype, self.plain = slot, layout, dtype, plain
        self.shape, self.ndim = layout.shape, len(layout.shape)

    def dim(self, dim: Any) -> int:
        """`dim`, checked and counted from the left."""
        if type(dim) is not int or not -self.ndim <= dim < self.ndim:
            raise Unsupported
        return dim % self.ndim

    def meta(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


@dataclass
class Rule:
    """A function's sharding. A factor may be sharded if the result has it, or if it is summed over.

    Attributes:
        operands: Labels for tensor arguments. Any that is left out is replicated.
        result: Labels for the result, and for each result if there are several.
        summed: Factors that the function sums over, so that sharding them leaves a partial result.
        linear: Sets of operands in which the function is jointly linear, so that partial sums may pass.
        addend: An operand that is added after the sum, and so must count once.
        anchor: An operand that should stay where it is, whatever its size.
        kernel: Given the solution, makes the function to run on shards, if that is not the function itself.
        merged: Factors that the kernel reduces across ranks by itself, so that its result is replicated.
        strides: Those that the result has in one process, if the shards may not show them.
        pads: Whether the function rejects empty shards, and so needs them padded.
    """

    operands: Mapping[Operand, Labels]
    result: Labels
    summed: Labels = ()
    linear: Sequence[Sequence[Operand]] = ()
    addend: Operand | None = None
    anchor: Operand | None = None
    kernel: Callable[[Solution], Callable[..., Any] | None] | None = None
    merged: Labels = ()
    strides: tuple[int, ...] | None = None
    pads: bool = False


@dataclass
class Solution:
    """Where operands go before the function runs on shards, and where its results then are.

    A rule whose results have another geometry than its operands, such as a reshape, returns this itself.

    Attributes:
        targets: A layout for each operand. Any that is left out is replicated.
        placements: Those of the results.
        lengths: The global length of each sharded dimension of the results. The others are read from the shards.
        results: A layout for each result, in place of the last two.
        view: For a function that may return views of its first operand, one that does the same to a meta tensor.
        compacts: Whether the kernel copies a shard whose strides do not suit it.
    """

    targets: dict[Operand, Layout]
    placements: Sequence[Placement] = ()
    lengths: dict[int, int] = field(default_factory=dict)
    results: Sequence[Layout] = ()
    kernel: Callable[..., Any] | None = None
    view: Callable[[Tensor], Any] | None = None
    compacts: bool = False
    strides: tuple[int, ...] | None = None
    pads: bool = False


@dataclass
class Composite:
    """A rule's answer that the call is best made of other DTensor calls. `run` takes the original arguments."""

    run: Callable[..., Any]
    direct, updates, needs_twins = None, False, True


def operands_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Operand]:
    values = [x for value in (*args, *kwargs.values()) for x in (value if isinstance(value, list | tuple) else [value])]
    return [x for x in values if isinstance(x, Operand)]


def broadcast(sizes: Sequence[int], shape: Sequence[int]) -> list[int | None]:
    """Labels for dimensions that broadcast to `shape`."""
    offset = len(shape) - len(sizes)
    if offset < 0 or any(size not in (1, shape[offset + i]) for i, size in enumerate(sizes)):
        raise Unsupported
    return [offset + i if size == shape[offset + i] else None for i, size in enumerate(sizes)]


def common_shape(shapes: Sequence[Sequence[int]]) -> list[int]:
    """The shape that these broadcast to, if they do; `broadcast` checks that."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for i, size in enumerate(shape, len(result) - len(shape)):
            if size != 1:
                result[i] = size
    return result


def solve(rule: Rule, written: Operand | None = None) -> Solution:
    """The cheapest placements on each mesh axis. An operand that is `written` moves only if it must."""
    lengths: dict[Hashable, int] = {}
    free = {*rule.result, *rule.summed, *rule.merged} - {None}
    if written is not None and list(rule.operands.get(written, [written])) != list(rule.result):
        raise Unsupported
    for operand, labels in rule.operands.items():
        if len(labels) != operand.ndim:
            raise Unsupported
        for label, length in zip(labels, operand.shape):
            if label is not None and lengths.setdefault(label, length) != length:
                raise Unsupported
        if len(set(labels)) < len(labels):
            free -= {label for label in labels if list(labels).count(label) > 1}
    mesh = next(iter(rule.operands)).layout.mesh
    choices = [_choose(rule, axis, free, lengths, written) for axis in range(mesh.ndim)]
    targets = {}
    for index, operand in enumerate(rule.operands):
        placements = tuple(choice[index] for choice in choices)
        same = placements == operand.layout.placements
        targets[operand] = operand.layout if same else Layout(mesh, placements, operand.shape)
    result = [choice[-1] for choice in choices]
    sharded = {p.dim: lengths[rule.result[p.dim]] for p in result if isinstance(p, Shard)}
    solution = Solution(targets, result, sharded, strides=rule.strides, pads=rule.pads)
    solution.kernel = rule.kernel and rule.kernel(solution)
    return solution


def _choose(
    rule: Rule, axis: int, free: set[Hashable], lengths: dict[Hashable, int], written: Operand | None
) -> list[Placement]:
    """Placements on one axis, for each operand and then the result."""
    operands = list(rule.operands)
    now = [operand.layout.placements[axis] for operand in operands]
    options: list[list[Placement]] = []
    for operand, p in zip(operands, now):
        if isinstance(p, Shard) and (factor := rule.operands[operand][p.dim]) in free:
            options.append(_sharding(rule, factor, operand.layout.ordered_placements()[axis]))  # type: ignore[arg-type]
    for linear in rule.linear:
        if all(operand.layout.placements[axis] == _SUM for operand in linear):
            options.append([*(_SUM if x in linear or x is rule.addend else _REPLICATE for x in operands), _SUM])
    if written is not None:
        index = operands.index(written)
        options = [o for o in options if _stays(now[index], o[index]) and _stays(o[index], o[-1])]
        if options:
            return options[0]
    options.append([_REPLICATE] * (len(operands) + 1))
    if len(options) == 1:
        return options[0]
    ranks, size = operands[0].layout.mesh.shape[axis], 1
    for label in rule.result:
        size *= lengths.get(label, 1)

    def cost(option: list[Placement]) -> float:
        moves = sum(
            _cost(before, after, operand.shape.numel(), ranks) * (1e6 if operand is rule.anchor else 1)
            for operand, before, after in zip(operands, now, option)
        )
        # A partial result will be reduced some day, but that is no reason to move shards that fit already.
        fits = moves == 0 and any(p.is_shard() for p in option)
        return moves + (_cost(_SUM, _REPLICATE, size, ranks) if option[-1].is_partial() and not fits else 0)

    return min(options, key=cost)


def _sharding(rule: Rule, factor: Hashable, split: Shard) -> list[Placement]:
    def place(labels: Labels, otherwise: Placement) -> Placement:
        labels = list(labels)  # They may be a string, in which `in` looks only for strings.
        return split.moved(labels.index(factor)) if factor in labels else otherwise

    result = place(rule.result, _REPLICATE if factor in list(rule.merged) else _SUM)
    once = _SUM if result is _SUM else _REPLICATE
    return [place(labels, once if x is rule.addend else _REPLICATE) for x, labels in rule.operands.items()] + [result]


def _stays(before: Placement, after: Placement) -> bool:
    if isinstance(before, Shard) and isinstance(after, Shard):
        return (before.dim, before.sizes, before.segments) == (after.dim, after.sizes, after.segments)
    return before == after


def _cost(before: Placement, after: Placement, size: int, ranks: int) -> float:
    """Roughly the elements that one rank receives."""
    if before.is_replicate() or ranks == 1 or _stays(before, after):
        return 0
    if before.is_partial():
        return _LATENCY + (size if after.is_shard() else 2 * size)
    return 0 if after.is_partial() else _LATENCY + (size / ranks if after.is_shard() else size)
