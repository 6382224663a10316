"""What one mesh axis does to a tensor: copy it, cut it, or leave a reduction pending."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, final

# One row for each segment of a dimension, holding the length that each rank owns in it.
Cut = tuple[tuple[int, ...], ...]

_REDUCTIONS = ("sum", "avg", "product", "max", "min")


class Placement:
    """The base of `Replicate`, `Shard` and `Partial`."""

    __slots__ = ()

    def is_replicate(self) -> bool:
        return isinstance(self, Replicate)

    def is_shard(self, dim: int | None = None) -> bool:
        return isinstance(self, Shard) and dim in (None, self.dim)

    def is_partial(self) -> bool:
        return isinstance(self, Partial)

    @property
    def shard_dim(self) -> int | None:
        """The tensor dimension that is cut, or None."""
        return self.dim if isinstance(self, Shard) else None


@final
@dataclass(frozen=True, slots=True)
class Replicate(Placement):
    """Every rank of the axis holds the same values."""


@final
@dataclass(frozen=True, slots=True)
class Partial(Placement):
    """The value is the reduction `op` of what the ranks of the axis hold. Several reduce in mesh order."""

    op: Any = "sum"

    def __post_init__(self) -> None:
        name = str(getattr(self.op, "name", self.op)).lower()
        if name not in _REDUCTIONS:
            raise ValueError(f"Partial got the reduction {self.op!r}. Use one of {', '.join(_REDUCTIONS)}.")
        object.__setattr__(self, "op", name)

    def __repr__(self) -> str:
        return "Partial()" if self.op == "sum" else f"Partial({self.op!r})"


@final
@dataclass(frozen=True, slots=True)
class Shard(Placement):
    """Each rank of the axis holds a part of dimension `dim`; by default the parts of `torch.tensor_split`.

    Args:
        sizes: The ranks' proportions. `(5, 4)` splits nine heads of any width, and `(0, 1, 0)` gives everything
            to the second rank. With `segments`, this may also be one such tuple for each segment.
        segments: The proportions of consecutive stretches that are each split among all ranks, such as
            `(4, 1, 1)` for a fused QKV projection. A rank stores its parts in their global order.
        depth: Where several axes cut one dimension, the lowest depth cuts first, and the next cuts each of the
            resulting shards. Equal depths go in mesh order.
    """

    dim: int
    sizes: Any = None
    segments: Any = None
    _: KW_ONLY
    depth: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "dim", operator.index(self.dim))
        if self.segments is not None:
            object.__setattr__(self, "segments", _proportions("segments", self.segments))
        if self.sizes is None:
            return
        sizes = tuple(self.sizes)
        if sizes and isinstance(sizes[0], Sequence):
            count = len(self.segments or ())
            if len(sizes) != count:
                raise ValueError(f"Shard got sizes for {len(sizes)} segments, but segments={self.segments}.")
            object.__setattr__(self, "sizes", tuple(_proportions("sizes", row) for row in sizes))
        else:
            object.__setattr__(self, "sizes", _proportions("sizes", sizes))

    def __repr__(self) -> str:
        options = {"sizes": self.sizes, "segments": self.segments, "depth": self.depth}
        return f"Shard({self.dim}{''.join(f', {name}={value}' for name, value in options.items() if value)})"

    def moved(self, dim: int, depth: int | None = None) -> Shard:
        """The same split of another dimension."""
        depth = self.depth if depth is None else depth
        if dim == self.dim and depth == self.depth:
            return self
        return Shard(dim, self.sizes, self.segments, depth=depth)

    def cut(self, length: int, ranks: int) -> Cut:
        """How a dimension of this length falls to this many ranks."""
        stretches = _apportion(length, self.segments) if self.segments else (length,)
        sizes = self.sizes or (1,) * ranks
        rows: Any = sizes if isinstance(sizes[0], tuple) else (sizes,) * len(stretches)
        if any(len(row) != ranks for row in rows):
            raise ValueError(f"{self} does not fit a mesh axis of {ranks} ranks: give one size for each rank.")
        return tuple(_apportion(stretch, row) for stretch, row in zip(stretches, rows))

    def runs(self, length: int, ranks: int) -> list[tuple[int, int]]:
        """The dimension from start to end, as (owner, length) pairs."""
        return [(owner, size) for row in self.cut(length, ranks) for owner, size in enumerate(row) if size]

    @staticmethod
    def from_runs(dim: int, runs: Iterable[tuple[int, int]], ranks: int) -> Shard:
        """The inverse of `runs`, in the simplest spelling, so that equal splits compare equal."""
        rows = [[0] * ranks]
        previous = 0
        for owner, size in runs:
            if size:
                if owner < previous:
                    rows.append([0] * ranks)
                rows[-1][owner] += size
                previous = owner
        segments = _lowest_terms([sum(row) for row in rows]) if len(rows) > 1 else None
        if all(tuple(row) == _apportion(sum(row), (1,) * ranks) for row in rows):
            return Shard(dim, None, segments)
        sizes = [_lowest_terms(row) for row in rows]
        return Shard(dim, sizes[0] if len(set(sizes)) == 1 else sizes, segments)


def _proportions(name: str, values: Iterable[int]) -> tuple[int, ...]:
    proportions = tuple(map(operator.index, values))
    if not any(proportions) or min(proportions) < 0:
        raise ValueError(f"Shard got {name}={proportions}. Proportions cannot be negative, nor all zero.")
    return proportions


def _lowest_terms(values: Sequence[int]) -> tuple[int, ...]:
    divisor = math.gcd(*values)
    return tuple(value // divisor for value in values)


def _apportion(length: int, proportions: Sequence[int]) -> tuple[int, ...]:
    """Rounds down, then gives what is left to the first parts that were rounded, as `tensor_split` does."""
    total = sum(proportions)
    parts = [length * proportion // total for proportion in proportions]
    left = length - sum(parts)
    for index, proportion in enumerate(proportions):
        if left and length * proportion % total:
            parts[index] += 1
            left -= 1
    return tuple(parts)
