"""The process that `spawn` starts: it forks the ranks, and outlives none of them."""

import ctypes
import gc
import importlib
import os
import pickle
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

import numpy as np
import psutil
import torch
import torch.distributed as dist

from shardmesh.comm import job, registry
from shardmesh.comm.launch.pickling import Failure, TakesSignals, dumps
from shardmesh.comm.launch.spawning import run_rank
from shardmesh.comm.stopping import ProcessSignals, has_signal
from shardmesh.comm.transports.shm import ShmBackend

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def main(descriptors: list[int], backend: str | None, parent: int, preload: list[str]) -> None:
    ends: list[Connection] = [Connection(descriptor) for descriptor in descriptors]
    control, *connections = ends
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    for number in (signal.SIGINT, signal.SIGTERM):  # The ranks die with this process, and may want to save first.
        signal.signal(number, signal.SIG_IGN)
    if backend in (None, "shm") and len(connections) > 1:
        ShmBackend().prepare()  # Once, for all ranks.
    gc.freeze()  # A collection in a rank would otherwise visit, and so copy, all that was imported.
    gc.enable()  # Before any of the program's own code runs.
    for module in preload:
        importlib.import_module(module)
    _prctl(_SET_CHILD_SUBREAPER, 1)  # What a dead rank had started becomes this process's, and so can be found.
    gc.freeze()
    ranks, launcher = {}, os.getpid()
    for rank, connection in enumerate(connections):
        if (pid := os.fork()) == 0:
            _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
            if os.getppid() != launcher:
                os._exit(1)
            for other in (control, *connections[rank + 1 :]):
                other.close()
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            with suppress(EOFError, ConnectionError, KeyboardInterrupt):
                _serve(rank, connection)
            return
        ranks[pid] = rank
        connection.close()
    threading.Thread(target=_kill_ranks_after, args=(control, parent), daemon=True).start()
    while ranks:
        pid, status = os.wait()
        if pid in ranks:
            with suppress(OSError):
                control.send((ranks.pop(pid), os.waitstatus_to_exitcode(status)))
    _kill_descendants()
    os._exit(0)


def _kill_ranks_after(control: Connection, parent: int) -> None:
    with suppress(EOFError, OSError):
        while not control.poll(0.2) and os.getppid() == parent:  # A fork of the parent may keep the connection open.
            pass
    _kill_descendants()


def _kill_descendants() -> None:
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.kill()


def _serve(rank: int, connection: Connection) -> None:
    torch.seed()  # Forked ranks would otherwise draw the same numbers, which separate processes do not.
    np.random.seed()

    def ask_for_signals() -> None:
        connection.send(TakesSignals(os.getpid()))
        connection.recv()  # Once the caller's handlers are in place too.

    while True:
        port, size, directory, store, number = connection.recv()
        task = connection.recv_bytes()
        has_signal.set(signals := ProcessSignals(ask_for_signals))
        os.environ.update(
            RANK=str(rank),
            LOCAL_RANK=str(rank),
            WORLD_SIZE=str(size),
            LOCAL_WORLD_SIZE=str(size),
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT=str(port),
            TORCHELASTIC_USE_AGENT_STORE="True",
            GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0",
            NCCL_SOCKET_IFNAME="lo",
        )
        try:
            os.chdir(directory)
            reply = dumps(_run(task, rank, size, store and dist.PrefixStore(str(number), dist.FileStore(store))))
        except BaseException as error:
            reply = pickle.dumps(Failure.of(error))
        sys.stdout.flush()
        connection.send_bytes(reply)
        signals.close()


def _run(task: bytes, rank: int, size: int, store: dist.Store | None) -> object:
    fn, args, backend, config, factories = pickle.loads(task)
    for factory in factories:
        registry.register_backend(factory)
    return run_rank(
        lambda: job.join(store, rank, size, backend, config) if store else job.init(backend, config), fn, args
    )
