"""What the benchmarks share: interleaved timing, memory readings, and tables that name their setting."""

import importlib.metadata
import platform
import statistics
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import psutil

geometric_mean = statistics.geometric_mean


def interleave(
    contenders: Mapping[str, Callable[[], object]],
    *,
    rounds: int = 7,
    calls: int | Mapping[str, int] = 1,
    warmup: int = 1,
    sync: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    """Each contender's median seconds for one call.

    Every round times each contender in turn, starting from a different one, so that drift hits all alike. `calls` is
    the number of calls in one timing. `sync`, such as a barrier, runs before each timing.
    """
    names = list(contenders)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for step in range(warmup + rounds):
        for name in names[step % len(names) :] + names[: step % len(names)]:
            fn, count = contenders[name], calls if isinstance(calls, int) else calls[name]
            sync()
            start = time.perf_counter()
            for _ in range(count):
                fn()
            samples[name].append((time.perf_counter() - start) / count)
    return {name: statistics.median(times[warmup:]) for name, times in samples.items()}


def pss(pid: int | None = None) -> int:
    """A process's proportional set size in bytes: summed over processes, a shared page counts once."""
    return psutil.Process(pid).memory_full_info().pss


class PeakMemory:
    """Samples the summed PSS of some processes (by default this one) during a `with` block; `peak` is in bytes."""

    def __init__(self, pids: Iterable[int | None] = (None,), interval: float = 0.02) -> None:
        self.peak = 0
        self._pids, self._interval = list(pids), interval
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def _watch(self) -> None:
        while True:
            self.peak = max(self.peak, sum(map(pss, self._pids)))
            if self._stop.wait(self._interval):
                return

    def __enter__(self) -> "PeakMemory":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()


def setting(*packages: str) -> str:
    """The hardware, and the versions of Python, PyTorch and `packages`."""
    lines = Path("/proc/cpuinfo").read_text().splitlines() if platform.system() == "Linux" else []
    cpu = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", *packages))
    return f"{psutil.cpu_count()} cores of {cpu}; Python {platform.python_version()}, {versions}"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]], *packages: str) -> None:
    """Prints a Markdown table under its title and setting. Floats get about three significant digits."""

    def cell(value: object) -> str:
        if not isinstance(value, float):
            return str(value)
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}"

    table = [list(header), *([cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table)]
    table.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n{setting(*packages)}\n")
    for row in table:
        print("| " + " | ".join(text.ljust(width) for text, width in zip(row, widths)) + " |", flush=True)


def headline(name: str, ratio: float) -> None:
    """Prints a ratio for the README's chart."""
    print(f"\nHeadline: {name}: {ratio:.2f}×", flush=True)
