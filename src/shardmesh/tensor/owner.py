"""The hook by which the owner of a DTensor's memory hears of every use of it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch


class MemoryOwner(Protocol):
    """Guards the DTensors whose `_owner` it is. Every result that aliases one of them inherits it."""

    def intercept(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs before any call that uses an owned tensor's values. Returns its result, or NotImplemented to go on.

        `func` also accepts plain tensors in place of the kept ones.
        """

    def writing(self) -> AbstractContextManager[Any]:
        """Encloses a call that writes owned tensors: once for the call, and on every rank, empty shards too."""

    def hand_out(self, x: Any) -> None:
        """Runs before the user is given the shard of the owned tensor `x`, through which any write goes unseen."""

    def settle(self) -> None:
        """Runs before `.grad` of an owned tensor is read or set."""

    def allocate(self, device: torch.device) -> None:
        """Gives memory to owned tensors that are on the meta device."""
