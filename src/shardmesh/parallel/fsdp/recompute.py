"""Activation checkpointing for units that have side effects, such as filling a KV cache or updating BatchNorm."""

import copy
import io
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardmesh._torch.autograd import own_buffers

_UNCOPIED = (types.ModuleType, io.IOBase, BaseException)


def recomputed(module: nn.Module, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """Calls `forward`, and again in backward on copies of its arguments and buffers as they were the first time."""
    tensors: list[Tensor] = []
    before = _snapshot((args, kwargs), {}, tensors)
    tables = [own_buffers(child) for child in module.modules()]
    buffers = [(table, name, value.clone()) for table in tables for name, value in table.items() if value is not None]
    first = [(args, kwargs)]

    def run(*_: Tensor) -> Any:
        if first:
            args, kwargs = first.pop()
            return forward(*args, **kwargs)
        args, kwargs = _snapshot(before, {}, [])
        current = [table[name] for table, name, _ in buffers]
        try:
            for table, name, value in buffers:
                table[name] = value.clone()
            return forward(*args, **kwargs)
        finally:
            for (table, name, _), value in zip(buffers, current):
                table[name] = value

    # The tensors tell `checkpoint` which devices' random states to replay, and let it notice later writes to them.
    return checkpoint(run, *tensors, use_reentrant=False)


def _snapshot(value: Any, seen: dict[int, Any], tensors: list[Tensor]) -> Any:
    """Copies containers and plain objects, shares everything else, and lists the tensors that it meets."""
    if id(value) in seen:
        return seen[id(value)]
    if isinstance(value, Tensor):
        tensors.append(value)
    elif type(value) is tuple:
        return tuple(_snapshot(item, seen, tensors) for item in value)
    elif type(value) is list:
        items: list[Any] = []
        seen[id(value)] = items
        items.extend(_snapshot(item, seen, tensors) for item in value)
        return items
    elif type(value) is dict:
        table: dict[Any, Any] = {}
        seen[id(value)] = table
        table.update((key, _snapshot(item, seen, tensors)) for key, item in value.items())
        return table
    elif hasattr(value, "__dict__") and not callable(value) and not isinstance(value, _UNCOPIED):
        seen[id(value)] = twin = copy.copy(value)
        if twin is not value:
            vars(twin).update(_snapshot(vars(value), seen, tensors))
        return twin
    return value
