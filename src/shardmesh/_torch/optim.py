"""Knows when an optimizer's step is running, and puts work off until its end."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from shardmesh._torch.patches import Patch

_FIRST_HOOK = -1

step_checks: list[Callable[[Optimizer], None]] = []
"""Each is called as a step begins, and may refuse it."""

step_adapters: list[Callable[[Optimizer, tuple[Any, ...], dict[str, Any]], tuple[Any, ...]]] = []
"""Each is then given the step's arguments, `self` first, and returns those to use. It may change the keywords."""


class _Keywords(dict[str, Any]):
    """The keyword arguments of a step. No hook runs when a step raises, but these are dropped then."""

    def __init__(self, keywords: dict[str, Any]) -> None:
        super().__init__(keywords)
        self.waiting: dict[Callable[[], None], int] = {}


class _Thread(threading.local):
    running: Callable[[], _Keywords | None] = staticmethod(lambda: None)
    unfinished: object | None = None


_thread = _Thread()


def is_stepping() -> bool:
    """Whether this thread is in an optimizer's `step`."""
    return _thread.running() is not None


def after_step(callback: Callable[[], None], order: int = 0) -> bool:
    """Whether a step is running. If so, `callback` runs once when it ends, lowest order first."""
    if (step := _thread.running()) is None:
        return False
    step.waiting[callback], _thread.unfinished = order, _thread.unfinished or object()
    return True


def unfinished_step() -> object | None:
    """A token for the step that has begun on this thread and not ended: it is still running, or was interrupted."""
    return _thread.unfinished


def forget_unfinished_step() -> None:
    _thread.unfinished = None


def _begin(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], _Keywords]:
    for check in step_checks:
        check(optimizer)
    if hooks := optimizer._optimizer_step_post_hooks:  # These run before global ones, and should find the step ended.
        hooks[_FIRST_HOOK] = _end
        hooks.move_to_end(_FIRST_HOOK, last=False)  # type: ignore[attr-defined]
    keywords = _Keywords(kwargs)
    _thread.running, _thread.unfinished = weakref.ref(keywords), object()
    for adapt in step_adapters:
        args = adapt(optimizer, args, keywords)
    return args, keywords


def _end(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    _thread.running = _Thread.running
    if isinstance(kwargs, _Keywords):  # If another hook has replaced them, no write has waited.
        waiting, kwargs.waiting = kwargs.waiting, {}
        for callback in sorted(waiting, key=waiting.__getitem__):
            callback()
    _thread.unfinished = None


@Patch.OPTIMIZER_HOOKS.define
@contextmanager
def _hooking_steps() -> Iterator[None]:
    with register_optimizer_step_pre_hook(_begin), register_optimizer_step_post_hook(_end):
        yield
