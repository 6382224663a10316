"""The one place where finished operations are reported."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import WeakSet

from shardmesh.comm.runtime import RankLocal

if TYPE_CHECKING:
    from shardmesh.comm.channel import Channel

logger = logging.getLogger("shardmesh.comm")


@dataclass(frozen=True)
class Record:
    """One finished operation of one rank.

    Attributes:
        group: The group's name.
        name: The operation, with no trailing underscore: "all_reduce", "barrier", "send".
        bytes: The size of the whole payload: the larger of input and output.
        seconds: Time on the host, waiting for other ranks included. GPU work may end later.
    """

    group: str
    name: str
    label: str
    bytes: int
    seconds: float


observers: RankLocal[list[Callable[[Record], None]]] = RankLocal(list)
channels: "RankLocal[WeakSet[Channel]]" = RankLocal(WeakSet)


@contextmanager
def observe(observer: Callable[[Record], None]) -> Iterator[None]:
    """Calls `observer` after each of this rank's operations, on any group, from the thread that ran it."""
    active = observers.get()
    active.append(observer)
    for channel in list(channels.get()):
        channel.shortcuts.clear()  # They skip the reporting, which is why it costs nothing at other times.
    try:
        yield
    finally:
        active.remove(observer)


@contextmanager
def record() -> Iterator[list[Record]]:
    """Collects a `Record` for each operation that this rank finishes inside the block."""
    calls: list[Record] = []
    with observe(calls.append):
        yield calls


def start_logging() -> None:
    """Makes the log visible, leaving alone whatever the program has configured itself."""
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())


def log(rank: int, done: Record) -> None:
    label = f' for "{done.label}"' if done.label else ""
    logger.info(
        'rank %d of "%s": %s%s, %d bytes, %.3f ms', rank, done.group, done.name, label, done.bytes, done.seconds * 1e3
    )
