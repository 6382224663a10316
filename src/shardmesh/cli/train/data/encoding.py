"""Rows as tokens. An entry of the cache has them end to end and uncut, so it serves every --seq-len.

tokens.bin    int32, each token
counted.bin   bool, whether the loss counts it
rows.bin      `ROW`, for each row
"""

import bisect
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import xxhash
from numpy.typing import NDArray
from rich.progress import Progress

from shardmesh.cli.common import Refusal
from shardmesh.cli.train.data.cache import cached, tokenizer_key
from shardmesh.cli.train.data.chat import ChatTemplate, Span
from shardmesh.cli.train.data.files import DataFile
from shardmesh.cli.train.data.rows import BadRow, Completion, Conversation, Document, Row, read_rows

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ROW = np.dtype([("start", np.int64), ("length", np.int32), ("first_counted", np.int32)])
_BATCH = 1 << 17
"""Characters that go to the tokenizer at once."""


@dataclass(frozen=True)
class Example:
    """A row's tokens, and which of them the loss counts. It never counts the first, which nothing predicts."""

    tokens: NDArray[np.int32]
    counted: NDArray[np.bool_]


@dataclass(frozen=True)
class _Rendered:
    """A row as text. Without a template, it counts from its span's start on, and has no special tokens yet."""

    place: str
    text: str
    spans: list[Span]
    has_template: bool


def encode_rows(file: DataFile, tokenizer: "PreTrainedTokenizerBase", cache: Path, bar: Progress) -> Path:
    if not tokenizer.is_fast:
        raise Refusal(f"{file.flag} needs a tokenizer that tells each token's place: a model with a tokenizer.json.")

    def write(entry: Path) -> dict[str, object]:
        rows = completions = 0
        for _, row in bar.track(read_rows(file), description=f"checking {file.flag}"):  # far quicker than tokenising
            rows += 1
            completions += isinstance(row, Completion)
        if not rows:
            raise Refusal(f"{file} has no rows.")
        examples = bar.track(_examples(file, tokenizer), total=rows, description=f"tokenising {file.flag}")
        return {"rows": rows, "completions": completions, **_write(entry, iter(examples))}

    return cached(cache, ["rows", file.digest(), tokenizer_key(tokenizer)], write)


def _write(entry: Path, examples: Iterator[Example]) -> dict[str, object]:
    digest, total, longest = xxhash.xxh3_64(), 0, 0
    with (
        open(entry / "tokens.bin", "wb") as tokens,
        open(entry / "counted.bin", "wb") as counted,
        open(entry / "rows.bin", "wb") as rows,
    ):
        for example in examples:
            length = len(example.tokens)
            row = np.array((total, length, example.counted.argmax()), ROW)
            for stream, values in ((tokens, example.tokens), (counted, example.counted), (rows, row)):
                stream.write(data := values.tobytes())
                digest.update(data)
            total, longest = total + length, max(longest, length)
    return {"tokens": total, "longest": longest, "hash": digest.hexdigest()[:12]}


def _examples(file: DataFile, tokenizer: "PreTrainedTokenizerBase") -> Iterator[Example]:
    for batch in _batches(file, ChatTemplate(tokenizer) if tokenizer.chat_template else None):
        texts = [row.text for row in batch]
        encoded = tokenizer(
            texts,
            add_special_tokens=not batch[0].has_template,
            return_offsets_mapping=True,
            return_attention_mask=False,
            verbose=False,
        )
        for row, ids, offsets in zip(batch, encoded["input_ids"], encoded["offset_mapping"]):
            if row.has_template:
                counted = _inside(row.spans, offsets)
            else:
                if tokenizer.eos_token_id is not None and ids[-1:] != [tokenizer.eos_token_id]:
                    ids.append(tokenizer.eos_token_id)
                first = next((i for i, (_, end) in enumerate(offsets) if end > row.spans[0][0]), len(offsets))
                counted = np.arange(len(ids)) >= first
            counted[:1] = False
            if not counted.any():
                raise file.refusal(row.place, "it has no token to predict")
            yield Example(np.array(ids, np.int32), counted)


def _inside(spans: list[Span], offsets: list[Span]) -> NDArray[np.bool_]:
    """Which tokens overlap a span."""
    inside = np.zeros(len(offsets), np.bool_)
    for start, end in spans:
        first = bisect.bisect_right(offsets, start, key=operator.itemgetter(1))
        inside[first : bisect.bisect_left(offsets, end, key=operator.itemgetter(0))] = True
    return inside


def _batches(file: DataFile, template: ChatTemplate | None) -> Iterator[list[_Rendered]]:
    """Runs of rows that are tokenised alike."""
    batch: list[_Rendered] = []
    size = 0
    for place, row in read_rows(file):
        try:
            rendered = _render(place, row, template)
        except BadRow as error:
            raise file.refusal(place, error) from None
        if batch and (size >= _BATCH or rendered.has_template != batch[0].has_template):
            yield batch
            batch, size = [], 0
        batch.append(rendered)
        size += len(rendered.text)
    yield batch


def _render(place: str, row: Row, template: ChatTemplate | None) -> _Rendered:
    if isinstance(row, Document):
        return _Rendered(place, row.text, [(0, len(row.text))], has_template=False)
    if template is not None:
        text, spans = template.render(row if isinstance(row, Conversation) else row.as_conversation())
        return _Rendered(place, text, spans, has_template=True)
    if isinstance(row, Completion):
        text = row.prompt + row.completion
        return _Rendered(place, text, [(len(row.prompt), len(text))], has_template=False)
    raise BadRow(
        "it is a conversation, but the model has no chat template. Name an instruction-tuned model, "
        'give --chat-template FILE, or write the rows as "prompt" and "completion" strings'
    )
