"""The manifest: what a checkpoint holds, and where. Nothing in it is believed before it has been checked."""

import itertools
import json
import math
import os
import re
import stat
from collections import ChainMap, Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardmesh.checkpoint.ranks import CheckpointNotFoundError
from shardmesh.checkpoint.tensorfile import BLOCK, Files, Stored, digest, overlap
from shardmesh.errors import CheckpointError
from shardmesh.layout import Box

NAME = "manifest.json"
FORMAT, VERSION = "shardmesh", 1
MAX_BYTES = 256 << 20
SECTIONS = ("model", "optimizer", "random", "extra")

# Every save draws a new token for its files, so it never touches those of the checkpoint before it.
OWN_FILE = re.compile(r"shardmesh-(?P<token>[0-9a-f]{16})(-[0-9]{5,}\.safetensors|\.pending)")

_MAX_CUT_DIMS = 8


def data_file(token: str, rank: int) -> str:
    return f"shardmesh-{token}-{rank:05}.safetensors"


def pending_file(token: str) -> str:
    return f"shardmesh-{token}.pending"


def own_files(folder: Path) -> dict[str, str]:
    """The token of each file that a save made."""
    return {name: match["token"] for name in os.listdir(folder) if (match := OWN_FILE.fullmatch(name))}


def committed(own: dict[str, str]) -> set[str]:
    """The data files of saves that reached their commit. Any other save still has its pending file."""
    return {name for name, token in own.items() if pending_file(token) not in own}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    _require(isinstance(dtype, torch.dtype), f"this PyTorch has no dtype {name!r}")
    return dtype  # type: ignore[return-value]


def render(contents: dict[str, Any]) -> bytes:
    body = _canonical(contents)
    return f'{{"format":"{FORMAT}","version":{VERSION},"checksum":"{digest(body)}","contents":'.encode() + body + b"}\n"


