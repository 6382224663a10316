"""What `shardmesh train` shows. Every rank calls these methods, and the first one prints."""

import argparse
from collections.abc import Mapping

import psutil
import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

import shardmesh as sm
from shardmesh.comm.agreement import all_gather_json

_LINES = 10


def _console(is_shown: bool) -> Console:
    return Console(quiet=not is_shown, markup=False, highlight=False, emoji=False, soft_wrap=True)


def preparation_bar(is_shown: bool) -> Progress:
    console = _console(is_shown)
    return Progress(console=console, transient=True, disable=not console.is_terminal)


class Report:
    """Lines about the run and, on a terminal, a bar under them."""

    def __init__(self, world: sm.Group, device: torch.device) -> None:
        self._world = world
        self._device = device
        self._console = _console(world.rank == 0)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        self._bar = Progress(*columns, console=self._console, transient=True, disable=not self._console.is_terminal)
        self._losses: list[float] = []
        self._tokens = 0
        self._seconds = 0.0

    def say(self, text: str) -> None:
        """What a terminal cannot show, or would take for a command, is replaced."""
        printable = "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in text)
        encoding = self._console.encoding
        self._console.print(printable.encode(encoding, "replace").decode(encoding))

    def rows(self, flag: str, facts: Mapping[str, int], args: argparse.Namespace, has_template: bool) -> None:
        """What became of a file's rows, where that is not what the user would assume."""
        if facts.get("cut"):
            lost = (
                f" {facts['left_out']:,} of them lose their whole answer, and are left out."
                if facts["left_out"]
                else ""
            )
            self.say(
                f"Cut {facts['cut']:,} of {facts['rows']:,} rows of {flag} to --seq-len {args.seq_len}; "
                f"the longest has {facts['longest']:,} tokens.{lost}"
            )
        if facts.get("completions") and not has_template:
            self.say(f"The model has no chat template, so each completion of {flag} follows its prompt directly.")

    def start(self, model: str | None, parameters: int, facts: Mapping[str, int]) -> None:
        rows = f" in {facts['rows']:,} rows" if "rows" in facts else ""
        ranks = f"{self._world.size} {self._device.type} rank{'s' if self._world.size > 1 else ''}"
        self.say(
            f"Training {model or 'the built-in transformer'} ({parameters:,} parameters) on "
            f"{facts['tokens']:,} tokens{rows}, with {ranks} over {self._world.backend}."
        )

    def training(self, done: int, steps: int) -> Progress:
        self._first, self._steps = done + 1, steps
        self._task = self._bar.add_task("training", total=steps, completed=done)
        return self._bar

    def step(self, step: int, loss: float, tokens: int, seconds: float) -> None:
        """A line now and then, with the mean loss and the speed since the line before."""
        self._bar.update(self._task, completed=step, description=f"loss {loss:.3f}")
        self._losses.append(loss)
        self._tokens += tokens
        self._seconds += seconds
        if step in (self._first, self._steps) or step % -(-self._steps // _LINES) == 0:
            used = [size / 2**20 for size in all_gather_json(self._world, "train", self._memory())]
            memory = " ".join(f"{size:.0f}" for size in used) if len(used) <= 4 else f"{min(used):.0f}-{max(used):.0f}"
            self.say(
                f"step {step:>{len(str(self._steps))}}/{self._steps}  loss {sum(self._losses) / len(self._losses):.4f}"
                f"  {self._tokens / self._seconds:>7,.0f} tokens/s  memory per rank {memory} MiB"
            )
            self._losses, self._tokens, self._seconds = [], 0, 0.0

    def _memory(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        used = psutil.Process().memory_full_info()
        return getattr(used, "pss", used.rss)  # PSS divides shared weights among the ranks; only Linux has it
