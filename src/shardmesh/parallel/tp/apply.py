"""`parallelize`: carries out a plan."""

from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import nn

from shardmesh.comm import Group
from shardmesh.layout import DeviceMesh, Layout, Shard
from shardmesh.parallel.tp import adapters, forwards, replicas
from shardmesh.parallel.tp.context import TensorParallel, as_mesh
from shardmesh.parallel.tp.entry import Entry, Generate
from shardmesh.parallel.tp.plan import KINDS, Kind, TensorParallelPlan
from shardmesh.tensor import become, distribute
from shardmesh.tensor.checksum import settle

M = TypeVar("M", bound=nn.Module)


def parallelize(
    model: M, mesh: DeviceMesh | Group | TensorParallel | None = None, plan: Mapping[str, str] | None = None
) -> M:
    """Splits `model` in place over a mesh of one axis, and returns it. Every rank of the mesh makes this call.

    Parameters keep their identity, names and shapes, and start from the first rank's values.

    Args:
        mesh: By default, that of the current `TensorParallel` context.
        plan: Maps name patterns to styles, such as "colwise" and "rowwise". None finds a plan. The one that was
            carried out becomes `model.tensor_parallel_plan`.
    """
    mesh = as_mesh(mesh)
    decided = TensorParallelPlan(model, mesh.size, plan)
    parameters = dict(model.named_parameters())
    facts = {
        name: f"{p.dtype}{list(p.shape)} on {p.device.type}, {decided.placements.get(name, 'whole')}"
        for name, p in parameters.items()
        if not nn.parameter.is_lazy(p)
    }
    facts |= {f"{name} style": style for name, style in decided.layers.items()}
    replicas.require_same(mesh.group(), "parallelize", facts)
    replicas.check_call(mesh, "parallelize", {}, replicas.device_of(model))

    for name, parameter in parameters.items():
        if name in decided.placements:
            split(parameter, mesh, decided.placements[name])
    replicas.equalise(model, mesh)
    _replace_forwards(model, mesh, decided)
    vars(model)["tensor_parallel_plan"] = decided
    return model


def split(parameter: nn.Parameter, mesh: DeviceMesh, shard: Shard) -> None:
    """Turns a parameter into the DTensor with the first rank's values."""
    layout = Layout(mesh, [shard], parameter.shape)
    if parameter.is_meta:
        local = torch.empty(layout.local_shape, dtype=parameter.dtype, device="meta")
    else:
        local = distribute(parameter.detach(), mesh, [shard])._local
    become(parameter, local, layout)
    adapters.watch()


def _replace_forwards(model: nn.Module, mesh: DeviceMesh, plan: TensorParallelPlan) -> None:
    kinds = {name: KINDS[style] for name, style in plan.layers.items()}
    # Beside a sequence-parallel module, the residual stream is divided by token, so row layers scatter their sums.
    stages = tuple({name[: name.rfind(".") + 1] for name, kind in kinds.items() if kind is Kind.SEQUENCE})
    by_module = {id(model.get_submodule(name)): kind for name, kind in kinds.items()}  # one may have several names
    for name, module in model.named_modules():
        kind = by_module.get(id(module))
        if kind in (Kind.COLUMN, Kind.GATHERED_COLUMN):
            forwards.Column(module, mesh, name, gather=kind is Kind.GATHERED_COLUMN)
        elif kind is Kind.ROW:
            forwards.Row(module, mesh, name, scatter=name.startswith(stages))
        elif kind is Kind.EMBEDDING:
            forwards.Embedding(module, mesh, name)
        elif kind is Kind.EXPERTS:
            forwards.Experts(module, mesh, name)
        elif kind is Kind.SEQUENCE:
            forwards.Sequence(module, mesh, name)
        # A wrapper such as PEFT's generates by calling the model inside it.
        generates = callable(getattr(type(module), "generate", None))
        if generates or module is model:
            Entry(module, mesh, bool(stages))
            module.register_state_dict_pre_hook(settle)
        if generates:
            Generate(module, mesh, bool(stages), "generate")
    for module in model.modules():
        adapters.mark(module, dict(module.named_children()).get("lora_dropout"))
