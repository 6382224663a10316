"""Optimizer state by parameter name, so that it fits the same model on any mesh."""

import functools
import operator
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from shardmesh.checkpoint.reader import Reader
from shardmesh.checkpoint.values import Refer, decode, encode
from shardmesh.deferred.models import listed, move, plain_name
from shardmesh.errors import CheckpointError
from shardmesh.tensor import DTensor

Optimizers = Optimizer | Sequence[Optimizer] | None

# These choose a kernel for the present hardware, and are no part of the training state.
_KERNEL_OPTIONS = ("foreach", "fused", "capturable", "differentiable")


def as_list(optimizers: Optimizers) -> list[Optimizer]:
    found: Any = (
        [] if optimizers is None else list(optimizers) if isinstance(optimizers, list | tuple) else [optimizers]
    )
    for item in found:
        if not hasattr(item, "param_groups"):
            raise TypeError(f"Expected an optimizer or a list of them, but got {type(item).__name__}. Is it extra=?")
    return found


def _names(optimizer: Optimizer, model: nn.Module) -> list[dict[str, Tensor]]:
    """The parameters of each group, by name."""
    names = {id(p): plain_name(name) for name, p in model.named_parameters()}
    for index, group in enumerate(optimizer.param_groups):
        for p in group["params"]:
            if id(p) not in names:
                raise CheckpointError(
                    f"Group {index} of the optimizer has a parameter of shape {list(p.shape)} that is not the model's. "
                    "State is kept by name: pass a module that holds all of them, such as an nn.ModuleDict."
                )
    return [{names[id(p)]: p for p in group["params"]} for group in optimizer.param_groups]


def _innermost(optimizer: Optimizer) -> Optimizer:
    """The optimizer that a wrapper such as Lookahead steps, which has the same groups. Otherwise itself."""
    for inner in getattr(optimizer, "__dict__", {}).values():
        if isinstance(inner, Optimizer) and inner is not optimizer and inner.param_groups is optimizer.param_groups:
            return _innermost(inner)
    return optimizer


def _path_to_groups(packed: object) -> list[str] | None:
    """The keys that lead to the usual entries of a state dict. A wrapper may keep them inside one of its own."""
    if not isinstance(packed, Mapping):
        return None
    if "param_groups" in packed:
        return []
    for key, value in packed.items():
        if isinstance(key, str) and (path := _path_to_groups(value)) is not None:
            return [key, *path]
    return None


def encode_optimizer(optimizer: Optimizer, model: nn.Module, where: str, refer: Refer) -> dict[str, Any]:
    other = packed = dict(optimizer.state_dict())
    path = _path_to_groups(other)
    if path is None:
        raise CheckpointError(
            f"The state dict of {type(optimizer).__name__} has no param_groups, so its state cannot be kept by name. "
            "Pass the optimizer that it wraps, and the rest of its state in extra=."
        )
    for key in path:
        packed[key] = dict(packed[key])
        packed = packed[key]
    by_index, groups, state = dict(packed.pop("state", {})), [], {}
    for group, options, parameters in zip(optimizer.param_groups, packed.pop("param_groups"), _names(optimizer, model)):
        groups.append({**options, "params": list(parameters)})
        indices = dict(zip(map(id, group["params"]), options["params"]))
        for name, parameter in parameters.items():
            if (index := indices[id(parameter)]) in by_index:
                state[name] = encode(by_index.pop(index), f"{where}/{name}", _relative_to(parameter, refer))
    rest = encode({"groups": groups, "shared": by_index, "other": other}, where, refer)
    return {"class": type(_innermost(optimizer)).__name__, "state": state, "path": path, **rest}


def _relative_to(parameter: Tensor, refer: Refer) -> Refer:
    """Notes how each state tensor follows its parameter, since that is all that can carry over to another mesh."""

    def related(x: Tensor, where: str) -> dict[str, Any]:
        reference = refer(x, where)
        layouts = [y.sharding if isinstance(y, DTensor) else None for y in (x, parameter)]
        # A plain scalar beside a scalar parameter may be a step count, which must stay plain.
        if x.shape == parameter.shape and layouts[0] is layouts[1] and (x.ndim or layouts[0]):
            reference["layout"] = "parameter"
        elif x.ndim and layouts == [None, None]:
            reference["layout"] = "replicated"
        if x.dtype == parameter.dtype and (x.ndim or not (parameter.ndim or where.endswith("/step"))):
            reference["dtype"] = "parameter"
        return reference

    return related


