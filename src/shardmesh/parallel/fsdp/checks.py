"""Refuses, before anything is changed, a model, mesh or optimizer that FSDP cannot shard rightly."""

import torch
from torch import nn

from shardmesh._torch.optim import step_checks
from shardmesh.comm import Group
from shardmesh.layout import DeviceMesh
from shardmesh.parallel.equal import require_same_model
from shardmesh.parallel.fsdp.config import FSDPConfig
from shardmesh.parallel.fsdp.plan import FSDPPlan
from shardmesh.parallel.subclasses import why_whole
from shardmesh.tensor import DTensor


def check_model(model: nn.Module, mesh: DeviceMesh | None = None) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise ValueError(
                f"The embedding {name!r} has max_norm set, so each rank's forward would rewrite the rows of its own "
                "batch. Set max_norm=None, and call weight.renorm_(2, 0, limit) under no_grad after each step."
            )
    addresses: dict[int, str] = {}
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"The parameter {name!r} has no shape yet. Run one forward before sharding a lazy module.")
        if isinstance(parameter, DTensor):
            if parameter._owner is not None:
                raise ValueError(
                    f"The parameter {name!r} is sharded by FSDP already. Apply FSDP once, to the whole model; "
                    "FSDPConfig(units=...) chooses what gathers together."
                )
            if mesh is not None and len(set(parameter.mesh.ranks) & set(mesh.ranks)) > 1:
                raise ValueError(
                    f"The parameter {name!r} is distributed over {parameter.mesh}, which overlaps FSDP's {mesh}. "
                    'Give FSDP the other axes, as in mesh["dp"].'
                )
        elif why_whole(parameter) or parameter.is_meta:
            continue
        elif parameter.numel() and addresses.setdefault(parameter.data_ptr(), name) != name:
            raise ValueError(
                f"The parameters {addresses[parameter.data_ptr()]!r} and {name!r} share memory, which sharding would "
                "end. To tie them, assign the Parameter itself (b.weight = a.weight); otherwise clone one."
            )


def compute_device(model: nn.Module, config: FSDPConfig) -> torch.device | None:
    """None if there is no parameter with memory to go by."""
    if config.device is not None:
        device = torch.empty(0, device=config.device).device
        for name, parameter in model.named_parameters():
            if (reason := why_whole(parameter)) and parameter.device != device and not parameter.is_meta:
                raise ValueError(f"FSDP leaves {name!r} as it is, because {reason}. Move it to {device} first.")
        return device
    devices = {parameter.device: name for name, parameter in model.named_parameters() if not parameter.is_meta}
    if len(devices) > 1:
        found = ", ".join(f"{name!r} on {device}" for device, name in devices.items())
        raise ValueError(f"FSDP needs the model on one device, but found {found}. Move it, or set FSDPConfig.device.")
    return next(iter(devices), None)


def check_ranks_agree(model: nn.Module, plan: FSDPPlan, config: FSDPConfig, group: Group) -> None:
    facts = {name: f"{e.dtype} {list(e.shape)}, {e.strategy.value}, bucket {e.bucket}" for name, e in plan.items()}
    facts |= {f"buffer {name}": f"{buffer.dtype} {list(buffer.shape)}" for name, buffer in model.named_buffers()}
    facts["dtypes"] = f"compute_dtype={config.compute_dtype}, reduce_dtype={config.reduce_dtype}"
    require_same_model(group, "FSDP", facts)


def _check_optimizer(optimizer: torch.optim.Optimizer) -> None:
    if isinstance(optimizer, torch.optim.SparseAdam):
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if any(isinstance(parameter, DTensor) and parameter._owner is not None for parameter in parameters):
            raise RuntimeError(
                "SparseAdam needs sparse gradients, and FSDP averages the gradient of a sparse embedding into a dense "
                "one. Use torch.optim.Adam, which also moves the rows that a batch left out, or SGD or Adagrad."
            )


step_checks.append(_check_optimizer)
