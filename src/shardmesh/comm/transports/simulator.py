"""Ranks as threads of one process, of which one runs at a time: quick, deterministic and open to a debugger."""

import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from concurrent.futures import wait as wait_for
from typing import Any, TypeVar

import torch

from shardmesh._random import random_state, set_random_state
from shardmesh.comm.runtime import Runtime, current
from shardmesh.comm.transports.base import Transport

T = TypeVar("T")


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
        self.meetings: dict[str, Any] = {}
        self.ready: deque[_Task] = deque()
        self.deadlines: dict[_Task, float] = {}
        self.blocked: dict[Wait, None] = {}
        self.interrupted = False
        self._running: SimulatedRank | None = None
        self._threads: list[threading.Thread] = []
        self._idle = threading.Event()
        self._requests: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()

    def run(self, main: Callable[[int], None]) -> None:
        """Runs `main(rank)` for every rank, until all threads have ended."""
        for rank in self.ranks:
            rank.run(lambda index=rank.index: main(index))  # type: ignore[misc]
        try:
            self.pass_baton()
            while request := self._requests.get():
                fn, future = request
                try:
                    future.set_result(fn())
                except BaseException as error:
                    future.set_exception(error)
        except KeyboardInterrupt:
            self.interrupted = True  # Each rank raises at its next collective.
            self._idle.wait(2)
            raise
        finally:
            set_random_state(self._outer_state, self._gpus)
        for thread in self._threads:
            thread.join()

    def on_calling_thread(self, fn: Callable[[], T]) -> T:
        """Lets a rank run `fn` on the thread that started the simulation, since only the main one handles signals."""
        future: Future[T] = Future()
        self._requests.put((fn, future))
        while not wait_for([future], timeout=0.1).done:
            if self.interrupted:
                raise KeyboardInterrupt
        return future.result()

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
                texts[wait.rank.index].append(wait.text)
            waits = {rank: ", and ".join(own) for rank, own in texts.items()}
            for wait in list(self.blocked):
                wait.end(wait.transport.deadlock(waits))
        if not self.ready:
            self._idle.set()
            self._requests.put(None)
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


class Wait:
    """A rank that is blocked in a transport."""

    def __init__(
        self, rank: SimulatedRank, transport: Transport, text: str, missing: Callable[[], Iterable[int]]
    ) -> None:
        self.transport, self.text = transport, f'{text}  on group "{transport.members.name}"'
        self.rank, self.started, self.missing = rank, time.monotonic(), missing
        self._event = rank.event()
        self._error: BaseException | None = None
        rank.simulator.blocked[self] = None

    def end(self, error: BaseException | None = None) -> None:
        blocked = self.rank.simulator.blocked
        if self in blocked:
            del blocked[self]
            self._error = error
            self._event.set()

    def block(self) -> None:
        self._event.wait()
        if self._error is not None:
            raise self._error


def is_simulated() -> bool:
    return isinstance(current.runtime, SimulatedRank)
