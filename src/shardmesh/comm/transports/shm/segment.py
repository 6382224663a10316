"""Anonymous memory that the ranks of one host map together. It has no name to clash, and nothing to leave behind."""

import ctypes
import mmap
import os
import secrets
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from shardmesh.comm.pages import HUGE_PAGE

_MAP_FIXED = 0x10


def host_key() -> str:
    """Equal for ranks that may be able to share memory: those of one user, on one kernel, in the same namespaces.

    Ranks watch each other by process id, and a network namespace is a host as far as the job can tell.
    """
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return " ".join(
            [boot.strip(), *(os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net")), str(os.geteuid())]
        )
    except OSError:
        return secrets.token_hex(16)


class Segment:
    """A mapped memory file. The file stays open while this object lives, and the mapping while `tensor` does."""

    def __init__(self, descriptor: int, nbytes: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False
        path = f"/proc/self/fd/{descriptor}"
        self.tensor = torch.from_file(path, shared=True, size=nbytes, dtype=torch.uint8, device="cpu")
        self.address = self.tensor.data_ptr()

    def aligned(self) -> torch.Tensor:
        """The same memory, mapped at an address where huge pages fit."""
        nbytes, libc, pointer, length = len(self.tensor), ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_size_t
        room = mmap.mmap(-1, nbytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE)  # frees what is mapped over it, too
        skipped = -ctypes.addressof(ctypes.c_char.from_buffer(room)) % HUGE_PAGE
        tensor = torch.frombuffer(room, dtype=torch.uint8, offset=skipped, count=nbytes)
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        if libc.mmap(pointer(tensor.data_ptr()), length(nbytes), access, flags, self.descriptor, length(0)) == -1:
            return self.tensor
        return tensor


def share(rank: int, size: int, nbytes: int, exchange: Callable[[Any], list[Any]]) -> Segment | None:
    """Zeroed memory that all ranks of one host map, or None on all.

    Only processes that may inspect the file's owner, which the kernel decides, can open it. So if some are refused, the
    next rank tries to be the owner.
    """
    for owner in range(size):
        segment = offer = None
        if rank == owner:
            with suppress(OSError, RuntimeError):
                name = f"shardmesh-{secrets.token_hex(16)}"
                segment = Segment(os.memfd_create(name), nbytes)
                offer = [f"/proc/{os.getpid()}/fd/{segment.descriptor}", name]
        offer = exchange(offer)[owner]
        if rank != owner and offer is not None:
            with suppress(OSError, RuntimeError):
                if offer[1] in os.readlink(offer[0]):
                    segment = Segment(os.open(offer[0], os.O_RDWR), nbytes)
        if all(exchange(segment is not None)):
            return segment
    return None
