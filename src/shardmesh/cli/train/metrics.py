"""A run's figures, step by step: in metrics.jsonl, for TensorBoard, and as a chart."""

import contextlib
import importlib.util
import json
import math
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType
from typing import Self

import numpy as np

from shardmesh.cli.common import Refusal

_WIDTH, _HEIGHT = 60, 10


class Metrics:
    """Writes into the folder `out`, if there is one. Of an earlier start's lines, it keeps the first `done` steps."""

    def __init__(self, out: Path | None, done: int) -> None:
        self._out = out
        self._losses: dict[int, float] = {}
        self._eval_losses: dict[int, float] = {}
        self._opened = contextlib.ExitStack()
        self._board = None
        if out is None:
            return
        with self._writing():
            out.mkdir(parents=True, exist_ok=True)
            self._file = self._opened.enter_context(open(out / "metrics.jsonl", "a+b", buffering=0))  # noqa: SIM115
            self._keep_steps(done)
            if importlib.util.find_spec("tensorboard"):
                from torch.utils.tensorboard import SummaryWriter

                self._board = self._opened.enter_context(SummaryWriter(str(out / "tensorboard"), purge_step=done + 1))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._opened.close()

    def add(self, step: int, figures: dict[str, float]) -> None:
        self._note(step, figures)
        if self._out is None:
            return
        # JSON has no infinity, which is the gradient's norm in a step that float16 skips.
        finite = {name: value if math.isfinite(value) else None for name, value in figures.items()}
        with self._writing():
            self._file.write(json.dumps({"step": step, **finite}).encode() + b"\n")
            if self._board is not None:
                for name, value in figures.items():
                    self._board.add_scalar(name, value, step)

    def chart(self) -> str:
        return draw_chart(self._losses, self._eval_losses) if self._losses else ""

    def _note(self, step: int, figures: dict[str, float]) -> None:
        self._losses[step] = figures["loss"]
        if math.isfinite(figures.get("eval_loss") or math.nan):
            self._eval_losses[step] = figures["eval_loss"]

    def _keep_steps(self, done: int) -> None:
        """Steps after the checkpoint will be done again, and a killed run may have left half a line."""
        size = 0
        with open(self._file.name, "rb") as lines, contextlib.suppress(ValueError, KeyError, TypeError):
            for line in lines:
                figures = json.loads(line)
                if figures["step"] > done or not line.endswith(b"\n"):
                    break
                self._note(figures["step"], figures)
                size += len(line)
        self._file.truncate(size)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Refusal(f"cannot write the metrics to --out {str(self._out)!r}: {error.strerror}.") from error


def draw_chart(losses: dict[int, float], eval_losses: dict[int, float]) -> str:
    """Losses by step, in ASCII. A column has the mean of its steps."""
    first, last = min(losses), max(losses)
    points = []
    for mark, series in (("*", losses), ("o", eval_losses)):
        columns = (np.array(list(series), int) - first) * (_WIDTH - 1) // max(1, last - first)
        values = np.array(list(series.values()))
        points += [(column, values[columns == column].mean(), mark) for column in np.unique(columns)]
    low, high = min(value for _, value, _ in points), max(value for _, value, _ in points)
    grid = np.full((_HEIGHT, _WIDTH), " ")
    for column, value, mark in points:
        grid[round((high - value) / (high - low or 1) * (_HEIGHT - 1)), column] = mark
    lines = [f"{level:7.3f} |{''.join(row)}".rstrip() for level, row in zip(np.linspace(high, low, _HEIGHT), grid)]
    title = "Loss by step (* training, o evaluation):" if eval_losses else "Loss by step:"
    return "\n".join([title, *lines, f"{'+':>9}{'-' * _WIDTH}", f"{'':9}{first:<10}{last:>{_WIDTH - 10}}"])
