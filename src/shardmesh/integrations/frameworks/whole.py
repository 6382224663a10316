"""Whole tensors for a framework, which knows nothing of shards, and shards from the whole tensors in its files."""

from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardmesh._nested import map_tensors
from shardmesh.comm import Group
from shardmesh.tensor import DTensor

T = TypeVar("T")


def whole(value: T) -> T:
    """`value` with each DTensor in it gathered, such as logits that are split by vocabulary."""
    return map_tensors(lambda x: x.full_tensor() if isinstance(x, DTensor) else x, value)


def whole_on_host(state: T, keep: bool = True) -> T:
    """A state dict, gathered one tensor at a time into host memory. Ranks that do not `keep` it only take part."""
    gathered: dict[int, Tensor] = {}  # so that tied weights stay tied

    def gather(x: Any) -> Tensor:
        if id(x) not in gathered:
            value = whole(x.detach())
            gathered[id(x)] = value.cpu() if keep else torch.empty(0)
        return gathered[id(x)]

    return map_tensors(gather, state)


def gather_rows(group: Group, value: T) -> T:
    """Joins each tensor in `value` with the other ranks' along its first dimension, whose lengths may differ."""

    def gather(x: Tensor) -> Tensor:
        return torch.cat(group.all_gather_list(torch.atleast_1d(whole(x.detach())), label="gather"))

    return map_tensors(gather, value)


def accept_whole_state(optimizer: Optimizer) -> None:
    """Makes the optimizer shard the state that it has, and any that it loads, as its parameters are sharded."""
    optimizer.register_load_state_dict_pre_hook(_before_loading)
    for parameter, state in optimizer.state.items():
        if isinstance(state, dict):
            state.update(_sharded_like(parameter, state))


def _before_loading(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    parameters = {
        index: parameter
        for saved_group, group in zip(saved["param_groups"], optimizer.param_groups)
        for index, parameter in zip(saved_group["params"], group["params"])
    }
    state = {key: _sharded_like(parameters[key], x) if key in parameters else x for key, x in saved["state"].items()}
    return saved | {"state": state}


@torch.no_grad()
def _sharded_like(parameter: Tensor, state: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(parameter, DTensor):
        return state
    return state | {
        name: torch.zeros_like(parameter, dtype=x.dtype).copy_(x)
        for name, x in state.items()
        if type(x) is Tensor and x.shape == parameter.shape and name != "step"
    }
