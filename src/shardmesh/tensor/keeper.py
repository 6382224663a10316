"""The hook by which the owner of a DTensor's memory hears of every use of it."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor


class Keeper(Protocol):
    """Guards the DTensors whose `_keeper` it is. Every result that aliases one of them inherits it."""

    def intercept(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs before any call that uses a kept tensor's values. Returns its result, or NotImplemented to go on.

        `func` also accepts plain tensors in place of the kept ones.
        """

    def writing(self) -> AbstractContextManager[Any]:
        """Encloses a call that writes kept tensors: once for the call, and on every rank, empty shards too."""

    def settle(self) -> None:
        """Runs before `.grad` of a kept tensor is read or set."""

    def allocate(self, device: torch.device) -> None:
        """Gives memory to kept tensors that are on the meta device."""


def tensors_in(args: Iterable[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The tensors among a call's arguments, including those in lists and tuples."""
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, (list, tuple)):
            found += tensors_in(value, {})
        elif isinstance(value, Tensor):
            found.append(value)
    return found


def map_tensors(fn: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `fn` applied to each tensor in it, through lists, tuples and dicts."""
    if isinstance(value, Tensor):
        return fn(value)
    if type(value) is dict:
        return {name: map_tensors(fn, item) for name, item in value.items()}
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return getattr(value, "_make", type(value))([map_tensors(fn, item) for item in value])
    return value