def restore_optimizer(
    optimizer: Optimizer, model: nn.Module, variants: list[dict[str, Any]], reader: Reader
) -> Callable[[], None]:
    """Checks and reads the saved state, and returns the function that installs it. Until then nothing has changed.

    `variants` has what each rank saved, beginning with this rank's.
    """
    named, inner = _names(optimizer, model), _innermost(optimizer)
    saved = _joined(variants, {name for group in named for name in group})
    groups, defaults = reader.value(saved["groups"]), getattr(inner, "defaults", {})
    unknown = any(option not in group for option in defaults for group in groups)
    if unknown and saved["class"] not in (type(inner).__name__, type(optimizer).__name__):
        raise CheckpointError(
            f"The checkpoint holds the state of {saved['class']}, which does not fit {type(inner).__name__}. "
            "Build the same optimizer, or load without one."
        )
    state, other = reader.value(saved["shared"]), reader.value(saved["other"])
    # Optimizer.load_state_dict casts what is keyed by index, even integers and master weights, and leaves the rest.
    exact = type(optimizer).load_state_dict is Optimizer.load_state_dict
    followers: list[tuple[Tensor, Tensor]] = []
    packed, count = [], 0

    def restore(node: Any, parameter: Tensor, step_on_host: bool) -> Any:
        slots = {id(item): key for key, item in node.items()} if isinstance(node, dict) else {}
        present = getattr(inner, "state", {}).get(parameter)

        def tensor(reference: dict[str, Any]) -> Tensor:
            if reader.is_stranded(reference):
                raise CheckpointError(
                    f"{reference['$tensor']!r} is a plain tensor that differs between ranks, so it cannot be cut "
                    f"anew. Load on {reader.manifest.ranks} ranks, or without the optimizer."
                )
            slot = slots.get(id(reference))
            on_host = slot == "step" and step_on_host
            old = present.get(slot) if isinstance(present, dict) else None
            x = reader.tensor(reference, parameter, "cpu" if on_host or parameter.is_meta else parameter.device, old)
            if parameter.is_meta and not on_host:
                followers.append((x, parameter))
            return x

        return decode(node, tensor)

    for own, parameters, group in zip(optimizer.param_groups, named, _matched(named, groups)):
        options = {key: value for key, value in own.items() if key in defaults} | group
        options |= {key: own[key] for key in (*_KERNEL_OPTIONS, "param_names") if key in own}
        followers += [
            (x, own[key]) for key, x in group.items() if isinstance(x, Tensor) and isinstance(own.get(key), Tensor)
        ]
        options["params"] = list(range(count, count := count + len(own["params"])))
        packed.append(options)
        indices = dict(zip(map(id, own["params"]), options["params"]))
        step_on_host = not (options.get("fused") or options.get("capturable"))
        for name, p in parameters.items():
            if name in saved["state"]:
                state[p if exact else indices[id(p)]] = restore(saved["state"][name], p, step_on_host)

    def install() -> None:
        for x, leader in followers:
            move(x, leader.device)
        functools.reduce(operator.getitem, saved.get("path", []), other).update(state=state, param_groups=packed)
        optimizer.load_state_dict(other)

    return install


def _joined(variants: list[dict[str, Any]], names: set[str]) -> dict[str, Any]:
    """The saved optimizer for these parameters. Where ranks held different layers, it joins those that were saved."""

    def options(saved: dict[str, Any]) -> list[dict[str, Any]]:
        return [group | {"params": None} for group in saved["groups"]]

    parts = [part for part in variants if all(names.issuperset(group["params"]) for group in part["groups"])]
    parts = [part for part in parts if options(part) == options(parts[0])] or variants[:1]
    groups = [
        alike[0] | {"params": list(dict.fromkeys(name for group in alike for name in group["params"]))}
        for alike in zip(*(part["groups"] for part in parts))
    ]
    return parts[0] | {"groups": groups, "state": ChainMap(*(part["state"] for part in parts))}


def _matched(named: list[dict[str, Tensor]], groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For each group of the optimizer, the saved one with the same parameters, in whatever order."""
    left, matched = list(groups), []
    for parameters in named:
        index = next((i for i, group in enumerate(left) if set(group["params"]) == parameters.keys()), None)
        if index is not None:
            matched.append(left.pop(index))
    if left or len(matched) < len(named):
        ours, theirs = {name for g in named for name in g}, {name for g in groups for name in g["params"]}
        reason = f"only one of them has {listed(sorted(ours ^ theirs))}"
        if ours == theirs:
            reason = f"the groups have {[len(g) for g in named]} and {[len(g['params']) for g in groups]} parameters"
        raise CheckpointError(
            f"The optimizer's parameter groups are not those of the checkpoint: {reason}. "
            "Build it as it was built for the save, or load without it."
        )
    return matched
