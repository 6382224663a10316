"""The one plan of a sharded model. It is pure data, which `planning.make_plan` works out with no running ranks."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from rich.table import Table
from rich.text import Text

from shardmesh._display import plain_text
from shardmesh.layout import Placement, Shard
from shardmesh.parallel.fsdp.config import FSDPConfig
from shardmesh.parallel.fsdp.plan import FSDPPlan
from shardmesh.parallel.tp.plan import TensorParallelPlan


@dataclass(frozen=True)
class ParameterSharding:
    """How one parameter lies on the mesh. An axis that is not named holds copies.

    Attributes:
        stored: Its placement on each axis between steps. Axes of one depth cut it in this order.
        computed: Its placement while its module runs.
        gradient_axes: The axes over which its gradient is summed, to be divided by `divisor`.
        note: Why it stays whole, if it cannot be sharded.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    stored: Mapping[str, Placement]
    computed: Mapping[str, Placement]
    gradient_axes: tuple[str, ...]
    divisor: int
    note: str = ""


@dataclass(frozen=True, repr=False, eq=False)
class ShardingPlan(Mapping[str, ParameterSharding]):
    """Maps each parameter's name to its `ParameterSharding`, and prints as a table.

    Attributes:
        mesh: The size of each axis.
        tensor_parallel: Which modules compute on split weights, if any do.
        fsdp: Which parameters are gathered together, and who owns their rows, if FSDP stores them.
    """

    mesh: Mapping[str, int]
    config: FSDPConfig
    parameters: Mapping[str, ParameterSharding] = field(default_factory=dict)
    tensor_parallel: TensorParallelPlan | None = None
    fsdp: FSDPPlan | None = None

    def __getitem__(self, name: str) -> ParameterSharding:
        return self.parameters[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.parameters)

    def __len__(self) -> int:
        return len(self.parameters)

    def __deepcopy__(self, memo: object) -> "ShardingPlan":
        return self

    def stored_shape(self, name: str, coords: Mapping[str, int]) -> tuple[int, ...]:
        """What the rank at `coords` holds of a parameter between steps. Axes that are left out count as 0."""
        return local_shape(self[name].shape, self[name].stored, self.mesh, coords)

    def __rich__(self) -> Table:
        rows: dict[tuple[str, ...], list[str]] = {}
        for name, entry in self.items():
            summed = " × ".join(axis for axis in entry.gradient_axes if self.mesh[axis] > 1)
            cells = (
                str(list(entry.shape)),
                self._show(entry.stored),
                self._show(entry.computed),
                f"sum over {summed}, / {entry.divisor}" if summed else "",
                str(list(self.stored_shape(name, {}))),
                entry.note,
            )
            rows.setdefault((re.sub(r"\.\d+\.", ".*.", name), *cells), []).append(name)
        columns = ("parameter", "shape", "stored", "computed", "gradient", "on rank 0", "")
        title = f"{len(self)} parameters on {math.prod(self.mesh.values())} ranks: {dict(self.mesh)}"
        table = Table(*columns, title=Text(title), title_justify="left", box=None)
        for (pattern, *others), names in rows.items():
            table.add_row(*map(Text, (names[0] if len(names) == 1 else f"{pattern} ({len(names)})", *others)))
        return table

    def _show(self, placements: Mapping[str, Placement]) -> str:
        cuts = [
            f"{axis}: dim {p.dim}" for axis, p in placements.items() if isinstance(p, Shard) and self.mesh[axis] > 1
        ]
        return ", ".join(cuts) or "whole"

    __repr__ = plain_text


def local_shape(
    shape: tuple[int, ...], placements: Mapping[str, Placement], mesh: Mapping[str, int], coords: Mapping[str, int]
) -> tuple[int, ...]:
    """What is left of `shape` at `coords`, once the axes have cut it by depth, and then in the order given."""
    lengths = list(shape)
    shards = [(axis, placement) for axis, placement in placements.items() if isinstance(placement, Shard)]
    for axis, shard in sorted(shards, key=lambda pair: pair[1].depth):
        lengths[shard.dim] = sum(segment[coords.get(axis, 0)] for segment in shard.cut(lengths[shard.dim], mesh[axis]))
    return tuple(lengths)
