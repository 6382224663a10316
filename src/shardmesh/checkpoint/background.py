"""Asynchronous saves. A failure always reaches `wait`, the next save, `shutdown` or the exit status."""

import atexit
import logging
import multiprocessing.util
import os
import sys
import weakref
from collections.abc import Callable

from shardmesh.comm import Group, Handle, RankLocal
from shardmesh.comm.job import before_shutdown
from shardmesh.errors import CheckpointError

_logger = logging.getLogger("shardmesh")
_latest: "RankLocal[_BackgroundSave | None]" = RankLocal(lambda: None)
_duplicates: RankLocal[weakref.WeakKeyDictionary[Group, Group]] = RankLocal(weakref.WeakKeyDictionary)


class _BackgroundSave(Handle[None]):
    """The handle of an asynchronous save. It knows whether anyone has seen its error."""

    def __init__(self, running: Handle[None]) -> None:
        super().__init__()
        self.seen = False
        running.add_done_callback(self._adopt)

    def _adopt(self, running: Handle[None]) -> None:
        try:
            self._value = running.wait()
        except BaseException as error:
            self._error = error
            _logger.error("An asynchronous save failed: %s", error)
        self._finish()

    def wait(self) -> None:
        self._event.wait()
        self.seen = True
        super().wait()


def start_saving(group: Group, write: Callable[[Group], None]) -> Handle[None]:
    """Runs `write` on a duplicate of `group`, so that training's collectives never wait for the disk."""
    duplicate = _duplicates.get().get(group)
    if duplicate is None or duplicate.closed:
        duplicate = _duplicates.get()[group] = group.duplicate("checkpoint")
        if multiprocessing.parent_process():  # A child that multiprocessing has forked skips `atexit`.
            multiprocessing.util.Finalize(None, _end_child, exitpriority=0)
    handle = _BackgroundSave(duplicate.submit(lambda: write(duplicate)))
    _latest.set(handle)
    return handle


def finish_saving() -> None:
    """Waits for this rank's asynchronous save."""
    if (handle := _latest.get()) is not None:
        handle._event.wait()


def raise_unseen_failure(which: str = "The last asynchronous save") -> None:
    """Waits for this rank's asynchronous save, and raises its error unless someone has seen that."""
    if (handle := _latest.get()) is not None and not handle.seen:
        try:
            handle.wait()
        except Exception as error:
            raise CheckpointError(f"{which} failed. {error}") from error


class _FailingExit:
    """Ends the process with status 1 when it is deleted."""

    def __del__(self, end: Callable[[int], object] = os._exit) -> None:
        end(1)


def _end_program() -> None:
    try:
        raise_unseen_failure()
    except CheckpointError:
        # Python prints an exit handler's exception, but keeps the status. It empties `sys` last, when the other
        # handlers have run and the program's files are closed.
        vars(sys)["_shardmesh_failing_exit"] = _FailingExit()
        raise


def _end_child() -> None:
    try:
        raise_unseen_failure()
    except CheckpointError as error:
        sys.exit(str(error))


before_shutdown.append(raise_unseen_failure)
atexit.register(_end_program)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _latest.set(None))
