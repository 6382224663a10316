"""Which rank writes which piece of a checkpoint, decided in time that does not grow with ranks times tensors.

A tensor lies on a *mesh*, which for a plain tensor is one rank. A *copy* is a set of the mesh's ranks that hold the
tensor exactly once between them, and is named by its first rank. One copy of each distinct value is written.

1. Most tensors are *common*: every rank has one under that key, and all meshes hold the same value. One all-reduce
   over the first rank's list of tensors finds those.
2. Each rank reports its boxes to the first rank: once for each layout of common tensors, and once for any other tensor.
3. The first rank deals the tensors out among their copies, and tells everyone.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn

from shardmesh.checkpoint.collector import collector_paused
from shardmesh.checkpoint.manifest import dtype_name
from shardmesh.comm import Group
from shardmesh.comm.agreement import broadcast_json, gather_json, on_first
from shardmesh.deferred.models import shard_of
from shardmesh.deferred.sources import box_shape
from shardmesh.errors import CheckpointError
from shardmesh.layout import Layout
from shardmesh.tensor import DTensor, checksum

_SMALL = 16 << 10
"""Tensors under this many bytes go to their first copy, so that a load need not open a file for each."""


class Share(NamedTuple):
    """What one rank holds of any tensor with a certain layout. Ranks are numbered within the group that saves."""

    layout: int
    """A hash of the tensor's shape, its placements and the mesh's shape."""
    mesh: int
    """A hash of the mesh's ranks."""
    mesh_size: int
    copy: int
    shape: Sequence[int]
    boxes: Sequence[Sequence[Sequence[int]]]
    """The start and the shape of each piece."""


class Holding(NamedTuple):
    """What one rank holds of one tensor."""

    share: Share
    dtype: str
    nbytes: int
    is_frozen: bool
    checksum: int
    """Of this rank's values, to compare them with another mesh's. It is 0 if there can be no other."""


class Report(NamedTuple):
    """What a rank tells the first."""

    common: Sequence[Share | None]
    """Its share of each layout in the outline."""
    others: Mapping[str, Holding]


class Assignment(NamedTuple):
    """The manifest's two tables, and the copies that write each tensor; None stands for all."""

    tensors: dict[str, list[dict[str, Any]]]
    tilings: list[list[Any]]
    writers: dict[str, list[int] | None]


Outline = list[tuple[str, int, int, int]]
"""For each of the first rank's tensors: its key, the number of its layout, a hash of its description, and its mesh."""


def plan(held: dict[str, Holding], group: Group) -> tuple[list[str], Assignment | None]:
    """The keys of which this rank writes its pieces; and on the first rank, the whole assignment."""
    outline = broadcast_json(group, "save: outline", outline_of(held) if group.rank == 0 else [])
    votes = votes_on(outline, held)
    totals = group.all_reduce(votes, label="save: common tensors") if group.size > 1 else votes
    common = common_layouts(outline, held, totals, group.size)
    with collector_paused():
        reports = gather_json(group, "save: reports", report_of(held, common))
    assignment = None

    @collector_paused()
    def decide() -> dict[str, list[int] | None]:
        nonlocal assignment
        assignment = assign(held, common, [parse_report(report) for report in reports])
        return assignment.writers

    writers = on_first(group, "save: assign", decide)
    return [key for key, x in held.items() if (copies := writers[key]) is None or x.share.copy in copies], assignment


def holdings(tensors: Mapping[str, Tensor], group: Group) -> dict[str, Holding]:
    shares: dict[object, Share] = {}
    held, numbers = {}, {rank: number for number, rank in enumerate(group.ranks)}
    for key, x in tensors.items():
        layout = x.sharding if isinstance(x, DTensor) else x.shape
        if layout not in shares:
            if isinstance(layout, Layout) and not numbers.keys() >= set(layout.mesh.ranks):
                raise CheckpointError(f"{key!r} lies on ranks {list(layout.mesh.ranks)}, but only {group} is saving.")
            shares[layout] = _share_of(x, numbers, group.rank)
        share, is_frozen = shares[layout], isinstance(x, nn.Parameter) and not x.requires_grad
        values = 0 if share.mesh_size == group.size else int(checksum(shard_of(x)[0]))
        held[key] = Holding(share, dtype_name(x.dtype), math.prod(share.shape) * x.dtype.itemsize, is_frozen, values)
    return held


def _share_of(x: Tensor, numbers: dict[int, int], rank: int) -> Share:
    shape, boxes = list(x.shape), [([side.start for side in box], box_shape(box)) for box, _ in shard_of(x)[1]]
    if not isinstance(x, DTensor):
        return Share(_hash(shape), _hash((rank,)), 1, rank, shape, boxes)
    mesh, first = x.mesh, 0
    for size, index, placement in zip(mesh.shape, mesh.coords, x.placements):
        first = first * size + (index if placement.is_replicate() else 0)
    ranks = tuple(numbers[rank] for rank in mesh.ranks)
    return Share(_hash(shape, mesh.shape, x.placements), _hash(ranks), mesh.size, ranks[first], shape, boxes)


def _hash(*values: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(values).encode()) >> 1


def _description(x: Holding) -> int:
    return _hash(x.share.layout, x.dtype, x.is_frozen)


# Step 1: finding the common tensors


