"""The shared-memory transport: it starts programs, and handles whatever keeps one from finishing."""

import ctypes
import json
import os
import pickle
import threading
import time
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import psutil
import torch
from torch import Tensor

from shardmesh.comm.calls import TEXT_BYTES, Call
from shardmesh.comm.plans import CollectivePlan, Cut
from shardmesh.comm.runtime import current
from shardmesh.comm.transports.base import Members, Tensors, Transport, UniformTransport
from shardmesh.comm.transports.shm import deadlocks, engine, views
from shardmesh.comm.transports.shm.engine import Status, WaitMode
from shardmesh.comm.transports.shm.mailbox import COUNTER_BYTES, Mailbox, await_word, bytes_at, publish, ring_bytes
from shardmesh.comm.transports.shm.native import address_of
from shardmesh.comm.transports.shm.programs import Builder
from shardmesh.comm.transports.shm.segment import Segment, share
from shardmesh.errors import CommunicationError

_PAGE = 4096
_EXIT_BYTES = 4 * _PAGE

_run = engine.run.ctypes


def _word(address: int) -> ctypes.c_int64:
    return ctypes.c_int64.from_address(address)


class _Layout:
    """Where things lie in a group's file. Pages cost nothing until they are touched."""

    def __init__(self, size: int) -> None:
        self.exits = -(-(engine.CORES + 8 * size) // _PAGE) * _PAGE
        """For each rank, a word that says that it has left, then the error that made it leave."""
        self.reports = self.exits + size * _EXIT_BYTES
        self.counters = self.reports + size * deadlocks.REPORT_BYTES
        self.slots = self.counters + -(-size * size * COUNTER_BYTES // _PAGE) * _PAGE
        self.rings = self.slots + -(-size * 2 * engine.SLOT_STRIDE // _PAGE) * _PAGE
        self.nbytes = self.rings + size * size * ring_bytes(size)


def connect(members: Members) -> Transport | None:
    segment = share(members.rank, members.size, _Layout(members.size).nbytes, members.exchange)
    if segment is None:
        return None
    pids, cores = zip(*members.exchange([os.getpid(), list(os.sched_getaffinity(0))]))
    return ShmTransport(members, segment, pids, crowded=len(set().union(*cores)) < members.size)


class ShmTransport(UniformTransport):
    """One rank's end of a group in shared memory.

    Every method holds the segment in a local variable, so that `close` from another thread cannot unmap it.
    """

    takes_views = True

    def __init__(self, members: Members, segment: Segment, pids: Sequence[int], crowded: bool) -> None:
        self.state = state = array("q", [0] * engine.STATE_WORDS)
        super().__init__(members)
        self.segment: Segment | None = segment
        self._error = self.closed()
        self._layout, self._crowded = _Layout(self.size), crowded
        self._pids, self._sources = pids, array("q", pids)
        self._spare = torch.empty(engine.SLOT_BYTES, dtype=torch.uint8, device="cpu")
        self._processes: dict[int, psutil.Process] = {}
        self._mailboxes: dict[tuple[int, int], Mailbox] = {}
        self._has_left = bytes_at(segment.address + self._layout.exits, self.size * _EXIT_BYTES)[::_EXIT_BYTES]
        reports = bytes_at(segment.address + self._layout.reports, self.size * deadlocks.REPORT_BYTES)
        self._board: object = deadlocks.Board(members, reports, pids, segment)
        state[engine.RANK], state[engine.SIZE] = self.rank, self.size
        state[engine.SEGMENT], state[engine.SLOTS] = segment.address, segment.address + self._layout.slots
        state[engine.SOURCES], state[engine.SPARE] = address_of(self._sources), self._spare.data_ptr()

    @property
    def sequence(self) -> int:
        return self.state[engine.SEQUENCE]

    @sequence.setter
    def sequence(self, value: int) -> None:
        self.state[engine.SEQUENCE] = value

    def barrier(self, call: Call) -> None:
        self._move("barrier", call, (), ())

    def carry_out(self, plan: CollectivePlan, inputs: Tensors, outputs: Tensors) -> None:
        self._move(plan.method, plan.call, inputs, outputs, (*plan.splits, *plan.joins))

    def program(self, method: str, call: Call, inputs: Tensors) -> "array[int]":
        """What the engine runs for this call. It lasts as long as the call."""
        key = (method, self.members.key)
        if key not in call.cache:
            builder = Builder(call, self.rank, self.size, inputs, self._crowded)
            getattr(builder, method)()
            call.cache[key] = builder.assemble()
        return call.cache[key]

    def view(self, call: Call, index: int, x: Tensor, cut: Cut) -> int:
        """The address of a strided operand's view, which lasts as long as the call; 0 for a packed one."""
        if cut is None and x.is_contiguous():
            return 0
        key = ("view", index, x.stride())
        return address_of(call.cache.get(key) or call.cache.setdefault(key, views.describe(x, cut)))

    def _move(self, method: str, call: Call, inputs: Tensors, outputs: Tensors, cuts: Sequence[Cut] = ()) -> None:
        segment, program = self.open_segment(), self.program(method, call, inputs)
        operands = array("q")
        for index, x in enumerate((*inputs, *outputs)):
            operands.append(x.data_ptr())
            operands.append(self.view(call, index, x, cuts[index]) if cuts else 0)
        self.state[engine.OPERANDS] = address_of(operands)
        mode = WaitMode.BACKGROUND if current.in_background or self.expects_delay else WaitMode.FOREGROUND
        if status := _run(address_of(self.state), address_of(program), mode):
            self.finish(call, status)
        del segment

    def finish(self, call: Call, status: int) -> None:
        """Takes over a program that the engine could not finish."""
        segment = self.open_segment()

        def resume() -> bool:
            nonlocal status
            step, status = self.state[engine.STEP], _run(address_of(self.state), 0, WaitMode.ASLEEP)
            return status != Status.WAITING or step != self.state[engine.STEP]

        while status == Status.WAITING:
            self._wait(segment, call.text, self._missing, resume)
        if status == Status.DONE:
            return
        if status == Status.ABANDONED:
            raise self.closed("a call was interrupted, as by a signal, and never finished")
        for peer in range(self.size):
            if _word(self._flag(peer) + 8).value < 0:
                raise self._exit_error(segment, peer) or self.lost(peer)
        texts = self._gather(Call("explain"), call.text.encode())
        self.sequence -= 1
        raise self.mismatch([text.decode() for text in texts])

    def _gather(self, call: Call, data: bytes) -> list[bytes]:
        call.counts, call.nbytes = [[TEXT_BYTES] * self.size], TEXT_BYTES * self.size
        sent, received = bytearray(data.ljust(TEXT_BYTES, b"\0")), bytearray(call.nbytes)
        self.all_gather(call, *([torch.frombuffer(buffer, dtype=torch.uint8)] for buffer in (sent, received)))
        return [
            bytes(received[start : start + TEXT_BYTES]).rstrip(b"\0") for start in range(0, call.nbytes, TEXT_BYTES)
        ]

    def _flag(self, rank: int) -> int:
        return self.state[engine.SLOTS] + (2 * rank + self.state[engine.STEP] % 2) * engine.SLOT_STRIDE

    def _missing(self) -> list[int]:
        return [rank for rank in range(self.size) if _word(self._flag(rank)).value < self.state[engine.STEP]]

    def _wait(self, segment: Segment, text: str, missing: Callable[[], list[int]], nap: Callable[[], bool]) -> None:
        """Calls `nap` until it tells of progress, and raises if the wait can no longer end well."""
        started = reported = time.monotonic()
        reports: dict[int, deadlocks.Report] = {}
        try:
            while True:
                self.open_segment()
                now, error = time.monotonic(), self._lost_peer(segment, missing)
                if now - reported > deadlocks.INTERVAL or (error and reports):  # The first to find one may have left.
                    reported, pids = now, frozenset(self._pids[peer] for peer in missing())
                    where = f'{text}  on group "{self.members.name}"'
                    wait = deadlocks.Wait(where, self.members.key, pids, started, now)
                    reports = deadlocks.exchange(self.members.ranks[self.rank], wait)
                    if waits := deadlocks.find(reports):
                        raise self.deadlock(waits)
                if error:
                    raise error
                if self.expired(started) and (late := missing()):
                    known = filter(None, (reports.get(self._pids[peer]) for peer in late))
                    raise self.timed_out(text, late, {each.rank: each.text for each in known if each.checked > now - 1})
                if nap():
                    return
        finally:
            deadlocks.waits.pop(threading.get_ident(), None)

    def _lost_peer(self, segment: Segment, missing: Callable[[], list[int]]) -> CommunicationError | None:
        for peer in missing():
            error = self._exit_error(segment, peer) or (None if self._is_alive(peer) else self.lost(peer))
            if error is not None and peer in missing():  # It may have done its part just before it went.
                return error
        return None

    def _is_alive(self, peer: int) -> bool:
        try:
            process = self._processes.get(peer) or self._processes.setdefault(peer, psutil.Process(self._pids[peer]))
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    def _exit_error(self, segment: Segment, peer: int) -> CommunicationError | None:
        """The error to raise if `peer` has closed the group."""
        record = segment.address + self._layout.exits + peer * _EXIT_BYTES
        if not (self._has_left[peer] and await_word(segment.address, self.rank, peer, record, 1, WaitMode.HOLDING_GIL)):
            return None
        return self.blame(peer, pickle.loads(bytes_at(record + 8, _EXIT_BYTES - 8)))

    def open_segment(self) -> Segment:
        """The group's memory, which stays mapped while the caller holds it. Raises if the group is closed."""
        if (segment := self.segment) is None:
            raise self._error
        return segment

    def _mailbox(self, segment: Segment, source: int, target: int) -> Mailbox:
        if (mailbox := self._mailboxes.get((source, target))) is None:
            mailbox = Mailbox(segment, self._layout.counters, self._layout.rings, self.size, source, target)
            self._mailboxes[source, target] = mailbox
        return mailbox

    def send(self, tensor: Tensor, to: int) -> None:
        segment = self.open_segment()
        if self._has_left[to] and (error := self._exit_error(segment, to)):
            raise error
        self._mailbox(segment, self.rank, to).write(tensor.data_ptr(), tensor.nbytes)

    def recv(self, tensor: Tensor, source: int) -> None:
        segment, address, left = self.open_segment(), tensor.data_ptr(), tensor.nbytes
        mailbox = self._mailbox(segment, source, self.rank)
        mode = WaitMode.BACKGROUND if current.in_background else WaitMode.FOREGROUND

        def missing() -> list[int]:
            return [source] if mailbox.waiting() < mailbox.next_piece(left) else []

        while left:
            if not mailbox.await_piece(nbytes := mailbox.next_piece(left), mode):
                nap = partial(mailbox.await_piece, nbytes, WaitMode.ASLEEP)
                self._wait(segment, f"recv(source={source})", missing, nap)
            nbytes = mailbox.read_piece(address, nbytes)
            address, left = address + nbytes, left - nbytes

    def has_mail(self, source: int) -> bool | None:
        segment = self.open_segment()
        alive, left = self._is_alive(source), self._exit_error(segment, source)
        if self._mailbox(segment, source, self.rank).waiting():
            return True
        if not (alive or left):
            raise self.lost(source)
        return None if left else False

    def shared_buffer(self, call: Call, nbytes: int) -> Tensor | None:
        self.barrier(call)
        if nbytes == 0:
            return torch.zeros(0, dtype=torch.uint8, device="cpu")

        def exchange(value: Any) -> list[Any]:
            return [json.loads(item) for item in self._gather(Call(call.text), json.dumps(value).encode())]

        segment = share(self.rank, self.size, nbytes, exchange)
        return None if segment is None else segment.aligned()

    def close(self, error: CommunicationError | None) -> None:
        segment, self._error = self.open_segment(), error or self._error
        self.segment = self._board = None
        self._mailboxes.clear()
        record, data = segment.address + self._layout.exits + self.rank * _EXIT_BYTES, pickle.dumps(error)
        data = data if len(data) <= _EXIT_BYTES - 8 else pickle.dumps(None)
        bytes_at(record + 8, len(data))[:] = data
        publish(segment.address, record, 1)
        if self.state[engine.POSTED] and self._missing():
            # This rank has given up a call that it had entered. One that comes late must not think that it went well.
            publish(segment.address, self._flag(self.rank) + 8, -1)
