"""Fused attention, sharded over batch, heads or queries."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardmesh.layout import Layout, Shard
from shardmesh.tensor.dtensor import shard_as
from shardmesh.tensor.generators import forked, in_step
from shardmesh.tensor.plans import padded
from shardmesh.tensor.registry import rule
from shardmesh.tensor.rules.across import owned, widened
from shardmesh.tensor.rules.sequences import across_positions, groups_line_up
from shardmesh.tensor.solver import Composite, Operand, Rule, Solution, Unsupported, broadcast, common_shape, solve


@rule("F.scaled_dot_product_attention")
def attention(
    func: Any,
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | Operand | None = None,
    enable_gqa: bool = False,
) -> Solution | Composite:
    if dropout_p and isinstance(scale, Operand):  # The kernel below would keep its first value.
        raise Unsupported
    if min(query.ndim, key.ndim, value.ndim) < 2 + enable_gqa:
        raise Unsupported
    grouped = enable_gqa and not query.shape[-3] == key.shape[-3] == value.shape[-3]
    if grouped and (key.shape[-3] != value.shape[-3] or not key.shape[-3] or query.shape[-3] % key.shape[-3]):
        raise Unsupported
    if grouped or key.shape[-3:-2] in ((1,), query.shape[-3:-2]):
        is_plain = attn_mask is None and not dropout_p
        if across := across_positions(func, query, key, value, is_causal, is_plain):
            return across
    batches = {x: (*x.shape[:-3], 1) if grouped and x is not query else x.shape[:-2] for x in (query, key, value)}
    batch = common_shape(list(batches.values()))
    rows = None if is_causal else len(batch)
    operands = {x: [*broadcast(sizes, batch), rows if x is query else None, None] for x, sizes in batches.items()}
    weights_shape = (*batch, query.shape[-2], key.shape[-2])
    if attn_mask is not None:
        labels = broadcast(attn_mask.shape, weights_shape)
        operands[attn_mask] = [label if label in (*range(len(batch)), rows) else None for label in labels]
    solution = solve(Rule(operands, [*range(len(batch)), rows, None], anchor=query, pads=True))  # type: ignore[arg-type]
    mesh, queries = query.layout.mesh, solution.targets[query]
    # Where each query head's KV head is not on its rank, every rank has them all, and picks what it needs.
    picks = grouped and query.ndim - 3 in queries.cutters and not _keep_groups_together(solution, queries, key, value)
    varying = [axis for axis, p in enumerate(solution.placements) if p.is_shard() and mesh.shape[axis] > 1]

    options: dict[str, Any] = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale, "enable_gqa": grouped}

    def kernel(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if picks:
            heads = owned(queries, query.ndim - 3, query.device) // (queries.shape[-3] // key.shape[-3])
            key, value = (x.index_select(-3, heads if len(heads) else heads.new_zeros(1)) for x in (key, value))
        if not dropout_p:
            return func(query, key, value, *args, **kwargs)
        if not varying:
            with in_step(mesh, query.device):
                return func(query, key, value, *args, **kwargs)
        if query.is_cpu:
            weights = Layout(mesh, solution.placements, weights_shape)
            return _with_dropout(weights, query, key, value, *args[:1], **{**kwargs, **options})
        # A fused kernel draws its own mask, so shards get different seeds, and replicas the same.
        with in_step(mesh, torch.device("cpu")), forked(mesh.group(*varying).rank, query.device):
            return func(query, key, value, *args, **kwargs)

    solution.kernel = kernel if picks or dropout_p else None
    return solution


def _with_dropout(
    layout: Layout, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any
) -> Tensor:
    """On a CPU, PyTorch forms the weights and drops some. Doing the same with a shard of its mask gives its values."""
    if options["enable_gqa"]:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if options["scale"] is None else options["scale"])
    if options["is_causal"]:
        attn_mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    weights = widened(scores)
    if attn_mask is not None:
        weights = weights.where(attn_mask, -torch.inf) if attn_mask.dtype is torch.bool else weights + attn_mask
    blind = weights.isneginf().all(-1, True)
    weights = weights.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    with in_step(layout.mesh, query.device):
        noise = F.dropout(weights.new_ones(layout.shape), options["dropout_p"])
    return (weights * padded(shard_as(noise, layout, "dropout"), list(layout.cutters))).to(scores.dtype) @ value


def _keep_groups_together(solution: Solution, queries: Layout, *others: Operand) -> bool:
    """Shards the KV heads as their query heads are, if each group of those is on one rank."""
    axis, *inner = queries.cutters[len(queries.shape) - 3]
    ranks, group = queries.mesh.shape[axis], queries.shape[-3] // others[0].shape[-3]
    runs = queries.placements[axis].runs(queries.shape[-3], ranks)  # type: ignore[attr-defined]
    if inner:
        layouts = {x: Layout(queries.mesh, queries.placements, x.shape) for x in others}
        if fits := all(x.layout is layout and groups_line_up(queries, layout) for x, layout in layouts.items()):
            solution.targets.update(layouts)
        return fits
    if any(size % group for _, size in runs):
        return False
    for x in others:
        shard = Shard.from_runs(x.ndim - 3, [(owner, size // group) for owner, size in runs], ranks)
        solution.targets[x] = solution.targets[x].replaced(axis, shard)
    return True
