"""Who owns what. A plan follows from the model and the configuration alone, so every rank and run makes the same."""

import functools
import heapq
import itertools
import math
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from shardmesh._display import plain_text
from shardmesh.layout import Placement, Replicate, Shard
from shardmesh.parallel.fsdp.config import FSDPConfig, ShardingStrategy, matches
from shardmesh.parallel.fsdp.units import Site, Unit, unmatched
from shardmesh.parallel.stationary import Stationary
from shardmesh.parallel.subclasses import why_whole
from shardmesh.tensor import local_of

_BUCKET_BYTES = 25 * 2**20


@dataclass(frozen=True)
class ParameterPlan:
    """Where one parameter lives. Ranks are counted over the axes that shard, in row-major order.

    `rows[r]` is how many rows rank `r` owns of what FSDP gathers, which under tensor parallelism is this rank's
    tensor-parallel shard. It is `None` where every rank keeps a copy. `placements` says the same by axis.

    The gradient is summed over the axes of `placements`, and divided by `divisor`. Those in `shard_axes` split the
    rows, in that order, and the others keep copies. A weight that `stays` is not gathered over the first of them when
    its module runs. A `note` says why FSDP leaves the parameter as it is.
    """

    name: str
    layer: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int
    strategy: ShardingStrategy
    rows: tuple[int, ...] | None
    owners: tuple[int, ...]
    always_gathered: bool
    bucket: int
    placements: Mapping[str, Placement]
    shard_axes: tuple[str, ...]
    divisor: int
    note: str
    stays: bool

    @property
    def offsets(self) -> tuple[int, ...]:
        """The first row of each owner."""
        starts = [0, *itertools.accumulate(self.rows or ())]
        return tuple(starts[owner] if self.rows else 0 for owner in self.owners)


class FSDPPlan(Mapping[str, ParameterPlan]):
    """Maps each parameter's name to its `ParameterPlan`, and prints as a table."""

    def __init__(
        self,
        units: list[Unit],
        config: FSDPConfig,
        mesh: Mapping[str, int],
        shard_axes: tuple[str, ...],
        shapes: Mapping[str, Sequence[int]] | None = None,
        stationary: Mapping[str, Stationary] | None = None,
    ) -> None:
        """`mesh` has the sizes of FSDP's axes, of which those outside `shard_axes` keep copies.

        `shapes` stands in for the parameters' tensor-parallel shards, where the model has not been split.
        `stationary` has the units whose weights stay on their ranks.
        """
        self.mesh, self.shard_axes, self.stationary = dict(mesh), shard_axes, dict(stationary or {})
        grid = [mesh[axis] for axis in shard_axes]
        ranks = math.prod(grid)
        homes: dict[int, list[tuple[Unit, Site]]] = {}
        for unit in units:
            for site in unit.sites:
                homes.setdefault(id(site.parameter), []).append((unit, site))
        names = [[site.name for _, site in places] for places in homes.values()]
        layers = [places[0][0].name for places in homes.values()]
        parameters = [places[0][1].parameter for places in homes.values()]
        kept = [any(site.always_gathered for _, site in places) for places in homes.values()]
        sizes = [parameter.numel() * parameter.element_size() for parameter in parameters]
        strategies = _strategies(names, config)
        copied = {layer for layer, strategy in zip(layers, strategies) if strategy is ShardingStrategy.REPLICATE}
        strategies = [ShardingStrategy.FULL if key in self.stationary else its for key, its in zip(layers, strategies)]
        layerwise = [strategy is ShardingStrategy.LAYERWISE for strategy in strategies]
        owner_of = _balance(_totals(itertools.compress(zip(layers, sizes), layerwise)), ranks)
        bucket_of = _buckets(_totals(zip(zip(layers, kept), sizes)), _bucket_limit(units, config), self.stationary)

        self.ranks = ranks
        self._entries: dict[str, ParameterPlan] = {}
        for (name, *_), layer, parameter, keep, size, strategy in zip(
            names, layers, parameters, kept, sizes, strategies
        ):
            local, note = local_of(parameter), why_whole(parameter)
            shape = shapes[name] if shapes else local.shape
            rows: tuple[int, ...] | None
            splits: list[Placement] = [Shard(0)] * len(grid)
            axes, share = shard_axes, None
            if (staying := self.stationary.get(layer)) is not None:
                others = () if layer in copied else tuple(axis for axis in shard_axes if axis != staying.axis)
                axes, share = (staying.axis, *others), staying.shards.get(name.removeprefix(f"{layer}."))
                rows, splits = _shares_first(shape[0], share or Shard(0), [mesh[axis] for axis in axes])
            elif not shape or note or strategy is ShardingStrategy.REPLICATE:  # a scalar has no rows to split
                rows, strategy, splits = None, ShardingStrategy.REPLICATE, [Replicate()] * len(grid)
            elif strategy is ShardingStrategy.LAYERWISE:
                rows = tuple(shape[0] * (rank == owner_of[layer]) for rank in range(ranks))
                splits = _one_owner(owner_of[layer], tuple(grid))
            else:
                rows = _even_rows(shape[0], tuple(grid))
            owners = _holders(rows, len(rows) if rows else ranks)
            if strategy is ShardingStrategy.LAYERWISE:
                owners = (owner_of[layer],)
            self._entries[name] = ParameterPlan(
                name=name,
                layer=layer,
                shape=tuple(parameter.shape),
                dtype=parameter.dtype,
                nbytes=size,
                strategy=strategy,
                rows=rows,
                owners=owners,
                always_gathered=keep,
                bucket=bucket_of[layer, keep],
                placements={**dict.fromkeys(mesh, Replicate()), **dict(zip(axes, splits))},
                shard_axes=axes,
                divisor=math.prod(mesh.values()),
                note=note,
                stays=share is not None,
            )

    def __getitem__(self, name: str) -> ParameterPlan:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def always_gathered(self) -> list[str]:
        return [name for name, entry in self.items() if entry.always_gathered]

    def __rich__(self) -> Table:
        total = decimal(sum(entry.nbytes for entry in self.values()))
        columns = ("parameter", "layer", "shape", "bytes", "strategy", "owners", "offsets", "always gathered", "")
        table = Table(*columns, box=None, caption=f"{len(self)} parameters, {total}, over {self.ranks} ranks")
        for entry in self.values():
            cells = (entry.name, entry.layer, str(list(entry.shape)), f"{entry.nbytes:,}", entry.strategy.value)
            placed = (_brief(entry.owners), _brief(entry.offsets), "yes" if entry.always_gathered else "", entry.note)
            table.add_row(*map(Text, (*cells, *placed)))
        return table

    __repr__ = plain_text


