"""Stopping all ranks at the same step, when any of them is told to."""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

import torch

from shardmesh.comm.group import Group
from shardmesh.comm.job import world
from shardmesh.comm.runtime import RankLocal


def stop_requested() -> bool:
    """Whether any rank has had SIGTERM or SIGINT. Every rank calls this at the same point, and gets the same answer.

    The first call installs the handlers, so it must come from the main thread. Until the rank leaves the job, those
    signals then do not end it, though a second Ctrl-C interrupts as usual. Handlers that were there before still run.
    """
    group = world()
    own = torch.tensor(has_signal.get()(group), device="cpu")
    return bool(group.all_reduce(own, "max", label="stop_requested"))


def can_handle_signals() -> bool:
    return threading.current_thread() is threading.main_thread()


class StopHandlers:
    """Handlers that note SIGTERM and SIGINT, in place of ending the process.

    They call `on_signal`. If `expired()` holds when a signal comes, they remove themselves and pass it on.
    """

    def __init__(
        self, on_signal: Callable[[], None] = lambda: None, expired: Callable[[], bool] = lambda: False
    ) -> None:
        if not can_handle_signals():
            raise RuntimeError(
                "the first sm.stop_requested() of a job installs signal handlers, which Python allows only on the main "
                "thread: call it there once, on every rank, before you start this thread"
            )
        self.received: set[int] = set()
        self._on_signal, self._expired, self._pid = on_signal, expired, os.getpid()
        self._previous: dict[int, Any] = {}
        for number in (signal.SIGTERM, signal.SIGINT):
            self._install(number, self._handle)

    def remove(self) -> None:
        for number, previous in self._previous.items():
            if signal.getsignal(number) in (self._handle, self._handle_child):
                signal.signal(number, previous)

    def _install(self, number: int, handler: Callable[[int, FrameType | None], None]) -> None:
        self._previous[number] = signal.getsignal(number) or signal.SIG_DFL
        signal.signal(number, handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        previous = self._previous[number]
        # A forked child, such as a DataLoader worker, outlasts the first Ctrl-C with its rank, but can be terminated.
        is_over = self._expired() if os.getpid() == self._pid else number == signal.SIGTERM
        if is_over:
            self.remove()
            if callable(previous):
                previous(number, frame)
            elif signal.getsignal(number) == previous:  # Otherwise a later handler has called this one, and decides.
                signal.raise_signal(number)
            return
        is_repeated = number in self.received
        if not self.received and hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
            self._install(signal.SIGCHLD, self._handle_child)
        self.received.add(number)
        self._on_signal()
        if callable(previous) and previous is not signal.default_int_handler:
            previous(number, frame)
        elif is_repeated and number == signal.SIGINT:
            raise KeyboardInterrupt

    def _handle_child(self, number: int, frame: FrameType | None) -> None:
        """The same signal often kills a DataLoader's workers, which its handler would raise in the middle of a save."""
        with suppress(RuntimeError):
            self._previous[number](number, frame)


class ProcessSignals:
    """Tells whether a rank that is a process has had a signal. `on_install` runs once its handlers are in place."""

    def __init__(self, on_install: Callable[[], None] = lambda: None) -> None:
        self._on_install = on_install
        self._job: Group | None = None
        self._handlers: StopHandlers | None = None

    def __call__(self, job: Group) -> bool:
        if self._handlers is None or job is not self._job:
            self.close()
            self._handlers, self._job = StopHandlers(expired=lambda: job.closed), job
            self._on_install()
        return bool(self._handlers.received)

    def close(self) -> None:
        if self._handlers is not None and can_handle_signals():
            self._handlers.remove()


has_signal: RankLocal[Callable[[Group], bool]] = RankLocal(ProcessSignals)
"""How this rank learns of its signals. `spawn` sets it."""
