"""`trace`: where a sharded run spends its time in communication."""

import bisect
import contextlib
import sys
import threading
import time
from array import array
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from rich.console import Group as Stack
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text
from torch import nn

from shardmesh._display import plain_text
from shardmesh._torch.autograd import next_node_number, running_node_number
from shardmesh.comm import Group, Record, observe, world
from shardmesh.comm.agreement import all_gather_json

__all__ = ["Trace", "trace"]

_FALLBACK = " (fallback)"
_LIBRARIES = ("shardmesh", "torch", "contextlib")
_ROWS = 30


@dataclass
class Total:
    """This rank's collectives of one kind. `bytes` is their payload, and `seconds` includes waiting for others."""

    count: int = 0
    bytes: int = 0
    seconds: float = 0.0


class Site(NamedTuple):
    module: str
    operation: str
    purpose: str


class _Origin(NamedTuple):
    module: str
    line: str | None  # None in backward
    time: float


class Trace:
    """What `trace` found on this rank. It prints as a table.

    Attributes:
        collectives: A `Total` for each `(module, operation, purpose)`.
        fallbacks: How often each `(function, "file:line")` gathered its operands for lack of a sharded way.
        waited_for: For each rank of the world, the seconds that others waited for it. Filled in when the block ends.
    """

    def __init__(self) -> None:
        self.collectives: dict[Site, Total] = {}
        self.fallbacks: Counter[tuple[str, str]] = Counter()
        self.waited_for: dict[int, float] = {}

    @property
    def slowest(self) -> int | None:
        """The rank that the others waited for longest."""
        return max(self.waited_for, key=self.waited_for.__getitem__, default=None)

    def __rich__(self) -> Stack:
        table = Table("module", "operation", "for", box=None, pad_edge=False)
        for name in ("count", "bytes", "ms"):
            table.add_column(name, justify="right")
        rows = sorted(self.collectives.items(), key=lambda row: -row[1].seconds)
        shown = [(site, [total]) for site, total in rows[:_ROWS]]
        if rest := [total for _, total in rows[_ROWS:]]:
            shown.append((Site(f"{len(rest)} more rows", "", ""), rest))
        for site, totals in (*shown, (Site("total", "", ""), list(self.collectives.values()))):
            count, size, seconds = (sum(getattr(t, name) for t in totals) for name in ("count", "bytes", "seconds"))
            table.add_row(*map(Text, (*site, f"{count:,}", decimal(size), f"{1e3 * seconds:,.1f}")))
        lines = [f"{name} gathered {count}× at {line}" for (name, line), count in self.fallbacks.most_common()]
        if self.slowest is not None:
            share = self.waited_for[self.slowest] / sum(self.waited_for.values())
            waited = f"{1e3 * self.waited_for[self.slowest]:,.1f} ms, {share:.0%} of all waiting"
            lines.append(f"The others wait most for rank {self.slowest}: {waited}.")
        return Stack(table, *map(Text, lines))

    __repr__ = plain_text


@contextlib.contextmanager
def trace(group: Group | None = None) -> Iterator[Trace]:
    """Records this rank's collectives, on any group. Every rank of `group`, by default the world, enters the block."""
    group = group or world()
    group.barrier(label="sm.trace, which every rank must enter")
    result, modules, clock = Trace(), _Modules(), _Clock()
    lock = threading.Lock()

    def note(done: Record) -> None:
        module, line, issued = done.origin or ("", None, done.start)
        # FSDP gathers ahead and reduces behind, so only its label tells whom a collective serves.
        site = Site(done.label, done.name, "") if done.label.startswith("FSDP") else Site(module, done.name, done.label)
        with lock:
            total = result.collectives.setdefault(site, Total())
            total.count += 1
            total.bytes += done.bytes
            total.seconds += done.seconds
            clock.note(done, issued)
            if line and done.label.endswith(_FALLBACK):
                result.fallbacks[done.label.removesuffix(_FALLBACK), line] += 1

    with modules.followed(), observe(note, origin=modules.origin):
        yield result
    gaps = all_gather_json(group, "the end of sm.trace", {key: times.tolist() for key, times in clock.gaps.items()})
    result.waited_for = _blame(dict(zip(group.ranks, gaps)))


class _Modules:
    """Knows which module is running, or made the part of the graph that backward is running."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._running: list[str] = [""]
        self._names: dict[nn.Module, str] = {}
        # From each autograd node number on, which module was running.
        self._history: deque[tuple[int, str]] = deque(maxlen=1 << 16)

    @contextlib.contextmanager
    def followed(self) -> Iterator[None]:
        hooks = nn.modules.module
        before = hooks.register_module_forward_pre_hook(self._enter)
        with before, hooks.register_module_forward_hook(self._leave, always_call=True):
            yield

    def origin(self) -> _Origin:
        number = running_node_number()
        if number is not None and len(self._running) == 1:
            at = bisect.bisect_right(self._history, number, key=itemgetter(0))
            return _Origin(self._history[at - 1][1] if at else "", None, time.perf_counter())
        frame: Any = sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
            frame = frame.f_back
        return _Origin(self._running[-1], f"{frame.f_code.co_filename}:{frame.f_lineno}", time.perf_counter())

    def _enter(self, module: nn.Module, *_: object) -> None:
        if threading.get_ident() == self._thread:  # the hooks are global, and simulated ranks share them
            if module not in self._names:
                self._names.update({child: name for name, child in module.named_modules()})
                self._names[module] = ""
            self._running.append(self._names[module] or type(module).__name__)
            self._history.append((next_node_number(), self._running[-1]))

    def _leave(self, *_: object) -> None:
        if threading.get_ident() == self._thread and len(self._running) > 1:
            self._running.pop()
            self._history.append((next_node_number(), self._running[-1]))


class _Clock:
    """For each group, how long this rank worked before each collective.

    Ranks leave a collective together, so the one that then works longest is the one that the others wait for. Time
    in other groups' collectives is not work, or a rank would be blamed for a wait that it only passes on. No clocks
    of different hosts are compared.
    """

    def __init__(self) -> None:
        self.gaps: dict[str, array[float]] = {}
        self._left: dict[str, float] = {}
        self._worked = 0.0
        self._since = time.perf_counter()

    def note(self, done: Record, issued: float) -> None:
        self._worked += max(0.0, issued - self._since)
        self._since = max(self._since, done.start + done.seconds)
        if done.name not in ("send", "recv"):
            key = f"{done.group} {hash(done.ranks)}"
            self.gaps.setdefault(key, array("d")).append(self._worked - self._left.get(key, 0.0))
            self._left[key] = self._worked


def _blame(gaps: dict[int, dict[str, list[float]]]) -> dict[int, float]:
    waited: Counter[int] = Counter()
    for key in {key for theirs in gaps.values() for key in theirs}:
        ranks = [rank for rank in gaps if key in gaps[rank]]
        length = min(len(gaps[rank][key]) for rank in ranks)
        table = np.array([gaps[rank][key][:length] for rank in ranks])
        waits = (table.max(0) - table).sum(0) / max(1, len(ranks) - 1)
        waited.update(dict(zip(ranks, np.bincount(table.argmax(0), waits, len(ranks)).tolist())))
    return {rank: waited[rank] for rank in gaps} if any(waited.values()) else {}