def _strategies(names: list[list[str]], config: FSDPConfig) -> list[ShardingStrategy]:
    """The strategy of each parameter, given all of its names."""
    if not isinstance(config.strategy, Mapping):
        return [ShardingStrategy(config.strategy)] * len(names)
    found, used = [], set()
    for aliases in names:
        paths = [path for name in aliases for path in itertools.accumulate(name.split("."), "{}.{}".format)]
        patterns = [pattern for pattern in config.strategy if any(matches(pattern, path) for path in paths)]
        used.update(patterns)
        found.append(ShardingStrategy(config.strategy[patterns[0]]) if patterns else ShardingStrategy.FULL)
    for pattern in config.strategy:
        if pattern not in used:
            raise unmatched("strategy", pattern, [aliases[0] for aliases in names])
    return found


@functools.lru_cache(256)
def _even_rows(length: int, grid: tuple[int, ...]) -> tuple[int, ...]:
    """Each rank's rows, where the axes of these sizes cut one after the other."""
    rows: tuple[int, ...] = (length,)
    for size in grid:
        rows = tuple(part for stretch in rows for part in Shard(0).cut(stretch, size)[0])
    return rows


@functools.lru_cache(256)
def _holders(rows: tuple[int, ...] | None, ranks: int) -> tuple[int, ...]:
    return tuple(rank for rank in range(ranks) if rows is None or rows[rank])


def _shares_first(length: int, share: Shard, grid: list[int]) -> tuple[tuple[int, ...], list[Placement]]:
    """Each rank's rows and each axis's placement, where the first axis cuts as `share` says and the rest evenly."""
    rows = tuple(part for stretch in share.cut(length, grid[0])[0] for part in _even_rows(stretch, tuple(grid[1:])))
    return rows, [share, *[Shard(0, depth=1)] * (len(grid) - 1)]


def _one_owner(owner: int, grid: tuple[int, ...]) -> list[Placement]:
    coords = np.unravel_index(owner, grid)
    return [Shard(0, [int(at == index) for at in range(size)]) for index, size in zip(coords, grid)]


def _totals(pairs: Iterator[tuple[object, int]]) -> Counter:
    totals: Counter = Counter()
    for key, size in pairs:
        totals[key] += size
    return totals


def _balance(layers: Counter[str], ranks: int) -> dict[str, int]:
    """Gives the largest layer left to the rank that holds least."""
    loads = [(0, rank) for rank in range(ranks)]
    owners = {}
    for layer, size in layers.most_common():
        load, owners[layer] = loads[0]
        heapq.heapreplace(loads, (load + size, owners[layer]))
    return owners


def _bucket_limit(units: list[Unit], config: FSDPConfig) -> float:
    """In bytes. Several buckets are whole at a time, so joining blocks costs memory, of which a GPU has little."""
    if config.bucket_mb is not None:
        return config.bucket_mb * 2**20
    if config.device is not None:
        on_gpu = torch.device(config.device).type == "cuda"
    else:  # A model that has no memory yet gets it on the GPU, if there is one.
        kinds = {site.parameter.device.type for unit in units for site in unit.sites}
        on_gpu = torch.cuda.device_count() > 0 if kinds == {"meta"} else "cuda" in kinds
    blocks = [{id(site.parameter): site.parameter for site in unit.sites} for unit in units if on_gpu and unit.is_block]
    largest = max((sum(x.numel() * x.element_size() for x in block.values()) for block in blocks), default=math.inf)
    return min(largest, _BUCKET_BYTES)


def _buckets(layers: Counter[tuple[str, bool]], limit: float, alone: Container[str]) -> dict[tuple[str, bool], int]:
    """Packs neighbouring layers together. Always-gathered parameters live longer, so they fill buckets of their own."""
    numbers = itertools.count()
    filling: dict[bool, tuple[int, int]] = {}
    buckets = {}
    for (layer, keep), size in layers.items():
        if layer in alone:
            buckets[layer, keep] = next(numbers)
            continue
        if keep not in filling or filling[keep][1] + size > limit:
            filling[keep] = (next(numbers), 0)
        buckets[layer, keep], filled = filling[keep]
        filling[keep] = (buckets[layer, keep], filled + size)
    return buckets


def _brief(numbers: tuple[int, ...]) -> str:
    return ", ".join(map(str, numbers if len(numbers) <= 6 else (*numbers[:3], "...", numbers[-1])))
