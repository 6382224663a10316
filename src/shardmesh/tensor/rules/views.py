"""Views that move no element between dimensions, casts, and changes to a tensor's own shape or memory."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardmesh._torch.tensor import is_alias
from shardmesh.layout import Layout, Partial, Shard
from shardmesh.tensor.dispatch import planned, twin
from shardmesh.tensor.dtensor import DTensor, rebind, record_assignment, shard_as
from shardmesh.tensor.registry import OPS, Role, fact, handler, role, rule
from shardmesh.tensor.snapshot import is_managed
from shardmesh.tensor.solver import Composite, Operand, Solution, Unsupported, operands_in


def carried(layout: Layout, dims: Sequence[int | None], shape: Sequence[int]) -> Layout:
    """The layout of a view of this shape, in which dimension `d` has become `dims[d]`."""
    placements = [p.moved(dims[p.dim]) if isinstance(p, Shard) else p for p in layout.ordered_placements()]  # type: ignore[arg-type]
    return Layout(layout.mesh, placements, shape)


def view_of(func: Any, x: Operand, args: Any, kwargs: Any) -> Callable[[Tensor], Any]:
    """The call as a function of its first argument alone."""
    if x.plain or operands_in(args, kwargs):
        raise Unsupported
    return lambda whole: func(whole, *args, **kwargs)


@rule("detach data contiguous positive __pos__ conj resolve_conj resolve_neg real imag view_as_real view_as_complex")
def alias(func: Any, x: Operand, *args: Any, **kwargs: Any) -> Solution:
    view = view_of(func, x, args, kwargs)
    shape = view(x.meta()).shape
    if Partial("product") in x.layout.placements or any(d >= len(shape) for d in x.layout.cutters):
        raise Unsupported
    result = carried(x.layout, range(x.ndim), shape)
    return Solution(
        {x: x.layout}, results=[result], view=view, compacts=func is Tensor.contiguous and not (args or kwargs)
    )


@rule("t T mT H mH adjoint transpose swapaxes swapdims permute movedim moveaxis")
def permute(func: Any, x: Operand, *args: Any, **kwargs: Any) -> Solution:
    view = view_of(func, x, args, kwargs)
    # Each dimension of the probe is known by its length.
    order = view(torch.empty(tuple(range(x.ndim)), device="meta")).shape
    result = carried(x.layout, [order.index(d) for d in range(x.ndim)], [x.shape[d] for d in order])
    return Solution({x: x.layout}, results=[result], view=view)


@rule("expand broadcast_to")
def expand(func: Any, x: Operand, *args: Any, **kwargs: Any) -> Solution:
    view = view_of(func, x, args, kwargs)
    shape = view(x.meta()).shape
    added = len(shape) - x.ndim
    source = x.layout.without(a for d, axes in x.layout.cutters.items() if x.shape[d] != shape[added + d] for a in axes)
    result = carried(source, range(added, len(shape)), shape)
    local_shape = tuple(result.local_shape)
    return Solution({x: source}, results=[result], view=view, kernel=lambda local, *_, **__: local.expand(local_shape))


@rule("expand_as view_as reshape_as")
def shaped_as(func: Any, x: Operand, other: Operand) -> Composite:
    name = func.__name__.removesuffix("_as")
    return Composite(lambda x, other: getattr(x, name)(other.shape))


@rule("torch.broadcast_tensors")
def broadcast_tensors(func: Any, *operands: Operand) -> Composite:
    shape = torch.broadcast_shapes(*(x.shape for x in operands))
    return Composite(lambda *tensors: tuple(x.expand(shape) for x in tensors))


_CASTS = "bfloat16 bool byte cdouble cfloat chalf char double float half int long short"


role("to type_as view_as reshape_as expand_as", Role.LIKE)


@rule("to type_as cpu cuda pin_memory " + " ".join(f"Tensor.{name}" for name in _CASTS.split()))
def cast(func: Any, x: Operand, *args: Any, **kwargs: Any) -> Solution | Composite:
    """A partial value is reduced before its dtype changes. If nothing changes, the result is `x` itself."""
    if any(isinstance(value, Operand) for value in (*args[:1], kwargs.get("other"), kwargs.get("tensor"))):

        def like(x: Tensor, other: Any = None, *args: Any, tensor: Any = None, **kwargs: Any) -> Tensor:
            other = tensor if other is None else other
            return x.to(other.device, other.dtype, *args, **kwargs)

        return Composite(like)
    dtype = next((value for value in (*args, *kwargs.values()) if isinstance(value, torch.dtype)), x.dtype)
    if func.__name__ in _CASTS.split():
        dtype = func(torch.empty(0, device="meta")).dtype
    elif func is Tensor.to and args and isinstance(args[0], type):
        raise Unsupported
    flags = [value for value in args if type(value) is bool]
    options = {"copy": kwargs.get("copy", flags[1:] == [True]), "memory_format": kwargs.get("memory_format")}
    layout = x.layout if dtype == x.dtype else x.layout.gradient

    def view(whole: Tensor) -> Tensor:
        same = dtype == x.dtype and not options["copy"]
        return whole.to(**options) if same else torch.empty_like(whole, memory_format=options["memory_format"])

    return Solution({x: layout}, results=[layout], view=view)


@fact("type")
def type_(func: Any, x: DTensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if dtype is None:
        return x._local.type()
    return x.to(func(torch.empty(0, device=x.device), dtype, *args, **kwargs))


@handler("t_ transpose_ swapaxes_ swapdims_ squeeze_ unsqueeze_")
def reshape_in_place(func: Any, x: DTensor, *args: Any, **kwargs: Any) -> DTensor:
    if x.requires_grad and x.is_leaf:
        raise RuntimeError(
            f"{func.__name__} cannot change the shape of the leaf {x!r}. Use the form with no underscore."
        )
    view = planned(OPS[getattr(Tensor, func.__name__[:-1])], (twin(x), *args), kwargs)
    rebind(x, view._local, view.sharding)
    x._strides, x._owner = view._strides, view._owner
    return x


@fact("set_ as_strided_")
def refuse(func: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 2 and args[0] is args[1]:  # `register_parametrization` sets a parameter to itself.
        return args[0]
    raise RuntimeError(
        f"{func.__name__} addresses a tensor's storage, and a DTensor has one on each rank. "
        "Use copy_(), assign to .data, or work on x.to_local()."
    )


@handler("as_strided torch.as_strided_copy as_strided_scatter resize_ resize_as_")
def by_address(func: Any, *args: Any, **kwargs: Any) -> Any:
    """These read a tensor's storage. A gathered copy can stand for it only in the same order, and with no gaps."""
    x, *rest = args or [kwargs.pop("input")]
    reorders = type(x) is DTensor and func.__name__ in ("as_strided", "as_strided_copy") and not x.is_contiguous()
    dense = x.permute(sorted(range(x.ndim), key=lambda dim: -x.stride(dim))) if reorders else x
    offset = kwargs.get("storage_offset", dict(enumerate(rest)).get(2 + ("scatter" in func.__name__)))
    if type(x) is DTensor and (not dense.is_contiguous() or (offset is not None and x._strides is not None)):
        raise RuntimeError(
            f"{func.__name__} addresses the storage under the view {x!r}, of which each rank has another part. "
            "Call it on the view's base, or on x.clone(memory_format=torch.contiguous_format)."
        )
    return planned(OPS[func], (dense, *rest), kwargs)


