"""What a rank holds and sends, from the plans that tensor parallelism and FSDP would follow."""

import math
from collections import Counter
from dataclasses import dataclass

import torch
from torch import nn

from shardmesh.parallel.experts_finding import find_mixtures
from shardmesh.parallel.fsdp import FSDPConfig
from shardmesh.parallel.fsdp.gradients import AHEAD
from shardmesh.parallel.plan import ShardingPlan, local_shape
from shardmesh.parallel.planning import make_plan


@dataclass(frozen=True)
class Estimate:
    """Bytes, for one rank."""

    dp: int
    ep: int
    cp: int
    tp: int
    weights: int
    gradients: int
    optimizer: int
    gathered: int
    reducing: int
    sent_weights: int
    sent_gradients: int
    sent_activations: int
    sent_attention: int
    sent_tokens: int

    @property
    def memory(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.gathered + self.reducing

    @property
    def sent(self) -> int:
        return self.sent_weights + self.sent_gradients + self.sent_activations + self.sent_attention + self.sent_tokens


def bytes_sent(operation: str, payload: int, ranks: int) -> int:
    """What one rank sends of a collective's payload, in a ring."""
    return payload * (ranks - 1) // ranks * (2 if operation == "all_reduce" else 1)


def estimate(
    model: nn.Module, dp: int, tp: int, compute_dtype: torch.dtype, tokens: int, cp: int = 1, ep: int = 1
) -> Estimate:
    """For the fullest rank."""
    config = FSDPConfig(compute_dtype=compute_dtype)
    sharding = make_plan(model, {"dp": dp, "ep": ep, "cp": cp, "tp": tp}, config)
    owners, tokens = dp * ep * cp, -(-tokens // cp)
    assert sharding.fsdp is not None
    # The first tensor-parallel rank holds most, since what does not divide goes to the first ranks.
    plan, shapes = (
        sharding.fsdp,
        {name: local_shape(e.shape, e.computed, sharding.mesh, {}) for name, e in sharding.items()},
    )
    collectives = sharding.tensor_parallel.collectives(tokens) if sharding.tensor_parallel else []
    activations = sum(bytes_sent(name, n * compute_dtype.itemsize, tp) for name, n in collectives)

    owned = trained = sent_gradients = 0
    ranks_of: dict[int, int] = {}  # those that gather each bucket together
    gathered: Counter[int] = Counter()
    reducing: Counter[int] = Counter()
    for name, entry in plan.items():
        elements, holders = math.prod(shapes[name]), owners // ep if entry.stays else owners
        ranks_of[entry.bucket] = holders
        part = entry.dtype.itemsize * (entry.rows[0] * math.prod(shapes[name][1:]) if entry.rows else elements)
        owned += part
        if (holders > 1 and entry.rows) or compute_dtype != entry.dtype:
            gathered[entry.bucket] += elements * compute_dtype.itemsize
        if model.get_parameter(name).requires_grad:
            trained += part
            reducing[entry.bucket] += elements * entry.dtype.itemsize
            operation = "reduce_scatter" if entry.rows else "all_reduce"
            sent_gradients += bytes_sent(operation, elements * entry.dtype.itemsize, holders)
    kept = {entry.bucket for entry in plan.values() if entry.always_gathered}
    passing = [size for bucket, size in gathered.items() if bucket not in kept]
    # Backward gathers again what forward has freed, which is all but the last.
    gathers: Counter[int] = Counter()
    for bucket in [*gathered, *[bucket for bucket in gathered if bucket not in kept][:-1]]:
        gathers[ranks_of[bucket]] += gathered[bucket]
    return Estimate(
        dp=dp,
        ep=ep,
        cp=cp,
        tp=tp,
        weights=owned,
        gradients=trained,
        optimizer=2 * trained,
        gathered=sum(gathered[bucket] for bucket in kept) + _fullest_run(passing, 1 + config.prefetch * (owners > 1)),
        reducing=_fullest_run(list(reducing.values()), 1 + AHEAD["cpu"] * (owners > 1)),
        sent_weights=sum(bytes_sent("all_gather", size, ranks) for ranks, size in gathers.items()),
        sent_gradients=sent_gradients,
        sent_activations=activations,
        sent_attention=bytes_sent("all_to_all", tokens * _traded(model, cp) * compute_dtype.itemsize // tp, cp),
        sent_tokens=bytes_sent("all_to_all", tokens * _routed(model, sharding) * compute_dtype.itemsize // tp, ep),
    )


def _traded(model: nn.Module, cp: int) -> int:
    """The elements of a token's queries, keys, values and results in all attention layers, and of their gradients."""
    config = model.config.get_text_config() if cp > 1 else None  # type: ignore[operator, union-attr]
    if not (heads := getattr(config, "num_attention_heads", None)):
        return 0
    kv_heads = max(getattr(config, "num_key_value_heads", None) or heads, cp)
    width = getattr(config, "head_dim", None) or getattr(config, "hidden_size", 0) // heads
    return 4 * (heads + kv_heads) * width * getattr(config, "num_hidden_layers", 0)


def _routed(model: nn.Module, plan: ShardingPlan) -> int:
    """The elements that go to a token's experts and back, in forward and in backward, if it chooses them evenly."""
    widths = [each.width for each in find_mixtures(model) if "ep" in plan[each.weights[0]].computed]
    config = model.config.get_text_config() if widths else None  # type: ignore[operator, union-attr]
    return sum(4 * width + 2 for width in widths) * (getattr(config, "num_experts_per_tok", None) or 1)


def _fullest_run(sizes: list[int], length: int) -> int:
    return max((sum(sizes[at : at + length]) for at in range(len(sizes))), default=0)
