"""Watching this rank's operations from a program."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shardmesh.comm.channel import channels
from shardmesh.comm.reports import Observer, Record, observers


@contextmanager
def observe(observer: Callable[[Record], None], origin: Callable[[], object] | None = None) -> Iterator[None]:
    """Calls `observer` after each of this rank's operations, on any group, from the thread that ran it.

    `origin` is called on the thread that issues an operation, or that submits the function which does. Meanwhile each
    operation is also a span in `torch.profiler`.
    """
    active, entry = observers.get(), Observer(observer, origin)
    active.append(entry)
    for channel in list(channels.get()):
        channel.forget_shortcuts()  # They skip the reporting, which is why it costs nothing at other times.
    try:
        yield
    finally:
        active.remove(entry)


@contextmanager
def record() -> Iterator[list[Record]]:
    """Collects a `Record` for each operation that this rank finishes inside the block."""
    calls: list[Record] = []
    with observe(calls.append):
        yield calls
