"""Stands in for the `forward` of a unit or of the model, and lends it whole weights for the length of the call."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from shardmesh._torch.autograd import in_transform, own_parameters, uncompiled
from shardmesh.fsdp.config import FSDPConfig
from shardmesh.fsdp.gathered import written_in_forward
from shardmesh.fsdp.guard import Guard
from shardmesh.fsdp.nested import map_tensors
from shardmesh.fsdp.recompute import recomputed
from shardmesh.fsdp.schedule import Schedule
from shardmesh.fsdp.units import Unit
from shardmesh.tensor.generators import forked


class Passes:
    """Opens a forward pass around the outermost call."""

    def __init__(self, schedule: Schedule, guard: Guard, coordinate: int | None) -> None:
        self.schedule = schedule
        self.guard = guard
        self._coordinate = coordinate
        self._depth = 0

    @uncompiled
    def enter(self, module: nn.Module, whole_model: bool, training: bool) -> contextlib.ExitStack:
        with contextlib.ExitStack() as stack:
            if not self.schedule.is_computing:
                self._check(module)
                stack.enter_context(self.schedule.forward(training))
            # Recomputing the whole model must fork as the first run did, and recomputing a part of it must not.
            if whole_model and training and not self._depth and self._coordinate is not None:
                stack.enter_context(forked(self._coordinate, self.schedule.rounds.device))
            self._depth += 1
            stack.callback(self._leave)
            return stack.pop_all()

    def _leave(self) -> None:
        self._depth -= 1

    def _check(self, module: nn.Module) -> None:
        if self.schedule.rounds.device.type == "meta":
            raise RuntimeError(
                "This model was built without parameter memory, and still has none. "
                "Call sm.materialize(model) or sm.load(path, model) before using it."
            )
        for name, parameter in module.named_parameters() if torch.is_grad_enabled() else ():
            if id(parameter) not in self.guard.weight_of and parameter.requires_grad:
                raise RuntimeError(
                    f"The parameter {name!r} was added or replaced after FSDP sharded the model, so its gradient would "
                    "not be averaged. Add it before sharding, or call close(), add it, and shard again."
                )


class UnitForward:
    """Replaces `module.forward`. Unlike a hook, it sees direct calls of `forward`, and cleans up after Ctrl-C."""

    def __init__(self, unit: Unit, passes: Passes, config: FSDPConfig, whole_model: bool, recompute: bool) -> None:
        self._module = unit.module
        self._previous = vars(unit.module).get("forward")
        self._forward: Callable[..., Any] = unit.module.forward
        functools.update_wrapper(self, self._forward, updated=())  # transformers reads the signature
        self._passes: Passes | None = passes
        self._whole_model = whole_model
        self._recompute = recompute
        self._dtype = config.compute_dtype
        # Recurrent layers keep, and on a GPU rewrite, the tensors that they are given. They go through the guard.
        sites = [site for site in unit.sites if not isinstance(site.module, nn.RNNBase)]
        weight_of = passes.guard.weight_of
        self._sites = [(own_parameters(site.module), site.attribute, weight_of[id(site.parameter)]) for site in sites]
        self._buckets = {passes.schedule.bucket_of[weight_of[id(site.parameter)]] for site in unit.sites}
        vars(unit.module)["forward"] = self

    def remove(self) -> None:
        if vars(self._module).get("forward") is self:
            del vars(self._module)["forward"]
            if self._previous is not None:
                vars(self._module)["forward"] = self._previous
        self._passes, self._sites, self._buckets = None, [], set()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A model that FSDP has sharded cannot be copied or pickled. Copy it first, or use sm.save.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._passes is None:  # someone wrapped this in turn, and still calls it after close()
            return self._forward(*args, **kwargs)
        with self._passes.enter(self._module, self._whole_model, self._module.training):
            if self._dtype is not None:
                args, kwargs = map_tensors(self._cast, (args, kwargs))
            if self._recompute and torch.is_grad_enabled() and not in_transform():  # vmap cannot recompute
                return recomputed(self._module, self._run, args, kwargs)
            return self._run(*args, **kwargs)

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._lend():
            return self._forward(*args, **kwargs)

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._dtype) if tensor.is_floating_point() else tensor

    @uncompiled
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
