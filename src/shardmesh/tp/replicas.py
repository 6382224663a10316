"""Keeps what is not split equal on the ranks of a group: inputs, random state, and replicated weights."""

import dataclasses
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from shardmesh._random import random_state, set_random_state
from shardmesh.comm import Group, RankLocal
from shardmesh.errors import RankMismatchError
from shardmesh.layout import DeviceMesh
from shardmesh.tensor import DTensor, checksum

# Checksums of GPU inputs on their way to the host: (arrival, checksums by rank, group, label, arguments).
_pending: RankLocal[list[tuple[Any, Tensor, Group, str, list[str]]]] = RankLocal(list)
# Stands for an object that holds tensors. They may be a batch, or scratch memory that differs between ranks.
_HIDDEN = object()


def check_call(
    group: Group, label: str, inputs: Mapping[str, Any], device: torch.device, python: bool = False, flag: bool = False
) -> tuple[bool, bool]:
    """Raises unless all ranks have the same `inputs`, and gives them the first rank's random state.

    It takes one small exchange. `python` includes the generators of `random` and NumPy.
    Returns whether there were tensors and all of them were compared, and whether any rank set `flag`.
    """
    settle()
    texts, remote, found, hidden = {}, {}, False, False
    for name, value in _leaves("", inputs):
        if value is _HIDDEN:
            hidden = True
            continue
        if not isinstance(value, Tensor):
            texts[name] = repr(value)
            continue
        found = True
        texts[name] = f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
        if value.is_cuda and _is_readable(value):
            remote[name] = value
        elif _is_readable(value):
            texts[name] += f" with checksum {int(checksum(value)):016x}"
    gpus = [device] if device.type == "cuda" else []
    state = random_state(gpus, python)
    mine = [_hash(repr(sorted(texts.items())).encode()), _hash_state(state), flag + 2 * hidden]
    hashes, states, flags = zip(*group.all_gather(torch.tensor([mine], device="cpu"), label=label).tolist())
    if len(set(hashes)) > 1:
        raise _different(group, label, group.all_gather_object(texts, label=label))
    if len(set(states)) > 1:
        set_random_state(group.broadcast_object(state, label="random state"), gpus)
    if remote:
        names = sorted(remote)
        sums = group.all_gather(torch.stack([checksum(remote[name]) for name in names])[None], label=label)
        arriving = sums.to("cpu", non_blocking=True)
        _pending.get().append((torch.cuda.current_stream(sums.device).record_event(), arriving, group, label, names))
    return found and max(flags) < 2, any(bits % 2 for bits in flags)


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
        if not nn.parameter.is_lazy(local) and _is_readable(local):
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


def _is_readable(tensor: Tensor) -> bool:
    plain = not isinstance(tensor, DTensor) and tensor.layout is torch.strided
    return plain and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The tensors, arrays, numbers and strings in `value`. Other objects, such as a streamer, may differ."""
    if isinstance(value, Tensor) and not isinstance(value, DTensor) and not value.is_meta and not _is_readable(value):
        yield from _leaves(name, _dense_parts(value.detach()))
    elif isinstance(value, Tensor | int | float | complex | str | bytes | range):
        yield name, value
    elif isinstance(value, np.ndarray | np.generic):
        if value.dtype.hasobject:
            yield from _leaves(name, value.tolist())
        else:
            yield name, f"{value.dtype}{list(value.shape)} with checksum {_hash(value.tobytes()):016x}"
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _leaves(f"{name}[{index}]", item)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if item is not None:
                yield from _leaves(f"{name}[{key!r}]" if name else key, item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from _leaves(f"{name}.{field.name}", getattr(value, field.name, None))
    elif value is not None:
        attributes = getattr(value, "__dict__", None)
        slots = getattr(type(value), "__slots__", ())
        held = attributes.values() if attributes else (getattr(value, slot, None) for slot in slots)
        if any(type(item) in (Tensor, np.ndarray) for item in held):
            yield name, _HIDDEN


def _dense_parts(tensor: Tensor) -> Any:
    if tensor.is_nested:
        return tensor.unbind()
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.is_mkldnn:
        return tensor.to_dense()
    entries = tensor.to_sparse_coo().coalesce()
    return {"shape": entries.shape, "indices": entries.indices(), "values": entries.values()}


def _hash_state(state: dict[str, Any]) -> int:
    parts = [_hash(state[name].numpy()) for name in ("torch", "cuda") if state[name] is not None]
    if "python" in state:
        parts.append(_hash(pickle.dumps((state["python"], state["numpy"]))))
    return hash(tuple(parts))  # that of integers is the same in every process


def _hash(data: Any) -> int:
    return xxhash.xxh3_64_intdigest(data) >> 1


def _different(
    group: Group,
    label: str,
    seen: list[dict[str, str]],
    what: str = "inputs",
    remedy: str = "They compute one result together, so give them the same batch: pick it by the data-parallel "
    'coordinate, as in mesh["dp"].coords[0], and not by the world rank.',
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
