"""Shared memory, for the ranks of one Linux host.

`programs` turns a call into a list of copies and reductions, `engine` runs such a list, and `transport` deals with
whatever interrupts it. `shortcuts` takes a repeated call straight to the engine. Numba compiles the engine, or loads it
from its cache, when these modules are imported, which waits until some ranks are known to share a host.
"""

import gc
import importlib
import platform
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from typing import TYPE_CHECKING, Any

from shardmesh.comm.handle import Order
from shardmesh.comm.transports.alone import Alone
from shardmesh.comm.transports.base import DeviceType, Members, Transport
from shardmesh.comm.transports.shm import segment

if TYPE_CHECKING:
    from shardmesh.comm.transports.shm.shortcuts import Shortcuts


class ShmBackend:
    """The factory of shared-memory transports."""

    name = "shm"
    priority = 30
    device_types = (DeviceType.CPU,)

    def is_available(self) -> bool:
        return sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")

    def prepare(self) -> None:
        """Loads the compiled code ahead of time, so that processes forked from this one have it."""
        if self.is_available():
            _load()

    def create(self, members: Members) -> Transport | None:
        if members.size == 1:
            return Alone(members)
        if len(set(members.exchange(segment.host_key()))) > 1:
            return None
        # Compiling takes seconds, and longer on some ranks. All keep exchanging meanwhile, so that none times out.
        loading = _start_loading()
        while not all(members.exchange(bool(wait([loading], timeout=0.05).done))):
            pass
        loading.result()
        from shardmesh.comm.transports.shm.transport import connect

        return connect(members)


def shortcuts_for(
    transport: Transport, order: Order, fallback: Callable[..., Any], close_on_error: Callable[..., Any]
) -> "Shortcuts | None":
    """A new group's shortcuts, if its transport is the shared-memory one."""
    if transport.members.backend != ShmBackend.name or not transport.takes_views:
        return None
    from shardmesh.comm.transports.shm.shortcuts import Shortcuts

    return Shortcuts(transport, order, fallback, close_on_error)  # type: ignore[arg-type]


@cache
def _start_loading() -> Future[None]:
    pool = ThreadPoolExecutor(1)
    loading = pool.submit(_load)
    pool.shutdown(wait=False)
    return loading


def _load() -> None:
    """Imports the compiled code. Collecting garbage meanwhile would find none, and double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        importlib.import_module(f"{__name__}.shortcuts")
        if not gc.get_freeze_count():  # This files the new objects as old, or the next collections would visit them.
            gc.freeze()
            gc.unfreeze()
    except Exception as error:
        error.add_note('The shared-memory transport needs Numba. Reinstall it, or pass backend="gloo".')
        raise
    finally:
        if was_enabled:
            gc.enable()
