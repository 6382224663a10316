"""Uses of Python's garbage collector."""

import contextlib
import gc
from collections.abc import Iterator

from torch import Tensor


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes many small objects and no garbage. They would set off collections that cost more than it."""
    if enabled := gc.isenabled():  # Or this could undo the `enable` of another thread, for good.
        gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextlib.contextmanager
def new_tensors() -> Iterator[list[Tensor]]:
    """Afterwards the list has every live tensor that was made in the block, and perhaps others."""
    found: list[Tensor] = []
    with collector_paused():  # So they are all in the youngest generation, unless someone collects by hand.
        collections = gc.get_stats()
        yield found
        objects = gc.get_objects(0 if gc.get_stats() == collections else None)
    found += [x for x in objects if issubclass(type(x), Tensor)]
