"""Attention over rows that lie end to end, in time that grows with each row's length and not with their sum.

Rows that begin alike, as after a system prompt, hold those tokens once: a token's state depends only on what precedes
it, so each row gets what it would get alone.

    rows      a b c d | a b e | f g            segment 1: queries a b c d e, keys a b c d e, under a mask
    laid out  a b c d   e       f g            segment 2: queries f g, keys f g, causal
    position  0 1 2 3   2       0 1

The linear layers see one long sequence. Attention runs a segment at a time: one long row, or a few short ones.
"""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from shardmesh.cli.common import hf_extra

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_NAME = "shardmesh_segments"
_WORTH_SHARING = 1 / 8
"""The part of a row that must be shared. A row that shares needs a mask, which is slower than causal attention."""


class Placed(NamedTuple):
    """Where each token of a row lies in the sequence. The first `shared` of them belong to an earlier row."""

    places: NDArray[np.int64]
    shared: int


class Segments(NamedTuple):
    """`keys` has the places of each segment's keys, one segment after another. A mask of None means causal."""

    keys: Tensor
    query_counts: list[int]
    key_counts: list[int]
    masks: list[Tensor | None]


def place_rows(rows: list[NDArray[np.int32]], share: bool) -> list[Placed]:
    """Lays rows end to end. With `share`, a row reuses what it has in common with the one before, so sort them."""
    placed: list[Placed] = []
    total = 0
    for index, row in enumerate(rows):
        shared = _common_length(rows[index - 1], row) if share and index else 0
        if shared < _WORTH_SHARING * len(row):
            shared = 0
        places = np.arange(total - shared, total - shared + len(row))
        if shared:
            places[:shared] = placed[-1].places[:shared]
        placed.append(Placed(places, shared))
        total += len(row) - shared
    return placed


def _common_length(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def find_segments(rows: list[Placed], device: torch.device) -> Segments:
    limit = 128 if device.type == "cpu" else 1024  # A GPU prefers wasted arithmetic to many small kernels.
    groups: list[list[Placed]] = []
    query_counts: list[int] = []
    for row in rows:
        if own := len(row.places) - row.shared:
            if not groups or query_counts[-1] + own > limit:
                groups.append([])
                query_counts.append(0)
            groups[-1].append(row)
            query_counts[-1] += own
    keys = [np.unique(np.concatenate([row.places for row in group])) for group in groups]
    masks = [_mask(group, places, device) for group, places in zip(groups, keys)]
    return Segments(torch.from_numpy(np.concatenate(keys)).to(device), query_counts, list(map(len, keys)), masks)


def _mask(rows: list[Placed], keys: NDArray[np.int64], device: torch.device) -> Tensor | None:
    if len(rows) == 1 and not rows[0].shared:
        return None
    blocks = []
    for places, shared in rows:
        block = np.zeros((len(places) - shared, len(keys)), np.bool_)
        block[:, np.searchsorted(keys, places)] = np.tri(len(block), len(places), shared, np.bool_)
        blocks.append(block)
    return torch.from_numpy(np.concatenate(blocks))[None, None].to(device)


@contextlib.contextmanager
def attending_by_segments(model: "PreTrainedModel") -> Iterator[None]:
    """In here, a model that used PyTorch's attention takes `segments=`, and makes no mask of its own."""
    interface = hf_extra("transformers").AttentionInterface
    sdpa = interface()["sdpa"]

    def attend(
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        segments: Segments | None = None,
        **options: object,
    ) -> tuple[Tensor, None]:
        if segments is None or attention_mask is not None:
            raise NotImplementedError(f"{type(module).__name__} drops its keyword arguments, or makes its own mask")
        queries = query.split(segments.query_counts, 2)
        keys, values = (x.index_select(2, segments.keys).split(segments.key_counts, 2) for x in (key, value))
        parts = [sdpa(module, *segment, **options)[0] for segment in zip(queries, keys, values, segments.masks)]
        return torch.cat(parts, 1), None

    interface.register(_NAME, attend)
    model.set_attn_implementation(_NAME)
    try:
        yield
    finally:
        model.set_attn_implementation("sdpa")
