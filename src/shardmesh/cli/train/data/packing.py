"""Rows, cut to --seq-len and grouped into packs of at most that many tokens.

Packs are made once, from the rows in a shuffled order, and depend on neither the mesh nor the batch size.

    rows.bin    `ROW`, pack after pack
    packs.bin   int64, where each pack begins among those, and where the last one ends
"""

import bisect
import operator
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from shardmesh.cli.common import Refusal
from shardmesh.cli.train.data.cache import MappedArray, cached, read_facts
from shardmesh.cli.train.data.encoding import ROW, Example
from shardmesh.cli.train.data.files import DataFile
from shardmesh.cli.train.data.order import permutation

_OPEN_PACKS, _ROWS_AT_ONCE = 64, 512

_Row = tuple[int, int, int]
"""The fields of a `ROW`."""


def pack_rows(file: DataFile, encoded: Path, seq_len: int) -> Path:
    """The entry with the packs of the entry `encoded`."""

    def write(entry: Path) -> dict[str, object]:
        facts = read_facts(encoded)
        facts.update(encoded=encoded.name, cut=0, left_out=0)

        def cut_rows() -> Iterator[_Row]:
            for start, length, first_counted in _shuffled(MappedArray(encoded / "rows.bin", ROW)):
                facts["cut"] += length > seq_len
                if first_counted < seq_len:
                    yield start, min(length, seq_len), first_counted
                else:
                    facts["left_out"] += 1

        written = 0
        with open(entry / "rows.bin", "wb") as rows, open(entry / "packs.bin", "wb") as packs:
            packs.write(np.int64(0).tobytes())
            for pack in _best_fit(cut_rows(), seq_len):
                written += len(pack)
                rows.write(np.array(pack, ROW).tobytes())
                packs.write(np.int64(written).tobytes())
        if not written:
            raise Refusal(
                f"--seq-len {seq_len} cuts every row of {file} before its answer. "
                f"Raise it: the longest row has {facts['longest']:,} tokens."
            )
        return facts

    return cached(encoded.parent, ["packs", encoded.name, read_facts(encoded)["hash"], seq_len], write)


def _shuffled(rows: MappedArray) -> Iterator[_Row]:
    order = permutation(len(rows), [0])
    for start in range(0, len(order), _ROWS_AT_ONCE):
        yield from rows[order[start : start + _ROWS_AT_ONCE]].tolist()


def _best_fit(rows: Iterator[_Row], capacity: int) -> Iterator[list[_Row]]:
    """Each row joins the fullest open pack that has room. Rows are not sorted, so that a pack is a fair sample."""
    open_packs: list[tuple[int, list[_Row]]] = []  # sorted by their room
    room_of = operator.itemgetter(0)
    for row in rows:
        _, length, _ = row
        index = bisect.bisect_left(open_packs, length, key=room_of)
        room, pack = open_packs.pop(index) if index < len(open_packs) else (capacity, [])
        pack.append(row)
        bisect.insort(open_packs, (room - length, pack), key=room_of)
        if len(open_packs) > _OPEN_PACKS:
            yield open_packs.pop(0)[1]
    for _, pack in open_packs:
        yield pack


class Packs:
    """The packs of an entry, read as they are needed."""

    def __init__(self, entry: Path) -> None:
        self.facts = read_facts(entry)
        encoded = entry.with_name(self.facts["encoded"])
        self._tokens = MappedArray(encoded / "tokens.bin", np.int32)
        self._counted = MappedArray(encoded / "counted.bin", np.bool_)
        self._rows = MappedArray(entry / "rows.bin", ROW)
        self._starts = MappedArray(entry / "packs.bin", np.int64)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> list[Example]:
        first, stop = self._starts[index : index + 2]
        spans = [slice(start, start + length) for start, length, _ in self._rows[first:stop].tolist()]
        return [Example(self._tokens[span], self._counted[span]) for span in spans]
