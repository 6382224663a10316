"""What a rank holds and sends, from the plans that tensor parallelism and FSDP would follow."""

import math
from collections import Counter
from dataclasses import dataclass

import torch
from torch import nn

from shardmesh.parallel.fsdp import FSDPConfig
from shardmesh.parallel.fsdp.gradients import AHEAD
from shardmesh.parallel.fsdp.plan import Plan
from shardmesh.parallel.fsdp.units import find_units
from shardmesh.parallel.tp import TensorParallelPlan


@dataclass(frozen=True)
class Estimate:
    """Bytes, for one rank."""

    dp: int
    tp: int
    weights: int
    gradients: int
    optimizer: int
    gathered: int
    reducing: int
    sent_weights: int
    sent_gradients: int
    sent_activations: int

    @property
    def memory(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.gathered + self.reducing

    @property
    def sent(self) -> int:
        return self.sent_weights + self.sent_gradients + self.sent_activations


def bytes_sent(operation: str, payload: int, ranks: int) -> int:
    """What one rank sends of a collective's payload, in a ring."""
    return payload * (ranks - 1) // ranks * (2 if operation == "all_reduce" else 1)


def estimate(model: nn.Module, dp: int, tp: int, compute_dtype: torch.dtype, tokens: int) -> Estimate:
    """For the fullest rank."""
    shapes = {name: list(parameter.shape) for name, parameter in model.named_parameters()}
    activations = 0
    if tp > 1:
        split = TensorParallelPlan(model, tp)
        shapes = _fullest(shapes, split)
        activations = sum(bytes_sent(name, n * compute_dtype.itemsize, tp) for name, n in split.collectives(tokens))
    config = FSDPConfig(compute_dtype=compute_dtype)
    plan = Plan(find_units(model, config), config, dp, shapes)

    owned = trained = sent_gradients = 0
    gathered: Counter[int] = Counter()
    reducing: Counter[int] = Counter()
    for name, entry in plan.items():
        elements = math.prod(shapes[name])
        part = entry.dtype.itemsize * (entry.rows[0] * math.prod(shapes[name][1:]) if entry.rows else elements)
        owned += part
        if (dp > 1 and entry.rows) or compute_dtype != entry.dtype:
            gathered[entry.bucket] += elements * compute_dtype.itemsize
        if model.get_parameter(name).requires_grad:
            trained += part
            reducing[entry.bucket] += elements * entry.dtype.itemsize
            operation = "reduce_scatter" if entry.rows else "all_reduce"
            sent_gradients += bytes_sent(operation, elements * entry.dtype.itemsize, dp)
    kept = {entry.bucket for entry in plan.values() if entry.always_gathered}
    passing = [size for bucket, size in gathered.items() if bucket not in kept]
    # Backward gathers again what forward has freed, which is all but the last.
    gathers = sum(gathered.values()) + sum(passing[:-1])
    return Estimate(
        dp=dp,
        tp=tp,
        weights=owned,
        gradients=trained,
        optimizer=2 * trained,
        gathered=sum(gathered[bucket] for bucket in kept) + _fullest_run(passing, 1 + config.prefetch * (dp > 1)),
        reducing=_fullest_run(list(reducing.values()), 1 + AHEAD * (dp > 1)),
        sent_weights=bytes_sent("all_gather", gathers, dp),
        sent_gradients=sent_gradients,
        sent_activations=activations,
    )


def _fullest(shapes: dict[str, list[int]], split: TensorParallelPlan) -> dict[str, list[int]]:
    """The local shapes of the tensor-parallel rank that holds most."""
    by_rank = [{name: list(shape) for name, shape in shapes.items()} for _ in range(split.ranks)]
    for name, shape in shapes.items():
        if shard := split.placements.get(name):
            for local, lengths in zip(by_rank, zip(*shard.cut(shape[shard.dim], split.ranks))):
                local[name][shard.dim] = sum(lengths)
    return max(by_rank, key=lambda local: sum(map(math.prod, local.values())))


def _fullest_run(sizes: list[int], length: int) -> int:
    return max((sum(sizes[at : at + length]) for at in range(len(sizes))), default=0)
