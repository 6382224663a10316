"""The methods by which torch.distributed.checkpoint saves and loads the shards of a tensor subclass."""

import contextlib
from typing import Any

import torch
from torch import Tensor


def _pieces(x: Any) -> dict[torch.Size, Tensor]:
    """This rank's boxes, by their corners. A tensor with no elements has one too, or its name would not be saved."""
    if x.sharding.is_partial:
        raise TypeError(f"{x!r} has a reduction pending, so its shards are not its value. Pass x.reduced().")
    if x.sharding.mesh.size > 1 and not torch.distributed.is_initialized():
        raise RuntimeError(
            "Without a process group, torch.distributed.checkpoint takes each rank's shards for the whole checkpoint. "
            "Call torch.distributed.init_process_group first, or use sm.save and sm.load."
        )
    local = x._local.detach()
    if not x.numel():
        return {torch.Size([0] * x.ndim): local.new_empty(x.shape)}
    return {torch.Size(side.start for side in box): local[part] for box, part in x.sharding.pieces()}


def write_items(x: Any, name: str, _: object) -> list[Any]:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    return [
        WriteItem(
            MetadataIndex(name, corner),
            WriteItemType.SHARD,
            tensor_data=TensorWriteData(ChunkStorageMetadata(corner, piece.shape), TensorProperties(x.dtype), x.shape),
        )
        for corner, piece in _pieces(x).items()
    ]


def chunks_to_read(x: Any) -> list[Any]:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    # The writes come later and unseen, but between the load's own collectives. So it is enough to announce them.
    with contextlib.nullcontext() if x._owner is None else x._owner.writing():
        return [ChunkStorageMetadata(corner, piece.shape) for corner, piece in _pieces(x).items()]


def piece_at(x: Any, index: Any) -> Tensor:
    return _pieces(x)[index.offset]
