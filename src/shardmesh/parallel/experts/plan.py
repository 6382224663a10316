"""Chooses the experts that stay on their ranks. All others are ordinary FSDP weights."""

import re
from collections.abc import Mapping, Sequence
from functools import partial

from torch import nn

from shardmesh.parallel.experts import adapters
from shardmesh.parallel.experts.layer import ExpertLayer
from shardmesh.parallel.experts_finding import Form, Mixture, find_mixtures
from shardmesh.parallel.experts_running import by_experts
from shardmesh.parallel.stationary import Stationary


def plan_experts(
    model: nn.Module, mesh: Mapping[str, int], shapes: Mapping[str, Sequence[int]]
) -> dict[str, Stationary]:
    """The plan for each module of experts, by its name. `shapes` has what tensor parallelism leaves of each weight."""
    plans = {}
    for mixture in find_mixtures(model):
        name = re.sub(r"(\.base_layer)+$", "", mixture.holders[0])  # with PEFT's wrappers
        if mixture.form is not Form.ROUTED or not name or not _can_stay(model, name, mixture, mesh.get("tp", 1)):
            continue
        first = mixture.weights[0]
        count = mixture.count * shapes[first][0] // len(model.get_parameter(first))
        shards = {
            key.removeprefix(f"{name}."): by_experts(shapes[key][0], count, mesh["ep"]) for key in mixture.weights
        }
        holder = mixture.holders[0].removeprefix(name).removeprefix(".")
        plans[name] = Stationary("ep", shards, partial(ExpertLayer, name, holder, count))
    return plans


def _can_stay(model: nn.Module, name: str, mixture: Mixture, tensor_parallel: int) -> bool:
    outer, first_names = model.get_submodule(name), dict(model.named_parameters())
    weights = dict(outer.named_parameters(name, remove_duplicate=False))
    if not all(key in first_names and type(p) is nn.Parameter and p.ndim for key, p in weights.items()):
        return False
    # Another rank runs a copy of the module, perhaps twice, and from a random state of its own.
    for part in outer.modules():
        if "forward" in vars(part) or (isinstance(part, nn.Dropout) and part.p > 0):
            return False
    wrappers = adapters.wrappers_of(outer).values()
    if tensor_parallel > 1:
        # Where an expert takes many rows, the proportions of a cut depend on how many experts a rank has.
        has_one_cut = len(weights[mixture.weights[0]]) == mixture.count or mixture.count % tensor_parallel == 0
        return has_one_cut and not wrappers
    return all(adapters.is_lora(wrapper, mixture.count) for wrapper in wrappers)
