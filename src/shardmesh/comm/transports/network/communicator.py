"""An NCCL communicator, from connecting to the freeing of its memory.

NCCL's own way to end one is collective, and cannot be interrupted. But our ranks close groups in any order, drop them
whenever the garbage collector runs, and may die. So each communicator has a thread that learns from the job's store
when all members' work on it is done, and then aborts it, which cuts nothing short and needs nobody.
"""

import atexit
import os
import queue
import threading
import time
import weakref
from contextlib import suppress
from enum import Enum, auto

import torch
import torch.distributed as dist

from shardmesh._torch.distributed import make_nccl, operation
from shardmesh.comm.transports.base import Members
from shardmesh.comm.transports.network.connect import patience
from shardmesh.comm.transports.shm import segment
from shardmesh.errors import CommunicationError

_EXIT_GRACE = 10.0
"""Seconds for which an exiting process, whose own work is done, gives other hosts to take in its last bytes."""


def is_available() -> bool:
    return dist.is_nccl_available() and torch.cuda.device_count() > 0  # Counting starts no CUDA context.


def identify(device: torch.device) -> list[str]:
    """Names for a GPU, of which ranks that share it have at least one in common. MIG slices share a PCI address."""
    gpu = torch.cuda.get_device_properties(device)
    address = gpu.pci_domain_id, gpu.pci_bus_id, gpu.pci_device_id  # type: ignore[attr-defined]  # Not in the stubs.
    return [str(gpu.uuid), f"{segment.host_key()} {address}"]


class _End(Enum):
    """When a rank has no more need of a communicator."""

    AFTER_OWN_WORK = auto()
    WITH_PEERS = auto()
    """It only sent, so it needs no results. A send that is never received would never be done."""
    NOW = auto()


class Communicator:
    """The members' NCCL group on `members.device`. Making one returns once all of them have come."""

    def __init__(self, members: Members, only_sends: bool = False) -> None:
        self.device, self._members = members.device, members
        self._end = _End.WITH_PEERS if only_sends else _End.AFTER_OWN_WORK
        store = dist.PrefixStore(members.key, members.store)
        try:
            self._group = make_nccl(store, members.rank, members.size, members.device, patience(members))
        except dist.DistError as error:
            raise self._failure(error) from None
        self._latest = torch.cuda.Event()
        self._closer = _Closer(self._group, store, self._latest, patience(members).total_seconds())
        weakref.finalize(self, self._closer.requests.put, self._end).atexit = False

    def run(self, name: str, *arguments: object) -> None:
        """Queues an operation after the current stream's work, and orders that stream after it."""
        try:
            operation(self._group, name)(*arguments).wait()
        except dist.DistError as error:
            raise self._failure(error) from None
        self._latest.record(torch.cuda.current_stream(self.device))

    def close(self, error: CommunicationError | None) -> None:
        """Waits for no other rank's close. After an error it aborts, to free a stream that waits for a lost rank."""
        if error is None and self._end is _End.AFTER_OWN_WORK:
            with suppress(RuntimeError):
                self._latest.synchronize()
        self._closer.requests.put(_End.NOW if error else self._end)

    def _failure(self, error: Exception) -> CommunicationError:
        message = f'NCCL failed in group "{self._members.name}": {error}\nSet NCCL_DEBUG=WARN to hear its reason.'
        return CommunicationError(message, rank=self._members.rank, backend=self._members.backend)


class _Closer(threading.Thread):
    """Ends one communicator at the first request. It starts early, since an exiting Python starts no threads."""

    def __init__(self, group: dist.ProcessGroup, store: dist.Store, latest: torch.cuda.Event, timeout: float) -> None:
        super().__init__(name="shardmesh NCCL", daemon=True)
        self.requests: queue.SimpleQueue[_End] = queue.SimpleQueue()  # Safe to use within a garbage collection.
        self.timeout, self.leave_by, self.pid = timeout, float("inf"), os.getpid()
        self._group, self._store, self._latest = group, store, latest
        self._is_counted = False
        _closers.add(self)
        self.start()

    def run(self) -> None:
        try:
            if (end := self.requests.get()) is not _End.NOW:
                self._linger(end)
        finally:
            self._group.abort()
            self._count_finished()
            _closers.discard(self)

    def _linger(self, end: _End) -> None:
        started = time.monotonic()
        while (waited := time.monotonic() - started) < self.timeout:
            is_idle = self._latest.query()
            if is_idle or end is _End.WITH_PEERS:
                finished = self._count_finished()
                if finished == self._group.size():
                    return
                if is_idle and (finished is None or time.monotonic() > self.leave_by):
                    return
            time.sleep(min(0.005 + waited / 4, 1))

    def _count_finished(self) -> int | None:
        """How many members have finished, with this one. None if the store's owner has left the job."""
        was_counted, self._is_counted = self._is_counted, True
        try:
            return self._store.add("finished", 0 if was_counted else 1)
        except dist.DistError:
            return None


_closers: set[_Closer] = set()


@atexit.register
def _finish() -> None:
    """A thread that comes back from NCCL while the interpreter is ending would abort the process."""
    closers = [closer for closer in _closers.copy() if closer.pid == os.getpid()]
    for closer in closers:
        closer.leave_by = time.monotonic() + _EXIT_GRACE
        closer.requests.put(_End.AFTER_OWN_WORK)
    for closer in closers:
        closer.join(closer.timeout + _EXIT_GRACE)
