"""Many tensors in one block of memory."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Spec = tuple[torch.Size, torch.dtype]

_ALIGNMENT = 64


def carve(specs: Sequence[Spec], allocate: Callable[[int], Tensor | None]) -> list[Tensor] | None:
    """Tensors in the bytes from `allocate`. Each has a storage and a version counter of its own."""
    sizes = [shape.numel() * dtype.itemsize for shape, dtype in specs]
    starts = [0, *itertools.accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)]
    block = allocate(max(starts[-1], _ALIGNMENT))
    if block is None:
        return None
    storage = block.untyped_storage()
    return [
        torch.empty(0, dtype=dtype, device="cpu").set_(storage[start : start + size], 0, shape)  # type: ignore[call-overload]
        for (shape, dtype), start, size in zip(specs, starts, sizes)
    ]


def same_bits(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors of one shape and dtype are equal, where NaN equals itself and 0.0 is not -0.0."""
    first, second = (x.detach().reshape(-1).view(torch.uint8) for x in (first, second))
    if not any(x.numel() % 8 or x.storage_offset() % 8 for x in (first, second)):  # words compare eight times as fast
        first, second = first.view(torch.int64), second.view(torch.int64)
    return torch.equal(first, second)
