"""Finding ranks of one host that wait for each other in different groups, and so never compare headers.

A rank that has waited for a while tells, in the memory of each of its groups, whom it waits for. It is *stuck* while
none of its threads could make a call. Ranks that were stuck at the same moment, waiting for each other, stay so.
"""

import os
import pickle
import sys
import threading
import time
import weakref
from collections.abc import Collection, Sequence
from math import inf
from typing import NamedTuple

from shardmesh.comm.runtime import parked
from shardmesh.comm.transports.shm.cache import seal, unseal

REPORT_BYTES = 2**14
INTERVAL = 0.25


class Wait(NamedTuple):
    """From `started` until `checked`, by `time.monotonic`, a call lacked the processes `missing`."""

    text: str
    missing: frozenset[int]
    started: float
    checked: float


class Report(NamedTuple):
    """A process was stuck in `waits` from `since` until `checked`, if that is later."""

    rank: int
    waits: list[Wait]
    since: float

    @property
    def checked(self) -> float:
        return min(wait.checked for wait in self.waits)

    @property
    def text(self) -> str:
        return ", and ".join(wait.text for wait in self.waits)


class Board:
    """The members' reports in one group's memory, which `owner` keeps mapped."""

    def __init__(self, memory: memoryview, pids: Sequence[int], owner: object) -> None:
        self.places = {pid: memory[index * REPORT_BYTES :][:REPORT_BYTES] for index, pid in enumerate(pids)}
        self._owner = owner
        with _lock:
            _boards.add(self)


_lock = threading.Lock()
_boards: "weakref.WeakSet[Board]" = weakref.WeakSet()
waits: dict[int, Wait] = {}
"""For each thread that has reported a wait, and takes it out again when the wait ends."""
_stuck: tuple[list[float], float] = [], inf
"""When this process's waits started, and since when it has been stuck in them."""


def _is_bystander(thread: threading.Thread) -> bool:
    """Whether the thread is a progress bar's or a data loader's, and so makes no calls."""
    return type(thread).__module__ == "tqdm._monitor" or thread.name.endswith(
        ("QueueFeederThread", "(_pin_memory_loop)")
    )


def _could_call(waiting: Collection[int]) -> bool:
    """Whether any thread but those `waiting` could make a call. Those that Qt or C code starts have only a frame."""
    threads = threading.enumerate()
    idents = {*sys._current_frames(), *(thread.ident for thread in threads)}
    idents -= {*waiting, *(thread.ident for thread in threads if _is_bystander(thread))}
    return not all((is_parked := parked.get(ident)) and is_parked() for ident in idents)


def exchange(rank: int, wait: Wait) -> dict[int, Report]:
    """Reports this thread's wait, as that of `rank` of the world. Returns the latest report of each process."""
    global _stuck
    with _lock:
        waits[threading.get_ident()] = wait
        own, now = waits.copy(), time.monotonic()
        starts = [wait.started for wait in own.values()]
        if _could_call(own):
            _stuck = [], inf
        elif starts != _stuck[0]:
            _stuck = starts, now
        data = seal(pickle.dumps(Report(rank, list(own.values()), _stuck[1])))
        reports: dict[int, Report] = {}
        boards = list(_boards)  # Held to the end: another thread, or the collector, may free a group meanwhile.
        for pid, place in [item for board in boards for item in board.places.items()]:
            if pid == os.getpid() and len(data) <= REPORT_BYTES:
                place[: len(data)] = data
            if intact := unseal(place):  # Its writer may be halfway through.
                report = pickle.loads(intact)
                reports[pid] = max(report, reports.get(pid, report), key=lambda report: report.checked)
        return reports


def find(reports: dict[int, Report]) -> dict[int, str]:
    """What each rank of a deadlock waits in, if this process is one of them."""
    own = reports.get(os.getpid())
    for moment in {report.since for report in reports.values()} if own else ():
        stuck = {pid for pid, report in reports.items() if report.since <= moment <= report.checked}
        while free := {pid for pid in stuck if not all(wait.missing & stuck for wait in reports[pid].waits)}:
            stuck -= free
        if os.getpid() in stuck:
            return {reports[pid].rank: reports[pid].text for pid in stuck}
    return {}
