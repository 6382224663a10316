"""Strided tensors, read and written where they lie, so that a collective needs no packed copy of one.

Programs address a tensor as if it were packed. A view maps those offsets to memory. It is a list of pieces, one for
each rank's part if the tensor is cut; a piece is a nest of loops around a run of contiguous bytes.
"""

from array import array
from math import prod

from torch import Tensor

from shardmesh.comm.plans import Cut
from shardmesh.comm.transports.shm.native import inline, memcpy, words

# The words of a piece. The loops follow, innermost first: a length, and a stride in bytes, for each.
BYTES, OFFSET, RUN, LOOPS, PIECE_WORDS = range(5)


def describe(x: Tensor, cut: Cut) -> "array[int]":
    """The view of `x`, which holds for any tensor of the same dtype, shape and strides."""
    shape, strides = list(x.shape) or [1], [stride * x.itemsize for stride in x.stride() or [1]]
    dim, lengths = cut or (0, shape[:1])
    view, offset = array("q"), 0
    for shape[dim] in lengths:
        loops = [[x.itemsize, 1]]
        for length, stride in zip(reversed(shape), reversed(strides)):
            if stride == loops[-1][0] * loops[-1][1]:
                loops[-1][0] *= length
            elif length != 1:
                loops.append([length, stride])
        run, loops = loops[0][0], loops[1:] or [[1, 0]]
        view.extend((prod(shape) * x.itemsize, offset, run, len(loops)))
        view.extend(word for loop in loops for word in loop)
        offset += shape[dim] * strides[dim]
    return view


@inline
def _copy_runs(target: int, target_stride: int, source: int, source_stride: int, count: int, run: int) -> None:
    # A copy of a constant size compiles to one load and one store.
    if run == 4:
        for index in range(count):
            memcpy(target + index * target_stride, source + index * source_stride, 4)
    elif run == 2:
        for index in range(count):
            memcpy(target + index * target_stride, source + index * source_stride, 2)
    else:
        for index in range(count):
            memcpy(target + index * target_stride, source + index * source_stride, run)


@inline
def transfer(base: int, view: int, offset: int, buffer: int, nbytes: int, into_tensor: bool) -> None:
    """Copies between `buffer` and the tensor at `base`, from its packed `offset` on, within one piece."""
    while offset >= words(view)[BYTES]:
        offset -= words(view)[BYTES]
        view += 8 * (PIECE_WORDS + 2 * words(view)[LOOPS])
    piece, loops = words(view), words(view + 8 * PIECE_WORDS)
    while nbytes > 0:
        index, within = divmod(offset, piece[RUN])
        run = min(piece[RUN] - within, nbytes)
        count = min(loops[0] - index % loops[0], nbytes // run) if run == piece[RUN] else 1
        address = base + piece[OFFSET] + within
        for loop in range(piece[LOOPS]):
            index, position = divmod(index, loops[2 * loop])
            address += position * loops[2 * loop + 1]
        if into_tensor:
            _copy_runs(address, loops[1], buffer, run, count, run)
        else:
            _copy_runs(buffer, run, address, loops[1], count, run)
        offset, buffer, nbytes = offset + count * run, buffer + count * run, nbytes - count * run
