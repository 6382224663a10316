"""The processes of local ranks, as their caller sees them: starting them, hearing from them, and ending them."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, Self

import psutil
import torch.distributed as dist

from shardmesh.comm import registry
from shardmesh.comm.launch.pickling import Failure, TakesSignals, dumps
from shardmesh.comm.stopping import StopHandlers, can_handle_signals
from shardmesh.errors import CommunicationError, PeerLostError

_GRACE = 3.0
"""Seconds that the other ranks get to notice a failure and clean up."""


def _exit_error(rank: int, size: int, how: str) -> PeerLostError:
    return PeerLostError(f"rank {rank} of {size} {how} before it returned", peer=rank)


def _describe_exit(code: int) -> str:
    return f"exited with code {code}" if code >= 0 else f"was killed by signal {-code} ({signal.strsignal(-code)})"


def for_caller(error: BaseException, rank: int, size: int) -> BaseException:
    """A rank's `sys.exit` must not end the caller, least of all silently."""
    if not isinstance(error, SystemExit):
        return error
    lost = _exit_error(rank, size, f"called sys.exit({error.code!r})")
    lost.__cause__ = error
    return lost


def first_cause(errors: dict[int, BaseException]) -> BaseException:
    """The earliest error that is not merely the echo of another rank's."""

    def distance(rank: int) -> int:
        error = errors[rank]
        if isinstance(error, PeerLostError):
            return 0 if error.rank is None else 2  # The first kind tells of this rank's own exit.
        return isinstance(error, CommunicationError)

    return errors[min(errors, key=distance)]


def pickle_task(fn: Callable[..., Any], args: tuple[Any, ...], backend: str | None, config: Any) -> bytes:
    try:
        return dumps((fn, args, backend, config, registry.added_backends()))
    except Exception as error:
        error.add_note("spawn pickles its function and arguments. Make what cannot be pickled inside the function.")
        raise


class _Master:
    """What listens at a job's MASTER_PORT. Its store starts when a rank connects, as `init_process_group` does."""

    def __init__(self) -> None:
        self.unserved = [socket.create_server(("127.0.0.1", 0), backlog=4096)]
        self.port = self.unserved[0].getsockname()[1]

    def serve(self) -> None:
        descriptor = self.unserved.pop().detach()
        self._store: object = dist.TCPStore("127.0.0.1", self.port, is_master=True, master_listen_fd=descriptor)

    def close(self) -> None:
        self._store = None  # A traceback, which a notebook keeps, would keep it listening.
        for listener in self.unserved:
            listener.close()


class _SignalRelay:
    """Passes the caller's SIGTERM and SIGINT on to the ranks that watch `stop_requested`, and lets them finish."""

    def __init__(self) -> None:
        self._ranks: list[psutil.Process] = []
        self._handlers: StopHandlers | None = None

    def add(self, pid: int) -> None:
        with suppress(psutil.Error):
            self._ranks.append(psutil.Process(pid))
        if self._handlers is None and can_handle_signals():
            self._handlers = StopHandlers(self._pass_on)

    def _pass_on(self) -> None:
        for rank in self._ranks:
            with suppress(psutil.Error):
                rank.terminate()  # Never SIGINT: a terminal sends that to the ranks too, and they would count two.

    def close(self) -> None:
        if self._handlers is not None:
            self._handlers.remove()


