"""The text that `shardmesh train` learns from, and its order."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardmesh.cli.common import Refusal

IGNORED = -100
_PIECE = 1 << 16


def read_text(path: Path | None) -> str:
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values())
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise Refusal(f"cannot read --text {str(path)!r}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise Refusal(f"--text {str(path)!r} is not UTF-8 (byte {error.start}). Save it again as UTF-8.") from None
    if "\0" in text:
        raise Refusal(f"--text {str(path)!r} has NUL bytes, as UTF-16 and binary files do. Save it again as UTF-8.")
    if not text.strip():
        raise Refusal(f"--text {str(path)!r} is empty. Give a file with some text to learn from.")
    return text


def encode(text: str, tokenizer: Any) -> Tensor:
    """Token ids, or bytes if there is no tokenizer."""
    if tokenizer is None:
        return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    pieces, start = [], 0
    while start < len(text):  # in pieces, because a tokenizer takes hundreds of bytes of memory for each token
        stop = text.find("\n", start + _PIECE, start + 2 * _PIECE) + 1 or start + 2 * _PIECE
        pieces.append(torch.tensor(tokenizer.encode(text[start:stop], add_special_tokens=False), dtype=torch.int32))
        start = stop
    return torch.cat(pieces)


class Corpus:
    """An endless sequence of windows, shuffled anew in each epoch. A position in it is all the state there is."""

    def __init__(self, tokens: Tensor, length: int, seed: int) -> None:
        if len(tokens) < 2:
            raise Refusal("--text has a single token, so there is nothing to predict. Give a longer file.")
        self.tokens = tokens
        self._length = min(length, len(tokens) - 1)
        self._windows = -(-(len(tokens) - 1) // self._length)
        self._order = functools.lru_cache(2)(
            lambda epoch: np.random.default_rng([seed, epoch]).permutation(self._windows)
        )

    def batch(self, position: int, size: int) -> tuple[Tensor, Tensor]:
        """Inputs and targets. The text's last window is short, and its missing targets are `IGNORED`."""
        inputs = torch.zeros(size, self._length, dtype=torch.long)
        targets = torch.full_like(inputs, IGNORED)
        for row in range(size):
            epoch, index = divmod(position + row, self._windows)
            start = int(self._order(epoch)[index]) * self._length
            window = self.tokens[start : start + self._length + 1]
            inputs[row, : len(window) - 1], targets[row, : len(window) - 1] = window[:-1], window[1:]
        return inputs, targets
