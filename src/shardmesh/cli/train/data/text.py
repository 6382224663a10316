"""A text as one stream of tokens, or of bytes where there is no tokenizer, and its windows."""

import contextlib
import hashlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from rich.progress import Progress

from shardmesh.cli.common import Refusal
from shardmesh.cli.train.data.cache import MappedArray, cached, read_facts, tokenizer_key
from shardmesh.cli.train.data.files import DataFile
from shardmesh.cli.train.data.rows import holds_rows

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PIECE = 1 << 16
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


@contextlib.contextmanager
def default_text() -> Iterator[DataFile]:
    """Python's own documentation."""
    from pydoc_data.topics import topics

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "topics.txt")
        path.write_bytes("\n".join(topics.values()).encode())
        yield DataFile("--text", "Python's documentation", path)


def encode_text(file: DataFile, tokenizer: "PreTrainedTokenizerBase | None", cache: Path, bar: Progress) -> Path:
    """The entry of the cache whose tokens.bin has the stream."""
    dtype = np.dtype(np.uint8 if tokenizer is None else np.int32)

    def write(entry: Path) -> dict[str, object]:
        if holds_rows(file):
            raise Refusal(f"{file} holds rows, and --text would learn their syntax as text. Give it as --data.")
        task = bar.add_task("tokenising --text", total=file.path.stat().st_size)
        digest, count = hashlib.sha256(), 0
        with open(entry / "tokens.bin", "wb") as stream:
            for piece in read_pieces(file):
                data = piece.encode()
                bar.advance(task, len(data))
                if tokenizer is not None:
                    data = np.array(tokenizer.encode(piece, add_special_tokens=False, verbose=False), dtype).tobytes()
                stream.write(data)
                digest.update(data)
                count += len(data) // dtype.itemsize
        if count < 2:
            raise Refusal("--text has a single token, so there is nothing to predict. Give a longer file.")
        return {"tokens": count, "dtype": dtype.name, "hash": digest.hexdigest()[:12]}

    return cached(cache, ["text", file.digest(), tokenizer_key(tokenizer)], write)


def read_pieces(file: DataFile) -> Iterator[str]:
    """The text, cut at line ends where it has them: a tokenizer takes hundreds of bytes of memory for each token."""
    line, is_blank = 1, True
    with file.open() as stream:
        while piece := stream.read(_PIECE) + stream.readline(_PIECE):
            if fault := _NOT_TEXT.search(piece):
                line += piece.count("\n", 0, fault.start())
                cause = "has NUL bytes, as UTF-16 and binary files do" if "\0" in piece else "is not UTF-8"
                raise Refusal(f"{file} {cause} (line {line}). Save it again as UTF-8.")
            line += piece.count("\n")
            is_blank = is_blank and piece.isspace()
            yield piece
    if is_blank:
        raise Refusal(f"{file} is empty. Give a file with some text to learn from.")


class Windows:
    """The stream of an entry, cut so that every token but the first is predicted in just one window."""

    def __init__(self, entry: Path, seq_len: int) -> None:
        self.facts = read_facts(entry)
        self._tokens = MappedArray(entry / "tokens.bin", self.facts["dtype"])
        self.length = min(seq_len, len(self._tokens) - 1)

    def __len__(self) -> int:
        return -(-(len(self._tokens) - 1) // self.length)

    def __getitem__(self, index: int) -> NDArray[np.integer]:
        """`length` inputs and the token after them. The last window may be shorter."""
        return self._tokens[index * self.length : (index + 1) * self.length + 1]
