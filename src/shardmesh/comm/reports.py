"""The one place where finished operations are reported."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from shardmesh._torch.profiler import open_span
from shardmesh.comm.runtime import RankLocal, current

T = TypeVar("T")
logger = logging.getLogger("shardmesh.comm")


@dataclass(frozen=True)
class Record:
    """One finished operation of one rank.

    Attributes:
        group: The group's name.
        name: The operation, with no trailing underscore: "all_reduce", "barrier", "send".
        bytes: The size of the whole payload: the larger of input and output.
        seconds: Time on the host, waiting for other ranks included. GPU work may end later.
        start: When it began, by `time.perf_counter`.
        ranks: The group's members, as ranks of the world.
        origin: What the observer's `origin` function returned where the call was issued.
    """

    group: str
    name: str
    label: str
    bytes: int
    seconds: float
    start: float
    ranks: tuple[int, ...]
    origin: Any = None


class Observer(NamedTuple):
    report: Callable[[Record], None]
    origin: Callable[[], Any] | None


observers: RankLocal[list[Observer]] = RankLocal(list)


def follow(fn: Callable[[], T], name: str, label: str) -> Callable[[], T]:
    """Notes where an operation is issued, and opens its span here: the profiler does not see progress threads."""
    origins = current.origins or {id(entry): entry.origin() for entry in observers.get() if entry.origin}
    end_span = open_span(f"shardmesh::{name} {label}".rstrip())

    def run() -> T:
        outer, current.origins = current.origins, origins
        try:
            return fn()
        finally:
            current.origins = outer
            end_span()

    return run


def publish(done: Record, audience: list[Observer]) -> None:
    for entry in list(audience):
        entry.report(replace(done, origin=(current.origins or {}).get(id(entry))) if entry.origin else done)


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