@fact([Tensor.data.__set__])  # type: ignore[attr-defined]
def set_data(func: Any, x: DTensor, value: Tensor) -> None:
    """`x.data = value`. The shard stays the same leaf, with its gradient and hooks."""
    value, layout = value.detach(), x.sharding
    if is_managed(x):
        if x._owner.intercept(func, (x, value), {}) is NotImplemented:  # type: ignore[union-attr]
            _overwrite(x, value)
        return
    if x._provenance is not None:
        record_assignment(x._provenance, value)
    if type(value) is DTensor:
        layout = value.sharding.gradient
        local = shard_as(value if value._owner is None else value.clone(), layout, "data")
    else:
        layout = layout if value.shape == x.shape else Layout.whole(x.mesh, value.shape)
        local = shard_as(value, layout, "data")
        local = local if layout.is_replicated else local.clone(memory_format=torch.contiguous_format)
    grad = x.grad if layout is not x.sharding and x.is_leaf else None
    x._local.data = local
    rebind(x, x._local, layout)
    x._owner = None
    if grad is not None:
        x.grad = grad.to(x.dtype) if grad.shape == x.shape else None


def _overwrite(x: DTensor, value: Tensor) -> None:
    """An owned tensor cannot leave its memory. The values come to it, and its old aliases leave with the old ones."""
    if (value.shape, value.dtype, value.device) != (x.shape, x.dtype, x.device):
        raise RuntimeError(
            f"Cannot assign {value.dtype}{list(value.shape)} on {value.device} to .data of {x!r}, which belongs to a "
            "sharded model. Convert, move or resize the model before sharding it, or after sm.unshard."
        )
    if type(value) is DTensor and is_alias(value._local, x._local):
        if value.sharding is x.sharding and value.stride() == x.stride():
            return
        value = value.clone()
    for other in list((x._aliases or {}).values()):
        if other is not x and other._owner is x._owner:
            rebind(other, other._local.clone(), other.sharding)
            other._owner = None
    with torch.no_grad():
        x.copy_(value)
