"""Custom `autograd.Function`s, which skip `__torch_function__`. They take the fallback: their operands are gathered."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardmesh._torch.tensor import apply_directly, on_wrapper
from shardmesh.tensor.dispatch import planned
from shardmesh.tensor.dtensor import DTensor, as_gradient, wrap
from shardmesh.tensor.registry import new_op
from shardmesh.tensor.snapshot import is_managed


class _Unwrap(torch.autograd.Function):
    """Carries the history that a Function gave to a wrapper over to its shard."""

    @staticmethod
    def forward(ctx: Any, x: DTensor) -> Tensor:
        ctx.layout = x.sharding
        return x._local.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return as_gradient(grad, ctx.layout)


def bridged(apply: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs in place of every Function's `apply`."""
    for x in args:
        # A keeper passes its tensors to a Function of its own, and feeds their gradients to the shards itself.
        if type(x) is DTensor and not is_managed(x):
            return planned(new_op(apply.__self__.apply), args, kwargs)  # type: ignore[attr-defined]
    result = apply(*args, **kwargs)
    # It may have reached DTensors in some other way, as reentrant checkpointing reaches a module's weights.
    if type(result) is DTensor:
        return _with_history(result)
    if type(result) is tuple and DTensor in map(type, result):
        return tuple(_with_history(y) if type(y) is DTensor else y for y in result)
    return result


def _with_history(y: DTensor) -> DTensor:
    if on_wrapper(Tensor.grad_fn.__get__, y) is None:  # type: ignore[union-attr]
        return y
    return wrap(apply_directly(_Unwrap)(y), y.sharding)
