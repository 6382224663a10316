"""What stands in for modules' methods while they are sharded. A unit's `forward` is lent whole weights for the call."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from shardmesh._forward import StandIn
from shardmesh._torch.autograd import CALL, in_transform, own_parameters
from shardmesh._torch.tensor import hide_from_compiler
from shardmesh.fsdp.gathered import written_in_forward
from shardmesh.fsdp.passes import Passes
from shardmesh.fsdp.recompute import recomputed
from shardmesh.fsdp.units import Unit


class Sharded(StandIn):
    """After `remove`, it only passes calls on."""

    def __init__(self, module: nn.Module, method: str, passes: Passes) -> None:
        super().__init__(module, method)
        self._passes: Passes | None = passes

    def remove(self) -> None:
        super().remove()
        self._passes = None

    def __reduce__(self) -> NoReturn:
        raise TypeError("A model that FSDP has sharded cannot be copied or pickled. Copy it first, or use sm.save.")


class Unflattened(Sharded):
    """On a GPU, a recurrent layer's `flatten_parameters` would move its weights into one buffer of cuDNN's."""

    def __init__(self, module: nn.RNNBase, passes: Passes) -> None:
        super().__init__(module, "flatten_parameters", passes)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.own(*args, **kwargs) if self._passes is None else None


class Entry(Sharded):
    """Makes one pass of a call from outside to any part of the model, together with that part's hooks."""

    def __init__(self, module: nn.Module, passes: Passes, whole_model: bool) -> None:
        super().__init__(module, CALL, passes)
        self._whole_model = whole_model

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        passes = self._passes
        if passes is None or (not self._whole_model and passes.schedule.is_computing):
            return self.own(*args, **kwargs)
        with passes.enter(self.module, self._whole_model, self.module.training):
            args, kwargs = passes.cast((args, kwargs))
            return passes.tied(self.own(*args, **kwargs), self.module)


class UnitForward(Sharded):
    """Lends a unit its whole weights for the length of its `forward`."""

    def __init__(self, unit: Unit, passes: Passes, whole_model: bool, recompute: bool) -> None:
        super().__init__(unit.module, "forward", passes)
        self._whole_model = whole_model
        self._recompute = recompute
        # Recurrent layers keep, and on a GPU rewrite, the tensors that they are given. They go through the guard.
        sites = [site for site in unit.sites if not isinstance(site.module, nn.RNNBase)]
        weight_of = passes.guard.weight_of
        self._sites = [(own_parameters(site.module), site.attribute, weight_of[id(site.parameter)]) for site in sites]
        self._buckets = {passes.schedule.bucket_of[weight_of[id(site.parameter)]] for site in unit.sites}

    def remove(self) -> None:
        super().remove()
        self._sites, self._buckets = [], set()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        passes = self._passes
        if passes is None:
            return self.own(*args, **kwargs)
        with passes.enter(self.module, self._whole_model, self.module.training):
            args, kwargs = passes.cast((args, kwargs))
            if self._recompute and torch.is_grad_enabled() and not in_transform():  # vmap cannot recompute
                return passes.tied(recomputed(self.module, self._run, args, kwargs), self.module)
            return passes.tied(self._run(*args, **kwargs), self.module)

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._lend():
            return self.own(*args, **kwargs)

    @hide_from_compiler
    def _lend(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        stack.enter_context(self._lent())
        return stack

    @contextlib.contextmanager
    def _lent(self) -> Iterator[None]:
        assert self._passes is not None
        schedule = self._passes.schedule
        lent = []
        schedule.residency.in_use.update(self._buckets)
        try:
            for table, attribute, weight in self._sites:
                if table.get(attribute) is weight.parameter:
                    table[attribute] = stand_in = weight.for_module(schedule.whole(weight))
                    lent.append((table, attribute, weight, stand_in))
            yield
            for table, attribute, weight, stand_in in lent:
                if table.get(attribute) is not stand_in:
                    raise written_in_forward(weight.plan.name)
        finally:
            schedule.residency.in_use.subtract(self._buckets)
            for table, attribute, weight, _ in lent:
                table[attribute] = weight.parameter
