"""safetensors files, written one tensor at a time and read one box at a time.

The library wants all tensors at once and maps whole files. This moves bytes straight between files and shards.
"""

import contextlib
import ctypes
import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from shardmesh.checkpoint.folder import sync_descriptor
from shardmesh.deferred.sources import whole_box
from shardmesh.errors import CheckpointError
from shardmesh.layout import Box

BLOCK = 4 << 20
"""Bytes under one checksum. The format fixes it."""

DTYPES = {
    **{f"F{dtype.itemsize * 8}": dtype for dtype in (torch.float16, torch.float32, torch.float64)},
    **{f"I{dtype.itemsize * 8}": dtype for dtype in (torch.int8, torch.int16, torch.int32, torch.int64)},
    **{f"U{dtype.itemsize * 8}": dtype for dtype in (torch.uint8, torch.uint16, torch.uint32, torch.uint64)},
    **{"BF16": torch.bfloat16, "BOOL": torch.bool, "C64": torch.complex64},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
    **{"F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2FNUZ": torch.float8_e5m2fnuz},
}
CODES = {dtype: code for code, dtype in DTYPES.items()}

_LONG_ROW = 64 << 10
_OPEN_FILES = 128

Spec = tuple[str, torch.dtype, Sequence[int]]


def memory(tensor: Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor. By address, because `numpy()` makes a storage unresizable for good."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def digest(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def header(specs: Iterable[Spec], metadata: dict[str, str] | None = None) -> bytes:
    """The start of a file that holds these tensors in this order. A dtype that safetensors lacks is stored as bytes."""
    table: dict[str, dict] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    end = 0
    for name, dtype, shape in specs:
        start, end = end, end + math.prod(shape) * dtype.itemsize
        stored = list(shape) if dtype in CODES else [*shape, dtype.itemsize]
        table[name] = {"dtype": CODES.get(dtype, "U8"), "shape": stored, "data_offsets": [start, end]}
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


class Writer:
    """A new file. It is on disk for good once its `with` block has ended without an error."""

    def __init__(self, path: Path) -> None:
        self._file = FileIO(path, "x")
        self.size = self._flushed = 0

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        with self._file:
            if kind is None:
                sync_descriptor(self._file.fileno())

    def write(self, data: bytes | memoryview) -> None:
        view = memoryview(data)
        self.size += len(view)
        while view:
            view = view[self._file.write(view) :]
        if self.size - self._flushed >= 2 * BLOCK and hasattr(os, "posix_fadvise"):
            # This starts the write-back of dirty pages, so the disk works while we copy, and drops those that are on
            # disk. The next writes then reuse them, rather than take new memory or push the user's data out of cache.
            with contextlib.suppress(OSError):
                os.posix_fadvise(self._file.fileno(), 0, self.size, os.POSIX_FADV_DONTNEED)
            self._flushed = self.size

    def append(self, tensor: Tensor) -> list[str]:
        """Writes a tensor's bytes, and returns the checksum of each block."""
        tensor = tensor.to("cpu").resolve_conj().resolve_neg().contiguous()
        data, checksums = memory(tensor), []
        for start in range(0, len(data), BLOCK):
            block = data[start : start + BLOCK]
            checksums.append(digest(block))
            self.write(block)
        return checksums


class Comparer(Writer):
    """Writes nothing, but raises `Differs` unless an existing file holds exactly what it is given."""

    class Differs(Exception):
        pass

    def __init__(self, path: Path) -> None:
        self._file, self.size = FileIO(path), 0

    def __exit__(self, kind: object, *_: object) -> None:
        with self._file:
            if kind is None and self._file.read(1):
                raise Comparer.Differs

    def write(self, data: bytes | memoryview) -> None:
        found = bytearray(len(data))
        if self._file.readinto(found) != len(found) or found != data:
            raise Comparer.Differs
        self.size += len(found)


class Files:
    """Reads from many files, of which the latest stay open: that also keeps them readable if they are deleted."""

    def __init__(self) -> None:
        self._open: dict[Path, FileIO] = {}

    def __enter__(self) -> "Files":
        return self

    def __exit__(self, *_: object) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def read(self, path: Path, offset: int, out: memoryview) -> None:
        try:
            if path not in self._open:
                if len(self._open) >= _OPEN_FILES:
                    self._open.pop(next(iter(self._open))).close()
                self._open[path] = FileIO(path)
            file = self._open[path]
            file.seek(offset)
            while out:
                if not (count := file.readinto(out)):
                    raise CheckpointError(f"The file {path} is truncated. Copy or download it again.")
                out = out[count:]
        except OSError as error:
            raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error

    def tensors(self, path: Path) -> Iterator[tuple[str, "Stored"]]:
        """The tensors of any safetensors file. The caller has let the library check its header."""
        length = bytearray(8)
        self.read(path, 0, memoryview(length))
        text = bytearray(int.from_bytes(length, "little"))
        self.read(path, 8, memoryview(text))
        for name, entry in json.loads(text).items():
            if name != "__metadata__":
                if entry["dtype"] not in DTYPES:
                    raise CheckpointError(f"{name!r} in {path} has the dtype {entry['dtype']}, which cannot be read.")
                offset = 8 + len(text) + entry["data_offsets"][0]
                yield name, Stored(self, path, offset, DTYPES[entry["dtype"]], entry["shape"])


@dataclass(slots=True)
class Stored:
    """A tensor that lies in a file, in row-major order."""

    files: Files
    path: Path
    offset: int
    dtype: torch.dtype
    shape: Sequence[int]

    def read(self, box: Box, out: Tensor) -> None:
        if not box:
            return Stored(self.files, self.path, self.offset, self.dtype, [1]).read((slice(0, 1),), out[None])
        inner = self.shape[1:]
        row = math.prod(inner) * self.dtype.itemsize
        start = self.offset + box[0].start * row
        direct = out.is_cpu and out.dtype == self.dtype and out.is_contiguous() and not (out.is_conj() or out.is_neg())
        if direct and box[1:] == whole_box(inner):
            self.files.read(self.path, start, memory(out))
        elif row > _LONG_ROW:
            for index in range(len(out)):
                Stored(self.files, self.path, start + index * row, self.dtype, inner).read(box[1:], out[index])
        else:
            step = min(len(out), BLOCK // row)
            scratch = torch.empty((step, *inner), dtype=self.dtype, device="cpu")
            for index in range(0, len(out), step):
                rows = scratch[: len(out) - index]
                self.files.read(self.path, start + index * row, memory(rows))
                out[index : index + step].copy_(rows[:, *box[1:]])
