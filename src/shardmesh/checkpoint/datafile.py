"""A checkpoint's data files: safetensors files whose last tensor has the checksums of the others."""

import json
import stat
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardmesh.checkpoint.tensorfile import BLOCK, Comparer, Files, Writer, digest, header
from shardmesh.errors import CheckpointError

_CHECKSUMS = "checksums"
_DIGITS = 16

Pieces = Sequence[tuple[str, Tensor]]
Entry = dict[str, Any]
"""What the manifest says of a file."""


def blocks_in(nbytes: int) -> int:
    return -(-nbytes // BLOCK)


def damaged(path: Path, reason: str) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint is damaged at {path}: {reason}. Restore the file from a copy, or load another checkpoint."
    )


def write(path: Path, pieces: Pieces) -> Entry:
    return _put(Writer(path), path, pieces)


def reuse(path: Path, pieces: Pieces) -> Entry | None:
    """The entry of an existing file, if it has exactly the bytes that `write` would give it."""
    try:
        return _put(Comparer(path), path, pieces)
    except (Comparer.Differs, OSError):
        return None


def _put(file: Writer, path: Path, pieces: Pieces) -> Entry:
    with file:
        count = sum(blocks_in(x.nbytes) for _, x in pieces)
        start = header(
            [*((name, x.dtype, x.shape) for name, x in pieces), (_CHECKSUMS, torch.uint8, [count * _DIGITS])]
        )
        file.write(start)
        table = "".join(checksum for _, x in pieces for checksum in file.append(x)).encode()
        file.write(table)
    return {
        "name": path.name,
        "size": file.size,
        "header_size": len(start),
        "header_checksum": digest(start),
        "table_size": len(table),
        "table_checksum": digest(table),
    }


@dataclass(eq=False)
class DataFile:
    """A data file as its manifest describes it. One of format version 1 has no table of checksums."""

    files: Files
    path: Path
    size: int
    header_size: int
    header_checksum: str
    table_size: int
    table_checksum: str

    def check(self) -> tuple[bytearray, bytearray]:
        """Checks the file's size, its header and its table, and returns those two."""
        try:
            status = self.path.stat()
        except FileNotFoundError:  # Passed on, it would mean that nothing was ever saved.
            raise damaged(self.path, "the file is missing") from None
        except OSError as error:
            raise CheckpointError(f"Cannot read {self.path}: {error.strerror}.") from error
        if not stat.S_ISREG(status.st_mode):
            raise damaged(self.path, "it is not a file")
        if status.st_size != self.size:
            raise damaged(self.path, f"the file has {status.st_size:,} bytes, but was saved with {self.size:,}")
        return (
            self._read("header", 0, self.header_size, self.header_checksum),
            self._read("table of checksums", self.size - self.table_size, self.table_size, self.table_checksum),
        )

    def _read(self, part: str, offset: int, size: int, checksum: str) -> bytearray:
        data = bytearray(size)
        self.files.read(self.path, offset, memoryview(data))
        if digest(memoryview(data)) != checksum:
            raise damaged(self.path, f"the checksum of its {part} is wrong")
        return data

    def locate(self, name: str, nbytes: int) -> tuple[int, list[str]]:
        """Where a piece of this size begins in the file, and the checksums of its blocks."""
        (start, stop, first), table = self._index[0].get(name, (0, -1, 0)), self._index[1]
        if stop - start != nbytes:
            raise damaged(self.path, f"it does not hold the piece {name!r} that the manifest names")
        places = range(first * _DIGITS, (first + blocks_in(nbytes)) * _DIGITS, _DIGITS)
        return self.header_size + start, [table[at : at + _DIGITS] for at in places]

    @cached_property
    def _index(self) -> tuple[dict[str, tuple[int, int, int]], str]:
        """Each piece's start, stop and first block; and the table."""
        (text, table), pieces, blocks = self.check(), {}, 0
        try:
            for name, entry in json.loads(text[8:]).items():
                if "@" in name:
                    start, stop = entry["data_offsets"]
                    pieces[name] = start, stop, blocks
                    blocks += blocks_in(stop - start)
            return pieces, table.decode()
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise damaged(self.path, "its header is not one of safetensors") from error
