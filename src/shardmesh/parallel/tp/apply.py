"""`parallelize`: carries out a plan."""

import warnings
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import nn

from shardmesh._torch.dispatch import without_modes
from shardmesh._torch.patches import Patch
from shardmesh.comm import Group
from shardmesh.layout import DeviceMesh, Layout, Shard
from shardmesh.parallel.check import Check, SharedForward, entry_for
from shardmesh.parallel.entry import Entry, EntryPoint, generating_modules
from shardmesh.parallel.equal import require_same_model
from shardmesh.parallel.peers import Peers
from shardmesh.parallel.tp import adapters, forwards, quantised
from shardmesh.parallel.tp.context import TensorParallel, as_mesh
from shardmesh.parallel.tp.outputs import Generate, ModelForward
from shardmesh.parallel.tp.plan import KINDS, Kind, TensorParallelPlan
from shardmesh.quantised.layers import taking_apart
from shardmesh.tensor import become, distribute, histories_of, unbecome

M = TypeVar("M", bound=nn.Module)


@without_modes()  # It may be called inside `empty_init`.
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
    with taking_apart(model):
        split_model(model, mesh, TensorParallelPlan(model, mesh.size, plan))
    return model


def split_model(model: nn.Module, mesh: DeviceMesh, plan: TensorParallelPlan) -> None:
    """Carries out a plan on a mesh of one axis."""
    parameters = dict(model.named_parameters())
    facts = {
        name: f"{p.dtype}{list(p.shape)} on {p.device.type}, {plan.placements.get(name, 'whole')}"
        for name, p in parameters.items()
        if not nn.parameter.is_lazy(p)
    }
    facts |= {f"{name} style": style for name, style in plan.layers.items()}
    require_same_model(mesh.group(), "parallelize", facts)
    entry = split_parameters(
        model, mesh, {name: plan.placements[name] for name in parameters if name in plan.placements}
    )
    Check.of(entry).equalise(model, is_final=False)
    _replace_forwards(model, entry, mesh, plan)
    vars(model)["tensor_parallel_plan"] = plan
    if plan.notice and mesh.ranks[mesh.coords[0]] == 0:
        warnings.warn(plan.notice, stacklevel=3)


def split_parameters(model: nn.Module, mesh: DeviceMesh, shards: Mapping[str, Shard]) -> Entry:
    """Splits the named parameters, and gives the ranks one random state. Returns the model's entry."""
    entry, parameters = entry_for(model), dict(model.named_parameters())
    check = Check.of(entry)
    if _unsplit not in entry.undoers:
        entry.replicas.same_batch = Peers(mesh.group(), "tensor-parallel ranks")
        entry.undoers.append(_unsplit)
        check.on_new_weights.append(adapters.adopt)
        Patch.MODULE_REGISTRATION.apply_while_alive(mesh)
    check.agree(type(model).__name__, {}, next((p.device for p in parameters.values()), None))
    for name, shard in shards.items():
        _split(parameters[name], mesh, shard)
    entry.replicas.track([parameters[name] for name in shards])
    return entry


def _unsplit(model: nn.Module) -> None:
    entry = entry_for(model)
    entry.replicas.compare_before_unsharding()
    for parameter in model.parameters():
        if entry.replicas in histories_of([parameter]):
            unbecome(parameter, parameter.detach().full_tensor())  # type: ignore[arg-type, attr-defined]
    for module in model.modules():
        for point in (vars(module).get("generate"), SharedForward.of(module)):
            if isinstance(point, EntryPoint) and point.entry is entry:
                point.remove()
        vars(module).pop("_split_layer", None)
    vars(model).pop("tensor_parallel_plan", None)
    entry.replicas.same_batch = None


def _split(parameter: nn.Parameter, mesh: DeviceMesh, shard: Shard) -> None:
    """Turns a parameter into the DTensor with the first rank's values."""
    layout = Layout(mesh, [shard], parameter.shape)
    if parameter.is_meta:
        local = torch.empty(layout.local_shape, dtype=parameter.dtype, device="meta")
    else:
        local = distribute(parameter.detach(), mesh, [shard])._local
    become(parameter, local, layout)


def _replace_forwards(model: nn.Module, entry: Entry, mesh: DeviceMesh, plan: TensorParallelPlan) -> None:
    kinds = {name: KINDS[style] for name, style in plan.layers.items()} | dict.fromkeys(plan.mixtures, Kind.EXPERTS)
    # Beside a sequence-parallel module, the residual stream is divided by token, so row layers scatter their sums.
    stages = tuple({name[: name.rfind(".") + 1] for name, kind in kinds.items() if kind is Kind.SEQUENCE})
    by_module = {id(model.get_submodule(name)): kind for name, kind in kinds.items()}  # one may have several names
    generating = generating_modules(model)
    above = {name[:at] for name in kinds for at, letter in enumerate(name) if letter == "."}
    for name, module in model.named_modules():
        kind = by_module.get(id(module))
        if kind in (Kind.COLUMN, Kind.GATHERED_COLUMN):
            column = quantised.QuantisedColumn if quantised.is_quantised(module) else forwards.Column
            column(module, entry, mesh, name, gather=kind is Kind.GATHERED_COLUMN)
        elif kind is Kind.ROW:
            row = quantised.QuantisedRow if quantised.is_quantised(module) else forwards.Row
            row(module, entry, mesh, name, scatter=name.startswith(stages))
        elif kind is Kind.EMBEDDING:
            forwards.Embedding(module, entry, mesh, name)
        elif name in plan.mixtures:
            forwards.Mixture(module, entry, mesh, name)
        elif kind is Kind.EXPERTS:
            forwards.Experts(module, entry, mesh, name)
        elif kind is Kind.SEQUENCE:
            forwards.Sequence(module, entry, mesh, name)
        if module is model or module in generating:
            forward = ModelForward(module, entry, mesh, bool(stages))
            if module in generating:
                Generate(forward, entry)
        elif kind is None and name in above and type(module).forward is not nn.Module.forward:
            SharedForward(module, entry, name, compares_arguments=False)
    for module in model.modules():
        adapters.mark(module, dict(module.named_children()).get("lora_dropout"))
