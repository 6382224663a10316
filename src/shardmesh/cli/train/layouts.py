"""The fastest layout in which a model keeps rows apart.

Nothing in transformers promises that, so it is tried: a row must get the logits that it gets alone, and they must not
move when its neighbour changes. The configuration rules out what only long rows would show, such as a sliding window.
"""

import contextlib
import dataclasses
import inspect
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

import shardmesh as sm
from shardmesh.cli.train.attention import attending_by_segments
from shardmesh.cli.train.batches import Collator, Layout
from shardmesh.cli.train.data.encoding import Example

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_MASKED_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


def choose_collator(model: "PreTrainedModel", seq_len: int, device: torch.device, is_float32: bool) -> Collator:
    network = model.get_base_model() if hasattr(model, "get_base_model") else model
    parameters = inspect.signature(type(network).forward).parameters
    padded = Collator(Layout.PADDED, seq_len, "logits_to_keep" in parameters, device)
    if "position_ids" in parameters:
        for layout in _candidates(model, seq_len):
            collator = dataclasses.replace(padded, layout=layout)
            is_right = _keeps_rows_apart(model, collator, rounding=1e-3 if is_float32 else 0.1)
            if sm.world().all_reduce(torch.tensor(int(is_right)), "min"):
                return collator
    return padded


def in_layout(model: "PreTrainedModel", layout: Layout) -> contextlib.AbstractContextManager[None]:
    """In this block, the model takes batches of that layout."""
    return attending_by_segments(model) if layout is Layout.SEGMENTS else contextlib.nullcontext()


def _candidates(model: "PreTrainedModel", seq_len: int) -> list[Layout]:
    config = model.config.get_text_config()
    if not set(getattr(config, "layer_types", None) or ()) <= _MASKED_LAYERS:
        return []
    has_window = (getattr(config, "sliding_window", None) or seq_len) < seq_len
    if has_window or getattr(config, "attention_chunk_size", None) or config._attn_implementation != "sdpa":
        return [Layout.POSITIONS]
    mesh: sm.DeviceMesh | None = getattr(model, "sharding_mesh", None)
    if mesh is not None and "cp" in mesh.names:  # Each segment would be traded between the ranks by itself.
        return [Layout.POSITIONS]
    return [Layout.SEGMENTS, Layout.POSITIONS]


@torch.no_grad()
def _keeps_rows_apart(model: "PreTrainedModel", collator: Collator, rounding: float) -> bool:
    config = model.config.get_text_config()
    length = min(12, (getattr(config, "max_position_embeddings", None) or 24) // 2)
    tokens = np.random.default_rng(0).integers(min(config.vocab_size, 256), size=(3, length), dtype=np.int32)
    # The rows begin alike, and the last of them, which is watched, sorts last.
    tokens[:, : length // 3] = tokens[0, : length // 3]
    tokens[:, length // 3] = 0, 0, 1
    neighbour, other_neighbour, row = (Example(ids, np.arange(length) > 0) for ids in tokens)

    def watched_logits(using: Collator, *rows: Example) -> Tensor:
        with in_layout(model, using.layout):
            return using([list(rows)])[0].logits(model)[0, 1 - length :]

    model.eval()
    alone = watched_logits(dataclasses.replace(collator, layout=Layout.PADDED), row)
    try:
        beside, beside_other = (watched_logits(collator, first, row) for first in (neighbour, other_neighbour))
    except (NotImplementedError, TypeError, ValueError, AttributeError):  # how models refuse such inputs
        return False
    return _difference(beside, beside_other) <= 1e-5 and _difference(beside, alone) <= rounding


def _difference(logits: Tensor, expected: Tensor) -> float:
    expected = expected.float()
    return float((logits - expected).norm() / (expected - expected.mean(-1, keepdim=True)).norm())
