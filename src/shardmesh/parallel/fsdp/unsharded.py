"""The parameters that FSDP leaves as they are, because they cannot be cut: see `why_whole`."""

import weakref
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from shardmesh._torch.autograd import accumulates_everywhere, count_gradient_hooks, is_captured
from shardmesh._torch.tensor import inner_tensors
from shardmesh.comm import Group
from shardmesh.comm.agreement import extremes
from shardmesh.errors import RankMismatchError
from shardmesh.parallel.equal import adopt_first, names_that_differ

_LABEL = "FSDP parameters that stay whole"


class Unsharded:
    """Every rank keeps these whole, and updates its own copy with the mean gradient."""

    def __init__(self, parameters: Mapping[str, Tensor], group: Group) -> None:
        self.parameters = parameters
        self._group = group
        self._hooks: dict[str, RemovableHandle] = {}

    def watch(self, join: Callable[[], object]) -> None:
        """Has each trained one call `join`, a bound method, when backward reaches it. Some may be newly unfrozen."""
        for name, parameter in self.parameters.items() if self._group.size > 1 else ():
            if parameter.requires_grad and name not in self._hooks:
                # A hook that held these would keep the model from ever being freed.
                hook = partial(_reached, name, weakref.ref(parameter), weakref.WeakMethod(join))
                self._hooks[name] = parameter.register_hook(hook)

    def unwatch(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def equalise(self) -> None:
        """Gives them the first rank's values."""
        present = {name: x for name, x in self.parameters.items() if not x.is_meta}
        for name in names_that_differ(self._group, _LABEL, present) if present else ():
            if not inner_tensors(present[name]):
                raise RankMismatchError(
                    f"The parameter {name!r} differs between ranks, and is of a kind that FSDP can neither shard nor "
                    "copy. Load the same weights on every rank, or seed the ranks alike before building the model.",
                    expected="the same values",
                    actual="different values",
                )
            adopt_first(self._group, name, present[name])

    @torch.no_grad()
    def average_gradients(self) -> None:
        """Ends a backward pass. What earlier passes left in `.grad` is equal on all ranks, so averaging keeps it."""
        trained = [x for x in self.parameters.values() if x.requires_grad]
        if not trained or self._group.size == 1:
            return
        _, used = extremes(self._group, _LABEL, [x.grad is not None for x in trained])
        for parameter in (x for x, flag in zip(trained, used) if flag):
            if (gradient := parameter.grad) is None:
                gradient = torch.zeros(parameter.shape, dtype=parameter.dtype, device=parameter.device)
            if gradient.layout is torch.strided and parameter.layout is torch.strided:
                self._group.all_reduce_(inner_tensors(gradient) or [gradient], "avg", label=_LABEL)
            else:
                mean = self._group.all_reduce([gradient.to_dense()], "avg", label=_LABEL)[0]
                gradient = mean if parameter.layout is torch.strided else mean.to_sparse(layout=parameter.layout)
            parameter.grad = gradient


def _reached(name: str, parameter: weakref.ref, weak_join: weakref.WeakMethod, _: Tensor) -> None:
    """Refuses whatever would take this rank's own gradient for the mean."""
    if (join := weak_join()) is None:
        return
    reason = f"FSDP cannot shard {name!r}, and averages its gradient only at the end of a plain backward()"
    if is_captured() or not accumulates_everywhere():
        raise RuntimeError(
            f"{reason}, so autograd.grad and backward(inputs=...) would give this rank's alone. "
            "Call loss.backward(), and read the parameter's .grad."
        )
    join()  # First, so that the ranks which did not use the parameter hear of the error below.
    if (leaf := parameter()) is not None and count_gradient_hooks(leaf) > 1:
        raise RuntimeError(
            f"{reason}, so its gradient hook would see this rank's alone. "
            "Remove the hook, and read or change the parameter's .grad after backward."
        )
