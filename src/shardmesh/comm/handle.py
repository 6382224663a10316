"""Asynchronous calls: the handle that a caller holds, and the order in which a group runs them."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

import torch

from shardmesh.comm.reports import logger
from shardmesh.comm.runtime import current, parked

T = TypeVar("T")


def check_timeout(timeout: float) -> None:
    if not timeout >= 0:
        raise ValueError(f"timeout must be zero or more seconds, not {timeout}")


class Handle(Generic[T]):
    """An operation in progress. It keeps its buffers alive; leave them alone until it is done."""

    _value: T

    def __init__(self) -> None:
        self._event = current.runtime.event()
        self._finished = False
        self._error: BaseException | None = None
        self._callbacks: deque[Callable[[Handle[T]], object]] = deque()

    @classmethod
    def completed(cls, value: T) -> "Handle[T]":
        """A handle that is done already."""
        handle = cls()
        handle._value = value
        handle._finish()
        return handle

    def done(self) -> bool:
        """Whether the operation has ended, well or badly."""
        return self._finished or self._event.wait(0)

    def wait(self) -> T:
        """Waits for the operation, and returns its result or raises its error."""
        if not self._finished:
            self._park()
        if self._error is not None:
            raise self._error
        return self._value

    def try_wait(self, timeout: float) -> bool:
        """Waits for at most `timeout` seconds, and tells whether the operation ended. Raises its error if it failed."""
        check_timeout(timeout)
        if not self._finished and not self._event.wait(min(timeout, threading.TIMEOUT_MAX)):
            return False
        self.wait()
        return True

    def result(self) -> T:
        """The result of an operation that is done."""
        if not self.done():
            raise RuntimeError("the operation has not finished: call wait(), or check done() first")
        return self.wait()

    def add_done_callback(self, callback: "Callable[[Handle[T]], object]") -> None:
        """Calls `callback(handle)` when `wait` would no longer block: at once, or from the progress thread."""
        self._callbacks.append(callback)
        if self._finished:
            self._call_back()

    def __await__(self) -> Generator[Any, None, T]:
        pause = 0.0
        while not self.done():  # Polling also serves simulated ranks, which progress only while one waits.
            yield from asyncio.sleep(pause).__await__()
            pause = min(pause * 2 + 1e-5, 2e-3)
        return self.wait()

    def _park(self) -> None:
        thread = threading.get_ident()
        before, parked[thread] = parked.get(thread), lambda: not self._finished
        try:
            self._event.wait()
        finally:
            if before:
                parked[thread] = before
            else:
                parked.pop(thread, None)

    def _finish(self) -> None:
        self._finished = True
        self._event.set()
        self._call_back()

    def _call_back(self) -> None:
        while True:
            try:
                callback = self._callbacks.popleft()
            except IndexError:
                return
            try:
                callback(self)
            except Exception:  # The progress thread must go on, or every later call would hang.
                logger.exception("a handle's callback failed")


class Order:
    """Runs functions one at a time, as they were issued: blocking ones on their own thread where possible.

    Whoever runs holds `turn`, and must call `resume` after releasing it if `queue` is not empty.
    """

    def __init__(self, name: str) -> None:
        self.turn = threading.Lock()
        self.queue: deque[tuple[Callable[[], Any], Handle[Any], bool, bool]] = deque()
        self._name = name
        self._runtime = current.runtime
        self._worker: Any = None
        self._runner: int | None = None

    def is_inside(self) -> bool:
        """Whether the caller is one of the functions that this order runs."""
        return self._runner == threading.get_ident()

    def is_held_by_caller(self) -> bool:
        """Whether the turn is this thread's, as it is in a signal handler that has interrupted a call."""
        deadline = time.monotonic() + 1
        while self.turn.locked() and self._runner is None:  # Any other thread signs its turn within moments.
            if time.monotonic() > deadline:
                return True
            time.sleep(0.001)
        return self.is_inside()

    def run(self, fn: Callable[[], T]) -> T:
        if self.is_inside():
            return fn()
        if self.queue or not self.turn.acquire(False):
            return self.submit(fn).wait()
        try:
            self._runner = threading.get_ident()
            return fn()
        finally:
            self._release()

    def adopt(self, fn: Callable[[], T]) -> T:
        """Runs `fn` for a caller that holds the turn, and will release it."""
        try:
            self._runner = threading.get_ident()
            return fn()
        finally:
            self._runner = None

    def submit(self, fn: Callable[[], T]) -> Handle[T]:
        if self.is_inside():  # Queued, it would wait for the function that is about to wait for it.
            return Handle.completed(fn())
        handle: Handle[T] = Handle()
        self.queue.append((fn, handle, torch.is_grad_enabled(), torch.is_inference_mode_enabled()))
        self.resume()
        return handle

    def resume(self) -> None:
        while self.queue and self.turn.acquire(False):
            if self.queue:
                self._worker = self._worker or self._runtime.worker(f"shardmesh {self._name}")
                self._worker.run(self._run_next)
                return
            self.turn.release()

    def stop(self) -> None:
        """Ends the progress thread if it is idle. It starts again when it is needed."""
        if self._worker is not None and self.turn.acquire(False):
            worker, self._worker = self._worker, None
            self._release()
            worker.stop()

    def _release(self) -> None:
        self._runner = None
        self.turn.release()
        if self.queue:
            self.resume()

    def _run_next(self) -> None:
        fn, handle, grad, inference = self.queue.popleft()
        self._runner = threading.get_ident()
        try:
            with torch.inference_mode(inference), torch.set_grad_enabled(grad):
                handle._value = fn()
        except BaseException as error:
            handle._error = error
        del fn
        handle._finished = True
        handle._call_back()  # Within the turn: a callback's own blocking call would otherwise queue behind it for ever.
        self._release()  # Before the waiter wakes, so that its next blocking call finds the turn free.
        handle._event.set()
