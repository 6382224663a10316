"""Custom `autograd.Function`s, which skip `__torch_function__`. They take the fallback: their operands are gathered."""

from typing import Any

import torch
from torch import Tensor

from shardmesh._torch.tensor import apply_directly, on_wrapper
from shardmesh.tensor.dispatch import planned
from shardmesh.tensor.dtensor import DTensor, as_gradient, wrap
from shardmesh.tensor.registry import new_op
from shardmesh.tensor.snapshot import is_managed


class Unwrap(torch.autograd.Function):
    """Carries the history that a Function gave to a wrapper over to its shard."""

    @staticmethod
    def forward(ctx: Any, x: DTensor) -> Tensor:
        ctx.layout = x.sharding
        return x._local.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return as_gradient(grad, ctx.layout)


def needs_gathering(x: DTensor) -> bool:
    """An owner passes its tensors to a Function of its own, and feeds their gradients to the shards itself."""
    return not is_managed(x)


def gathering(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return planned(new_op(function.apply), args, kwargs)


def with_history(y: Any) -> Any:
    """For a Function that reached DTensors in some other way, as reentrant checkpointing reaches a module's weights."""
    if type(y) is not DTensor or on_wrapper(Tensor.grad_fn.__get__, y) is None:  # type: ignore[union-attr]
        return y
    return wrap(apply_directly(Unwrap)(y), y.sharding)
