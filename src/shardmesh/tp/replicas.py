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
from shardmesh.comm import Group, RankLocal
from shardmesh.errors import RankMismatchError
from shardmesh.layout import DeviceMesh
from shardmesh.tensor import DTensor
from shardmesh.tensor.checksum import SAME_BATCH, checksum, take_gradients
from shardmesh.tp.arguments import is_readable, leaves

# Checksums of GPU inputs on their way to the host: (arrival, checksums by rank, group, label, arguments).
_pending: RankLocal[list[tuple[Any, Tensor, Group, str, list[str]]]] = RankLocal(list)
# What each rank says of a call: a hash of its inputs; one of what is loose in them, above two flags; one of its random
# state; and the number and slack that stand for the gradients of its earlier results.
_REPORT = struct.Struct("<QIIff")


class Verdict(NamedTuple):
    # Whether there were tensors to compare.
    found: bool
    # Whether the ranks differ, or may differ, in what is loose. Whatever the model makes of it must then be compared.
    doubtful: bool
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
    loose: dict[str, str] = {}
    remote, found, unread = {}, False, False
    for name, value, is_loose in leaves(inputs):
        found, unread = found or isinstance(value, Tensor), unread or value is None
        later = isinstance(value, Tensor) and value.is_cuda and is_readable(value) and not is_loose
        (loose if is_loose else texts)[name] = _text(value, later)
        if later:
            remote[name] = value
    group, gpus = mesh.group(), [device] if device.type == "cuda" else []
    state = random_state(gpus, python)
    hashes = _hash_texts(texts), _hash_texts(loose) % 2**30 << 2 | unread << 1 | flag, _hash_state(state) % 2**32
    mine = torch.frombuffer(bytearray(_REPORT.pack(*hashes, *take_gradients(mesh))), dtype=torch.uint8)
    reports = group.all_gather(mine, label=label).numpy().tobytes()
    firm, unsure, states, numbers, slacks = zip(*_REPORT.iter_unpack(reports))
    if len(set(firm)) > 1:
        raise _different(group, label, group.all_gather_object(texts, label=label))
    if math.isfinite(sum(numbers + slacks)) and max(numbers) - min(numbers) > max(slacks):
        seen = [{"gradient of the result": f"about {number:.6g} along a fixed direction"} for number in numbers]
        raise _different(group, f"the backward before {label}", seen, "losses")
    if len(set(states)) > 1:
        set_random_state(group.broadcast_object(state, label="random state"), gpus)
    if remote:
        names = sorted(remote)
        sums = group.all_gather(torch.stack([checksum(remote[name]) for name in names])[None], label=label)
        arriving = sums.to("cpu", non_blocking=True)
        _pending.get().append((torch.cuda.current_stream(sums.device).record_event(), arriving, group, label, names))
    doubtful = any(bits & 2 or bits >> 2 != unsure[0] >> 2 for bits in unsure)
    return Verdict(found, doubtful, any(bits & 1 for bits in unsure))


def _text(value: Any, later: bool) -> str:
    if isinstance(value, np.ndarray | np.generic):
        return f"{value.dtype}{list(value.shape)} with checksum {_hash(value.tobytes()):016x}"
    if not isinstance(value, Tensor):
        return repr(value)
    text = f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return f"{text} with checksum {int(checksum(value)):016x}" if is_readable(value) and not later else text


def settle(*_: object) -> None:
    """Reads the checksums that earlier calls left on a GPU. Waiting for them at the time would have stalled it."""
    pending = _pending.get()
    while pending:
        arrival, sums, group, label, names = pending.pop(0)
        arrival.synchronize()
        if (sums != sums[0]).any():
            seen = [{name: f"checksum {n}" for name, n in zip(names, row)} for row in sums.tolist()]
            raise _different(group, f"an earlier {label}", seen)


def require_same(group: Group, label: str, facts: dict[str, str]) -> None:
    """Raises on every rank unless all state the same facts about their model."""
    seen = group.all_gather_object(facts, label=label)
    if any(theirs != seen[0] for theirs in seen):
        raise _different(group, label, seen, "models", "Build the same model, with the same plan, on every rank.")


def device_of(module: nn.Module) -> torch.device:
    return next((parameter.device for parameter in module.parameters()), torch.device("cpu"))


def equalise(model: nn.Module, mesh: DeviceMesh) -> None:
    """Gives every rank the first rank's values of the parameters and buffers that `mesh` does not split."""
    group, tensors = mesh.group(), {}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if isinstance(tensor, DTensor) and set(mesh.ranks) <= set(tensor.mesh.ranks):
            continue
        local = tensor._local if isinstance(tensor, DTensor) else tensor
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


def _different(
    group: Group, label: str, seen: list[dict[str, str]], what: str = "inputs", remedy: str = SAME_BATCH
) -> RankMismatchError:
    names = (name for theirs in seen for name in theirs)
    name = next(name for name in names if len({theirs.get(name) for theirs in seen}) > 1)
    values = [theirs.get(name, "missing") for theirs in seen]
    lines = "".join(f"  rank {rank}  {name}: {value}\n" for rank, value in zip(group.ranks, values))
    return RankMismatchError(
        f'tensor-parallel ranks of group "{group.name}" have different {what} in {label}\n{lines}{remedy}',
        expected=values[0],
        actual=next(value for value in values if value != values[0]),
        rank=group.rank,
        backend=group.backend,
    )
