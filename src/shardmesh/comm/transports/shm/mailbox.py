"""The stream of bytes from one rank to another, for point-to-point messages.

The stream is cut into blocks. A block goes to its place in a small mapped ring if that is free, and otherwise to a
sparse part of the file beyond the mapping, whose pages are freed once they are read. So a sender never waits for room,
and while the receiver keeps up neither makes a system call or touches a fresh page.
"""

import ctypes
import os

from shardmesh.comm.transports.shm import engine
from shardmesh.comm.transports.shm.segment import Segment

_PLACES = 8
_WRITTEN, _READ, _ENDS = 0, 8, 16
"""The words of a mailbox: two counts of bytes, then for each place in the ring the count at which its block ends."""
COUNTER_BYTES = 8 * (_ENDS + _PLACES)
_PUNCH_HOLE = 3

await_word = engine.await_word.ctypes
publish = ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 4)(engine.publish.address)  # It never waits, so it keeps the GIL.
_fallocate = ctypes.CDLL(None).fallocate
_fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


def bytes_at(address: int, nbytes: int) -> memoryview:
    return memoryview((ctypes.c_char * 2**48).from_address(address)).cast("B")[:nbytes]


def ring_bytes(size: int) -> int:
    """The rings on which one of `size` ranks sends hold at most 16 MiB together."""
    return _PLACES * min(max(2**21 >> (size - 2).bit_length(), 2**12), 2**19)


class Mailbox:
    """One pair's stream. `counters` and `rings` are where those of all pairs start in the segment."""

    def __init__(self, segment: Segment, counters: int, rings: int, size: int, source: int, target: int) -> None:
        self._source, self._target, pair = source, target, source * size + target
        self._segment, self._block = segment, ring_bytes(size) // _PLACES
        self._counters = segment.address + counters + pair * COUNTER_BYTES
        self._words = (ctypes.c_int64 * (_ENDS + _PLACES)).from_address(self._counters)
        self._ring = segment.address + rings + pair * ring_bytes(size)
        self._span = 2**62 >> (size * size).bit_length()
        self._overflow = (pair + 1) * self._span

    def waiting(self) -> int:
        """How many bytes are written and not read."""
        return self._words[_WRITTEN] - self._words[_READ]

    def next_piece(self, nbytes: int) -> int:
        """How many of the next `nbytes` can be read at once."""
        return min(nbytes, self._block - self._words[_READ] % self._block)

    def await_piece(self, nbytes: int, mode: engine.WaitMode) -> bool:
        written, needed = self._counters + 8 * _WRITTEN, self._words[_READ] + nbytes
        return await_word(self._segment.address, self._target, self._source, written, needed, mode)

    def write(self, address: int, nbytes: int) -> None:
        words, segment, stop = self._words, self._segment, address + nbytes
        while address < stop:
            count = words[_WRITTEN]
            place, within, end = self._locate(count)
            nbytes, last = min(stop - address, end - count), words[_ENDS + place]
            # The wait returns at once. It orders the receiver's reads of the last block before these writes.
            if not within and words[_READ] >= last:
                read = self._counters + 8 * _READ
                await_word(segment.address, self._source, self._target, read, last, engine.WaitMode.ASLEEP)
                words[_ENDS + place] = end
            if words[_ENDS + place] == end:
                ctypes.memmove(self._ring + place * self._block + within, address, nbytes)
            else:
                nbytes = os.pwrite(segment.descriptor, bytes_at(address, nbytes), self._overflow + count % self._span)
            address += nbytes
            publish(segment.address, self._counters + 8 * _WRITTEN, count + nbytes)

    def read_piece(self, address: int, nbytes: int) -> int:
        """Reads a piece that has been awaited, or the start of it, and returns the number of bytes."""
        segment, count = self._segment, self._words[_READ]
        place, within, end = self._locate(count)
        if self._words[_ENDS + place] == end:
            ctypes.memmove(address, self._ring + place * self._block + within, nbytes)
        else:
            position = self._overflow + count % self._span
            nbytes = os.preadv(segment.descriptor, [bytes_at(address, nbytes)], position)
            if count + nbytes == end:
                _fallocate(segment.descriptor, _PUNCH_HOLE, position - within, self._block)
        publish(segment.address, self._counters + 8 * _READ, count + nbytes)
        return nbytes

    def _locate(self, count: int) -> tuple[int, int, int]:
        """For a byte of the stream: its block's place in the ring, its offset in the block, and the block's end."""
        block, within = divmod(count, self._block)
        return block % _PLACES, within, count - within + self._block
