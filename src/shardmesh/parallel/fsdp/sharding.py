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
from shardmesh.parallel.fsdp.batchnorm import sync_batch_norm
from shardmesh.parallel.fsdp.buckets import Bucket
from shardmesh.parallel.fsdp.calls import Liftable, PassPoint, Replaced, StationaryForward, UnitForward
from shardmesh.parallel.fsdp.checks import check_model, check_ranks_agree, compute_device
from shardmesh.parallel.fsdp.config import FSDPConfig
from shardmesh.parallel.fsdp.copies import Memo, reduced
from shardmesh.parallel.fsdp.groups import Groups
from shardmesh.parallel.fsdp.owner import ParameterOwner, take_stray_gradient
from shardmesh.parallel.fsdp.passes import Passes
from shardmesh.parallel.fsdp.plan import FSDPPlan
from shardmesh.parallel.fsdp.schedule import Schedule
from shardmesh.parallel.fsdp.stationary import ShareGroups, StationaryBucket
from shardmesh.parallel.fsdp.units import Site, Unit, find_units
from shardmesh.parallel.fsdp.unsharded import Unsharded
from shardmesh.parallel.fsdp.weights import Weight
from shardmesh.parallel.precision import CastInputs
from shardmesh.parallel.random import OwnDropout
from shardmesh.parallel.replicas import Replicas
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
        units = find_units(model, config, () if plan is None else plan.stationary)
        self.plan = (
            FSDPPlan(units, config, dict(zip(mesh.names, mesh.shape)), mesh.names[-1:]) if plan is None else plan
        )
        check_ranks_agree(model, self.plan, config, mesh.group())
        self.model, self.mesh, self._config = model, mesh, config
        self._device = device
        self._groups = Groups.over(mesh, self.plan.shard_axes)
        self._groups_over = {(mesh.names, self.plan.shard_axes): self._groups}  # by their axes, and those that shard
        self._share_groups: dict[tuple[str, ...], ShareGroups] = {}
        sites = {site.name: site for unit in units for site in unit.sites}
        whole = {name: sites[name].parameter for name, entry in self.plan.items() if entry.note}
        unsharded = Unsharded(whole, self._groups.everyone)
        unsharded.equalise()
        self._weights = [self._weight(at, sites[name]) for at, name in enumerate(self.plan) if name not in whole]
        self.entry = entry_for(model)
        same_batch = _same_batch_axes(mesh, self.entry.replicas)
        self._data_mesh = mesh[tuple(axis for axis in mesh.names if axis not in same_batch)] if same_batch else mesh
        for weight in self._weights if same_batch else ():
            weight.same_batch = mesh.group(*same_batch)
        members: dict[int, list[Weight]] = {}
        for weight in self._weights:
            members.setdefault(weight.plan.bucket, []).append(weight)
        buckets = [self._bucket(at, members[key]) for at, key in enumerate(sorted(members))]
        self.schedule = Schedule(buckets, unsharded, self._groups, config, self.entry.replicas)
        self._owner = ParameterOwner(self._weights, self.schedule, self._allocate)
        self.passes = Passes(model, self.schedule, model.parameters(), mesh.size == 1)

        self._adopt_gradients()
        empty = [weight for weight in self._weights if weight.local.is_meta]
        self._place([weight for weight in self._weights if not weight.local.is_meta], device or torch.device("cpu"))
        if empty:
            self._place(empty, torch.device("meta"))
        self.entry.replicas.track([weight.parameter for weight in self._weights])
        self.entry.replicas.set_data_ranks(self._data_mesh, self._groups.everyone)

        self._steps: list[Step] = [self.passes]
        if self._data_mesh.size > 1:
            self._steps.append(OwnDropout(self._data_mesh.group().rank))
        if config.compute_dtype is not None:
            self._steps.append(CastInputs(config.compute_dtype))
        self.entry.add(*self._steps)
        self.entry.undoers.append(self._undo)
        self._stand_ins = [*self._replacements(), *self._entry_points(units)]

    def _weight(self, index: int, site: Site) -> Weight:
        plan, config = self.plan[site.name], self._config
        axes = tuple(plan.placements)
        mesh = self.mesh if axes == self.mesh.names else self.mesh[axes]
        if (key := (axes, plan.shard_axes)) not in self._groups_over:
            self._groups_over[key] = Groups.over(mesh, plan.shard_axes)
        converts = plan.dtype.is_floating_point and not isinstance(site.module, BatchNorm)
        dtype = config.compute_dtype if converts and config.compute_dtype else plan.dtype
        return Weight(index, site.parameter, plan, mesh, self._groups_over[key], dtype)

    def _bucket(self, index: int, weights: list[Weight]) -> Bucket:
        plan = weights[0].plan
        if plan.layer not in self.plan.stationary:
            return Bucket(index, weights, self._config.reduce_dtype)
        if plan.shard_axes not in self._share_groups:
            self._share_groups[plan.shard_axes] = ShareGroups.over(self.mesh, plan.shard_axes)
        return StationaryBucket(index, weights, self._config.reduce_dtype, self._share_groups[plan.shard_axes])

    def _entry_points(self, units: list[Unit]) -> list[Liftable]:
        model, entry = self.model, self.entry
        if not any(unit.module is model for unit in units):
            units.append(Unit("", model, False))
        blocks = [unit for unit in units if unit.is_block] or [unit for unit in units if unit.module is model]
        recompute = set(blocks if self._config.activation_checkpointing else ())
        points: list[Liftable] = []
        for unit in units:
            arguments = (unit, entry, self.schedule, self._owner.weight_of, unit in recompute)
            staying = self.plan.stationary.get(unit.name)
            points.append(UnitForward(*arguments) if staying is None else StationaryForward(*arguments, staying))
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
        for module in model.modules():
            if type(module).forward is nn.SyncBatchNorm.forward and module.process_group is None:
                found.append(Replaced(module, "forward", partial(sync_batch_norm, module, self._data_mesh.group())))
            elif isinstance(module, nn.RNNBase):
                # On a GPU, a recurrent layer would move its weights into one buffer of cuDNN's.
                found.append(Replaced(module, "flatten_parameters", lambda: None))
                if self._config.compute_dtype is not None:
                    found.append(Replaced(module, "check_input", partial(_check_input_but_for_dtype, module)))
        return found

    def __deepcopy__(self, memo: Memo) -> "Sharding":
        """A copy of the model, sharded alike. Each rank copies its own shards and buffers."""
        self._require_idle("copied")
        self.passes.require_memory()
        gc.collect()  # a sharded model refers to itself, so the copies that were dropped would pile up
        with contextlib.ExitStack() as stack:
            for stand_in in reversed(self._stand_ins):
                stack.enter_context(stand_in.lifted())
            stack.enter_context(self.entry.without(self._steps, self._undo))
            model = copy.deepcopy(self.model, memo)
        shards = {}
        for weight in self._weights:
            twin = copy.deepcopy(weight.parameter, memo)
            shards[id(twin)] = wrap(twin._local.detach(), weight.layout)  # type: ignore[attr-defined]
            weight.unshard(twin, torch.empty(weight.shape, dtype=weight.plan.dtype, device="meta"))
        units = find_units(model, self._config, self.plan.stationary)
        plan = FSDPPlan(units, self._config, self.plan.mesh, self.plan.shard_axes, stationary=self.plan.stationary)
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
        for weight in self._weights:
            divert_gradients(weight.parameter, None)
        self.schedule.restore()
        for stand_in in reversed(self._stand_ins):
            stand_in.remove()
        self.entry.remove(*self._steps)
        self.entry.replicas.set_data_ranks(None)
        for groups in self._groups_over.values():
            groups.close()
        for share_groups in self._share_groups.values():
            share_groups.close()

    def _copy_model(self, memo: Memo) -> Any:
        return copy.deepcopy(self, memo).model if self.wrapper is None else copy.deepcopy(self.wrapper, memo).module

    def _state_dict(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("keep_vars") and self.schedule.is_lending:
            raise RuntimeError(
                "A model cannot be saved or loaded in the middle of its forward, where FSDP has put gathered weights "
                "in place of its parameters. To save on a signal, ask sm.stop_requested() between steps."
            )
        return own(*args, **kwargs)

    def _load_state_dict(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.schedule.shared.one_write():
            return own(*args, **kwargs)

    def _require_idle(self, done: str) -> None:
        if not self.schedule.is_idle():
            raise RuntimeError(f"FSDP cannot be {done} during its own forward or backward.")

    def _convert(self, apply: Callable[..., Any], fn: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        """`to_empty`, of the model or of a module that holds it, would put new parameters in place of empty ones."""
        if self.schedule.device.type == "meta" and not (probe := fn(torch.empty(0, device="meta"))).is_meta:
            self._allocate(probe.device)
        return apply(fn, *args, **kwargs)

    def _place(self, weights: list[Weight], device: torch.device) -> None:
        self.schedule.place(weights, device, self._owner)
        for weight in weights:
            divert_gradients(weight.parameter, take_stray_gradient)

    def _allocate(self, device: torch.device) -> None:
        if empty := [weight for weight in self._weights if weight.local.is_meta]:
            self._place(empty, self._device or torch.empty(0, device=device).device)

    def _adopt_gradients(self) -> None:
        found = {weight: weight.local.grad.to_dense() for weight in self._weights if weight.local.grad is not None}
        for weight in found:
            weight.device = self._device or weight.device
            weight.local.grad = None
        _, (on_any_rank,) = extremes(self._groups.everyone, "FSDP sharding", [bool(found)])
        self.schedule.adopt_gradients(found, bool(on_any_rank))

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


def _same_batch_axes(mesh: DeviceMesh, replicas: Replicas) -> list[str]:
    """Those of FSDP's axes whose ranks compute one result together."""
    peers = set(replicas.same_batch.group.ranks if replicas.same_batch else ())
    return [axis for axis in mesh.names if mesh[axis].size > 1 and peers.issuperset(mesh[axis].ranks)]


def _check_input_but_for_dtype(module: nn.RNNBase, input: torch.Tensor, batch_sizes: torch.Tensor | None) -> None:
    """A recurrent layer compares its input's dtype with that of its master weights."""
    like = torch.empty(input.shape, dtype=next(module.parameters()).dtype, device="meta")
    type(module).check_input(module, like, batch_sizes)
