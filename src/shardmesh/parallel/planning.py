"""Works out a model's plan from the sizes of a mesh's axes. This is the one place that gives an axis its meaning."""

from collections.abc import Mapping

from torch import nn

from shardmesh.layout import Placement
from shardmesh.layout.mesh import SAME_BATCH_AXES
from shardmesh.parallel.experts.plan import plan_experts
from shardmesh.parallel.fsdp.config import FSDPConfig
from shardmesh.parallel.fsdp.plan import FSDPPlan
from shardmesh.parallel.fsdp.units import find_units
from shardmesh.parallel.plan import ParameterSharding, ShardingPlan, local_shape
from shardmesh.parallel.subclasses import why_whole
from shardmesh.parallel.tp.plan import TensorParallelPlan

_NOT_BUILT = {"pp": "pipeline"}


def make_plan(
    model: nn.Module,
    mesh: Mapping[str, int],
    config: FSDPConfig | None = None,
    tp_plan: Mapping[str, str] | None = None,
    coords: Mapping[str, int] | None = None,
) -> ShardingPlan:
    """The plan for `model`, which may be on the meta device, and is left as it is.

    Tensor parallelism cuts first, and FSDP cuts what that leaves. So `plan.fsdp` counts the rows of the rank at
    `coords`, by default the first. All else is the same on every rank.
    """
    config = config or FSDPConfig()
    mesh = complete(mesh, config)
    if tp_plan is not None and "tp" not in mesh:
        raise ValueError(f'tp_plan was given, but the mesh {mesh} has no axis "tp". Add one, or leave tp_plan out.')
    parameters = dict(model.named_parameters())
    computed: dict[str, dict[str, Placement]] = {name: {} for name in parameters}
    tensor_parallel = TensorParallelPlan(model, mesh["tp"], tp_plan) if mesh.get("tp", 1) > 1 else None
    for name in parameters if tensor_parallel else ():
        if name in tensor_parallel.placements:  # type: ignore[union-attr]
            computed[name]["tp"] = tensor_parallel.placements[name]  # type: ignore[union-attr]

    fsdp, data_axes = None, {axis: size for axis, size in mesh.items() if axis not in SAME_BATCH_AXES}
    if data_axes:
        # Ranks that share a sequence store weights as data-parallel ranks do.
        context = ["cp"] if mesh.get("cp", 1) > 1 else []
        fsdp_axes = {axis: size for axis, size in mesh.items() if axis in (*data_axes, *context)}
        shard_axes = tuple(axis for axis in mesh if axis in (*_sharding_axes(data_axes), *context))
        shapes = {name: local_shape(p.shape, computed[name], mesh, coords or {}) for name, p in parameters.items()}
        experts = plan_experts(model, mesh, shapes) if mesh.get("ep", 1) > 1 else {}
        units = find_units(model, config, experts)
        fsdp = FSDPPlan(units, config, fsdp_axes, shard_axes, shapes, experts)
        for name in (name for name, entry in fsdp.items() if entry.stays):
            computed[name]["ep"] = fsdp[name].placements["ep"]
    entries = {
        name: ParameterSharding(
            name=name,
            shape=tuple(parameter.shape),
            dtype=parameter.dtype,
            stored={**computed[name], **(fsdp[name].placements if fsdp else {})},
            computed=computed[name],
            gradient_axes=tuple(fsdp[name].placements) if fsdp else (),
            divisor=fsdp[name].divisor if fsdp else 1,
            note=why_whole(parameter),
        )
        for name, parameter in parameters.items()
    }
    return ShardingPlan(mesh, config, entries, tensor_parallel, fsdp)


def complete(mesh: Mapping[str, int], config: FSDPConfig) -> dict[str, int]:
    """The mesh, with an axis "dp" of one rank if it needs FSDP and has no axis on which that could store weights."""
    for axis, kind in _NOT_BUILT.items():
        if mesh.get(axis, 1) != 1:
            raise ValueError(
                f'The axis "{axis}" is reserved for {kind} parallelism, which this version lacks. '
                'For data parallelism, call it "dp".'
            )
    stores = any(axis not in (*SAME_BATCH_AXES, "replica") for axis in mesh)
    needs_fsdp = "replica" in mesh or config != FSDPConfig() or mesh.get("tp", 1) == 1 or mesh.get("cp", 1) > 1
    return {**mesh, "dp": 1} if needs_fsdp and not stores else dict(mesh)


def _sharding_axes(data_axes: Mapping[str, int]) -> tuple[str, ...]:
    """Those that split the stored weights. The other data axes keep copies."""
    named = [axis for axis in data_axes if axis not in ("replica", "ep")]
    if len(named) > 2:
        named = [axis for axis in named if data_axes[axis] > 1] or named[-1:]
    if len(named) > 2:
        raise ValueError(
            f"The axes {named} are all data-parallel, and at most two can be: the first keeps copies, and the second "
            'shards. Merge them, or give each its meaning, such as "tp" or "replica".'
        )
    return tuple(axis for axis in data_axes if axis in (*named[-1:], "ep"))
