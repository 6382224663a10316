"""Puts the parts together: everything that FSDP adds to a model, and `close` takes away."""

import contextlib
import copy
import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from shardmesh._torch.autograd import APPLY, CALL, BatchNorm, divert_gradients, own_buffers
from shardmesh.comm.agreement import extremes
from shardmesh.layout import DeviceMesh
from shardmesh.parallel.check import entry_for
from shardmesh.parallel.entry import Step, generating_modules
from shardmesh.parallel.equal import adopt_first, names_that_differ
from shardmesh.parallel.fsdp.buckets import Bucket
from shardmesh.parallel.fsdp.calls import Liftable, PassPoint, Replaced, UnitForward
from shardmesh.parallel.fsdp.checks import check_model, check_ranks_agree, compute_device
from shardmesh.parallel.fsdp.config import FSDPConfig
from shardmesh.parallel.fsdp.copies import Memo, reduced
from shardmesh.parallel.fsdp.groups import Groups
from shardmesh.parallel.fsdp.guard import Guard, take_stray_gradient
from shardmesh.parallel.fsdp.passes import Passes
from shardmesh.parallel.fsdp.plan import FSDPPlan
from shardmesh.parallel.fsdp.schedule import Schedule
from shardmesh.parallel.fsdp.units import Unit, find_units
from shardmesh.parallel.fsdp.weights import Weight
from shardmesh.parallel.precision import CastInputs
from shardmesh.parallel.random import OwnDropout
from shardmesh.tensor import DTensor, shard_as, wrap


