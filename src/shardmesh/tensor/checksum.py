"""Telling whether ranks hold the same plain tensor, or the same gradient of one."""

import ctypes
from typing import Any

import torch
import xxhash
from torch import Tensor

from shardmesh._torch.autograd import accumulates_everywhere, is_batched
from shardmesh.comm import Group, RankLocal
from shardmesh.errors import RankMismatchError
from shardmesh.layout import DeviceMesh

_DATA_PARALLEL = (
    "These ranks have different batches and only a part of each weight. Use the weight inside the model's forward, "
    "or take the whole of it with weight.full_tensor()."
)
_SAME_BATCH = (
    "They compute one result together, so give them the same batch: pick it by the data-parallel coordinate, "
    'as in mesh["dp"].coords[0], and not by the world rank.'
)
# Checksums of GPU tensors on their way to the host: (arrival, checksums by rank, group, label, names).
_pending: RankLocal[list[tuple[Any, Tensor, Group, str, list[str]]]] = RankLocal(list)


def checksum(tensor: Tensor) -> Tensor:
    """A 0-dim int64 hash of a plain tensor's values and their order, on its device. It never waits for a GPU."""
    data = tensor.detach().resolve_conj().resolve_neg().contiguous()
    if data.is_cpu:
        # By address, because `numpy()` would make the storage unresizable for good.
        memory = (ctypes.c_char * data.nbytes).from_address(data.data_ptr()) if data.nbytes else b""
        return torch.tensor(xxhash.xxh3_64_intdigest(memory) >> 1, device="cpu")  # type: ignore[arg-type]
    word = {1: torch.uint8, 2: torch.int16}.get(data.element_size(), torch.int32)
    words = data.as_strided((data.numel(),), (1,)).view(word)
    weights = torch.arange(words.numel(), device=data.device).mul_(0x2545F4914F6CDD1D)
    return weights.bitwise_xor_(weights >> 29).bitwise_or_(1).mul_(words).sum()


def compare_later(group: Group, label: str, tensors: dict[str, Tensor]) -> None:
    """Starts to compare GPU tensors between the ranks. Waiting for the answer would stall the GPU, so `settle` does."""
    if len(_pending.get()) >= 256:
        settle()
    names = sorted(tensors)
    sums = group.all_gather(torch.stack([checksum(tensors[name]) for name in names])[None], label=label)
    arriving = sums.to("cpu", non_blocking=True)
    _pending.get().append((torch.cuda.current_stream(sums.device).record_event(), arriving, group, label, names))


def settle(*_: object) -> None:
    """Raises if the ranks differed in what was given to `compare_later`."""
    pending = _pending.get()
    while pending:
        arrival, sums, group, label, names = pending.pop(0)
        arrival.synchronize()
        if (sums != sums[0]).any():
            seen = [{name: f"checksum {n}" for name, n in zip(names, row)} for row in sums.tolist()]
            raise different(group, f"an earlier {label}", seen)


def different(
    group: Group, label: str, seen: list[dict[str, str]], what: str = "inputs", remedy: str = _SAME_BATCH
) -> RankMismatchError:
    """The error that names the first fact in which tensor-parallel ranks differ."""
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


def watch_gradient(whole: Tensor, mesh: DeviceMesh) -> Tensor:
    """For a value that goes on into a loss, which tensor-parallel ranks must share. See `take_gradients`."""

    def hook(gradients: Any) -> None:
        if (gradient := gradients[place]) is not None and not is_batched(gradient):
            arriving = _sketch(gradient.detach().to_dense()).to("cpu", non_blocking=gradient.is_cuda)
            arrival = torch.cuda.current_stream(gradient.device).record_event() if gradient.is_cuda else None
            mesh.gradients.append((arriving, arrival, not accumulates_everywhere()))

    if whole.grad_fn is not None and whole.ndim and whole.numel() and not (whole.is_nested or whole.is_meta):
        # Unlike a tensor's hook, this is silent when `autograd.grad` stops at `whole`.
        place = whole.output_nr
        whole.grad_fn.register_prehook(hook)
    return whole


def take_gradients(mesh: DeviceMesh) -> tuple[float, float, int]:
    """A number that stands for the watched gradients since the last call, and how far rounding may have moved it.

    The third value counts those that came from `autograd.grad` or the like, which one rank may call for its log.
    """
    total, asked = torch.zeros(2, dtype=torch.float32, device="cpu"), 0
    while mesh.gradients:
        sketch, arrival, was_asked = mesh.gradients.popleft()
        asked += was_asked
        if arrival is not None:
            arrival.synchronize()
        total += sketch
    number, slack = total.tolist()
    return number, slack, asked


def _sketch(gradient: Tensor) -> Tensor:
    """A projection on a fixed direction, and its tolerance. A GPU's atomics would change a checksum."""
    values = torch.view_as_real(gradient.resolve_conj()) if gradient.is_complex() else gradient
    rows = values.reshape(-1, values.shape[-1]).float()
    down, across = (torch.arange(1, n + 1, device=rows.device).float().pow(1.5).cos() for n in rows.shape)
    with torch.autocast(rows.device.type, enabled=False):
        return torch.stack([down @ (rows @ across), rows.norm() * (2e-2 if values.itemsize < 4 else 1e-3)])


def require_same_operand(tensor: Tensor, mesh: DeviceMesh, name: str) -> None:
    """Raises on every rank unless a plain operand of the function `name` is the replica that it is taken for."""
    group = mesh.group(*mesh.data_parallel_axes)
    if tensor.is_meta or group.size == 1:
        return
    if tensor.is_cuda and not mesh.data_parallel_axes:
        return compare_later(group, name, {"plain operand": tensor})
    mine = (list(tensor.shape), int(checksum(tensor)))
    seen = group.all_gather_object(mine, label=f"plain operand of {name}")
    differing = [group.ranks[rank] for rank, theirs in enumerate(seen) if theirs != seen[0]]
    if differing:
        kind, remedy = ("data", _DATA_PARALLEL) if mesh.data_parallel_axes else ("tensor", _SAME_BATCH)
        raise RankMismatchError(
            f"{name} mixes a DTensor with a plain tensor of shape {mine[0]} that differs between {kind}-parallel "
            f"ranks: ranks {differing} do not hold what rank {group.ranks[0]} holds.\n{remedy}",
            expected=seen[0],
            actual=seen[group.ranks.index(differing[0])],
            rank=group.ranks[group.rank],
            backend=group.backend,
        )
