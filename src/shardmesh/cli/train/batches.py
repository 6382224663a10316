"""Rows and windows as the tensors of a model's call."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from shardmesh.cli.train.attention import find_segments, place_rows
from shardmesh.cli.train.data.encoding import Example

IGNORED = -100

_NOTHING = Example(np.zeros(2, np.int32), np.zeros(2, np.bool_))
"""For a rank with no row left in a step. It must still call the model, with the others."""


class Layout(enum.Enum):
    """How rows are kept apart, from the fastest way to the one that every causal model allows."""

    SEGMENTS = "a batch's packs are one sequence, and attention takes it in segments"
    POSITIONS = "each pack is a sequence, which transformers masks where the positions start again"
    PADDED = "each row is a sequence, padded at its end"


@dataclass(frozen=True)
class Batch:
    """One call of the model. `targets` go with the logits at the places `columns` of a sequence, or with all."""

    inputs: dict[str, object]
    targets: Tensor
    counted: int
    columns: Tensor | None = None

    def logits(self, model: nn.Module) -> Tensor:
        output = model(**self.inputs)
        logits = output if isinstance(output, Tensor) else output.logits
        return logits if self.columns is None else logits.index_select(1, self.columns)

    def summed_loss(self, model: nn.Module) -> Tensor:
        logits = self.logits(model).flatten(0, 1).float()
        return F.cross_entropy(logits, self.targets.flatten(), ignore_index=IGNORED, reduction="sum")


def window_batch(
    windows: Sequence[NDArray[np.integer]], length: int, device: torch.device, options: dict[str, object]
) -> Batch:
    inputs = np.zeros((max(1, len(windows)), length), np.int64)
    targets = np.full_like(inputs, IGNORED)
    for row, window in enumerate(windows):
        inputs[row, : len(window) - 1], targets[row, : len(window) - 1] = window[:-1], window[1:]
    counted = int((targets != IGNORED).sum())
    return Batch({"input_ids": _tensor(inputs, device), **options}, _tensor(targets, device), counted)


@dataclass(frozen=True)
class Collator:
    """Makes batches of packs. With `chooses_logits`, the model computes its head only where a token is counted."""

    layout: Layout
    seq_len: int
    chooses_logits: bool
    device: torch.device

    def __call__(self, packs: list[list[Example]]) -> list[Batch]:
        packs = [[_trimmed(row) for row in pack] for pack in packs] or [[_NOTHING]]
        if self.layout is Layout.POSITIONS:
            return [self._end_to_end(pack) for pack in packs]
        rows = [row for pack in packs for row in pack]
        if self.layout is Layout.SEGMENTS:
            return [self._end_to_end(sorted(rows, key=lambda row: row.tokens.tobytes()))]
        rows.sort(key=lambda row: -len(row.tokens))
        batches = []
        while rows:  # Rows of like length go together, and padding never makes a batch larger than was asked for.
            count = max(1, len(packs) * self.seq_len // len(rows[0].tokens))
            batches.append(self._padded(rows[:count]))
            del rows[:count]
        return batches

    def _end_to_end(self, rows: list[Example]) -> Batch:
        placed = place_rows([row.tokens[:-1] for row in rows], share=self.layout is Layout.SEGMENTS)
        tokens = np.concatenate([row.tokens[shared:-1] for row, (_, shared) in zip(rows, placed)])
        positions = np.concatenate([np.arange(shared, len(places)) for places, shared in placed])
        columns = np.concatenate([places[row.counted[1:]] for row, (places, _) in zip(rows, placed)])
        targets = np.concatenate([row.tokens[row.counted] for row in rows])
        inputs: dict[str, object] = {"position_ids": _tensor(positions[None], self.device)}
        if self.layout is Layout.SEGMENTS:
            inputs["segments"] = find_segments(placed, self.device)
        return self._batch(tokens[None], columns, targets[None], inputs)

    def _padded(self, rows: list[Example]) -> Batch:
        """Padding comes after every real token, so a causal model needs no mask for it."""
        tokens = np.zeros((len(rows), len(rows[0].tokens)), np.int32)
        counted = np.zeros(tokens.shape, np.bool_)
        for index, row in enumerate(rows):
            tokens[index, : len(row.tokens)], counted[index, : len(row.tokens)] = row.tokens, row.counted
        columns = np.flatnonzero(counted[:, 1:].any(0))
        return self._batch(tokens[:, :-1], columns, np.where(counted, tokens, IGNORED)[:, columns + 1], {})

    def _batch(
        self,
        tokens: NDArray[np.integer],
        columns: NDArray[np.integer],
        targets: NDArray[np.integer],
        inputs: dict[str, object],
    ) -> Batch:
        counted = int((targets != IGNORED).sum())
        if not counted:
            columns, targets = np.zeros(1, np.int64), np.full((1, 1), IGNORED)
        inputs = {"input_ids": _tensor(tokens, self.device), "use_cache": False, **inputs}
        if self.chooses_logits:
            inputs["logits_to_keep"] = _tensor(columns, self.device)
            return Batch(inputs, _tensor(targets, self.device), counted)
        return Batch(inputs, _tensor(targets, self.device), counted, _tensor(columns, self.device))


def _trimmed(row: Example) -> Example:
    """What follows the last counted token changes no loss."""
    length = len(row.counted) - int(row.counted[::-1].argmax())
    return Example(row.tokens[:length], row.counted[:length])


def _tensor(values: NDArray[np.integer], device: torch.device) -> Tensor:
    return torch.from_numpy(values.astype(np.int64, order="C")).to(device)
