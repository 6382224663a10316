"""Attention and convolution along a sequence whose positions lie on several ranks.

Attention trades positions for heads by all-to-all, runs unchanged on whole sequences of a few heads, and trades back.
With too few heads, keys and values are gathered. A convolution fetches only the edges of its neighbours' positions.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from shardmesh.layout import Layout, Shard
from shardmesh.tensor.dtensor import DTensor, shard_as, wrap
from shardmesh.tensor.routes import route
from shardmesh.tensor.solver import Composite, Operand, Solution

# Under a causal mask later queries cost more, so each rank takes its part of every one of this many stripes.
_STRIPES = 4
_LABEL = "attention"


def across_positions(
    func: Callable[..., Tensor], query: Operand, key: Operand, value: Operand, is_causal: bool, is_plain: bool
) -> Composite | None:
    """Attention for queries that are cut by position, unless gathered keys serve as well.

    `is_plain` says that there is neither a mask nor dropout.
    """
    axes = query.layout.axes([query.ndim - 2])
    is_alike = query.ndim == key.ndim == value.ndim >= 3 and key.shape[:-1] == value.shape[:-1]
    if len(axes) != 1 or not is_alike or query.shape[:-3] != key.shape[:-3] or 0 in (*query.shape, *key.shape):
        return None
    if query.shape[-3] % key.shape[-3] or not (is_causal or key.layout.axes([key.ndim - 2])):
        return None
    source, (axis,) = query.layout.gradient, axes
    by_heads = source.replaced(axis, Shard(query.ndim - 3))
    ranks = source.mesh.shape[axis]
    most, before = (max(map(len, _heads(layout))) for layout in (by_heads, source))
    if 2 * most * ranks <= 3 * before:  # No rank has over one and a half times its share.
        return _trading(func, source, by_heads, key.shape[-3])
    if is_causal and is_plain and len(source.cutters) == 1 and key.shape[-2] == query.shape[-2] >= ranks:
        return _striped(source, axis)
    return _trading(func, source, by_heads, key.shape[-3]) if is_causal else None


def groups_line_up(queries: Layout, keys: Layout) -> bool:
    """Whether every rank has the KV heads of its query heads, whole groups of those, and no others."""
    group = queries.shape[-3] // keys.shape[-3]
    pairs = zip(_heads(queries), _heads(keys))
    return all(ours == [head * group + at for head in theirs for at in range(group)] for ours, theirs in pairs)


def _heads(layout: Layout) -> list[list[int]]:
    """Those that each rank of the mesh has."""
    everyone = itertools.product(*map(range, layout.mesh.shape))
    return [[head for span in layout.spans(len(layout.shape) - 3, at) for head in range(*span)] for at in everyone]


def _moved(x: Tensor, like: Layout) -> DTensor:
    layout = Layout(like.mesh, like.placements, x.shape)
    return wrap(shard_as(x, layout, _LABEL), layout)


def _trading(func: Callable[..., Tensor], source: Layout, by_heads: Layout, kv_heads: int) -> Composite:
    """A KV head that serves query heads on several ranks is repeated, as few times as will do."""
    *batch, heads, length, width = by_heads.shape
    repeats = next(
        count
        for count in range(1, heads // kv_heads + 1)
        if not heads % (kv_heads * count)
        and groups_line_up(
            by_heads, Layout(source.mesh, by_heads.placements, (*batch, kv_heads * count, length, width))
        )
    )

    def run(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if repeats > 1:
            key, value = (x.repeat_interleave(repeats, -3) for x in (key, value))
        kwargs["enable_gqa"] = key.shape[-3] != heads
        return _moved(func(*(_moved(x, by_heads) for x in (query, key, value)), *args, **kwargs), source)

    return Composite(run)


def _striped(source: Layout, axis: int) -> Composite:
    """Causal attention with gathered keys and values. Backward gathers them again, so that they need not be kept."""
    mesh, dim = source.mesh, len(source.shape) - 2
    even, stripes = source.replaced(axis, Shard(dim)), min(_STRIPES, source.shape[dim] // mesh.shape[axis])

    def whole(x: Tensor) -> Tensor:
        layout = x.sharding.on(mesh) if type(x) is DTensor else Layout.whole(mesh, x.shape)
        return route(layout, layout.replicated, (axis,))(shard_as(x, layout, _LABEL), _LABEL)

    def attend(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        key, value, start = whole(key), whole(value), 0
        results: list[Tensor] = []
        for stripe in query.tensor_split(stripes, dim):
            mine = _moved(stripe, even)
            stop = start + sum(mine.sharding.cut(axis)[0][: mesh.coords[axis] + 1])
            local = _attend_to_past(mine._local, key[..., :stop, :], value[..., :stop, :], **options)
            result = wrap(local, Layout(mesh, even.placements, (*stripe.shape[:-1], local.shape[-1])))
            results.append(_moved(result, stripe.sharding))  # type: ignore[attr-defined]
            start += stripe.shape[dim]
        return torch.cat(results, dim)

    def run(query: Tensor, key: Tensor, value: Tensor, *_: Any, **kwargs: Any) -> Tensor:
        options = {name: kwargs[name] for name in ("scale", "enable_gqa") if name in kwargs}
        return checkpoint(attend, query, key, value, options, use_reentrant=False, preserve_rng_state=False)

    return Composite(run)


def _attend_to_past(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """Causal attention in which the queries are the last positions of the keys. It makes no mask in memory."""
    rows, columns = query.shape[-2], key.shape[-2]
    if query.is_cuda:
        from torch.nn.attention.bias import causal_lower_right  # It imports the compiler.

        return F.scaled_dot_product_attention(query, key, value, causal_lower_right(rows, columns), **options)
    # With the queries reversed, each row of the mask is the one before, shifted by one: all are views of one line.
    line = F.pad(query.new_zeros(columns), (0, rows - 1), value=-torch.inf)
    mask = line.as_strided((rows, columns), (1, 1))
    return F.scaled_dot_product_attention(query.flip(-2), key, value, mask, **options).flip(-2)


def with_halo(x: Operand, weight: Operand, padding: int, dilation: int, groups: int) -> Solution | None:
    """`conv1d` with a stride of 1, if each rank has one stretch of positions that is longer than the kernel's reach.

    Each rank computes the outputs that have the numbers of its inputs, and the last takes up the difference in length.
    """
    axes, reach = x.layout.axes([2]), dilation * (weight.shape[2] - 1)
    if len(axes) != 1 or list(x.layout.cutters) != [2] or weight.layout.cutters or not 0 <= padding <= reach:
        return None
    mesh, (axis,) = x.layout.mesh, axes
    sizes, *more = x.layout.cut(axis)
    if more or min(sizes) <= reach:
        return None
    before, after = padding, reach - padding
    group, rank = mesh.group(axis), mesh.coords[axis]
    edges = Layout(mesh, x.layout.gradient.placements, (*x.shape[:2], reach * group.size)).replaced(axis, Shard(2))

    def kernel(input: Tensor, weight: Tensor, bias: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
        if reach:
            mine = torch.cat([input[..., :after], input[..., sizes[rank] - before :]], 2)
            # Zeros at both ends stand for the padding, and every rank slices them, so all have one graph.
            everyone = F.pad(route(edges, edges.replicated, (axis,))(mine, "halo"), (reach, reach))
            left = everyone.narrow(2, (rank + 1) * reach - before, before)
            right = everyone.narrow(2, (rank + 2) * reach, after if rank < group.size - 1 else padding)
            input = torch.cat([left, input, right], 2)
        return F.conv1d(input, weight, bias, 1, 0, dilation, groups)

    lengths = (*sizes[:-1], sizes[-1] + 2 * padding - reach)
    shape = (x.shape[0], weight.shape[0], sum(lengths))
    result = Layout.whole(mesh, shape).replaced(axis, Shard(2, lengths))
    return Solution({x: x.layout.gradient}, results=[result], kernel=kernel)


def padded_at_ends(x: Operand, widths: list[int], value: Any) -> Solution | None:
    """`F.pad` with a constant, along one dimension in which each rank has one stretch: the outer ranks add it."""
    dim = x.ndim - len(widths) // 2
    *others, before, after = widths
    axes = x.layout.cutters.get(dim, ())
    if any(others) or min(before, after) < 0 or len(axes) != 1 or len(x.layout.cut(axes[0])) > 1 or 0 in x.shape:
        return None
    source, (axis,) = x.layout.gradient, axes
    sizes, rank = list(source.cut(axis)[0]), source.mesh.coords[axis]
    sizes[0] += before
    sizes[-1] += after
    own = [*others, before if rank == 0 else 0, after if rank == len(sizes) - 1 else 0]
    result = Layout(source.mesh, source.placements, (*x.shape[:dim], sum(sizes), *x.shape[dim + 1 :]))
    return Solution(
        {x: source},
        results=[result.replaced(axis, Shard(dim, sizes))],
        kernel=lambda input, *_, **__: F.pad(input, own, value=value),
    )
