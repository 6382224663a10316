"""The cross-entropy of a linear layer's result, a tile of tokens at a time, so that the logits are never whole.

A summed loss has one gradient up to a factor. So forward computes that too, while it has each tile, and backward only
scales it: no product is done twice.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardmesh._torch.linear import linear
from shardmesh.layout import DeviceMesh, Layout, Partial, Shard
from shardmesh.tensor.dtensor import DTensor, local_of, shard_as, wrap
from shardmesh.tensor.history import this_thread
from shardmesh.tensor.routes import route

# Tokens in a tile: enough that reading the weight costs less than multiplying by it.
_TOKENS = {"cpu": 256, "cuda": 2048}
# On a CPU, what follows a product goes in pieces of this many elements, which stay in the cache.
_PIECE = 2**19

Gradients = list[Tensor | None]


@dataclasses.dataclass(frozen=True)
class TokenLoss:
    """How some tokens' products become their losses.

    Attributes:
        steps: Elementwise functions between the head and the loss, such as a cast or a soft cap.
        vocabulary: The layout of the head's weight, if ranks divide its rows.
    """

    steps: Sequence[Callable[[Tensor], Tensor]]
    ignore_index: int
    label_smoothing: float
    vocabulary: Layout | None = None

    def __call__(self, scores: Tensor, labels: Tensor) -> Tensor:
        for step in self.steps:
            scores = step(scores)
        options: dict[str, Any] = {"ignore_index": self.ignore_index, "label_smoothing": self.label_smoothing}
        if (rows := self.vocabulary) is None:
            return F.cross_entropy(scores, labels, reduction="none", **options)
        columns = [p.moved(1) if isinstance(p, Shard) else p for p in rows.placements]
        listener, this_thread.listener = this_thread.listener, None  # It has heard of all the labels already.
        try:
            spread = wrap(scores, Layout(rows.mesh, columns, (len(scores), rows.shape[0])))
            losses = F.cross_entropy(spread, labels, reduction="none", **options)
        finally:
            this_thread.listener = listener
        return shard_as(losses, Layout.whole(rows.mesh, losses.shape), "cross_entropy")


def tiled_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, loss: TokenLoss, summed: bool
) -> Tensor:
    """Each token's `loss` of `F.linear(hidden, weight, bias)`, or their sum, in at least float32.

    `labels` is plain. The others may be DTensors, of which `weight` and `bias` may be cut only by vocabulary.
    """
    meshes = [x.mesh for x in (hidden, weight) if type(x) is DTensor]
    if not meshes:
        return _on_shards(hidden, weight, bias, labels, loss, summed)
    mesh = DeviceMesh.joint(meshes)

    def layout_of(x: Tensor) -> Layout:
        return x.sharding.on(mesh) if type(x) is DTensor else Layout.whole(mesh, x.shape)

    by_word = tuple(layout_of(weight).axes([0]))
    tokens = layout_of(hidden).gradient.without([*by_word, *layout_of(hidden).cutters.get(hidden.ndim - 1, ())])
    by_token = tuple(tokens.axes(range(labels.ndim)))

    def shard(x: Tensor, target: Layout, summed_over: tuple[int, ...]) -> Tensor:
        return route(layout_of(x), target, summed_over)(local_of(x), "cross_entropy")

    each = Layout(mesh, tokens.placements, labels.shape)
    local = _on_shards(
        shard(hidden, tokens, by_word),
        shard(weight, layout_of(weight), by_token),
        None if bias is None else shard(bias, Layout(mesh, layout_of(weight).placements, bias.shape), by_token),
        shard_as(labels, each, "cross_entropy"),
        dataclasses.replace(loss, vocabulary=weight.sharding if type(weight) is DTensor else None),
        summed,
    )
    return wrap(
        local, Layout(mesh, [Partial() if p.is_shard() else p for p in each.placements], ()) if summed else each
    )


def _on_shards(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, loss: TokenLoss, summed: bool
) -> Tensor:
    # In float16 a gradient underflows unless it has the loss's scale, which only backward knows.
    is_early = summed and torch.is_grad_enabled() and hidden.dtype is not torch.float16
    result = _TiledLoss.apply(hidden.flatten(0, -2), weight, bias, labels.flatten(), loss, summed, is_early)
    return result if summed else result.view(labels.shape)


class _TiledLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        loss: TokenLoss,
        summed: bool,
        is_early: bool,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias, labels)
        ctx.loss = loss
        wanted = [is_early and needs for needs in ctx.needs_input_grad[:3]]
        losses, gradients = _by_tiles(x, weight, bias, labels, loss, x.new_ones(()), wanted)
        ctx.gradients = gradients if is_early else None
        return losses.sum() if summed else losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, labels = ctx.saved_tensors
        gradients, ctx.gradients, wanted = ctx.gradients, None, ctx.needs_input_grad[:3]
        if torch.is_grad_enabled():
            gradients = _differentiable((x, weight, bias), labels, ctx.loss, grad, wanted)
        elif gradients is None:
            gradients = _by_tiles(x, weight, bias, labels, ctx.loss, grad, wanted)[1]
        else:
            grad = grad.where((labels != ctx.loss.ignore_index).any(), 0)  # The mean of no tokens makes it infinite.
            gradients = [None if early is None else early.mul_(grad) for early in gradients]
        return (*gradients, None, None, None, None)


def _by_tiles(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    loss: TokenLoss,
    grad: Tensor,
    wanted: Sequence[bool],
) -> tuple[Tensor, Gradients]:
    """Each token's loss, and the `wanted` gradients of the first three arguments, where the losses have `grad`."""
    wide, grad = torch.promote_types(x.dtype, torch.float32), grad.expand(labels.shape)
    losses = x.new_zeros(len(x), dtype=wide)
    for_x, for_weight, for_bias = gradients = [
        like.new_zeros(like.shape, dtype=wide) if is_wanted and like is not None else None
        for like, is_wanted in zip((x, weight, bias), wanted)
    ]
    # To leave out the tokens that do not count, the host would have to wait for a GPU.
    counted = (labels != loss.ignore_index).nonzero()[:, 0] if x.is_cpu else torch.arange(len(x), device=x.device)
    with torch.autocast(x.device.type, enabled=False):
        for tokens in counted.split(_TOKENS.get(x.device.type, _TOKENS["cuda"])) if len(counted) else ():
            rows = x[tokens]
            tile = linear(rows, weight, bias)
            losses[tokens] = _losses(tile, labels[tokens], loss, grad[tokens] if any(wanted) else None).to(wide)
            if for_x is not None:
                for_x[tokens] = linear(tile, weight.t()).to(wide)
            if for_weight is not None:
                words = max(1, 4 * _PIECE // x.shape[1]) if x.is_cpu else max(1, len(weight))
                for total, part in zip(for_weight.split(words), tile.split(words, 1)):
                    total += linear(part.t(), rows.t())
            if for_bias is not None:
                for_bias += tile.sum(0, dtype=wide)
            del tile
    return losses, gradients


def _losses(tile: Tensor, labels: Tensor, loss: TokenLoss, grad: Tensor | None) -> Tensor:
    """The losses of a tile of products. Given their gradient, this overwrites the tile with its own."""
    fits_cache = tile.is_cpu and loss.vocabulary is None  # Otherwise each piece costs launches or collectives.
    count, losses = max(1, _PIECE // tile.shape[1] if fits_cache else len(tile) // 4), []
    for start in range(0, len(tile), count):
        piece = slice(start, start + count)
        with torch.set_grad_enabled(grad is not None):
            scores = tile[piece].detach().requires_grad_(grad is not None)
            # Under recomputation, hooks would take what is saved here for part of the model's forward.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
                values = loss(scores, labels[piece])
        if grad is not None:
            tile[piece] = torch.autograd.grad(values, scores, grad[piece].to(values.dtype))[0]
        losses.append(values.detach())
    return torch.cat(losses)


def _differentiable(
    operands: Sequence[Any], labels: Tensor, loss: TokenLoss, grad: Tensor, wanted: Sequence[bool]
) -> Gradients:
    """For `create_graph=True`, whose graph needs the whole logits."""
    losses = loss(F.linear(*operands), labels)
    inputs = [x for x, is_wanted in zip(operands, wanted) if is_wanted]
    found = iter(torch.autograd.grad(losses, inputs, grad.to(losses.dtype).expand_as(losses), create_graph=True))
    return [next(found) if is_wanted else None for is_wanted in wanted]
