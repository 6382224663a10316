"""What stands in for modules' methods while they are sharded. A unit's `forward` is lent whole weights for the call."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from shardmesh._forward import StandIn
from shardmesh._torch.autograd import in_transform, own_parameters
from shardmesh._torch.tensor import hide_from_compiler
from shardmesh.parallel.entry import Entry, EntryPoint, Scope
from shardmesh.parallel.fsdp.buckets import Bucket
from shardmesh.parallel.fsdp.copies import Memo, refuse
from shardmesh.parallel.fsdp.gathered import written_in_forward
from shardmesh.parallel.fsdp.recompute import recomputed
from shardmesh.parallel.fsdp.schedule import Schedule
from shardmesh.parallel.fsdp.stationary import StationaryBucket
from shardmesh.parallel.fsdp.units import Unit
from shardmesh.parallel.fsdp.weights import Weight
from shardmesh.parallel.stationary import Stationary


class Liftable(StandIn):
    """A stand-in that steps aside while the model is copied. FSDP shards the copy anew."""

    _lifted = False
    _removed = False

    def remove(self) -> None:
        super().remove()
        self._removed = True

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """Gives the method back for a while."""
        before = vars(self.module).get(self._method)
        StandIn.remove(self)
        self._lifted = True
        try:
            yield
        finally:
            self._lifted = False
            if before is self:
                vars(self.module)[self._method] = self

    def __deepcopy__(self, memo: Memo) -> Any:
        """Whoever has wrapped this in turn gets the copy's own method."""
        return copy.deepcopy(self.own, memo) if self._lifted or self._removed else refuse()

    def __reduce__(self) -> NoReturn:
        refuse()


class Replaced(Liftable):
    """Calls `replacement` in place of a method."""

    def __init__(self, module: nn.Module, method: str, replacement: Callable[..., Any]) -> None:
        super().__init__(module, method)
        self._replacement = replacement

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self.own if self._removed else self._replacement)(*args, **kwargs)


class PassPoint(Liftable, EntryPoint):
    """Makes one pass of a call from outside, to any part of the model."""


class UnitForward(PassPoint):
    """Lends a unit its whole weights for the length of its `forward`."""

    def __init__(
        self, unit: Unit, entry: Entry, schedule: Schedule, weight_of: Mapping[int, Weight], recompute: bool
    ) -> None:
        """`weight_of` finds a sharded parameter's weight by its `id`."""
        super().__init__(unit.module, "forward", entry)
        self._schedule = schedule
        self._recompute = recompute
        # Recurrent layers keep, and on a GPU rewrite, the tensors that they are given. They go through their owner.
        self._sites: dict[Bucket, list[tuple[dict[str, Any], str, Weight]]] = {}
        for site in unit.sites:
            if (weight := weight_of.get(id(site.parameter))) is None:
                continue
            sites = self._sites.setdefault(schedule.bucket_of(weight), [])
            if not isinstance(site.module, nn.RNNBase):
                sites.append((own_parameters(site.module), site.attribute, weight))

    def remove(self) -> None:
        super().remove()
        self._sites = {}
        del self._schedule

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._recompute and torch.is_grad_enabled() and not in_transform():  # vmap cannot recompute
            return recomputed(self.module, self._run, args, kwargs)
        return self._run(*args, **kwargs)

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._lend():
            return self.own(*args, **kwargs)

    @hide_from_compiler
    def _lend(self) -> Scope:
        stack = Scope()
        with contextlib.ExitStack() as on_error:
            on_error.push(stack)
            stack.enter_context(self._schedule.using(self._sites.keys()))
            stack.enter_context(self._lent())
            on_error.pop_all()
        return stack

    @contextlib.contextmanager
    def _lent(self) -> Iterator[None]:
        lent = []
        try:
            for sites in self._sites.values():
                sites = [site for site in sites if site[0].get(site[1]) is site[2].parameter]
                wholes = self._schedule.wholes([weight for _, _, weight in sites]) if sites else ()
                for (table, attribute, weight), whole in zip(sites, wholes):
                    table[attribute] = whole
                    lent.append((table, attribute, weight, whole))
            yield
            for table, attribute, weight, whole in lent:
                if table.get(attribute) is not whole:
                    raise written_in_forward(weight.plan.name, "replaces it")
                weight.take_back(whole)
        finally:
            for table, attribute, weight, _ in lent:
                table[attribute] = weight.parameter


class StationaryForward(UnitForward):
    """Leaves a stationary module's calls to its service, whose `Host` it is. The rest are lent whole weights."""

    def __init__(
        self,
        unit: Unit,
        entry: Entry,
        schedule: Schedule,
        weight_of: Mapping[int, Weight],
        recompute: bool,
        plan: Stationary,
    ) -> None:
        super().__init__(unit, entry, schedule, weight_of, recompute)
        (bucket,) = self._sites
        assert isinstance(bucket, StationaryBucket)
        self._bucket = bucket
        self.parameters: Mapping[str, Tensor] = {name: weight.parameter for weight, name in bucket.name_of.items()}
        bucket.service = plan.service(unit.module, bucket.axis, self)

    def forward(self, job: object) -> list[Tensor]:
        return self._schedule.compute(self._bucket, job)

    def backward(self, job: object, accumulators: Mapping[str, Node]) -> list[Tensor]:
        nodes = {weight: accumulators[name] for weight, name in self._bucket.name_of.items() if name in accumulators}
        return self._schedule.differentiate(self._bucket, job, nodes)

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self._served(args, kwargs)
        return super()._run(*args, **kwargs) if result is None else result

    @hide_from_compiler
    def _served(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """Other ranks know nothing of a tensor that has been put in a parameter's place here."""
        if all(table.get(attribute) is weight.parameter for table, attribute, weight in self._sites[self._bucket]):
            return self._bucket.service.call(args, kwargs)
        return None
