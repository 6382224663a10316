"""Tools for kernels that work across a sharded dimension."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardmesh.layout import Layout
from shardmesh.tensor.routes import remember
from shardmesh.tensor.solver import Operand, Solution

Kernel = Callable[..., Any]


def when_cut(x: Operand, dims: Sequence[int], make: Callable[[Layout], Kernel]) -> Callable[[Solution], Kernel | None]:
    """A rule's `kernel`: `make(layout)` if `x` ends up cut along `dims`, and otherwise the function itself."""
    return lambda solution: make(solution.targets[x]) if solution.targets[x].axes(dims) else None


def widened(x: Tensor) -> Tensor:
    """Half precision as float32, in which PyTorch's own kernels accumulate."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def owned(layout: Layout, dim: int, device: torch.device) -> Tensor:
    """The global index of each position that this rank holds along `dim`."""

    def make() -> Tensor:
        return torch.cat([torch.arange(*span, device=device) for span in [(0, 0), *layout.spans(dim)]])

    return _cached(layout, dim, (owned, device), make)


def locate(index: Tensor, layout: Layout, dim: int) -> tuple[Tensor, Tensor]:
    """Global indices along `dim` as local ones, and which of them other ranks hold. Those become 0.

    An index that is out of range raises, on every rank that has it.
    """

    def make() -> Tensor:
        mine = owned(layout, dim, index.device)
        table = torch.full((layout.shape[dim],), -1, device=index.device)
        return table.index_copy_(0, mine, torch.arange(len(mine), device=index.device))

    table = _cached(layout, dim, (locate, index.device), make)
    local = table.index_select(0, index.reshape(-1)).view(index.shape)
    return local.clamp(min=0), local < 0


def _cached(layout: Layout, dim: int, kind: Any, make: Callable[[], Tensor]) -> Tensor:
    key = (kind, layout.shape[dim], *layout.spans(dim))
    if (table := layout.mesh.plans.get(key)) is None:
        with torch.inference_mode(False):  # Autograd may save it in a later call.
            table = remember(layout.mesh, key, make())
    return table
