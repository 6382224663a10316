"""Reductions, norms and softmax. Across a sharded dimension, ranks exchange only their shards' results."""

from collections.abc import Callable, Sequence
from math import inf, prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardmesh.layout import Layout
from shardmesh.tensor.partials import substitute
from shardmesh.tensor.plans import padded
from shardmesh.tensor.registry import rule
from shardmesh.tensor.routes import Route, combined, share, stacked
from shardmesh.tensor.rules.across import Kernel, owned, when_cut, widened
from shardmesh.tensor.rules.pointwise import pointwise
from shardmesh.tensor.solver import Composite, Operand, Rule, Unsupported


def _dims(x: Operand, dim: Any) -> list[int]:
    dims = [x.dim(d) for d in (range(x.ndim) if dim is None else dim if isinstance(dim, list | tuple) else [dim])]
    if not dims or len(set(dims)) < len(dims) or 0 in x.shape:
        raise Unsupported
    return dims


def reduction(x: Operand, dims: Sequence[int], keepdim: bool, **options: Any) -> Rule:
    """The rule in which `dims` stay whole, unless `options` say how they are summed or merged."""
    result = [None if d in dims else d for d in range(x.ndim) if keepdim or d not in dims]
    return Rule({x: range(x.ndim)}, result, **options)


def _merged(x: Operand, dims: list[int], keepdim: bool, merge: Callable[[Tensor, Layout], Tensor]) -> Rule:
    """The rule for a reduction that `merge` makes from a shard, with its dimensions kept."""

    def make(layout: Layout) -> Kernel:
        return lambda local, *_, **__: merge(local, layout) if keepdim else merge(local, layout).squeeze(dims)

    return reduction(x, dims, keepdim, merged=dims, kernel=when_cut(x, dims, make))


def _parts(part: Tensor, layout: Layout, dims: Sequence[int], label: str) -> Tensor:
    return stacked(part, layout.mesh.group(*layout.axes(dims)), label)


