"""Which rank writes which piece. Each distinct piece is written once, by the holder that has least to write."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from shardmesh.checkpoint.manifest import dtype_name
from shardmesh.checkpoint.models import shard_of
from shardmesh.comm import Group
from shardmesh.errors import CheckpointError
from shardmesh.tensor import DTensor, checksum

Corners = tuple[tuple[int, int], ...]


class Holding(NamedTuple):
    """What one rank has of one tensor."""

    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    # The ranks that hold one value between them: a DTensor's mesh, or this rank alone.
    team: tuple[int, ...]
    # Tells whether teams hold equal values. A team of everyone needs none.
    fingerprint: int | None
    boxes: tuple[Corners, ...]


class Task(NamedTuple):
    """Write box number `box` of the writer's own holding, as a piece of this variant of the tensor."""

    key: str
    variant: int
    box: int


def holding(key: str, tensor: Tensor, group: Group, teams: dict[int, tuple[int, ...]]) -> Holding:
    """`teams` remembers each mesh's ranks within the group."""
    local, pieces = shard_of(tensor)
    team: tuple[int, ...] = (group.rank,)
    if isinstance(tensor, DTensor):
        if id(tensor.mesh) not in teams:
            if not set(tensor.mesh.ranks) <= set(group.ranks):
                raise CheckpointError(f"{key!r} lies on ranks {list(tensor.mesh.ranks)}, but only {group} is saving.")
            teams[id(tensor.mesh)] = tuple(map(group.ranks.index, tensor.mesh.ranks))
        team = teams[id(tensor.mesh)]
    fingerprint = None if len(team) == group.size else int(checksum(local))
    boxes = tuple(tuple((side.start, side.stop) for side in box) for box, _ in pieces)
    return Holding(dtype_name(tensor.dtype), tensor.dtype.itemsize, tuple(tensor.shape), team, fingerprint, boxes)


def assign(holdings: Sequence[dict[str, Holding]]) -> tuple[dict[str, list[dict[str, Any]]], list[list[Task]]]:
    """The manifest's table of tensors, as yet without pieces, and each rank's tasks. Every rank finds the same."""
    table: dict[str, list[dict[str, Any]]] = {}
    tasks: list[list[Task]] = [[] for _ in holdings]
    load, shared = [0] * len(holdings), []
    for key in dict.fromkeys(key for held in holdings for key in held):
        table[key] = []
        for variant, ranks in enumerate(_variants(key, holdings)):
            first = holdings[ranks[0]][key]
            listing = {"ranks": ranks} if variant else {}
            table[key].append({**listing, "dtype": first.dtype, "shape": first.shape, "pieces": []})
            offers: dict[Corners, dict[int, int]] = defaultdict(dict)
            for rank in ranks:
                for index, box in enumerate(holdings[rank][key].boxes):
                    offers[box][rank] = index
            for box, holders in offers.items():
                shared.append((math.prod(stop - start for start, stop in box) * first.itemsize, key, variant, holders))
    # Pieces with no choice first, then the largest: the small ones even out the rest.
    for size, key, variant, holders in sorted(shared, key=lambda piece: (len(piece[3]) > 1, -piece[0])):
        rank = min(holders, key=load.__getitem__)
        load[rank] += size
        tasks[rank].append(Task(key, variant, holders[rank]))
    return table, tasks


def _variants(key: str, holdings: Sequence[dict[str, Holding]]) -> list[list[int]]:
    """The ranks that have this tensor, grouped by its value."""
    teams: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for rank, held in enumerate(holdings):
        if key in held:
            teams[held[key].team].append(rank)
    variants: dict[Any, list[int]] = defaultdict(list)
    for team, ranks in teams.items():
        held_by = [holdings[rank][key] for rank in ranks]
        kinds = {(held.dtype, held.shape) for held in held_by}
        if len(ranks) < len(team) or len(kinds) > 1:
            raise CheckpointError(
                f"{key!r} is a DTensor on ranks {list(team)}, but they did not all pass the same one."
            )
        variants[*kinds, frozenset((held.boxes, held.fingerprint) for held in held_by)] += ranks
    return list(variants.values())
