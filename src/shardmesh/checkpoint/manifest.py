"""The manifest: what a checkpoint holds, and where. Nothing in it is believed before it has been checked."""

import contextlib
import itertools
import json
import math
import os
import re
from collections import ChainMap, Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardmesh.checkpoint.collector import collector_paused
from shardmesh.checkpoint.datafile import DataFile, blocks_in, damaged
from shardmesh.checkpoint.tensorfile import BLOCK, Files, Stored, digest
from shardmesh.deferred.sources import box_shape, overlap
from shardmesh.errors import CheckpointError, CheckpointNotFoundError
from shardmesh.layout import Box

NAME = "manifest.json"
FORMAT, VERSION = "shardmesh", 2
MAX_BYTES = 256 << 20
SECTIONS = ("model", "optimizer", "random", "extra")

# Every save draws a new token for its files, so it never touches those of the checkpoint before it.
OWN_FILE = re.compile(r"shardmesh-(?P<token>[0-9a-f]{16})(-[0-9]{5,}(-frozen)?\.safetensors|\.pending)")

_MAX_CUT_DIMS = 8


def data_file(token: str, rank: int, frozen: bool) -> str:
    return f"shardmesh-{token}-{rank:05}{'-frozen' if frozen else ''}.safetensors"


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


class Tiling:
    """Boxes that cover a tensor exactly once. All tensors with one layout share it, and so its searches."""

    def __init__(self, key: str, boxes: list[Box], shape: torch.Size) -> None:
        inside = all(0 <= side.start < side.stop <= n for box in boxes for side, n in zip(box, shape, strict=True))
        _require(inside and _tile(boxes, shape), f"the pieces of {key!r} do not cover it exactly once")
        self.boxes = boxes
        self._found: dict[tuple[tuple[int, int], ...], list[tuple[int, Box, Box]]] = {}

    def overlaps(self, box: Box) -> list[tuple[int, Box, Box]]:
        """Each piece that meets `box`: its number, and what they share, counted from the corner of each."""
        corners = tuple((side.start, side.stop) for side in box)
        if corners not in self._found:
            found = ((number, overlap(piece, box)) for number, piece in enumerate(self.boxes))
            self._found[corners] = [(number, *shared) for number, shared in found if shared]
        return self._found[corners]


