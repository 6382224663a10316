"""The algorithms: from a call to the rows that one rank's engine runs.

A slot is divided into lanes of one chunk each. Through every lane flows a stream of bytes, one chunk in each round, and
a row ties a run of a tensor to its position in a stream. So a list of tensors needs no packing, and a program's size
does not depend on theirs. Tensors are numbered as in the engine's table of operands: the inputs, then the outputs.
"""

from array import array
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from shardmesh.comm.calls import Call
from shardmesh.comm.plans import even_sizes
from shardmesh.comm.transports.shm.engine import COPY, GET, PUT, REDUCE, SLOT_BYTES, SLOT_HEADER
from shardmesh.comm.transports.shm.kernels import kernel

_LINE = 64
_CHUNK = 2**18
"""Small enough that a chunk is still in the cache when it is used again."""
_LEAST_CHUNK, _STAGES = 2**15, 4
"""A shorter message is still cut into a few chunks, so that reading one overlaps writing the next."""
_ONE_SHOT = 2**13
"""Up to this many bytes every rank reduces everything, which saves a step."""


class Run(NamedTuple):
    """Bytes of a tensor, and their position in a stream."""

    start: int
    length: int
    tensor: int
    offset: int


class Row(NamedTuple):
    """One copy or reduction, with its fields in the order of the engine's words."""

    op: int
    start: int
    length: int
    source: int = 0
    source_offset: int = 0
    target: int = 0
    target_offset: int = 0
    lane: int = 0
    argument: int = 0
    forward: int = 0


