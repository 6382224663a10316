"""Finding ranks of one host that wait for each other in different groups, and so never compare headers.

A rank that has waited for a while reports, in the memory of each of its groups, whom it waits for. Ranks that were
*stuck* at the same moment, waiting for each other, stay so.

Note [When a rank is stuck]
Another of its threads could still make the missing call. A thread that has used one of the groups in question is
expected to, however long it takes. Any other, such as a logger's, counts only until it is idle for `IDLE_SECONDS`.
"""

import os
import pickle
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from math import inf
from typing import NamedTuple

import psutil
import xxhash

from shardmesh.comm.runtime import parked
from shardmesh.comm.transports.base import Members

REPORT_BYTES = 2**14
INTERVAL = 0.25
IDLE_SECONDS = 4.0
_IDLE_LOAD = 0.05
"""Threads are idle while together they use less than this share of a core."""
_CHECKSUM_BYTES = 8


class Wait(NamedTuple):
    """From `started` until `checked`, by `time.monotonic`, a call on `group` lacked the processes `missing`."""

    text: str
    group: str
    missing: frozenset[int]
    started: float
    checked: float


class Report(NamedTuple):
    """A process was stuck in `waits` from `since` until `checked`, unless a call on one of `live_groups` can help."""

    rank: int
    waits: list[Wait]
    live_groups: set[str]
    since: float

    @property
    def checked(self) -> float:
        return min(wait.checked for wait in self.waits)

    @property
    def text(self) -> str:
        return ", and ".join(wait.text for wait in self.waits)


class Board:
    """The members' reports in one group's memory, which `segment` keeps mapped."""

    def __init__(self, members: Members, memory: memoryview, pids: Sequence[int], segment: object) -> None:
        self.members, self._segment = members, segment
        self.places = {pid: memory[index * REPORT_BYTES :][:REPORT_BYTES] for index, pid in enumerate(pids)}
        with _lock:
            _boards.add(self)


class _IdleWatch:
    """Tells since when the threads that are not waiting have been idle, for as long as the `situation` lasts."""

    def __init__(self, situation: object, free: set[int]) -> None:
        self.situation = situation
        self._since, self._sampled, self._cpu = inf, time.monotonic(), _cpu_seconds(free)

    def idle_since(self, free: set[int]) -> float:
        now = time.monotonic()
        if not free:
            self._since = min(self._since, now)
        elif now - self._sampled > IDLE_SECONDS:
            cpu = _cpu_seconds(free)
            is_idle = 0 <= cpu - self._cpu < _IDLE_LOAD * (now - self._sampled)  # It falls when a thread ends.
            self._since, self._sampled, self._cpu = min(self._since, now) if is_idle else inf, now, cpu
        return self._since


def _cpu_seconds(idents: set[int]) -> float:
    native_ids = {thread.native_id for thread in threading.enumerate() if thread.ident in idents}
    return sum(each.user_time + each.system_time for each in psutil.Process().threads() if each.id in native_ids)


_lock = threading.Lock()
_boards: "weakref.WeakSet[Board]" = weakref.WeakSet()
_watch = _IdleWatch(None, set())
waits: dict[int, Wait] = {}
"""For each thread that has reported a wait, and takes it out again when the wait ends."""


def _own_report(rank: int, boards: list[Board]) -> Report:
    global _watch
    own = waits.copy()
    idents = sys._current_frames().keys() - own.keys()  # Unlike `threading`, this knows threads that C code started.
    free = {ident for ident in idents if not ((is_parked := parked.get(ident)) and is_parked())}
    # The main thread runs the program, and a progress thread runs `Group.submit`'s functions: those may use any group.
    may_use_any = any(ident in parked or ident == threading.main_thread().ident for ident in free)
    threads = [thread for thread in threading.enumerate() if thread.ident in free]
    live_groups = {board.members.key for board in boards if any(thread in board.members.users for thread in threads)}
    situation = [wait.started for wait in own.values()], live_groups, may_use_any, bool(free)
    if situation != _watch.situation:
        _watch = _IdleWatch(situation, free)
    return Report(rank, list(own.values()), live_groups, inf if may_use_any else _watch.idle_since(free))


def _read(place: memoryview) -> Report | None:
    """None unless the checksum holds: the writer may be halfway through."""
    checksum, data = bytes(place[:_CHECKSUM_BYTES]), bytes(place[_CHECKSUM_BYTES:])
    return pickle.loads(data) if checksum == xxhash.xxh3_64_digest(data) else None


def exchange(rank: int, wait: Wait) -> dict[int, Report]:
    """Reports this thread's wait, as that of `rank` of the world. Returns the latest report of each process."""
    with _lock:
        waits[threading.get_ident()] = wait
        boards = list(_boards)  # Held to the end: another thread, or the collector, may free a group meanwhile.
        data = pickle.dumps(_own_report(rank, boards)).ljust(REPORT_BYTES - _CHECKSUM_BYTES)
        data = xxhash.xxh3_64_digest(data) + data
        reports: dict[int, Report] = {}
        for pid, place in [item for board in boards for item in board.places.items()]:
            if pid == os.getpid() and len(data) == REPORT_BYTES:
                place[:] = data
            if report := _read(place):
                reports[pid] = max(report, reports.get(pid, report), key=lambda report: report.checked)
        return reports


def find(reports: dict[int, Report]) -> dict[int, str]:
    """What each rank of a deadlock waits in, if this process is one of them."""
    for moment in {report.since for report in reports.values()}:
        stuck = {pid for pid, report in reports.items() if report.since <= moment <= report.checked}
        groups = {wait.group for pid in stuck for wait in reports[pid].waits}
        stuck = {pid for pid in stuck if not reports[pid].live_groups & groups}
        while free := {pid for pid in stuck if not all(wait.missing & stuck for wait in reports[pid].waits)}:
            stuck -= free
        if os.getpid() in stuck:
            return {reports[pid].rank: reports[pid].text for pid in stuck}
    return {}
