"""Where values come from: anything of which a box, a slice along each dimension, can be fetched."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from shardmesh.layout import Box
from shardmesh.tensor import DTensor


class Source(Protocol):
    """A tensor of which any part can be fetched."""

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def shape(self) -> Sequence[int]: ...

    def read(self, box: Box, out: Tensor) -> None:
        """Copies `tensor[box]` into `out`, which may have any strides, dtype and device."""


def whole_box(shape: Sequence[int]) -> Box:
    return tuple(slice(0, length) for length in shape)


def box_shape(box: Box) -> list[int]:
    return [side.stop - side.start for side in box]


def overlap(first: Box, second: Box) -> tuple[Box, Box] | None:
    """What two boxes share, counted from the corner of each."""
    sides = [(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second)]
    if any(start >= stop for start, stop in sides):
        return None
    a, b = (tuple(slice(lo - s.start, hi - s.start) for (lo, hi), s in zip(sides, box)) for box in (first, second))
    return a, b


def read_whole(source: Source) -> Tensor:
    out = torch.empty(tuple(source.shape), dtype=source.dtype, device="cpu")
    if out.numel():
        source.read(whole_box(source.shape), out)
    return out


class Held:
    """A tensor in memory, as a source. For a DTensor, reading is collective."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.dtype, self.shape = tensor, tensor.dtype, tensor.shape

    def whole(self) -> Tensor:
        x = self.tensor.detach()
        return x.full_tensor() if isinstance(x, DTensor) else x.to_dense()

    def read(self, box: Box, out: Tensor) -> None:
        out.copy_(self.whole()[box])
