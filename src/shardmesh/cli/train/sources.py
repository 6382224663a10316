"""What a run learns from: windows of a text, or packs of rows. Both give batches by index."""

import argparse
import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

import shardmesh as sm
from shardmesh.cli.train import settings
from shardmesh.cli.train.batches import Batch, Collator, window_batch
from shardmesh.cli.train.data.cache import read_facts
from shardmesh.cli.train.data.encoding import encode_rows
from shardmesh.cli.train.data.files import DataFile
from shardmesh.cli.train.data.packing import Packs, pack_rows
from shardmesh.cli.train.data.sharing import once_per_host
from shardmesh.cli.train.data.text import Windows, encode_text
from shardmesh.cli.train.layouts import in_layout
from shardmesh.cli.train.report import preparation_bar

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_PROMPT_TOKENS = 8


@dataclasses.dataclass(frozen=True)
class Inputs:
    """The files of a run, and where their tokens are kept."""

    training: DataFile
    evaluation: DataFile | None
    cache: Path


def open_data(
    world: sm.Group, args: argparse.Namespace, inputs: Inputs, tokenizer: "PreTrainedTokenizerBase | None", limit: int
) -> tuple[Windows | Packs, Packs | None]:
    """The data to train on, and to evaluate on. It settles `args.seq_len`, of which the model allows `limit`."""

    def prepare() -> dict[str, Any]:
        with preparation_bar(is_shown=world.rank == 0) as bar:
            if args.data:
                encoded = encode_rows(inputs.training, tokenizer, inputs.cache, bar)
                seq_len = args.seq_len or settings.fitting_length(read_facts(encoded)["longest"], limit)
                training = pack_rows(inputs.training, encoded, seq_len)
            else:
                training, seq_len = encode_text(inputs.training, tokenizer, inputs.cache, bar), args.seq_len
            entries = {"seq_len": seq_len, "training": str(training)}
            if file := inputs.evaluation:
                entries["evaluation"] = str(pack_rows(file, encode_rows(file, tokenizer, inputs.cache, bar), seq_len))
        return entries

    entries = once_per_host(world, prepare)
    args.seq_len, training = entries["seq_len"], Path(entries["training"])
    evaluation = Packs(Path(entries["evaluation"])) if inputs.evaluation else None
    return Packs(training) if args.data else Windows(training, args.seq_len), evaluation


@dataclasses.dataclass(frozen=True)
class TextSource:
    """Batches of a text's windows. `options` are the model's other arguments."""

    windows: Windows
    device: torch.device
    options: dict[str, object]

    def __len__(self) -> int:
        return len(self.windows)

    def batches(self, indices: Sequence[int]) -> list[Batch]:
        windows = [self.windows[index] for index in indices]
        return [window_batch(windows, self.windows.length, self.device, self.options)]

    def feeding(self, model: torch.nn.Module) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def prompt(self, index: int) -> list[int]:
        return self.windows[index][:-1][:_PROMPT_TOKENS].tolist()


@dataclasses.dataclass(frozen=True)
class RowSource:
    """Batches of packed rows."""

    packs: Packs
    collator: Collator

    def __len__(self) -> int:
        return len(self.packs)

    def batches(self, indices: Sequence[int]) -> list[Batch]:
        return self.collator([self.packs[index] for index in indices])

    def feeding(self, model: "PreTrainedModel") -> contextlib.AbstractContextManager[None]:
        """In this block, the model takes these batches."""
        return in_layout(model, self.collator.layout)

    def prompt(self, index: int) -> list[int]:
        """What comes before the first answer of a pack's first row, or the start of a row that counts whole."""
        row = self.packs[index][0]
        first_counted = int(row.counted.argmax())
        return row.tokens[: first_counted if first_counted > 1 else _PROMPT_TOKENS].tolist()


Source = TextSource | RowSource