def is_ours(path: Path) -> bool:
    """Whether a file is a manifest, of any version, or the ruins of one: no JSON, and beside committed data."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        if re.search(rb'"format":\s*"shardmesh"', file.read(64)):
            return True
    if not committed(own_files(path.parent)) or path.stat().st_size > MAX_BYTES:
        return False
    try:
        json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return True
    return False


def _canonical(contents: Any) -> bytes:
    return json.dumps(contents, separators=(",", ":"), allow_nan=False).encode()


@dataclass(slots=True)
class Piece:
    box: Box
    stored: Stored
    checksums: list[str]


@dataclass(eq=False, slots=True)
class Saved:
    """A tensor of a checkpoint."""

    key: str
    dtype: torch.dtype
    shape: torch.Size
    pieces: list[Piece]

    def read(self, box: Box, out: Tensor) -> None:
        for piece in self.pieces:
            if piece.box == box:
                return piece.stored.read(tuple(slice(0, length) for length in piece.stored.shape), out)
            if shared := overlap(piece.box, box):
                piece.stored.read(shared[0], out[shared[1]])

    def verify(self, boxes: Sequence[Box], scratch: memoryview) -> None:
        """Checks every block that holds a row of these boxes."""
        for piece in self.pieces:
            stored, blocks = piece.stored, set[int]()
            size = math.prod(stored.shape) * self.dtype.itemsize
            for shared in filter(None, (overlap(piece.box, box) for box in boxes)):
                rows, row = (shared[0][0], size // stored.shape[0]) if piece.box else (slice(0, 1), size)
                blocks.update(range(rows.start * row // BLOCK, -(-rows.stop * row // BLOCK)))
            for block in sorted(blocks):
                data = scratch[: size - block * BLOCK]
                stored.files.read(stored.path, stored.offset + block * BLOCK, data)
                if digest(data) != piece.checksums[block]:
                    raise CheckpointError(_damaged(stored.path, f"the checksum of {self.key!r} is wrong"))


class Manifest:
    """A checkpoint, open for reading through `files`. A value that differed between ranks has several variants."""

    def __init__(self, folder: Path, text: bytes, files: Files) -> None:
        self.folder, self._files = folder, files
        try:
            _require(len(text) <= MAX_BYTES, f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
            self._parse(json.loads(text))
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
            if isinstance(error, CheckpointError):
                raise
            reason = error if type(error) is ValueError else f"{type(error).__name__}: {error!s:.200}"
            raise CheckpointError(f"{folder / NAME} is not a valid manifest: {reason}.") from None

    @classmethod
    def open(cls, folder: Path, files: Files) -> "Manifest":
        path = folder / NAME
        try:
            if not path.exists():
                if folder.is_file():
                    raise CheckpointError(
                        f"{folder} is a file, but a checkpoint is a folder that sm.save wrote. For a file of "
                        "torch.save, pass its state dicts to load_state_dict, which also works on a sharded model."
                    )
                if (folder / ".metadata").exists():  # As no checkpoint, it would make a ported program start afresh.
                    raise CheckpointError(
                        f"{folder} is a checkpoint of torch.distributed.checkpoint. Read it with that module's load, "
                        "which takes shardmesh's DTensors."
                    )
                if not folder.is_dir() or not committed(own_files(folder)):
                    raise CheckpointNotFoundError(f"There is no checkpoint at {folder}: {NAME} is missing.")
            if not path.exists():  # Asked again, since another job's first save may have committed just now.
                raise CheckpointError(
                    f"The checkpoint is damaged at {folder}: its data files are there, but {NAME} is missing. "
                    "Restore that file from a copy, or delete the shardmesh-*.safetensors files to start afresh."
                )
            if not path.is_file() or path.stat().st_size > MAX_BYTES:
                raise CheckpointError(
                    f"{path} is not a valid manifest: one is a file of {MAX_BYTES >> 20} MiB at most."
                )
            return cls(folder, path.read_bytes(), files)
        except OSError as error:
            if isinstance(error, CheckpointError):
                raise
            raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error

    def _parse(self, outer: Any) -> None:
        _require(isinstance(outer, dict) and outer.get("format") == FORMAT, "sm.save did not write it")
        if _count(outer["version"]) > VERSION:
            raise CheckpointError(
                f"{self.folder / NAME} has format version {outer['version']}, but this release of shardmesh reads up "
                f"to version {VERSION}. Upgrade shardmesh."
            )
        _require(outer["version"] > 0, "versions start at 1")
        contents, self.checksum = outer["contents"], outer["checksum"]
        self.files: dict[Path, tuple[int, int, str]] = {}
        for entry in contents["files"]:
            _require(OWN_FILE.fullmatch(entry["name"]), f"{entry['name']!r:.200} is not a data file in its folder")
            sizes = _count(entry["size"]), _count(entry["header_size"])
            _require(sizes[1] <= min(sizes[0], MAX_BYTES), "a header is larger than its file or the limit")
            self.files[self.folder / entry["name"]] = (*sizes, entry["header_checksum"])
        _require(digest(_canonical(contents)) == self.checksum, "its checksum is wrong, so it was damaged or edited")
        self.ranks, self.description = _count(contents["ranks"]), contents["description"]
        self._paths = list(self.files)
        self._room = [size - header for size, header, _ in self.files.values()]
        self._state = {name: _variants(contents["state"][name], lambda v: v["value"]) for name in SECTIONS}
        self.tensors = {
            key: _variants(variants, lambda v, key=key: self._tensor(key, v))
            for key, variants in contents["tensors"].items()
        }

    def _tensor(self, key: str, entry: Any) -> Saved:
        dtype, shape, pieces = dtype_named(entry["dtype"]), torch.Size(map(_count, entry["shape"])), []
        for piece in entry["pieces"]:
            index, offset, lengths = _count(piece["file"]), _count(piece["offset"]), piece["shape"]
            box = tuple(
                slice(_count(at), at + _count(n)) for at, n, _ in zip(piece["start"], lengths, shape, strict=True)
            )
            path, size = self._paths[index], math.prod(lengths) * dtype.itemsize
            self._room[index] -= size
            fits = size > 0 and self._room[index] >= 0 and offset + size <= self.files[path][0]
            if not fits or len(piece["checksums"]) != -(-size // BLOCK):
                raise ValueError(f"a piece of {key!r} does not fit its file")
            pieces.append(Piece(box, Stored(self._files, path, offset, dtype, lengths), piece["checksums"]))
        if not _tile([piece.box for piece in pieces], shape):
            raise ValueError(f"the pieces of {key!r} do not cover it exactly once")
        return Saved(key, dtype, shape, pieces)

    def state(self, section: str, rank: int) -> Any:
        variants = self._state[section]
        return variants.get(rank, variants[0])

    def states(self, section: str, rank: int) -> list[Any]:
        """Every distinct value of a section, beginning with that of `rank`."""
        return list(
            {id(value): value for value in (self.state(section, rank), *self._state[section].values())}.values()
        )

    def weights(self, rank: int) -> dict[str, Any]:
        """The model's state dict. If ranks held different layers it has them all, and else those of `rank`."""
        return dict(ChainMap(*self.states("model", rank)))

    def tensor(self, key: str, rank: int) -> Saved:
        variants = self.tensors[key]
        return variants.get(rank, variants[0])

    def differed(self, section: str) -> bool:
        """Whether the ranks that saved had different values in this section."""
        keys = [key for key in self.tensors if key.partition("/")[0] == section]
        return len(self._state[section]) > 1 or any(len(self.tensors[key]) > 1 for key in keys)

    def check_files(self, start: int = 0, step: int = 1) -> None:
        """Checks the sizes and headers of a share of the files."""
        for path in self._paths[start::step]:
            size, header_size, checksum = self.files[path]
            try:
                status = path.stat()
            except FileNotFoundError:  # Passed on, it would mean that nothing was ever saved.
                raise CheckpointError(_damaged(path, "the file is missing")) from None
            except OSError as error:
                raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error
            if not stat.S_ISREG(status.st_mode):
                raise CheckpointError(_damaged(path, "it is not a file"))
            if (found := status.st_size) != size:
                raise CheckpointError(_damaged(path, f"the file has {found:,} bytes, but was saved with {size:,}"))
            header = memoryview(bytearray(header_size))
            self._files.read(path, 0, header)
            if digest(header) != checksum:
                raise CheckpointError(_damaged(path, "the checksum of its header is wrong"))


