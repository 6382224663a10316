"""Models, calls and sizes that nothing was tuned to, each beside PyTorch's way on Gloo."""

from collections.abc import Callable
from typing import NamedTuple


class Case(NamedTuple):
    name: str
    ours: Callable[[], object]
    theirs: Callable[[], object]
    rounds: int = 11
    calls: int = 1
    warmup: int = 1