class Processes:
    """Local processes that can run one job after another.

    A launcher imports PyTorch and the modules `preload` once, and forks the ranks. It reports their exits, and kills
    them when its connection to this process closes, so they cannot outlive it.
    """

    def __init__(
        self, size: int, backend: str | None = None, threads: int | None = None, preload: Sequence[str] = ()
    ) -> None:
        if not hasattr(os, "fork"):
            raise RuntimeError(
                "spawn starts its processes with os.fork, which this system lacks. Start the program with torchrun "
                'and call sm.init(), or pass backend="simulated".'
            )
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        cores = min(cores, psutil.cpu_count(logical=False) or cores)
        share = str(threads or os.environ.get("OMP_NUM_THREADS") or max(1, cores // size))
        ours, theirs = zip(*(Pipe() for _ in range(size + 1)))
        self._control, *self._ranks = ours
        descriptors = [connection.fileno() for connection in theirs]
        code = (  # The collector rests while PyTorch and Numba are imported, which saves a fifth of that time.
            f"import gc, sys; gc.disable(); sys.path[:] = {list(map(str, sys.path))!r}; "
            "from shardmesh.comm.launch.launcher import main; "
            f"main({descriptors}, {backend!r}, {os.getpid()}, {list(preload)!r})"
        )
        # Ranks meet in a file: each client of a TCPStore asks the name server about loopback, which can take seconds.
        self._files = [os.memfd_create("meeting")] if sys.platform == "linux" else []
        self._jobs = 0
        self._launcher = subprocess.Popen(
            [sys.executable, "-c", code, *sys.argv[1:]],
            pass_fds=descriptors + self._files,
            env=os.environ | {"OMP_NUM_THREADS": share},
        )
        for connection in theirs:
            connection.close()
        self.reusable = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, task: bytes, size: int) -> list[Any]:
        """Runs a task from `pickle_task` on the first `size` processes."""
        self.reusable, self._jobs = False, self._jobs + 1
        meeting = f"/proc/self/fd/{self._files[0]}" if self._files else None
        with closing(_Master()) as master, closing(_SignalRelay()) as relay:
            for connection in self._ranks[:size]:
                with suppress(ConnectionError):  # The launcher will tell how the rank died.
                    connection.send((master.port, size, os.getcwd(), meeting, self._jobs))
                    connection.send_bytes(task)
            results, errors = self._collect(size, master, relay)
        if errors:
            raise first_cause(errors)
        return [results[rank] for rank in range(size)]

    def _collect(
        self, size: int, master: _Master, relay: _SignalRelay
    ) -> tuple[dict[int, Any], dict[int, BaseException]]:
        results: dict[int, Any] = {}
        errors: dict[int, BaseException] = {}
        deaths: dict[int, BaseException] = {}
        listening: dict[Connection, int] = {connection: rank for rank, connection in enumerate(self._ranks[:size])}
        deadline = None
        while len(results) + len(errors) + len(deaths) < size:
            if deadline is None and (errors or deaths):
                deadline = time.monotonic() + _GRACE
            ready = wait(
                [*listening, self._control, *master.unserved], deadline and max(0, deadline - time.monotonic())
            )
            if not ready:
                break
            if any(listener in ready for listener in master.unserved):
                master.serve()
                continue
            if connection := next((c for c in listening if c in ready), None):  # A rank's result comes before its exit.
                rank = listening.pop(connection)
                try:
                    reply = connection.recv_bytes()
                except (EOFError, OSError):
                    continue
                if isinstance(value := pickle.loads(reply), TakesSignals):
                    relay.add(value.pid)
                    listening[connection] = rank
                    with suppress(ConnectionError):
                        connection.send(None)
                elif isinstance(value, Failure):
                    errors[rank] = for_caller(value.rebuild(rank), rank, size)
                else:
                    results[rank] = value
                continue
            try:
                rank, code = self._control.recv()
            except (EOFError, OSError):
                raise CommunicationError("the process that launches the ranks died; see its output") from None
            if rank < size and rank not in results and rank not in errors:
                deaths[rank] = _exit_error(rank, size, _describe_exit(code))
        else:
            self.reusable = not deaths
        return results, deaths | errors

    def close(self) -> None:
        """Ends the processes: idle ones in their own time, busy ones at once."""
        family = []
        with suppress(psutil.Error):
            family = psutil.Process(self._launcher.pid).children(recursive=True)
        try:
            for connection in self._ranks:
                connection.close()
            with suppress(subprocess.TimeoutExpired):
                self._launcher.wait(10 if self.reusable else 0.3)
        finally:
            self._control.close()
            while self._files:
                os.close(self._files.pop())
            with suppress(subprocess.TimeoutExpired):
                self._launcher.wait(1)
            self._launcher.kill()
            self._launcher.wait()
            for process in family:
                with suppress(psutil.Error):
                    process.kill()