@rule("sum nansum")
def total(func: Any, x: Operand, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Rule:
    if dtype is torch.bool:
        raise Unsupported
    dims = _dims(x, dim)
    exact = dtype is None and func.__name__ == "sum" and (x.dtype.is_floating_point or x.dtype is torch.int64)
    return reduction(x, dims, keepdim, summed=dims, linear=[[x]] * exact)


@rule("count_nonzero")
def count_nonzero(func: Any, x: Operand, dim: Any = None) -> Rule:
    return reduction(x, _dims(x, dim), False, summed=_dims(x, dim))


@rule("mean")
def mean(func: Any, x: Operand, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Rule:
    dims, kind = _dims(x, dim), dtype or x.dtype
    if not (kind.is_floating_point or kind.is_complex):
        raise Unsupported
    count, wide = prod(x.shape[d] for d in dims), torch.promote_types(kind, torch.float32)

    def kernel(local: Tensor, *_: Any, **__: Any) -> Tensor:
        return (local.sum(dims, keepdim, dtype=wide) / count).to(kind)

    linear = [[x]] * (dtype is None)
    return reduction(x, dims, keepdim, summed=dims, linear=linear, kernel=when_cut(x, dims, lambda _: kernel))


@rule("prod")
def product(func: Any, x: Operand, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Rule:
    dims = _dims(x, dim)

    def merge(local: Tensor, layout: Layout) -> Tensor:
        for d in dims:
            local = local.prod(d, True, dtype=dtype)
        return _parts(local, layout, dims, "prod").prod(0, dtype=dtype)

    return _merged(x, dims, keepdim, merge)


@rule("any all")
def truth(func: Any, x: Operand, dim: Any = None, keepdim: bool = False) -> Rule:
    dims = _dims(x, dim)
    return _merged(x, dims, keepdim, lambda local, at: func(_parts(func(local, dims, True), at, dims, "any"), 0))


def _worst(dtype: torch.dtype, largest: bool) -> Any:
    """The value that never beats another."""
    if dtype.is_floating_point or dtype is torch.bool:
        return (not largest) if dtype is torch.bool else -inf if largest else inf
    return torch.iinfo(dtype).min if largest else torch.iinfo(dtype).max


def _extreme(local: Tensor, layout: Layout, dims: list[int], largest: bool) -> Tensor:
    """Ties share the gradient equally, wherever they are."""
    pick, label = (torch.amax, "amax") if largest else (torch.amin, "amin")
    part = pick(padded(local.detach(), dims, _worst(local.dtype, largest)), dims, True)
    best = pick(_parts(part, layout, dims, label), 0)
    if not (local.requires_grad and torch.is_grad_enabled()):
        return best
    tied = (local == best) | local.isnan()
    count = _parts(tied.sum(dims, True), layout, dims, label).sum(0)
    whole = substitute(local.where(tied, 0).sum(dims, True) / count, best)
    return Route([combined(layout.mesh.group(*layout.axes(dims)))])(whole, label)


@rule("amax amin")
def extreme(func: Any, x: Operand, dim: Any = None, keepdim: bool = False) -> Rule:
    if x.dtype.is_complex:
        raise Unsupported
    dims = _dims(x, dim)
    return _merged(x, dims, keepdim, lambda local, layout: _extreme(local, layout, dims, "max" in func.__name__))


@rule("max min argmax argmin")
def winner(func: Any, x: Operand, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Rule:
    """Of equal values the first wins."""
    if isinstance(dim, Operand) or other is not None:
        return pointwise(func, x, dim, other)
    largest, only_index = "max" in func.__name__, "arg" in func.__name__
    if dim is None and not only_index:
        return extreme(func, x)
    if x.dtype.is_complex or x.dtype is torch.bool:
        raise Unsupported
    dims = _dims(x, None if dim is None else [dim])
    pick, kind = (torch.max, torch.return_types.max) if largest else (torch.min, torch.return_types.min)

    def kernel(layout: Layout, local: Tensor) -> Any:
        where, last = torch.zeros(1, dtype=torch.int64, device=local.device), prod(x.shape[d] for d in dims)
        flat = local.reshape(-1) if dim is None else local.movedim(dims[0], 0)
        value, at = pick(padded(flat, [0], _worst(local.dtype, largest)), 0)
        if len(flat):
            for d in reversed(dims):
                step = prod(x.shape[later] for later in dims if later > d)
                where = where + owned(layout, d, local.device).take(at % local.shape[d]) * step
                at = at // local.shape[d]
        where = (where if len(flat) else where + last).expand(at.shape or (1,)).reshape(at.shape)
        values, (places, order) = _parts(value, layout, dims, "max"), _parts(where, layout, dims, "max").sort(0)
        value, first = pick(values.gather(0, order), 0, True)
        shape = [1 if d in dims else n for d, n in enumerate(local.shape) if keepdim or d not in dims]
        index = places.gather(0, first).reshape(shape)
        return index if only_index else kind((value.reshape(shape), index))

    make = when_cut(x, dims, lambda layout: lambda local, *_, **__: kernel(layout, local))
    return reduction(x, dims, keepdim, merged=dims, kernel=make)


@rule("linalg.vector_norm")
def vector_norm(
    func: Any,
    x: Operand,
    ord: float | str = 2,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Rule:
    dims, kind = _dims(x, dim), dtype or x.dtype
    if isinstance(ord, str) or not (x.dtype.is_floating_point or x.dtype.is_complex):
        raise Unsupported
    if ord <= 0 and ord != -inf:
        return reduction(x, dims, keepdim)

    def merge(local: Tensor, layout: Layout) -> Tensor:
        if abs(ord) == inf:
            return _extreme(local.to(kind).abs(), layout, dims, ord > 0)
        if ord >= 2 and local.requires_grad and torch.is_grad_enabled():
            return _smooth_norm(widened(local.to(kind)), layout, dims, ord).to(kind.to_real())
        part = torch.linalg.vector_norm(widened(local.to(kind)), ord, dims, True)
        return torch.linalg.vector_norm(_parts(part, layout, dims, "norm"), ord, 0).to(kind.to_real())

    return _merged(x, dims, keepdim, merge)


def _smooth_norm(local: Tensor, layout: Layout, dims: list[int], ord: float) -> Tensor:
    """One root of all ranks' powers. The norm of a shard of zeros would have no second derivative."""
    powers = (local * local.conj()).real if ord == 2 else local.abs() ** ord
    total = _parts(powers.sum(dims, True), layout, dims, "norm").sum(0)
    nothing = total == 0
    return (total.masked_fill(nothing, 1) ** (1 / ord)).masked_fill(nothing, 0)


@rule("norm")
def norm(
    func: Any,
    x: Operand,
    p: float | str | None = "fro",
    dim: Any = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Rule:
    if p == "fro" and dim is not None and len(_dims(x, dim)) > 2:
        raise Unsupported
    return vector_norm(func, x, 2 if p is None or p == "fro" else p, dim, keepdim, dtype=dtype)


@rule("linalg.norm")
def linalg_norm(
    func: Any, x: Operand, ord: float | str | None = None, dim: Any = None, keepdim: bool = False, **kwargs: Any
) -> Rule:
    count = len(_dims(x, dim))
    if not ((ord is None and (dim is None or count <= 2)) or count == 1 + (ord == "fro")):
        raise Unsupported
    return vector_norm(func, x, 2 if ord is None or ord == "fro" else ord, dim, keepdim, **kwargs)


@rule("var std var_mean std_mean")
def spread(
    func: Any,
    x: Operand,
    dim: Any = None,
    unbiased: Any = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Rule | Composite:
    if type(dim) is bool:
        dim, unbiased = None, dim
    dims = _dims(x, dim)
    freedom = prod(x.shape[d] for d in dims) - (int(unbiased is not False) if correction is None else correction)
    if not x.layout.axes(dims) or freedom <= 0 or not x.dtype.is_floating_point:
        return reduction(x, dims, keepdim, pads=True)

    def run(x: Tensor, *_: Any, **__: Any) -> Any:
        wide = widened(x)
        centre = wide.mean(dims, True).reduced()  # type: ignore[attr-defined]
        if "std" in func.__name__:
            result = torch.linalg.vector_norm(wide - centre, 2, dims, keepdim) / freedom**0.5
        else:
            result = (wide - centre).square().sum(dims, keepdim).reduced() / freedom
        both = result.to(x.dtype), centre.reshape(result.shape).to(x.dtype)
        return both if "mean" in func.__name__ else both[0]

    return Composite(run)


def _normaliser(local: Tensor, layout: Layout, dims: list[int]) -> tuple[Tensor, Tensor]:
    """The largest value, and the log of the sum of `exp(x - largest)`. Apart, they lose no precision."""
    limits = torch.finfo(local.dtype)
    top = padded(local.detach(), dims, -inf).amax(dims, True).clamp(limits.min, limits.max)
    tops, sums = _parts(torch.stack([top, (local - top).exp_().sum(dims, True)]), layout, dims, "logsumexp").unbind(1)
    top = tops.detach().amax(0)
    return top, (sums * (tops.detach() - top).exp()).sum(0).log()


@rule("logsumexp special.logsumexp")
def logsumexp(func: Any, x: Operand, dim: Any, keepdim: bool = False) -> Rule:
    dims = _dims(x, dim)
    if not x.dtype.is_floating_point:
        return reduction(x, dims, keepdim)
    return _merged(x, dims, keepdim, lambda local, at: torch.add(*_normaliser(widened(local), at, dims)).to(x.dtype))


@rule("softmax log_softmax F.softmax F.log_softmax special.softmax special.log_softmax")
def softmax(func: Any, x: Operand, dim: int, dtype: torch.dtype | None = None, _stacklevel: int = 3) -> Rule:
    dims = _dims(x, [dim])
    if not (dtype or x.dtype).is_floating_point:
        raise Unsupported

    def make(layout: Layout) -> Kernel:
        shared = Route([share(layout.mesh.group(*layout.axes(dims)))])

        def kernel(local: Tensor, *_: Any, **__: Any) -> Tensor:
            kind = F.softmax(local.new_zeros(1), 0, dtype=dtype).dtype  # Autocast has a say in this.
            local = widened(local.to(kind))
            top, log_sum = _normaliser(local, layout, dims)
            logs = (local - top) - shared(log_sum, "softmax")
            return (logs if "log" in func.__name__ else logs.exp()).to(kind)

        return kernel

    return Rule({x: range(x.ndim)}, range(x.ndim), kernel=when_cut(x, dims, make))


@rule("median nanmedian mode")
def order_statistic(func: Any, x: Operand, dim: int = -1 << 30, keepdim: bool = False) -> Rule:
    return reduction(x, _dims(x, [dim]), keepdim, pads=True)


def along(x: Operand, dims: Sequence[int], **options: Any) -> Rule:
    """The rule for a function that needs `dims` whole, may change their lengths, and treats the others as a batch."""
    labels = [None if d in dims else d for d in range(x.ndim)]
    return Rule({x: labels}, labels, **options)


@rule("cumsum cumprod", in_place=True)
@rule("cummax cummin logcumsumexp sort argsort")
def scan(func: Any, x: Operand, dim: int = -1, *args: Any, **kwargs: Any) -> Rule:
    return along(x, _dims(x, [dim]))


@rule("topk")
def topk(func: Any, x: Operand, k: int | Operand, dim: int = -1, *args: Any, **kwargs: Any) -> Rule:
    return along(x, _dims(x, [dim]))


@rule("F.normalize")
def normalize(
    func: Any, x: Operand, p: float | str = 2, dim: int | Sequence[int] | None = 1, eps: float = 1e-12
) -> Composite:
    return Composite(lambda x, *_, **__: x / x.norm(p, dim, keepdim=True).clamp_min(eps))