def _stream(lengths: Sequence[int], offsets: Sequence[int] | None = None) -> Iterator[Run]:
    """One run of each tensor, aligned so that no chunk ends inside an element."""
    start = 0
    for tensor, length in enumerate(lengths):
        if length:
            yield Run(start, length, tensor, offsets[tensor] if offsets else 0)
            start += _round_up(length, 16 if length < 4096 else _LINE)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Builder:
    """Builds one rank's program. Whatever decides the lanes and rounds must be the same on every rank."""

    def __init__(self, call: Call, rank: int, size: int, inputs: Sequence[torch.Tensor], crowded: bool) -> None:
        self.call, self.rank, self.size = call, rank, size
        self.dtypes = [x.dtype for x in inputs]
        self.lengths = [x.nbytes for x in inputs]
        self.outputs = len(inputs)
        self.peers = [(rank + step) % size for step in range(1, size)]
        self.crowded = crowded
        self.puts: list[Row] = []
        self.takes: list[Row] = []
        self.chunk, self.rounds, self.first_lane = _CHUNK, 1, _LINE

    def assemble(self) -> "array[int]":
        program = array("q", (self.call.digest, self.rounds, self.chunk, len(self.puts), len(self.puts + self.takes)))
        for rows in (self.puts, self.takes):
            for row in sorted(rows, key=lambda row: row.start):
                program.extend(row)
        return program

    def _lay_out(self, streams: Sequence[Sequence[Run]], lanes: int) -> None:
        longest = max((runs[-1].start + runs[-1].length for runs in streams if runs), default=1)
        # Where ranks outnumber cores, nothing overlaps and every step costs a context switch.
        wanted = _CHUNK if self.crowded else min(max(longest // _STAGES, _LEAST_CHUNK), _CHUNK)
        self.chunk = min(_round_up(min(longest, wanted), 16), SLOT_BYTES // lanes // _LINE * _LINE)
        if lanes * self.chunk <= _LINE - SLOT_HEADER:
            self.first_lane = SLOT_HEADER
        elif self.chunk > _LINE:
            self.chunk = _round_up(self.chunk, _LINE)
        self.rounds = -(-longest // self.chunk)

    def _lane(self, index: int) -> int:
        return self.first_lane + index * self.chunk

    def _parts(self, counts: Sequence[Sequence[int]]) -> list[list[Run]]:
        """For each rank, the stream of its part of every whole tensor."""
        lengths = [[count * dtype.itemsize for count in row] for row, dtype in zip(counts, self.dtypes)]
        offsets = [list(accumulate(row, initial=0)) for row in lengths]
        return [list(_stream(own, starts)) for own, starts in zip(zip(*lengths), zip(*offsets))]

    def _put(self, run: Run, offset: int, lane: int) -> None:
        self.puts.append(Row(PUT, run.start, run.length, run.tensor, offset, lane=lane))

    def _take(self, op: int, run: Run, source_offset: int, target_offset: int, *rest: int) -> None:
        target = self.outputs + run.tensor
        self.takes.append(Row(op, run.start, run.length, run.tensor, source_offset, target, target_offset, *rest))

    def _reduce(self, run: Run, target_offset: int, lane: int, forward: int = 0) -> None:
        self._take(REDUCE, run, run.offset, target_offset, lane, kernel(self.dtypes[run.tensor], self.call.op), forward)

    def barrier(self) -> None:
        pass

    def broadcast(self) -> None:
        runs = list(_stream(self.lengths))
        self._lay_out([runs], 1)
        for run in runs:
            if self.rank == self.call.root:
                self._put(run, 0, self._lane(0))
                self._take(COPY, run, 0, 0)
            else:
                self._take(GET, run, 0, 0, self._lane(0), self.call.root)

    def all_gather(self) -> None:
        parts = self._parts(self.call.counts)
        self._lay_out(parts, 1)
        for run in parts[self.rank]:
            self._put(run, 0, self._lane(0))
            self._take(COPY, run, 0, run.offset)
        for peer in self.peers:
            for run in parts[peer]:
                self._take(GET, run, 0, run.offset, self._lane(0), peer)

    def all_to_all(self) -> None:
        table = [[count * self.dtypes[0].itemsize for count in row] for row in self.call.counts]
        self._lay_out([[Run(0, max(1, *map(max, table)), 0, 0)]], self.size)
        sent = list(accumulate(table[self.rank], initial=0))
        received = list(accumulate((row[self.rank] for row in table), initial=0))
        self._take(COPY, Run(0, table[self.rank][self.rank], 0, 0), sent[self.rank], received[self.rank])
        for peer in self.peers:
            self._put(Run(0, table[self.rank][peer], 0, 0), sent[peer], self._lane(peer))
            incoming = Run(0, table[peer][self.rank], 0, 0)
            self._take(GET, incoming, 0, received[peer], self._lane(self.rank), peer)

    def _scatter(self, parts: Sequence[Sequence[Run]], extra_lanes: int) -> int:
        """Puts each peer's part in that peer's lane, and returns the lane in which the peers put this rank's."""
        lanes = self.size if self.size > 2 else 1
        self._lay_out(parts, lanes + extra_lanes)
        for peer in self.peers:
            for run in parts[peer]:
                self._put(run, run.offset, self._lane(extra_lanes + peer % lanes))
        return self._lane(extra_lanes + self.rank % lanes)

    def reduce_scatter(self) -> None:
        parts = self._parts(self.call.counts)
        lane = self._scatter(parts, 0)
        for run in parts[self.rank]:
            self._reduce(run, 0, lane)

    def all_reduce(self) -> None:
        if self.call.nbytes <= _ONE_SHOT:
            runs = list(_stream(self.lengths))
            self._lay_out([runs], 1)
            for run in runs:
                self._put(run, 0, self._lane(0))
                self._reduce(run, 0, self._lane(0))
            return
        # Each rank reduces one part and forwards the result, which the others fetch one round later.
        parts = self._parts([self._shares(tensor) for tensor in range(self.outputs)])
        lane = self._scatter(parts, 1)
        self.rounds += 1
        for run in parts[self.rank]:
            self._reduce(run, run.offset, lane, self._lane(0))
        for peer in self.peers:
            for run in parts[peer]:
                self._take(GET, run._replace(start=run.start + self.chunk), 0, run.offset, self._lane(0), peer)

    def _shares(self, tensor: int) -> list[int]:
        """How many elements each rank reduces: whole cache lines, with small tensors dealt out in turn."""
        itemsize, left = self.dtypes[tensor].itemsize, self.lengths[tensor]
        lines, shares = even_sizes(-(-left // _LINE), self.size), []
        for rank in range(self.size):
            share = min(lines[(rank + tensor) % self.size] * _LINE, left)
            shares.append(share // itemsize)
            left -= share
        return shares
