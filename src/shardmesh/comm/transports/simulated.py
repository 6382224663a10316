"""Ranks as threads of one process, of which one runs at a time: quick, deterministic and open to a debugger."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shardmesh._random import random_state, set_random_state
from shardmesh.comm.calls import Call, fold
from shardmesh.comm.runtime import Runtime, current
from shardmesh.comm.transports.alone import Alone
from shardmesh.comm.transports.base import DeviceType, Members, Tensors, Transport
from shardmesh.errors import CommunicationError


class _Task:
    """A parked thread."""

    def __init__(self, rank: "SimulatedRank") -> None:
        self.rank = rank
        self.baton = threading.Lock()
        self.baton.acquire()


class Simulator:
    """Decides which thread runs. Only that thread touches the simulator, so nothing here needs a lock."""

    def __init__(self, size: int) -> None:
        self._gpus = range(torch.cuda.device_count())
        self._outer_state = random_state(self._gpus)
        self.ranks = [SimulatedRank(self, index, self._outer_state) for index in range(size)]
        self.meetings: dict[str, _Meeting] = {}
        self.ready: deque[_Task] = deque()
        self.deadlines: dict[_Task, float] = {}
        self.blocked: dict[_Wait, None] = {}
        self.interrupted = False
        self._running: SimulatedRank | None = None
        self._threads: list[threading.Thread] = []
        self._idle = threading.Event()

    def run(self, main: Callable[[int], None]) -> None:
        """Runs `main(rank)` for every rank, until all threads have ended."""
        for rank in self.ranks:
            rank.run(lambda index=rank.index: main(index))  # type: ignore[misc]
        try:
            self.pass_baton()
            self._idle.wait()
        except KeyboardInterrupt:
            self.interrupted = True  # Each rank raises at its next collective.
            self._idle.wait(2)
            raise
        finally:
            set_random_state(self._outer_state, self._gpus)
        for thread in self._threads:
            thread.join()

    def start(self, rank: "SimulatedRank", job: Callable[[], None]) -> None:
        task = _Task(rank)

        def body() -> None:
            current.runtime = rank
            task.baton.acquire()
            try:
                # Otherwise all ranks' GPU backward passes would share one thread, and the first to block would keep it.
                with torch.autograd.set_multithreading_enabled(False):
                    job()
            finally:
                self.pass_baton()

        if len(self._threads) > 4 * len(self.ranks):
            self._threads = [thread for thread in self._threads if thread.is_alive()]
        self._threads.append(threading.Thread(target=body, name=f"rank {rank.index}", daemon=True))
        self._threads[-1].start()
        self.ready.append(task)

    def pass_baton(self) -> None:
        if not self.ready and self.deadlines:  # A rank that polls for ever is not blocked, so only time can tell.
            for wait in [wait for wait in self.blocked if wait.transport.expired(wait.started)]:
                wait.end(wait.transport.timed_out(wait.text, wait.missing()))
        if not self.ready and self.deadlines:
            task = min(self.deadlines, key=self.deadlines.__getitem__)
            time.sleep(max(0, self.deadlines.pop(task) - time.monotonic()))
            self.ready.append(task)
        if not self.ready and self.blocked:
            texts = defaultdict(list)
            for wait in self.blocked:
                texts[wait.transport.runtime.index].append(wait.text)
            waits = {rank: ", and ".join(own) for rank, own in texts.items()}
            for wait in list(self.blocked):
                wait.end(wait.transport.deadlock(waits))
        if not self.ready:
            self._idle.set()
            return
        task = self.ready.popleft()
        if task.rank is not self._running:
            if self._running is not None:
                self._running.random_state = random_state(self._gpus)
            set_random_state(task.rank.random_state, self._gpus)
            self._running = task.rank
        task.baton.release()


class SimulatedRank(Runtime):
    """A rank of a simulator. It is its own worker: each background job gets a thread that waits for the baton."""

    def __init__(self, simulator: Simulator, index: int, random_state: dict[str, Any]) -> None:
        super().__init__()
        self.simulator, self.index, self.random_state = simulator, index, random_state

    def event(self) -> "_Event":
        return _Event(self)

    def worker(self, name: str) -> "SimulatedRank":
        return self

    def run(self, job: Callable[[], None]) -> None:
        self.simulator.start(self, job)

    def stop(self) -> None:
        pass


class _Event:
    """Waiting passes the baton on. A timeout ends only when no other thread can run, so timing decides nothing."""

    def __init__(self, rank: SimulatedRank) -> None:
        self._rank, self._simulator = rank, rank.simulator
        self._is_set = False
        self._waiters: list[tuple[_Task, bool]] = []

    def set(self) -> None:
        self._is_set = True
        for task, timed in self._waiters:
            if not timed or self._simulator.deadlines.pop(task, None) is not None:
                self._simulator.ready.append(task)
        self._waiters.clear()

    def wait(self, timeout: float | None = None) -> bool:
        if not self._is_set:
            task = _Task(self._rank)
            self._waiters.append((task, timeout is not None))
            if timeout is not None:
                self._simulator.deadlines[task] = time.monotonic() + timeout
            self._simulator.pass_baton()
            task.baton.acquire()
            if not self._is_set:
                self._waiters.remove((task, True))
        return self._is_set


class _Wait:
    """A rank that is blocked in a transport."""

    def __init__(self, transport: "SimulatedTransport", text: str, missing: Callable[[], Iterable[int]]) -> None:
        self.transport, self.text = transport, f'{text}  on group "{transport.members.name}"'
        self.started, self.missing = time.monotonic(), missing
        self._event = transport.runtime.event()
        self._error: BaseException | None = None
        transport.runtime.simulator.blocked[self] = None

    def end(self, error: BaseException | None = None) -> None:
        blocked = self.transport.runtime.simulator.blocked
        if self in blocked:
            del blocked[self]
            self._error = error
            self._event.set()

    def block(self) -> None:
        self._event.wait()
        if self._error is not None:
            raise self._error


@dataclass
class _Meeting:
    """What the members of one group share."""

    arrivals: dict[int, tuple[Call, Tensors, Tensors, _Wait]] = field(default_factory=dict)
    mail: dict[tuple[int, int], deque[Tensor]] = field(default_factory=lambda: defaultdict(deque))
    readers: dict[tuple[int, int], _Wait] = field(default_factory=dict)
    gone: dict[int, CommunicationError | None] = field(default_factory=dict)
    buffer: Tensor | None = None


Move = Callable[[Call, list[Tensors], list[Tensors]], None]


def _broadcast(call: Call, inputs: list[Tensors], outputs: list[Tensors]) -> None:
    for targets in outputs:
        for source, target in zip(inputs[call.root], targets):
            target.copy_(source)


def _all_reduce(call: Call, inputs: list[Tensors], outputs: list[Tensors]) -> None:
    for sources, targets in zip(zip(*inputs), zip(*outputs)):
        total = fold(sources, call.op)
        for target in targets:
            target.copy_(total)


def _reduce_scatter(call: Call, inputs: list[Tensors], outputs: list[Tensors]) -> None:
    for sources, targets, counts in zip(zip(*inputs), zip(*outputs), call.counts):
        for part, target in zip(fold(sources, call.op).split(list(counts)), targets):
            target.copy_(part)


def _all_gather(call: Call, inputs: list[Tensors], outputs: list[Tensors]) -> None:
    for sources, targets in zip(zip(*inputs), zip(*outputs)):
        whole = torch.cat(sources)
        for target in targets:
            target.copy_(whole)


def _all_to_all(call: Call, inputs: list[Tensors], outputs: list[Tensors]) -> None:
    parts = [source.split(list(counts)) for (source,), counts in zip(inputs, call.counts)]
    for column, (target,) in zip(zip(*parts), outputs):
        target.copy_(torch.cat(column))


class SimulatedTransport(Transport):
    """The last rank to arrive at a collective carries it out for all."""

    def __init__(self, members: Members, runtime: SimulatedRank) -> None:
        super().__init__(members)
        self.runtime = runtime
        self._meeting = runtime.simulator.meetings.setdefault(members.key, _Meeting())

    def _meet(self, call: Call, move: Move | None = None, inputs: Tensors = (), outputs: Tensors = ()) -> None:
        self.sequence += 1
        self._check(self._meeting.gone)
        arrivals = self._meeting.arrivals
        wait = _Wait(self, call.text, lambda: set(range(self.size)) - set(arrivals))
        # Detached, or inference tensors and tensors that require grad would depend on the last rank's modes.
        arrivals[self.rank] = call, [x.data.view(-1) for x in inputs], [x.data.view(-1) for x in outputs], wait
        if len(arrivals) == self.size:
            calls, all_inputs, all_outputs, waits = zip(*(arrivals.pop(rank) for rank in range(self.size)))
            texts = None if all(other.digest == call.digest for other in calls) else [other.text for other in calls]
            if move is not None and texts is None:
                with torch.inference_mode():
                    move(call, list(all_inputs), list(all_outputs))
            for other in waits:
                other.end(texts and other.transport.mismatch(texts))
        wait.block()

    def _check(self, needed: Any) -> None:
        if self.runtime.simulator.interrupted:
            raise KeyboardInterrupt
        for peer in needed:
            if peer in self._meeting.gone:
                raise self._blame(peer)

    def _blame(self, peer: int) -> CommunicationError:
        return self.closed() if peer == self.rank else self.blame(peer, self._meeting.gone[peer])

    def barrier(self, call: Call) -> None:
        self._meet(call)

    def broadcast(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        self._meet(call, _broadcast, inputs, outputs)

    def all_reduce(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        self._meet(call, _all_reduce, inputs, outputs)

    def reduce_scatter(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        self._meet(call, _reduce_scatter, inputs, outputs)

    def all_gather(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        self._meet(call, _all_gather, inputs, outputs)

    def all_to_all(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        self._meet(call, _all_to_all, inputs, outputs)

    def send(self, tensor: Tensor, to: int) -> None:
        self._check([to])
        self._meeting.mail[self.rank, to].append(tensor.clone())
        if reader := self._meeting.readers.pop((self.rank, to), None):
            reader.end()

    def recv(self, tensor: Tensor, source: int) -> None:
        mail = self._meeting.mail[source, self.rank]
        if not mail:
            self._check([source, self.rank])
            wait = self._meeting.readers[source, self.rank] = _Wait(self, f"recv(source={source})", lambda: [source])
            wait.block()
        tensor.copy_(mail.popleft())

    def shared_buffer(self, call: Call, nbytes: int) -> Tensor:
        meeting = self._meeting
        self._meet(call)
        if meeting.buffer is None:
            meeting.buffer = torch.zeros(nbytes, dtype=torch.uint8, device="cpu")
        buffer = meeting.buffer.data  # With a version counter of its own, as in another process.
        self._meet(call)
        meeting.buffer = None
        return buffer

    def close(self, error: CommunicationError | None) -> None:
        meeting = self._meeting
        meeting.gone[self.rank] = error
        waits = [arrival[-1] for arrival in meeting.arrivals.values()]
        waits += [wait for pair, wait in meeting.readers.items() if self.rank in pair]
        meeting.arrivals.clear()
        for wait in waits:
            wait.end(wait.transport._blame(self.rank))
        if len(meeting.gone) == self.size:
            del self.runtime.simulator.meetings[self.members.key]


def is_simulated() -> bool:
    return isinstance(current.runtime, SimulatedRank)


class SimulatedBackend:
    name = "simulated"
    priority = 0
    device_types = (DeviceType.CPU,)

    def is_available(self) -> bool:
        return True

    def create(self, members: Members) -> Transport | None:
        if members.size == 1:
            return Alone(members)
        runtime = current.runtime
        return SimulatedTransport(members, runtime) if isinstance(runtime, SimulatedRank) else None