@dataclass(eq=False, slots=True)
class Saved:
    """A tensor of a checkpoint."""

    key: str
    dtype: torch.dtype
    shape: torch.Size
    tiling: Tiling
    locate: Callable[[int, int], tuple[DataFile, int, list[str]]]
    """From a piece's number and size: its file, its offset there, and the checksums of its blocks."""

    def _piece(self, number: int) -> tuple[Stored, list[str]]:
        shape = box_shape(self.tiling.boxes[number])
        file, offset, checksums = self.locate(number, math.prod(shape) * self.dtype.itemsize)
        return Stored(file.files, file.path, offset, self.dtype, shape), checksums

    def read(self, box: Box, out: Tensor) -> None:
        found = self.tiling.overlaps(box)
        for number, in_piece, in_box in found:
            self._piece(number)[0].read(in_piece, out if len(found) == 1 else out[in_box])

    def verify(self, boxes: Sequence[Box], scratch: memoryview) -> None:
        """Checks every block that holds a row of these boxes."""
        wanted: dict[int, list[Box]] = defaultdict(list)
        for box in boxes:
            for number, in_piece, _ in self.tiling.overlaps(box):
                wanted[number].append(in_piece)
        for number, parts in wanted.items():
            (stored, checksums), blocks = self._piece(number), set[int]()
            size = math.prod(stored.shape) * self.dtype.itemsize
            for part in parts:
                rows, row = (part[0], size // stored.shape[0]) if part else (slice(0, 1), size)
                blocks.update(range(rows.start * row // BLOCK, blocks_in(rows.stop * row)))
            for block in sorted(blocks):
                data = scratch[: size - block * BLOCK]
                stored.files.read(stored.path, stored.offset + block * BLOCK, data)
                if digest(data) != checksums[block]:
                    raise damaged(stored.path, f"the checksum of {self.key!r} is wrong")


class Manifest:
    """A checkpoint, open for reading through `files`. A value that differed between ranks has several variants.

    A tensor's entry is checked when it is first asked for, since a rank needs few of the variants.
    """

    def __init__(self, folder: Path, text: bytes, files: Files) -> None:
        self.folder, self._files = folder, files
        self._tilings: dict[tuple[int, torch.Size], tuple[Tiling, list[tuple[int, int]]]] = {}
        self._saved: dict[int, Saved] = {}
        with self._checking():
            _require(len(text) <= MAX_BYTES, f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
            self._parse(json.loads(text))

    @contextlib.contextmanager
    def _checking(self) -> Iterator[None]:
        try:
            with collector_paused():
                yield
        except CheckpointError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
            reason = error if type(error) is ValueError else f"{type(error).__name__}: {error!s:.200}"
            raise CheckpointError(f"{self.folder / NAME} is not a valid manifest: {reason}.") from None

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
        self._data = [self._file(entry) for entry in contents["files"]]
        self._frozen = [entry and self._file(entry) for entry in contents.get("frozen_files", [])]
        self.files: list[DataFile] = [*self._data, *filter(None, self._frozen)]
        _require(digest(_canonical(contents)) == self.checksum, "its checksum is wrong, so it was damaged or edited")
        self.ranks, self.description = _count(contents["ranks"]), contents["description"]
        self._version, self._listed_tilings = outer["version"], contents.get("tilings")
        self._total_size = sum(file.size for file in self.files)
        self._state = {name: _by_rank(contents["state"][name]) for name in SECTIONS}
        self._tensors = {key: _by_rank(variants) for key, variants in contents["tensors"].items()}
        _require(
            all("value" in v for variants in self._state.values() for v in variants.values()), "a value is missing"
        )

    def _file(self, entry: Any) -> DataFile:
        _require(OWN_FILE.fullmatch(entry["name"]), f"{entry['name']!r:.200} is not a data file in its folder")
        size, header, table = _count(entry["size"]), _count(entry["header_size"]), _count(entry.get("table_size", 0))
        _require(header + table <= min(size, MAX_BYTES), "a header is larger than its file or the limit")
        checksums = entry["header_checksum"], entry.get("table_checksum", digest(b""))
        return DataFile(self._files, self.folder / entry["name"], size, header, checksums[0], table, checksums[1])

    def _parse_tensor(self, key: str, entry: Any) -> Saved:
        dtype, shape = dtype_named(entry["dtype"]), torch.Size(map(_count, entry["shape"]))
        saved = (self._tiled if self._version > 1 else self._listed)(key, entry, dtype, shape)
        _require(math.prod(shape) * dtype.itemsize <= self._total_size, f"{key!r} is larger than the data files")
        return saved

    def _tiled(self, key: str, entry: Any, dtype: torch.dtype, shape: torch.Size) -> Saved:
        """A tensor of version 2: a tiling gives the rank that wrote each piece, and its file's header the rest."""
        known = _count(entry["tiling"]), shape
        if known not in self._tilings:
            boxes, places, counts = [], [], Counter[int]()
            for rank, start, lengths in self._listed_tilings[known[0]]:
                boxes.append(_box(start, lengths))
                places.append((_count(rank), counts[rank]))
                counts[rank] += 1
            self._tilings[known] = Tiling(key, boxes, shape), places
        (tiling, places), files = self._tilings[known], self._frozen if entry.get("frozen") else self._data

        def locate(number: int, nbytes: int) -> tuple[DataFile, int, list[str]]:
            rank, index = places[number]
            if rank >= len(files) or not (file := files[rank]):
                raise damaged(self.folder / NAME, f"it names no file for a piece of {key!r}")
            return file, *file.locate(f"{key}@{index}", nbytes)

        return Saved(key, dtype, shape, tiling, locate)

    def _listed(self, key: str, entry: Any, dtype: torch.dtype, shape: torch.Size) -> Saved:
        """A tensor of version 1, which lists its pieces with their offsets and checksums."""
        boxes, places = [], []
        for piece in entry["pieces"]:
            boxes.append(_box(piece["start"], piece["shape"]))
            file, offset = self._data[_count(piece["file"])], _count(piece["offset"])
            size = math.prod(piece["shape"]) * dtype.itemsize
            fits = offset + size <= file.size and len(piece["checksums"]) == blocks_in(size)
            _require(fits, f"a piece of {key!r} does not fit its file")
            places.append((file, offset, piece["checksums"]))
        return Saved(key, dtype, shape, Tiling(key, boxes, shape), lambda number, _: places[number])

    def state(self, section: str, rank: int) -> Any:
        variants = self._state[section]
        return variants.get(rank, variants[0])["value"]

    def states(self, section: str, rank: int) -> list[Any]:
        """Every distinct value of a section, beginning with that of `rank`."""
        values = self.state(section, rank), *(variant["value"] for variant in self._state[section].values())
        return list({id(value): value for value in values}.values())

    def weights(self, rank: int) -> dict[str, Any]:
        """The model's state dict. If ranks held different layers it has them all, and else those of `rank`."""
        return dict(ChainMap(*self.states("model", rank)))

    def tensor(self, key: str, rank: int) -> Saved:
        variants = self._tensors[key]
        entry = variants.get(rank, variants[0])
        if id(entry) not in self._saved:
            with self._checking():
                self._saved[id(entry)] = self._parse_tensor(key, entry)
        return self._saved[id(entry)]

    def varies(self, key: str) -> bool:
        """Whether the ranks that saved had different values of this tensor."""
        return len(self._tensors[key]) > 1

    def differed(self, section: str) -> bool:
        """Whether the ranks that saved had different values in this section."""
        return len(self._state[section]) > 1 or any(map(self.varies, self._keys([section])))

    def unread_variants(self, sections: Sequence[str], readers: Sequence[int]) -> Iterator[Saved]:
        """The variants of tensors that belong to none of `readers`."""
        for key in filter(self.varies, self._keys(sections)):
            variants = self._tensors[key]
            read = {id(variants.get(rank, variants[0])) for rank in readers}
            unread = {id(entry): rank for rank, entry in variants.items() if id(entry) not in read}
            yield from (self.tensor(key, rank) for rank in unread.values())

    def _keys(self, sections: Sequence[str]) -> list[str]:
        return [key for key in self._tensors if key.partition("/")[0] in sections]

    @collector_paused()
    def check_tensors(self) -> None:
        """Checks the entry of every tensor, without reading any data file."""
        for key, variants in self._tensors.items():
            for rank in variants:
                self.tensor(key, rank)

    def check_files(self, start: int = 0, step: int = 1) -> None:
        """Checks the sizes and headers of a share of the files."""
        for file in self.files[start::step]:
            file.check()


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise ValueError(reason)


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"{value!r:.40} is not a count")
    return value


def _box(start: list[int], shape: list[int]) -> Box:
    return tuple(slice(_count(at), at + _count(length)) for at, length in zip(start, shape, strict=True))


def _by_rank(variants: list[Any]) -> dict[int, Any]:
    """The first variant is rank 0's, and that of any rank which no other lists."""
    by_rank = {0: variants[0]}
    for variant in variants[1:]:
        by_rank.update(dict.fromkeys(map(_count, variant["ranks"]), variant))
    return by_rank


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
