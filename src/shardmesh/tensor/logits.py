"""Logits that are not computed until something other than a cross-entropy needs them.

Note [Deferred logits]
A large head returns a tensor with no memory, which holds a copy of the head's input and weight. What usually stands
between a head and its loss is deferred too: casts, scaling, soft caps, and slices and reshapes of the tokens. A
cross-entropy then takes a tile at a time. Any other use computes every live tensor that came from the head's call,
just as one process had, and each turns into its value in place. So views alias, and later writes are seen.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardmesh._nested import map_tensors, tensors_in
from shardmesh._torch import tensor as private
from shardmesh._torch.dispatch import without_modes
from shardmesh._torch.linear import linear
from shardmesh.tensor.dtensor import DTensor, wrap
from shardmesh.tensor.history import History, this_thread
from shardmesh.tensor.registry import OPS, functions
from shardmesh.tensor.tiled_loss import TokenLoss, tiled_cross_entropy

_FACTS = frozenset(
    functions(
        "shape size dim ndim numel dtype device layout requires_grad is_cpu is_cuda is_meta is_nested is_sparse "
        "is_quantized is_floating_point is_complex element_size stride is_contiguous __len__"
    )
)
_ELEMENTWISE = frozenset(
    functions("to Tensor.float Tensor.double contiguous tanh mul __mul__ __rmul__ div __truediv__")
)
_RESHAPES = frozenset(functions("view reshape flatten squeeze unsqueeze"))
_TRANSPOSES = frozenset(functions("transpose permute movedim"))


@dataclasses.dataclass(eq=False)
class _Product:
    """One call of a head. `members` are the deferred tensors that came from it, in the order of their making."""

    weight: Tensor
    bias: Tensor | None
    history: History | None
    members: list[weakref.ref[DeferredLogits]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class _Recipe:
    """Two ways to one tensor.

    Attributes:
        compute: Gives its value as one process would, once the earlier members have theirs.
        hidden: The head's input, with its tokens arranged as this tensor's.
        steps: What is done to each element of the product.
        classes: The dimension of the vocabulary.
    """

    product: _Product
    compute: Callable[[], Tensor]
    hidden: Tensor
    steps: tuple[Callable[[Tensor], Tensor], ...] = ()
    classes: int = -1


class DeferredLogits(Tensor):
    """See Note [Deferred logits]. Make one with `deferred_linear`."""

    _recipe: _Recipe
    _meta: Tensor
    _modes: tuple[bool, bool]  # whether inference mode and gradients were on

    @classmethod
    @private.hide_from_compiler
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FACTS:
            return private.on_wrapper(func, *args, **kwargs)
        if args and type(args[0]) is DeferredLogits:
            if func is F.cross_entropy:
                result = _cross_entropy(*args, **kwargs)
            else:
                result = None if tensors_in(args[1:], kwargs) else _deferred_call(func, args[0], args[1:], kwargs)
            if result is not None:
                return result
        map_tensors(computed, (args, kwargs))
        name = getattr(func, "__name__", "")
        if args and type(args[0]) is DTensor:  # which has methods and properties of its own
            if name == "__get__":
                return getattr(args[0], func.__self__.__name__)
            func = getattr(DTensor, name) if getattr(Tensor, name, None) is func else func
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(
            f"{func} got logits that have not been computed yet, from code that skips __torch_function__, such as a "
            "C++ extension. Pass it logits.clone()."
        )

    def __getattr__(self, name: str) -> Any:
        """Those of a DTensor, if this will be one."""
        if name.startswith("_") or not (hasattr(DTensor, name) or name == "sharding"):
            return object.__getattribute__(self, name)
        return getattr(computed(self), name)


def deferred_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, history: History | None
) -> Tensor:
    """`F.linear` in `dtype`. `history` is the model's, if it has ranks that must be given the same labels."""
    # The logits may be read after the weights have changed.
    x, weight, bias = map_tensors(lambda operand: operand.to(dtype, copy=True), (x, weight, bias))
    func = F.linear if DTensor in (type(x), type(weight)) else linear
    with without_modes():
        meta = torch.empty(*x.shape[:-1], len(weight), dtype=dtype, device="meta")
    requires_grad = any(operand.requires_grad for operand in tensors_in([x, weight, bias]))
    return _member(_Recipe(_Product(weight, bias, history), lambda: func(x, weight, bias), x), meta, requires_grad)


@private.hide_from_compiler
def computed(x: Tensor) -> Tensor:
    """`x`, which if it was deferred has now become its value."""
    if type(x) is DeferredLogits:
        product, device = x._recipe.product, x.device
        members = [member for reference in product.members if (member := reference()) is not None]
        while members:  # Each is let go once the next has been made of it.
            member = members.pop(0)
            is_inference, has_gradients = member._modes
            with (
                torch.inference_mode(is_inference),
                torch.set_grad_enabled(has_gradients),
                torch.autocast(device.type, enabled=False),
            ):
                _become(member, _as_output(member._recipe.compute(), product))
    return x


