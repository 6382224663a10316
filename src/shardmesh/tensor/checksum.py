"""Telling whether ranks hold the same plain tensor."""

import ctypes

import torch
import xxhash
from torch import Tensor

from shardmesh.comm import Group
from shardmesh.errors import RankMismatchError


def checksum(tensor: Tensor) -> Tensor:
    """A 0-dim int64 hash of a plain tensor's values and their order, on its device. It never waits for a GPU."""
    data = tensor.detach().resolve_conj().resolve_neg().contiguous()
    if data.is_cpu:
        # By address, because `numpy()` would make the storage unresizable for good.
        memory = (ctypes.c_char * data.nbytes).from_address(data.data_ptr()) if data.nbytes else b""
        return torch.tensor(xxhash.xxh3_64_intdigest(memory) >> 1)  # type: ignore[arg-type]
    word = {1: torch.uint8, 2: torch.int16}.get(data.element_size(), torch.int32)
    words = data.as_strided((data.numel(),), (1,)).view(word)
    weights = torch.arange(words.numel(), device=data.device).mul_(0x2545F4914F6CDD1D)
    return weights.bitwise_xor_(weights >> 29).bitwise_or_(1).mul_(words).sum()


def require_same_operand(tensor: Tensor, group: Group, name: str) -> None:
    """Raises on every rank unless the data-parallel ranks of `group` pass the same `tensor` to the function `name`."""
    if tensor.is_meta:
        return
    mine = (list(tensor.shape), int(checksum(tensor)))
    seen = group.all_gather_object(mine, label=f"plain operand of {name}")
    differing = [group.ranks[rank] for rank, theirs in enumerate(seen) if theirs != seen[0]]
    if differing:
        raise RankMismatchError(
            f"{name} mixes a DTensor with a plain tensor of shape {mine[0]} that differs between data-parallel "
            f"ranks: ranks {differing} do not hold what rank {group.ranks[0]} holds.\n"
            "These ranks have different batches and only a part of each weight. Use the weight inside the model's "
            "forward, or take the whole of it with weight.full_tensor().",
            expected=seen[0],
            actual=seen[group.ranks.index(differing[0])],
            rank=group.ranks[group.rank],
            backend=group.backend,
        )
