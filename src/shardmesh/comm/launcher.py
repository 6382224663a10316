"""The process that `spawn` starts: it forks the ranks, and outlives none of them."""

import importlib
import os
import pickle
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

import cloudpickle
import numpy as np
import psutil
import torch

from shardmesh.comm import job, registry
from shardmesh.comm.spawn import Failure, run_rank
from shardmesh.comm.transports.shm import ShmBackend


def main(descriptors: list[int], backend: str | None) -> None:
    control, *connections = map(Connection, descriptors)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if backend in (None, "shm") and len(connections) > 1 and ShmBackend().is_available():
        importlib.import_module("shardmesh.comm.transports.shm.transport")  # Compiled or loaded once, for all ranks.
    ranks = {}
    for rank, connection in enumerate(connections):
        if (pid := os.fork()) == 0:
            for other in (control, *connections[rank + 1 :]):
                other.close()
            signal.signal(signal.SIGINT, signal.default_int_handler)
            with suppress(EOFError, ConnectionError, KeyboardInterrupt):
                _serve(rank, connection)
            return
        ranks[pid] = rank
        connection.close()
    threading.Thread(target=_kill_ranks_after, args=(control,), daemon=True).start()
    while ranks:
        pid, status = os.wait()
        code = os.waitstatus_to_exitcode(status)
        how = f"exited with code {code}" if code >= 0 else f"was killed by signal {-code} ({signal.strsignal(-code)})"
        rank = ranks.pop(pid)
        with suppress(OSError):
            control.send((rank, how))
    os._exit(0)


def _kill_ranks_after(control: Connection) -> None:
    with suppress(EOFError, OSError):
        control.recv()
    for process in reversed(psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            process.kill()


def _serve(rank: int, connection: Connection) -> None:
    torch.seed()  # Forked ranks would otherwise draw the same numbers, which separate processes do not.
    np.random.seed()
    while True:
        port, size, directory = connection.recv()
        task = connection.recv_bytes()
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
            reply = cloudpickle.dumps(_run(task))
        except BaseException as error:
            reply = pickle.dumps(Failure.of(error))
        sys.stdout.flush()
        connection.send_bytes(reply)


def _run(task: bytes) -> object:
    fn, args, backend, config, factories = pickle.loads(task)
    for factory in factories:
        registry.register_backend(factory)
    return run_rank(lambda: job.init(backend, config), fn, args)