def _become(member: DeferredLogits, value: Tensor) -> None:
    del member._recipe, member._meta, member._modes
    vars(member).update(vars(value))
    # A call on a DTensor may have returned an earlier member itself.
    private.swap(member, wrap(value._local, value.sharding) if type(value) is DTensor else value)


def _as_output(x: Tensor, product: _Product) -> Tensor:
    """Outside the model's call, what is done with a sharded result is compared between the ranks."""
    if type(x) is DTensor and product.history is not None and this_thread.listener is None:
        x._provenance = product.history.of_outputs
    return x


def _member(recipe: _Recipe, meta: Tensor, requires_grad: bool) -> DeferredLogits:
    x = private.without_memory(DeferredLogits, meta, recipe.hidden.device, requires_grad and torch.is_grad_enabled())
    x._recipe, x._meta, x._modes = recipe, meta, (torch.is_inference_mode_enabled(), torch.is_grad_enabled())
    recipe.product.members.append(weakref.ref(x))
    return x


def _deferred_call(func: Any, x: DeferredLogits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """The deferred result of a call whose only tensor is `x`, if it can have one."""
    recipe, is_index = x._recipe, func is Tensor.__getitem__
    if func is Tensor.to and not kwargs and args == (x.device,):
        return x
    if func is Tensor.to and not all(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
        return None
    if not (func in _ELEMENTWISE or func in _RESHAPES or func in _TRANSPOSES or (is_index and _picks_tokens(x, *args))):
        return None

    def call(tensor: Tensor) -> Tensor:
        return func(tensor, *args, **kwargs)

    with without_modes():
        meta = call(x._meta)
    if meta is x._meta:
        return x
    if func in _ELEMENTWISE and meta.is_floating_point() and "memory_format" not in kwargs:
        recipe = dataclasses.replace(recipe, steps=(*recipe.steps, call))
    elif recipe.classes != -1 or meta.ndim < 2 or meta.dtype != x.dtype or func in _ELEMENTWISE:
        return None
    elif is_index:
        recipe = dataclasses.replace(recipe, hidden=call(recipe.hidden))
    elif func in _RESHAPES and meta.shape[-1] == x.shape[-1]:
        recipe = dataclasses.replace(recipe, hidden=recipe.hidden.reshape(*meta.shape[:-1], recipe.hidden.shape[-1]))
    elif func in _TRANSPOSES and x.ndim == 3 and call(torch.empty(2, 3, 4, device="meta")).shape == (2, 4, 3):
        recipe = dataclasses.replace(recipe, classes=1)
    else:
        return None
    return _member(dataclasses.replace(recipe, compute=lambda: call(x)), meta, x.requires_grad)


def _picks_tokens(x: Tensor, index: Any) -> bool:
    """Whether this index is made of slices and numbers, and leaves the last dimension as it is."""
    items = index if type(index) is tuple else (index,)
    if not items or not all(item is ... or type(item) in (int, slice) for item in items):
        return False
    return (
        (items[-1] is ... and len(items) <= x.ndim)
        or items[-1] == slice(None)
        or (... not in items and len(items) < x.ndim)
    )


def _cross_entropy(
    x: DeferredLogits,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """None for the rarer forms, which get whole logits."""
    recipe, product = x._recipe, x._recipe.product
    is_usual = weight is None and size_average is None and reduce is None and reduction in ("none", "sum", "mean")
    fits = recipe.classes % x.ndim == 1 and target.shape == recipe.hidden.shape[:-1] and target.dtype is torch.int64
    if not (is_usual and fits and target.device == x.device):
        return None
    labels = target.full_tensor() if type(target) is DTensor else target
    if product.history is not None:
        product.history.note_call(OPS[F.cross_entropy], (labels, ignore_index, label_smoothing), {})
        if this_thread.listener is None:
            product.history.compare_inputs("a cross-entropy of the model's logits")
    widens = torch.is_autocast_enabled(x.device.type) and x.element_size() == 2
    loss = TokenLoss((*recipe.steps, Tensor.float) if widens else recipe.steps, ignore_index, label_smoothing)
    with torch.set_grad_enabled(torch.is_grad_enabled() and x.requires_grad):
        losses = tiled_cross_entropy(recipe.hidden, product.weight, product.bias, labels, loss, reduction != "none")
    if reduction == "mean":
        losses = losses / (labels != ignore_index).sum()
    return _as_output(losses.to(torch.float32 if widens else x.dtype), product)
