"""Lookups by tensors of indices."""

from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardmesh.layout import Layout
from shardmesh.tensor.registry import rule, writes
from shardmesh.tensor.rules.across import Kernel, locate, when_cut
from shardmesh.tensor.solver import Operand, Rule, Unsupported, broadcast, common_shape, operands_in


def spelled_out(x: Operand, index: Any) -> list[Any]:
    """An index with an item for each dimension of `x`, and no ellipsis."""
    items = list(index) if type(index) is tuple else [index]
    for item in items:
        is_index = isinstance(item, Operand) and item.ndim and item.dtype in (torch.int64, torch.int32)
        if not (is_index or item is None or item is ... or type(item) in (int, slice)):
            raise Unsupported
    if ... not in items:
        items.append(...)
    missing, at = x.ndim - sum(item is not None and item is not ... for item in items), items.index(...)
    if missing < 0 or items.count(...) > 1:
        raise Unsupported
    return [*items[:at], *[slice(None)] * missing, *items[at + 1 :]]


def advanced(x: Operand, index: list[Any]) -> Rule:
    """`x[index]` with tensors in the index. Dimensions under a bare colon may be sharded, and so may the indices."""
    tensors = [item for item in index if isinstance(item, Operand)]
    shape = common_shape([item.shape for item in tensors])
    labels: list[Hashable] = []
    result: list[Any] = []
    for item in index:
        label = ("x", len(labels)) if item == slice(None) else None
        labels += [label] * (item is not None)
        result += [item if item in tensors else label] * (type(item) is not int)
    places = [at for at, item in enumerate(result) if item in tensors]
    result = [label for label in result if label not in tensors]
    at = places[0] if places[-1] - places[0] == len(places) - 1 else 0
    result[at:at] = range(len(shape))
    return Rule(
        {x: labels, **{item: broadcast(item.shape, shape) for item in tensors}}, result, linear=[[x]], pads=True
    )


def _except(x: Operand, dim: int, label: Hashable = None) -> list[Hashable]:
    return [label if d == dim else d for d in range(x.ndim)]


def _fetching(x: Operand, dim: int, fetch: Any) -> Any:
    """The kernel in which each rank fetches what it holds along `dim`, and zeros for the rest."""
    return when_cut(x, [dim], lambda layout: lambda *args, **kwargs: fetch(layout, *args, **kwargs))


@rule("index_select")
def index_select(func: Any, x: Operand, dim: int, index: Operand) -> Rule:
    at = x.dim(dim)
    if index.ndim != 1 or 0 in x.shape:
        raise Unsupported

    def fetch(layout: Layout, local: Tensor, dim: int, index: Tensor) -> Tensor:
        index, elsewhere = locate(index, layout, at)
        return local.index_select(at, index).masked_fill(elsewhere.view(-1, *[1] * (local.ndim - at - 1)), 0)

    operands: dict[Operand, Any] = {x: _except(x, at, "from"), index: ["to"]}
    summed = ["from"] * (x.dtype is not torch.bool)
    return Rule(operands, _except(x, at, "to"), summed, anchor=x, kernel=_fetching(x, at, fetch), pads=True)


@rule("gather")
def gather(func: Any, x: Operand, dim: int, index: Operand) -> Rule:
    at = x.dim(dim)
    if index.ndim != x.ndim or 0 in x.shape or 0 in index.shape:
        raise Unsupported

    def fetch(layout: Layout, local: Tensor, dim: int, index: Tensor) -> Tensor:
        index, elsewhere = locate(index, layout, at)
        return local.gather(at, index).masked_fill(elsewhere, 0)

    alike = [d if x.shape[d] == index.shape[d] else None for d in range(x.ndim)]
    source, result = ([label if d == at else alike[d] for d in range(x.ndim)] for label in ("from", "to"))
    summed = ["from"] * (x.dtype is not torch.bool)
    return Rule({x: source, index: result}, result, summed, anchor=x, kernel=_fetching(x, at, fetch), pads=True)


@rule("scatter scatter_add scatter_reduce", in_place=True)
def scatter(func: Any, x: Operand, dim: int, index: Operand, *args: Any, **kwargs: Any) -> Rule:
    operands = [x, index, *operands_in(args, kwargs)]
    if any(other.ndim != x.ndim for other in operands):
        raise Unsupported
    labels = [d if d != x.dim(dim) and len({y.shape[d] for y in operands}) == 1 else None for d in range(x.ndim)]
    return Rule(dict.fromkeys(operands, labels), labels)


@rule("index_add index_copy index_fill", in_place=True)
def index_update(func: Any, x: Operand, dim: int, index: Operand, source: Any, **kwargs: Any) -> Rule:
    labels = _except(x, x.dim(dim))
    operands = {x: labels, source: labels} if isinstance(source, Operand) and source.ndim else {x: labels}
    return Rule(operands, labels, linear=[[x, source]] * (source in operands and not kwargs))


writes("F.embedding", lambda args, kwargs: () if kwargs.get("max_norm") is None else args[1:2])


@rule("F.embedding")
def embedding(func: Any, ids: Operand, weight: Operand, padding_idx: int | None = None, **options: Any) -> Rule:
    """`..., vd -> ...d`, as a sum over the vocabulary."""
    rare = options.get("max_norm") is not None or options.get("scale_grad_by_freq") or options.get("sparse")
    if rare or weight.ndim != 2 or 0 in weight.shape or not -weight.shape[0] <= (padding_idx or 0) < weight.shape[0]:
        raise Unsupported

    def make(layout: Layout) -> Kernel:
        padding = None
        if padding_idx is not None:
            row, elsewhere = locate(torch.tensor(padding_idx % weight.shape[0], device="cpu"), layout, 0)
            padding = None if elsewhere else int(row)

        def kernel(ids: Tensor, table: Tensor, *_: Any, **__: Any) -> Tensor:
            rows, elsewhere = locate(ids, layout, 0)
            return F.embedding(rows, table, padding).masked_fill(elsewhere.unsqueeze(-1), 0)

        return kernel

    operands: dict[Operand, Any] = {ids: range(ids.ndim), weight: "vd"}
    return Rule(operands, [*range(ids.ndim), "d"], "v", anchor=weight, kernel=when_cut(weight, [0], make), pads=True)


@rule("F.one_hot")
def one_hot(func: Any, ids: Operand, num_classes: int = -1) -> Rule:
    if num_classes < 0:
        raise Unsupported
    return Rule({ids: range(ids.ndim)}, [*range(ids.ndim), None])
