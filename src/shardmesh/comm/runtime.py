"""What belongs to one rank: its state and its threads. A rank is a process, unless it is simulated."""

import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

T = TypeVar("T")


class Event(Protocol):
    """The part of `threading.Event` that simulated ranks have too."""

    def set(self) -> None: ...

    def wait(self, timeout: float | None = None) -> bool: ...


parked: dict[int | None, Callable[[], bool]] = {}
"""For threads that only this library can wake, by their idents: whether it has yet to."""


class Worker:
    """A thread that runs what it is given, and ends when it is stopped or forgotten."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._unfinished: list[None] = []
        self._thread = threading.Thread(target=self._serve, args=(self._jobs, self._unfinished), name=name, daemon=True)
        self._thread.start()
        self._finish = weakref.finalize(self, self._jobs.put, None)

    @staticmethod
    def _serve(jobs: "queue.SimpleQueue[Callable[[], None] | None]", unfinished: list[None]) -> None:
        current.in_background = True
        parked[threading.get_ident()] = lambda: not unfinished
        try:
            while job := jobs.get():
                job()
                del job
                unfinished.pop()
        finally:
            del parked[threading.get_ident()]

    def run(self, job: Callable[[], None]) -> None:
        self._unfinished.append(None)
        self._jobs.put(job)

    def stop(self) -> None:
        self._finish()
        if self._thread is not threading.current_thread():
            self._thread.join(timeout=1)


class Runtime:
    """A rank that is a process. The simulator replaces the ways to wait and to run in the background."""

    def __init__(self) -> None:
        self.values: dict[RankLocal[Any], Any] = {}

    def event(self) -> Event:
        return threading.Event()

    def worker(self, name: str) -> Any:
        return Worker(name)


class _Current(threading.local):
    """What the calling thread works for."""

    runtime = Runtime()
    in_background = False
    origins: dict[int, Any] | None = None
    """For each observer, where the operation that this thread is running was issued."""


current = _Current()
"""`current.runtime` is the rank that the calling thread works for."""


class RankLocal(Generic[T]):
    """A variable with one value for each rank: for the process, or for each simulated rank in it.

    A rank's progress threads see its value. `default` makes the value that a rank starts with.
    """

    def __init__(self, default: Callable[[], T]) -> None:
        self._default = default

    def get(self) -> T:
        values = current.runtime.values
        try:
            return values[self]
        except KeyError:
            return values.setdefault(self, self._default())

    def set(self, value: T) -> None:
        current.runtime.values[self] = value