def outline_of(held: Mapping[str, Holding]) -> Outline:
    layouts: dict[tuple[int, int], int] = {}
    return [
        (key, layouts.setdefault((x.share.layout, x.share.mesh), len(layouts)), _description(x), x.share.mesh)
        for key, x in held.items()
    ]


def votes_on(outline: Outline, held: Mapping[str, Holding]) -> Tensor:
    """Three hashes for each tensor: its description; this rank's values; and those again if on the first's mesh."""
    shares: dict[int, Share] = {}
    votes = []
    for key, layout, _, first_mesh in outline:
        x = held.get(key)
        if x is None or shares.setdefault(layout, x.share) != x.share:
            votes.append((0, 0, 0))
        else:
            values = _hash(x.share.boxes, x.checksum) if x.checksum else 0
            votes.append((_description(x), values, values if x.share.mesh == first_mesh else 0))
    return torch.tensor(votes, dtype=torch.int64, device="cpu")


def common_layouts(outline: Outline, held: Mapping[str, Holding], totals: Tensor, ranks: int) -> dict[str, int]:
    """The common tensors, with their layouts' numbers. Equal hashes add up to a multiple of the first, modulo 2**64."""
    common = {}
    for (key, layout, description, _), (descriptions, values, on_first_mesh) in zip(outline, totals.tolist()):
        if (descriptions - ranks * description) % 2**64 == 0:
            meshes = ranks // held[key].share.mesh_size
            if (values - meshes * on_first_mesh) % 2**64 == 0:
                common[key] = layout
    return common


# Step 2: reporting


def report_of(held: Mapping[str, Holding], common: Mapping[str, int]) -> Report:
    shares = {layout: held[key].share for key, layout in common.items()}
    others = {key: x for key, x in held.items() if key not in common}
    return Report([shares.get(layout) for layout in range(max(shares, default=-1) + 1)], others)


def parse_report(report: Any) -> Report:
    """A report that has been through JSON."""
    common, others = report
    others = {key: Holding(Share(*share), *rest) for key, (share, *rest) in others.items()}
    return Report([Share(*share) if share else None for share in common], others)


# Step 3: dealing out


class _Value:
    """A distinct value's holders, as the pieces of each copy. All common tensors of one layout use the same."""

    def __init__(self, shares: Iterable[tuple[int, Share]]) -> None:
        self.ranks: list[int] = []
        self.pieces: dict[int, list[Any]] = defaultdict(list)
        self.tilings: dict[int, int] = {}
        """For each copy that writes something, its place in the manifest's table."""
        for rank, share in shares:
            self.ranks.append(rank)
            self.pieces[share.copy] += [(rank, *box) for box in share.boxes]
        self.copies = tuple(self.pieces)


def assign(first: Mapping[str, Holding], common: Mapping[str, int], reports: Sequence[Report]) -> Assignment:
    """Decides who writes what. `first` is what the first rank holds."""
    by_layout = {
        layout: _Value((rank, share) for rank, report in enumerate(reports) if (share := report.common[layout]))
        for layout in set(common.values())
    }
    values = {key: [(first[key], by_layout[layout])] for key, layout in common.items()}
    holders: dict[str, dict[int, Holding]] = defaultdict(dict)
    for rank, report in enumerate(reports):
        for key, x in report.others.items():
            holders[key][rank] = x
    values |= {key: _distinct_values(key, held) for key, held in holders.items()}

    result = Assignment({}, [], {})
    turns: Counter[tuple[bool, int]] = Counter()
    # The largest go first, and the small ones even out the rest. Frozen ones take turns of their own, and so land in
    # the same files at every save.
    for key in sorted(values, key=lambda key: -values[key][0][0].nbytes):
        variants: list[dict[str, Any]] = []
        writers = []
        for x, value in values[key]:
            copy = value.copies[0]
            if x.nbytes >= _SMALL:
                turn = x.is_frozen, len(value.copies)
                copy = value.copies[turns[turn] % len(value.copies)]
                turns[turn] += 1
            if copy not in value.tilings:
                value.tilings[copy] = len(result.tilings)
                result.tilings.append(value.pieces[copy])
            variant = {"dtype": x.dtype, "shape": x.share.shape, "tiling": value.tilings[copy]}
            if x.is_frozen:
                variant["frozen"] = True
            variants.append({"ranks": value.ranks, **variant} if variants else variant)
            writers.append(copy)
        result.tensors[key] = variants
        result.writers[key] = writers if any(len(value.copies) > 1 for _, value in values[key]) else None
    return result


def _distinct_values(key: str, holders: Mapping[int, Holding]) -> list[tuple[Holding, _Value]]:
    meshes: dict[int, list[int]] = defaultdict(list)
    for rank, x in holders.items():
        meshes[x.share.mesh].append(rank)
    alike: dict[object, list[int]] = defaultdict(list)
    for ranks in meshes.values():
        held = [holders[rank] for rank in ranks]
        if len(ranks) < held[0].share.mesh_size or len({(x.share.layout, x.dtype, x.is_frozen) for x in held}) > 1:
            raise CheckpointError(
                f"{key!r} is a DTensor on {held[0].share.mesh_size} ranks, among them rank {ranks[0]}, "
                "but they did not all pass the same one."
            )
        alike[_description(held[0]), frozenset((repr(x.share.boxes), x.checksum) for x in held)] += ranks
    return [(holders[ranks[0]], _Value((rank, holders[rank].share) for rank in ranks)) for ranks in alike.values()]
