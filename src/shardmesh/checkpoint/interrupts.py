"""Keeps a signal from cutting a save, a load or an export in two."""

import contextlib
import logging
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from shardmesh.comm import Group
from shardmesh.errors import CheckpointError

Handler = Callable[[int, FrameType | None], object]

_STOPS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")]
_REMEDY = "Set a flag in the handler, or ask sm.stop_requested(), and save between two steps."
_logger = logging.getLogger("shardmesh")
_in_progress: list[str] = []
"""The call that the main thread is in. Only that thread runs signal handlers."""


@contextlib.contextmanager
def uninterrupted(name: str, group: Group) -> Iterator[None]:
    """Runs the block to its end, and only then the Python handlers of the signals that asked to stop meanwhile.

    A handler that gets through all the same cannot begin a second such block, nor can one that has interrupted a
    collective of `group`.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    if _in_progress or group._channel.order.is_held_by_caller():
        interrupted = _in_progress[0] if _in_progress else f'a collective of group "{group.name}"'
        raise CheckpointError(
            f"{name} was called in the middle of {interrupted}, as by a signal handler, and has changed nothing. "
            + _REMEDY
        )
    with _signals_postponed(name):
        try:
            _in_progress.append(name)
            yield
        finally:
            _in_progress.clear()


@contextlib.contextmanager
def _signals_postponed(name: str) -> Iterator[None]:
    handlers: dict[int, Handler] = {
        number: handler for number in _STOPS if callable(handler := signal.getsignal(number))
    }
    arrived: dict[int, FrameType | None] = {}
    is_running = True

    def postpone(number: int, frame: FrameType | None) -> None:
        if not is_running or (number == signal.SIGINT and number in arrived):
            arrived.pop(number, None)
            handlers[number](number, frame)
            return
        arrived[number] = frame
        if number == signal.SIGINT:
            _logger.warning("Finishing %s first. Press Ctrl-C again to abandon it.", name)

    try:
        for number in handlers:
            signal.signal(number, postpone)
        yield
    finally:
        is_running = False
        for number, handler in handlers.items():
            if signal.getsignal(number) is postpone:
                signal.signal(number, handler)
        for number, frame in list(arrived.items()):
            handlers[number](number, frame)
