"""Puts the parts together: everything that FSDP adds to a model, and `close` takes away."""

import contextlib
import copy
import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from shardmesh._torch.autograd import APPLY, BatchNorm, divert_gradients, own_buffers
from shardmesh.layout import DeviceMesh
from shardmesh.parallel.fsdp.buckets import Bucket
from shardmesh.parallel.fsdp.calls import Entry, Replaced, Sharded, UnitForward
from shardmesh.parallel.fsdp.checks import check_model, check_ranks_agree, compute_device
from shardmesh.parallel.fsdp.config import FSDPConfig
from shardmesh.parallel.fsdp.copies import Memo, reduced
from shardmesh.parallel.fsdp.groups import Groups
from shardmesh.parallel.fsdp.guard import Guard, take_stray_gradient
from shardmesh.parallel.fsdp.passes import Passes
from shardmesh.parallel.fsdp.plan import Plan
from shardmesh.parallel.fsdp.schedule import Schedule
from shardmesh.parallel.fsdp.units import Unit, find_units
from shardmesh.parallel.fsdp.weights import Weight
from shardmesh.tensor import DTensor, shard_as, wrap


class Sharding:
    wrapper: nn.Module

    def __init__(self, model: nn.Module, config: FSDPConfig, mesh: DeviceMesh) -> None:
        check_model(model, mesh)
        device = compute_device(model, config)
        units = find_units(model, config)
        self.plan = Plan(units, config, mesh.shape[-1])
        check_ranks_agree(model, self.plan, config, mesh.group())
        self.model, self.mesh, self._config = model, mesh, config
        self._device = device
        self._weights = _weights(units, self.plan, config, mesh)
        self._groups = Groups.over(mesh)
        members: dict[int, list[Weight]] = {}
        for weight in self._weights:
            members.setdefault(weight.plan.bucket, []).append(weight)
        buckets = [Bucket(index, members[index], self._groups, config.reduce_dtype) for index in sorted(members)]
        self.schedule = Schedule(buckets, self._groups, config)
        guard = Guard(self._weights, self.schedule, self._allocate)
        self.passes = Passes(self.schedule, guard, mesh.group().rank if mesh.size > 1 else None, config.compute_dtype)

        mesh.mark_data_parallel()
        self._adopt_gradients()
        empty = [weight for weight in self._weights if weight.local.is_meta]
        self._place([weight for weight in self._weights if not weight.local.is_meta], device or torch.device("cpu"))
        if empty:
            self._place(empty, torch.device("meta"))

        if not any(unit.module is model for unit in units):
            units.append(Unit("", model, False))
        blocks = [unit for unit in units if unit.is_block] or [unit for unit in units if unit.module is model]
        recompute = set(blocks if config.activation_checkpointing else ())
        self._stand_ins: list[Sharded] = [
            UnitForward(unit, self.passes, unit.module is model, unit in recompute) for unit in units
        ]
        for module in model.modules():
            # Reading a parametrized weight calls a list of modules, which is no forward pass.
            if module is model or (not isinstance(module, nn.ModuleList) and any(True for _ in module.parameters())):
                self._stand_ins.append(Entry(module, self.passes, module is model))
            if isinstance(module, nn.RNNBase):  # on a GPU it would move its weights into one buffer of cuDNN's
                self._stand_ins.append(Replaced(module, "flatten_parameters", self.passes, lambda: None))
        self._stand_ins += [
            Replaced(model, APPLY, self.passes, partial(self._convert, getattr(model, APPLY))),
            Replaced(model, "__reduce_ex__", self.passes, lambda _: reduced(model, self._copy_model)),
        ]
        if hasattr(model, "__deepcopy__"):  # which goes first
            self._stand_ins.append(Replaced(model, "__deepcopy__", self.passes, self._copy_model))

    def __deepcopy__(self, memo: Memo) -> "Sharding":
        """A copy of the model, sharded alike. Each rank copies its own shards and buffers."""
        self._require_idle("copied")
        self.passes.require_memory()
        gc.collect()  # a sharded model refers to itself, so the copies that were dropped would pile up
        with contextlib.ExitStack() as stack:
            for stand_in in self._stand_ins:
                stack.enter_context(stand_in.lifted())
            model = copy.deepcopy(self.model, memo)
        shards = {}
        for weight in self._weights:
            twin = copy.deepcopy(weight.parameter, memo)
            shards[id(twin)] = wrap(twin._local.detach(), weight.layout)  # type: ignore[attr-defined]
            weight.unshard(twin, torch.empty(weight.shape, dtype=weight.plan.dtype, device="meta"))
        other = Sharding(model, self._config, self.mesh)
        other._allocate(self.schedule.rounds.device)
        with other.schedule.shared.writing():
            for weight in other._weights:
                if id(weight.parameter) in shards:  # layers find other owners if some were removed after sharding
                    weight.local.detach().copy_(shard_as(shards.pop(id(weight.parameter)), weight.layout, "deepcopy"))
        return other

    def close(self) -> None:
        self._require_idle("closed")
        self.schedule.settle()
        self.schedule.residency.clear()
        for weight in self._weights:
            divert_gradients(weight.parameter, None)
        self.schedule.storage.restore(self._weights)
        for stand_in in self._stand_ins:
            stand_in.remove()
        self.schedule.closed = True
        self._groups.close()

    def _copy_model(self, memo: Memo) -> Any:
        return copy.deepcopy(self.wrapper, memo).module

    def _require_idle(self, done: str) -> None:
        self.schedule.notice_failure()
        if self.schedule.phase is not None:
            raise RuntimeError(f"FSDP cannot be {done} during its own forward or backward.")
        self.schedule.rounds.wait_until_idle()

    def _convert(self, apply: Callable[..., Any], fn: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        """`to_empty`, of the model or of a module that holds it, would put new parameters in place of empty ones."""
        if self.schedule.rounds.device.type == "meta" and not (probe := fn(torch.empty(0, device="meta"))).is_meta:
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
        self.schedule.gradients.holding = any(self._groups.everyone.all_gather_object(bool(found)))

    @torch.no_grad()
    def equalise_buffers(self) -> None:
        moved: dict[int, torch.Tensor] = {}
        for table in map(own_buffers, self.model.modules()):
            for name, buffer in table.items():
                if buffer is not None and not buffer.is_meta and not isinstance(buffer, DTensor):
                    table[name] = moved.setdefault(id(buffer), buffer.to(self._device or buffer.device))
        for buffer in moved.values():
            if buffer.layout is torch.strided:
                first = self._groups.everyone.broadcast(buffer, label="FSDP buffers")
                if not torch.equal(first, buffer):  # an expanded buffer, such as position ids, cannot be written
                    buffer.set_(first)


def _weights(units: list[Unit], plan: Plan, config: FSDPConfig, mesh: DeviceMesh) -> list[Weight]:
    sites = {site.name: site for unit in units for site in unit.sites}
    weights = []
    for index, (name, entry) in enumerate(plan.items()):
        converts = entry.dtype.is_floating_point and not isinstance(sites[name].module, BatchNorm)
        dtype = config.compute_dtype if converts and config.compute_dtype else entry.dtype
        weights.append(Weight(index, sites[name].parameter, entry, mesh, dtype))
    return weights
