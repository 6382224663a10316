"""Puts work off until the end of the optimizer step that is running."""

import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType

from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

# Every optimizer's `step` is wrapped in this code, which runs the hooks. It has set `out` by the time of the last ones.
_STEP = Optimizer.profile_hook_step(print).__code__


class _Thread(threading.local):
    waiting: tuple[Callable[[], None], ...] = ()


_thread = _Thread()


def after_step(callback: Callable[[], None]) -> bool:
    """Whether this thread is in an optimizer's `step`. If so, `callback` runs when a step next returns."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and (frame.f_code is not _STEP or "out" in frame.f_locals):
        frame = frame.f_back
    if frame is not None:
        _watch()
        _thread.waiting += (callback,)
    return frame is not None


@functools.cache
def _watch() -> None:
    def run(*_: object) -> None:
        if waiting := _thread.waiting:
            _thread.waiting = ()
            for callback in waiting:
                callback()

    register_optimizer_step_post_hook(run)
