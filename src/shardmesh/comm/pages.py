"""Getting new memory from Linux quicker than by faulting in one small page at a time."""

import ctypes
import mmap
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_MADV_HUGEPAGE, _MADV_POPULATE_WRITE, _MADV_COLLAPSE = 14, 23, 25
_libc: Any = ctypes.CDLL(None) if sys.platform == "linux" else None
HUGE_PAGE = 2**21
LARGE = 2**22
_HUGE = 2**25
"""The C library maps every block of this many bytes anew, while it comes to reuse smaller ones."""


def fresh(like: Tensor, shape: Sequence[int]) -> Tensor:
    """A new tensor for a result. Faulting in a large one's pages one by one would take longer than the call.

    A huge one asks for huge pages. A smaller one gets its pages all at once: a virtual machine may have handed its free
    huge pages back to the host, and those then cost five times as much as the small ones that it has left.
    """
    x = like.new_empty(*shape) if shape else like.new_empty(())
    if x.nbytes >= LARGE and x.is_cpu and _libc:
        page, is_mapped = mmap.PAGESIZE, ctypes.c_uint8()
        start, stop = -(-x.data_ptr() // page) * page, (x.data_ptr() + x.nbytes) // page * page
        _libc.mincore(ctypes.c_void_p(stop - page), ctypes.c_size_t(page), ctypes.byref(is_mapped))
        if not is_mapped.value & 1:
            advice = _MADV_HUGEPAGE if x.nbytes >= _HUGE else _MADV_POPULATE_WRITE
            _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), advice)
    return x


def use_huge_pages(part: Tensor) -> None:
    """Gives a contiguous part of a shared buffer the huge pages that fit in it. They fill several times as fast.

    Shared memory gets them only by this request, which needs Linux 6.1. Whoever touches any of such a page has all of
    it counted as resident.
    """
    skipped = -part.data_ptr() % HUGE_PAGE
    if _libc and (length := (part.nbytes - skipped) // HUGE_PAGE * HUGE_PAGE) > 0:
        inner = part.view(-1).view(torch.uint8)[skipped : skipped + length]
        inner[::HUGE_PAGE].tolist()  # the kernel leaves out a stretch that has no page yet
        _libc.madvise(ctypes.c_void_p(inner.data_ptr()), ctypes.c_size_t(length), _MADV_COLLAPSE)
