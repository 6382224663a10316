"""What `shardmesh train` shows. Every rank calls these methods, and the first one prints."""

import time

import psutil
import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

import shardmesh as sm

_LINES = 10


class Report:
    def __init__(self, world: sm.Group, device: torch.device) -> None:
        self._world = world
        self._device = device
        self._console = Console(quiet=world.rank != 0, markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        self._bar = Progress(*columns, console=self._console, transient=True, disable=not self._console.is_terminal)
        self._losses: list[float] = []
        self._tokens = 0
        self._since = 0.0

    def say(self, text: str) -> None:
        self._console.print("".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in text))

    def training(self, done: int, steps: int) -> Progress:
        self._first, self._steps, self._since = done + 1, steps, time.perf_counter()
        self._task = self._bar.add_task("training", total=steps, completed=done)
        return self._bar

    def step(self, step: int, loss: float, tokens: int) -> None:
        """A line now and then, with the mean loss and the speed since the line before."""
        self._bar.update(self._task, completed=step, description=f"loss {loss:.3f}")
        self._losses.append(loss)
        self._tokens += tokens
        if step in (self._first, self._steps) or step % -(-self._steps // _LINES) == 0:
            speed = self._tokens / (time.perf_counter() - self._since)
            used = [size / 2**20 for size in self._world.all_gather_object(self._memory())]
            memory = " ".join(f"{size:.0f}" for size in used) if len(used) <= 4 else f"{min(used):.0f}-{max(used):.0f}"
            self.say(
                f"step {step:>{len(str(self._steps))}}/{self._steps}  loss {sum(self._losses) / len(self._losses):.4f}"
                f"  {speed:>7,.0f} tokens/s  memory per rank {memory} MiB"
            )
            self._losses, self._tokens, self._since = [], 0, time.perf_counter()

    def _memory(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        used = psutil.Process().memory_full_info()
        return getattr(used, "pss", used.rss)  # PSS divides shared weights among the ranks; only Linux has it
