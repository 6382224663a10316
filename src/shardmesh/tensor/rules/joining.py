"""Concatenating, stacking, repeating and reordering."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardmesh.layout import Layout, Shard
from shardmesh.tensor.registry import rule
from shardmesh.tensor.rules.reductions import along
from shardmesh.tensor.rules.sequences import padded_at_ends
from shardmesh.tensor.solver import MAX_SEGMENTS, Composite, Operand, Rule, Solution, Unsupported, solve


def _linear(tensors: Sequence[Operand]) -> list[Sequence[Operand]]:
    return [tensors] * (len({x.dtype for x in tensors}) == 1)


@rule("cat concat concatenate")
def cat(func: Any, tensors: Sequence[Operand], dim: int = 0) -> Solution:
    """Along a sharded dimension each rank joins its own shards, and the operands become segments."""
    # PyTorch skips operands of shape [0], with which caches start.
    parts = [x for x in tensors if x.shape != (0,)] or tensors
    dim = parts[0].dim(dim)
    labels = [None if d == dim else d for d in range(parts[0].ndim)]
    solution = solve(Rule(dict.fromkeys(parts, labels), labels, linear=_linear(parts)))
    axis = next((x.layout.cutters[dim][0] for x in parts if dim in x.layout.cutters), None)
    if axis is None:
        return solution
    ranks = parts[0].layout.mesh.shape[axis]
    shards: list[Any] = [p if (p := x.layout.placements[axis]).is_shard(dim) else Shard(dim) for x in parts]
    joined = Shard.from_runs(dim, [run for x, p in zip(parts, shards) for run in p.runs(x.shape[dim], ranks)], ranks)
    if len(joined.segments or ()) > MAX_SEGMENTS:
        return solution
    for x, shard in zip(parts, shards):
        solution.targets[x] = solution.targets[x].replaced(axis, shard)
    placements, shape = list(solution.placements), list(parts[0].shape)
    placements[axis], shape[dim] = joined, sum(x.shape[dim] for x in parts)
    return Solution(solution.targets, results=[Layout(parts[0].layout.mesh, placements, shape)])


@rule("stack")
def stack(func: Any, tensors: Sequence[Operand], dim: int = 0) -> Rule:
    labels = list(range(tensors[0].ndim))
    if not -len(labels) - 1 <= dim <= len(labels):
        raise Unsupported
    dim %= len(labels) + 1
    return Rule(dict.fromkeys(tensors, labels), [*labels[:dim], None, *labels[dim:]], linear=_linear(tensors))


def _integers(values: Sequence[Any]) -> list[int]:
    values = values[0] if len(values) == 1 and isinstance(values[0], list | tuple) else values
    if any(type(value) is not int for value in values):
        raise Unsupported
    return list(values)


@rule("repeat tile")
def repeat(func: Any, x: Operand, *counts: Any) -> Rule:
    times = _integers(counts)
    times = [1] * (x.ndim - len(times)) + times
    labels = [d if count == 1 else None for d, count in enumerate(times)]
    return Rule({x: labels[len(times) - x.ndim :]}, labels, linear=[[x]])


@rule("repeat_interleave")
def repeat_interleave(func: Any, x: Operand, repeats: int, dim: int, *, output_size: int | None = None) -> Composite:
    dim = x.dim(dim)
    if repeats < 1 or output_size not in (None, repeats * x.shape[dim]):
        raise Unsupported

    def run(x: Tensor, *_: Any, **__: Any) -> Tensor:
        copies = x.unsqueeze(dim + 1).expand(*x.shape[: dim + 1], repeats, *x.shape[dim + 1 :])
        return copies.clone(memory_format=torch.contiguous_format).flatten(dim, dim + 1)

    return Composite(run)


@rule("flip")
def flip(func: Any, x: Operand, *args: Any, dims: Any = None) -> Rule:
    return along(x, [x.dim(d) for d in _integers(args or [dims])], linear=[[x]])


@rule("roll")
def roll(func: Any, x: Operand, shifts: Any, dims: Any) -> Rule:
    return along(x, [x.dim(d) for d in _integers([dims])] or range(x.ndim), linear=[[x]])


@rule("tril triu", in_place=True)
def triangle(func: Any, x: Operand, diagonal: int = 0) -> Rule:
    return along(x, [x.dim(-2), x.dim(-1)], linear=[[x]])


@rule("F.pad")
def pad(func: Any, x: Operand, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Rule | Solution:
    widths = _integers([pad])
    is_constant = mode == "constant" and not isinstance(value, Operand)
    if is_constant and widths and len(widths) % 2 == 0 and (at_ends := padded_at_ends(x, widths, value)):
        return at_ends
    touched = [i for i in range(len(widths) // 2) if mode != "constant" or widths[2 * i] or widths[2 * i + 1]]
    return along(x, [x.dim(-1 - i) for i in touched], pads=True)
