"""`FSDP`: puts the parts together, and passes for the model."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from shardmesh._torch.autograd import BatchNorm, divert_gradients, own_buffers, share_contents
from shardmesh.comm import Group
from shardmesh.errors import CommunicationError
from shardmesh.fsdp.buckets import Bucket
from shardmesh.fsdp.calls import Entry, Sharded, Unflattened, UnitForward
from shardmesh.fsdp.checks import check_model, check_ranks_agree, compute_device
from shardmesh.fsdp.config import FSDPConfig
from shardmesh.fsdp.groups import Groups
from shardmesh.fsdp.guard import Guard, take_stray_gradient
from shardmesh.fsdp.passes import Passes
from shardmesh.fsdp.plan import Plan
from shardmesh.fsdp.schedule import Schedule
from shardmesh.fsdp.units import Unit, find_units
from shardmesh.fsdp.weights import Weight
from shardmesh.layout import DeviceMesh
from shardmesh.tensor import DTensor


class FSDP(nn.Module):
    """Shards `model` in place over a mesh or group, by default the world. Every rank of it makes this call.

    A mesh of two axes replicates over the first and shards over the second. Parameters keep their identity and their
    names, and start from the first rank's values. Gradients are averaged over the ranks. Attributes of the model
    pass through; `module` is the model itself.
    """

    module: nn.Module
    plan: Plan
    mesh: DeviceMesh
    _sharding: "_Sharding | None"

    def __init__(
        self, model: nn.Module, config: FSDPConfig | None = None, mesh: DeviceMesh | Group | None = None
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"FSDP shards an nn.Module, but got {type(model).__name__}.")
        if not isinstance(config, FSDPConfig | None):
            raise TypeError(f"FSDP's second argument is an FSDPConfig, not {type(config).__name__}. A mesh is mesh=.")
        if not isinstance(mesh, DeviceMesh | Group | None):
            raise TypeError(f"FSDP's mesh is an sm.DeviceMesh or sm.Group, not {type(mesh).__module__}'s {mesh!r}.")
        super().__init__()
        mesh = mesh if isinstance(mesh, DeviceMesh) else DeviceMesh({"dp": -1}, group=mesh)
        sharding = _Sharding(model, config or FSDPConfig(), mesh)
        del vars(self)["training"]
        vars(self).update(module=model, plan=sharding.plan, mesh=mesh, _sharding=sharding)
        share_contents(self, model)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        passes = self._open().passes
        with passes.enter(self.module, True, self.module.training):  # the model may have a `__call__` of its own
            return passes.tied(self.module(*args, **kwargs), self.module)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in here keep whole gradients on each rank, to be averaged with the next one outside.

        It trades memory for traffic and never changes the result: reading a `.grad` averages what is held.
        """
        gradients = self._open().schedule.gradients
        before, gradients.syncing = gradients.syncing, False
        try:
            yield
        finally:
            gradients.syncing = before

    def close(self) -> None:
        """Makes `module` an ordinary model again, with whole weights and gradients. Every rank calls it."""
        if self._sharding is not None:
            self._sharding.close()
            vars(self)["_sharding"] = None

    def __enter__(self) -> "FSDP":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # If only this rank failed, closing fails too, and must not hide the cause.
        with contextlib.suppress(*([CommunicationError] if kind else [])):
            self.close()

    def __getattr__(self, name: str) -> Any:
        if "module" not in vars(self):
            return super().__getattr__(name)
        value = getattr(self.module, name)
        if name != "generate" or not callable(value):
            return value

        @functools.wraps(value)
        def generate(*args: Any, **kwargs: Any) -> Any:
            # One pass for all tokens, so that ranks which stop early go on serving the others.
            with self._open().passes.enter(self.module, False, False):
                return value(*args, **kwargs)

        return generate

    def __setattr__(self, name: str, value: Any) -> None:
        if "module" in vars(self) and name != "forward" and not name.startswith("_"):
            setattr(self.module, name, value)
        else:
            super().__setattr__(name, value)

    def train(self, mode: bool = True) -> "FSDP":
        self.module.train(mode)
        return self

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.named_modules(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def _open(self) -> "_Sharding":
        if self._sharding is None:
            raise RuntimeError("This FSDP wrapper is closed. Call the model itself, which is its `module`.")
        return self._sharding


class _Sharding:
    """Everything that FSDP adds to a model, and `close` takes away."""

    def __init__(self, model: nn.Module, config: FSDPConfig, mesh: DeviceMesh) -> None:
        check_model(model, mesh)
        device = compute_device(model, config)
        units = find_units(model, config)
        self.plan = Plan(units, config, mesh.shape[-1])
        check_ranks_agree(model, self.plan, config, mesh.group())
        self._model = model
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
        self._equalise_buffers()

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
            if isinstance(module, nn.RNNBase):
                self._stand_ins.append(Unflattened(module, self.passes))

    def close(self) -> None:
        self.schedule.notice_failure()
        if self.schedule.phase is not None:
            raise RuntimeError("FSDP cannot be closed during its own forward or backward.")
        self.schedule.rounds.wait_until_idle()
        self.schedule.settle()
        self.schedule.residency.clear()
        for weight in self._weights:
            divert_gradients(weight.parameter, None)
        self.schedule.storage.restore(self._weights)
        for stand_in in self._stand_ins:
            stand_in.remove()
        self.schedule.closed = True
        self._groups.close()

    def _place(self, weights: list[Weight], device: torch.device) -> None:
        self.schedule.rounds.device = device
        self.schedule.storage.place(weights, device, self.passes.guard)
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
    def _equalise_buffers(self) -> None:
        moved: dict[int, torch.Tensor] = {}
        for table in map(own_buffers, self._model.modules()):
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
