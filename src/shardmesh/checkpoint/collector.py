"""Pauses Python's garbage collector while we build large tables. No user's code runs meanwhile."""

import contextlib
import gc
from collections.abc import Iterator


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
