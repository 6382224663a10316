"""Keeps what is not split equal on the ranks of a group: inputs, random state, and replicated weights."""

import math
import pickle
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from shardmesh._random import random_state, set_random_state
from shardmesh.comm import Group
from shardmesh.errors import RankMismatchError
from shardmesh.layout import DeviceMesh
from shardmesh.parallel.tp.arguments import HIDDEN, is_readable, leaves
from shardmesh.tensor import DTensor, local_of
from shardmesh.tensor.checksum import checksum, compare_later, different, settle, take_gradients

# What each rank says of a call: a hash of its inputs; one of its random state; two flags; and what `take_gradients`
# says of its earlier results.
_REPORT = struct.Struct("<QI??ffH")


class Verdict(NamedTuple):
    # Whether on any rank the inputs hold no tensor, or something that was not compared.
    hidden: bool
    # Whether any rank set `flag`.
    flagged: bool


def check_call(
    mesh: DeviceMesh,
    label: str,
    inputs: Mapping[str, Any],
    device: torch.device,
    python: bool = False,
    flag: bool = False,
) -> Verdict:
    """Raises unless all ranks have the same `inputs`, and gives them the first rank's random state.

    It takes one small exchange. `python` includes the generators of `random` and NumPy.
    """
    settle()
    texts: dict[str, str] = {}
    remote, found, hidden = {}, False, False
    for name, value in (leaf for named in inputs.items() for leaf in leaves(*named)):
        if value is HIDDEN:
            hidden = True
            continue
        found = found or isinstance(value, Tensor)
        later = isinstance(value, Tensor) and value.is_cuda and is_readable(value)
        texts[name] = _text(value, later)
        if later:
            remote[name] = value
    group, gpus = mesh.group(), [device] if device.type == "cuda" else []
    state = random_state(gpus, python)
    hashes = _hash_texts(texts), _hash_state(state) % 2**32, hidden or not found, flag
    mine = torch.frombuffer(bytearray(_REPORT.pack(*hashes, *take_gradients(mesh))), dtype=torch.uint8)
    reports = group.all_gather(mine, label=label).numpy().tobytes()
    inputs_seen, states, hiding, flags, numbers, slacks, asked = zip(*_REPORT.iter_unpack(reports))
    if len(set(inputs_seen)) > 1:
        raise different(group, label, group.all_gather_object(texts, label=label))
    if len(set(asked)) == 1 and math.isfinite(sum(numbers + slacks)) and max(numbers) - min(numbers) > max(slacks):
        seen = [{"gradient of the result": f"about {number:.6g} along a fixed direction"} for number in numbers]
        raise different(group, f"the backward before {label}", seen, "losses")
    if len(set(states)) > 1:
        set_random_state(group.broadcast_object(state, label="random state"), gpus)
    if remote:
        compare_later(group, label, remote)
    return Verdict(any(hiding), any(flags))


def _text(value: Any, later: bool) -> str:
    if isinstance(value, np.ndarray | np.generic):
        return f"{value.dtype}{list(value.shape)} with checksum {_hash(value.tobytes()):016x}"
    if not isinstance(value, Tensor):
        return repr(value)
    text = f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return f"{text} with checksum {int(checksum(value)):016x}" if is_readable(value) and not later else text


def require_same(group: Group, label: str, facts: dict[str, str]) -> None:
    """Raises on every rank unless all state the same facts about their model."""
    seen = group.all_gather_object(facts, label=label)
    if any(theirs != seen[0] for theirs in seen):
        raise different(group, label, seen, "models", "Build the same model, with the same plan, on every rank.")


def device_of(module: nn.Module) -> torch.device:
    return next((parameter.device for parameter in module.parameters()), torch.device("cpu"))


def equalise(model: nn.Module, mesh: DeviceMesh) -> None:
    """Gives every rank the first rank's values of the parameters and buffers that `mesh` does not split."""
    group, tensors = mesh.group(), {}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if isinstance(tensor, DTensor) and set(mesh.ranks) <= set(tensor.mesh.ranks):
            continue
        local = local_of(tensor)
        if not nn.parameter.is_lazy(local) and is_readable(local):
            tensors[name] = tensor, local
    require_same(group, type(model).__name__, {name: f"shape {list(x.shape)}" for name, (x, _) in tensors.items()})
    sums = {name: int(checksum(local)) for name, (_, local) in tensors.items()}
    seen = group.all_gather_object(sums, label="replicated weights")
    parameters = dict(model.named_parameters())
    for name in [name for name in seen[0] if any(theirs[name] != seen[0][name] for theirs in seen)]:
        tensor = tensors[name][0]
        if name in parameters and type(tensor) is not nn.Parameter:
            raise RankMismatchError(
                f"{name} differs between tensor-parallel ranks, and FSDP has sharded it already. Add adapters and "
                "other new weights before parallelize, or give these ranks the same seed when you add them.",
                rank=group.rank,
                backend=group.backend,
            )
        first = group.broadcast(tensor.detach(), label=name)
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            # An expanded buffer cannot be written in place.
            tensor.copy_(first) if tensor.is_contiguous() else tensor.set_(first.clone())


def _hash_texts(texts: dict[str, str]) -> int:
    return _hash(repr(sorted(texts.items())).encode())


def _hash_state(state: dict[str, Any]) -> int:
    parts = [_hash(state[name].numpy()) for name in ("torch", "cuda") if state[name] is not None]
    if "python" in state:
        parts.append(_hash(pickle.dumps((state["python"], state["numpy"]))))
    return hash(tuple(parts))  # that of integers is the same in every process


def _hash(data: Any) -> int:
    return xxhash.xxh3_64_intdigest(data) >> 1
