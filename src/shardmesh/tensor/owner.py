"""The hooks by which the owner of a tensor's memory hears of every use of it, and takes over its gradient's sum."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor

from shardmesh.comm import Group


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


class AveragedLater(Tensor):
    """A plain tensor, such as a gathered weight, whose gradient someone else averages over ranks that hold copies.

    Where those ranks do different work with it, DTensor need not sum its gradient over them too.
    """

    @property
    def averaged_over(self) -> Group | None:
        """The ranks of one mesh axis, if there are such."""
        raise NotImplementedError

    def with_summed_gradient(self) -> Tensor:
        """An alias whose gradients, once averaged, come to their sum."""
        raise NotImplementedError