def _damaged(path: Path, reason: str) -> str:
    return f"The checkpoint is damaged at {path}: {reason}. Restore the file from a copy, or load another checkpoint."


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise ValueError(reason)


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"{value!r:.40} is not a count")
    return value


def _variants(entries: list[Any], parse: Any) -> dict[int, Any]:
    """By rank. The first variant is rank 0's, and that of any rank which no other lists."""
    variants = {0: parse(entries[0])}
    for entry in entries[1:]:
        variants.update(dict.fromkeys(map(_count, entry["ranks"]), parse(entry)))
    return variants


def _tile(boxes: list[Box], shape: torch.Size) -> bool:
    """Whether the boxes cover each element exactly once, in time that grows only with their number.

    Differencing a box's indicator along each dimension leaves +1 and -1 at its corners, and loses nothing. So the
    indicators add up to that of the whole exactly when the signed corners do.
    """
    cut = sorted({dim for box in boxes for dim, side in enumerate(box) if side.start or side.stop != shape[dim]})
    if not cut or len(cut) > _MAX_CUT_DIMS:
        return not cut and len(boxes) == (0 not in shape)
    corners: Counter[tuple[int, ...]] = Counter()
    signs = [math.prod(corner) for corner in itertools.product((1, -1), repeat=len(cut))]
    for weight, box in [(-1, tuple(slice(0, length) for length in shape)), *((1, box) for box in boxes)]:
        for sign, corner in zip(signs, itertools.product(*[(box[dim].start, box[dim].stop) for dim in cut])):
            corners[corner] += weight * sign
    return not any(corners.values())