class Sharding:
    """FSDP on one model, from its start to `close`. Every rank of `mesh` makes one.

    Attributes:
        wrapper: The `FSDP` that holds the model, if one does.
    """

    wrapper: nn.Module | None = None

    def __init__(self, model: nn.Module, config: FSDPConfig, mesh: DeviceMesh, plan: FSDPPlan | None = None) -> None:
        """Without a `plan`, the last axis of `mesh` shards."""
        check_model(model, mesh)
        device = compute_device(model, config)
        units = find_units(model, config)
        self.plan = (
            FSDPPlan(units, config, dict(zip(mesh.names, mesh.shape)), mesh.names[-1:]) if plan is None else plan
        )
        check_ranks_agree(model, self.plan, config, mesh.group())
        self.model, self.mesh, self._config = model, mesh, config
        self._device = device
        self._weights = _weights(units, self.plan, config, mesh)
        self._groups = Groups.over(mesh, self.plan.shard_axes)
        self.entry = entry_for(model)
        members: dict[int, list[Weight]] = {}
        for weight in self._weights:
            members.setdefault(weight.plan.bucket, []).append(weight)
        buckets = [Bucket(index, members[index], self._groups, config.reduce_dtype) for index in sorted(members)]
        self.schedule = Schedule(buckets, self._groups, config, self.entry.replicas.compare_quietly)
        guard = Guard(self._weights, self.schedule, self._allocate)
        self.passes = Passes(model, self.schedule, guard, mesh.size == 1)

        self._adopt_gradients()
        empty = [weight for weight in self._weights if weight.local.is_meta]
        self._place([weight for weight in self._weights if not weight.local.is_meta], device or torch.device("cpu"))
        if empty:
            self._place(empty, torch.device("meta"))
        self.entry.replicas.track([weight.parameter for weight in self._weights])
        self.entry.replicas.set_data_ranks(mesh, self._groups.everyone)

        self._steps: list[Step] = [self.passes]
        if mesh.size > 1:
            self._steps.append(OwnDropout(mesh.group().rank))
        if config.compute_dtype is not None:
            self._steps.append(CastInputs(config.compute_dtype))
        self.entry.add(*self._steps)
        self.entry.undoers.append(self._undo)
        self._stand_ins = [*self._entry_points(units), *self._replacements()]

    def _entry_points(self, units: list[Unit]) -> list[Liftable]:
        model, entry = self.model, self.entry
        if not any(unit.module is model for unit in units):
            units.append(Unit("", model, False))
        blocks = [unit for unit in units if unit.is_block] or [unit for unit in units if unit.module is model]
        recompute = set(blocks if self._config.activation_checkpointing else ())
        points: list[Liftable] = [UnitForward(unit, entry, self.passes, unit in recompute) for unit in units]
        for module in model.modules():
            # Reading a parametrized weight calls a list of modules, which is no forward pass.
            if module is not model and not isinstance(module, nn.ModuleList) and any(True for _ in module.parameters()):
                points.append(PassPoint(module, CALL, entry))
        self.model_point = PassPoint(model, CALL, entry)
        return [*points, self.model_point] + [
            PassPoint(module, "generate", entry) for module in generating_modules(model)
        ]

    def _replacements(self) -> list[Liftable]:
        model = self.model
        found: list[Liftable] = [
            Replaced(model, APPLY, partial(self._convert, getattr(model, APPLY))),
            Replaced(model, "state_dict", partial(self._state_dict, model.state_dict)),
            Replaced(model, "load_state_dict", partial(self._load_state_dict, model.load_state_dict)),
            Replaced(model, "__reduce_ex__", lambda _: reduced(model, self._copy_model)),
        ]
        if hasattr(model, "__deepcopy__"):  # which goes first
            found.append(Replaced(model, "__deepcopy__", self._copy_model))
        # On a GPU, a recurrent layer would move its weights into one buffer of cuDNN's.
        recurrent = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
        return found + [Replaced(module, "flatten_parameters", lambda: None) for module in recurrent]

    def __deepcopy__(self, memo: Memo) -> "Sharding":
        """A copy of the model, sharded alike. Each rank copies its own shards and buffers."""
        self._require_idle("copied")
        self.passes.require_memory()
        gc.collect()  # a sharded model refers to itself, so the copies that were dropped would pile up
        with contextlib.ExitStack() as stack:
            for stand_in in self._stand_ins:
                stack.enter_context(stand_in.lifted())
            stack.enter_context(self.entry.without(self._steps, self._undo))
            model = copy.deepcopy(self.model, memo)
        shards = {}
        for weight in self._weights:
            twin = copy.deepcopy(weight.parameter, memo)
            shards[id(twin)] = wrap(twin._local.detach(), weight.layout)  # type: ignore[attr-defined]
            weight.unshard(twin, torch.empty(weight.shape, dtype=weight.plan.dtype, device="meta"))
        plan = FSDPPlan(find_units(model, self._config), self._config, self.plan.mesh, self.plan.shard_axes)
        other = Sharding(model, self._config, self.mesh, plan)
        other._allocate(self.schedule.device)
        with other.schedule.shared.writing():
            for weight in other._weights:
                if id(weight.parameter) in shards:  # layers find other owners if some were removed after sharding
                    weight.local.detach().copy_(shard_as(shards.pop(id(weight.parameter)), weight.layout, "deepcopy"))
        return other

    def close(self) -> None:
        if not self.schedule.closed:
            self.entry.undo(self.model, self._undo)

    def _undo(self, _: nn.Module) -> None:
        self._require_idle("closed")
        self.schedule.shared.end_writing()
        self.schedule.settle()
        self.entry.replicas.compare_before_unsharding()
        self.schedule.residency.clear()
        for weight in self._weights:
            divert_gradients(weight.parameter, None)
        self.schedule.storage.restore(self._weights)
        for stand_in in self._stand_ins:
            stand_in.remove()
        self.entry.remove(*self._steps)
        self.entry.replicas.set_data_ranks(None)
        self.schedule.closed = True
        self._groups.close()

    def _copy_model(self, memo: Memo) -> Any:
        return copy.deepcopy(self, memo).model if self.wrapper is None else copy.deepcopy(self.wrapper, memo).module

    def _state_dict(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("keep_vars") and any(self.schedule.residency.in_use.values()):
            raise RuntimeError(
                "A model cannot be saved or loaded in the middle of its forward, where FSDP has put gathered weights "
                "in place of its parameters. To save on a signal, ask sm.stop_requested() between steps."
            )
        return own(*args, **kwargs)

    def _load_state_dict(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.schedule.shared.one_write():
            return own(*args, **kwargs)

    def _require_idle(self, done: str) -> None:
        self.schedule.notice_failure()
        if self.schedule.phase is not None:
            raise RuntimeError(f"FSDP cannot be {done} during its own forward or backward.")
        self.schedule.rounds.wait_until_idle()

    def _convert(self, apply: Callable[..., Any], fn: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        """`to_empty`, of the model or of a module that holds it, would put new parameters in place of empty ones."""
        if self.schedule.device.type == "meta" and not (probe := fn(torch.empty(0, device="meta"))).is_meta:
            self._allocate(probe.device)
        return apply(fn, *args, **kwargs)

    def _place(self, weights: list[Weight], device: torch.device) -> None:
        self.schedule.place(weights, device, self.passes.guard)
        for weight in weights:
            divert_gradients(weight.parameter, take_stray_gradient)

    def _allocate(self, device: torch.device) -> None:
        if empty := [weight for weight in self._weights if weight.local.is_meta]:
            self._place(empty, self._device or torch.empty(0, device=device).device)

    def _adopt_gradients(self) -> None:
        """Gradients from before sharding are those of each rank's own batch, just as under no_sync."""
        found = [weight for weight in self._weights if weight.local.grad is not None]
        for weight in found:
            weight.device = self._device or weight.device
            self.schedule.gradients.hold(weight, weight.local.grad.to_dense())  # type: ignore[union-attr]
            weight.local.grad = None
        self.schedule.gradients.holding = bool(extremes(self._groups.everyone, "FSDP sharding", [bool(found)])[1][0])

    @torch.no_grad()
    def equalise_buffers(self) -> None:
        moved: dict[int, torch.Tensor] = {}
        for table in map(own_buffers, self.model.modules()):
            for name, buffer in table.items():
                if buffer is not None and not buffer.is_meta and not isinstance(buffer, DTensor):
                    table[name] = moved.setdefault(id(buffer), buffer.to(self._device or buffer.device))
        buffers = {name: x for name, x in self.model.named_buffers() if not (x.is_meta or isinstance(x, DTensor))}
        for name in names_that_differ(self._groups.everyone, "FSDP buffers", buffers):
            adopt_first(self._groups.everyone, name, buffers[name])


def _weights(units: list[Unit], plan: FSDPPlan, config: FSDPConfig, mesh: DeviceMesh) -> list[Weight]:
    sites = {site.name: site for unit in units for site in unit.sites}
    weights = []
    for index, (name, entry) in enumerate(plan.items()):
        converts = entry.dtype.is_floating_point and not isinstance(sites[name].module, BatchNorm)
        dtype = config.compute_dtype if converts and config.compute_dtype else entry.dtype
        weights.append(Weight(index, sites[name].parameter, entry, mesh, dtype))
    return weights
