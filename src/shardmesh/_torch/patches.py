"""Everything that we change in PyTorch for the whole process, and the one way to make such a change.

A patch is installed while something uses it, and removed when its last user has gone:

    Patch.EXAMPLE.define(lambda: replaced(torch.nn.init, "eye_", wrap))  # Any function that gives a context manager.

    with Patch.EXAMPLE.applied(): ...  # For a block,
    Patch.EXAMPLE.apply_while_alive(model)  # or for the life of an object.
"""

import inspect
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from enum import Enum
from typing import Any

Installer = Callable[[], AbstractContextManager[object]]


class Patch(Enum):
    """The table. Each value is the first cell of a row in "What changes in PyTorch", in docs/architecture.md."""

    BACKEND_NAME = "The backend's name"
    MONITORED_BARRIER = "`dist.monitored_barrier`"
    FUNCTION_APPLY = "`autograd.Function.apply`"
    DATA_ASSIGNMENT = "Assigning to `.data`"
    MUON = "Muon's orthogonalisation"
    FOREACH_TYPES = "The types that foreach code accepts"
    OPTIMIZER_HOOKS = "Hooks around every optimizer's step"
    MODULE_REGISTRATION = "A hook on adding a submodule"
    EMPTY_PARAMETERS = "Writes to parameters without memory"

    def __init__(self, title: str) -> None:
        self._install: Installer | None = None
        self._installed: ExitStack | None = None
        self._users = 0

    @property
    def is_installed(self) -> bool:
        return self._installed is not None

    def define(self, install: Installer) -> Installer:
        """Says how the patch is installed and removed. If it has users already, it is installed now."""
        self._install = install
        self._count(0)
        return install

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Keeps the patch installed inside the block."""
        self._count(1)
        try:
            yield
        finally:
            self._release()

    def apply_while_alive(self, user: object) -> Callable[[], object]:
        """Keeps the patch installed until `user` is collected, or the returned function is called."""
        self._count(1)
        release = weakref.finalize(user, self._release)
        release.atexit = False
        return release

    def _count(self, users: int) -> None:
        with _lock:
            if self._users + users and self._installed is None and self._install is not None:
                with ExitStack() as stack:
                    stack.enter_context(self._install())
                    self._installed = stack.pop_all()
            self._users += users
        _remove_unused()

    def _release(self) -> None:
        _released.append(self)
        _remove_unused()


DTENSOR_PATCHES = (Patch.FUNCTION_APPLY, Patch.DATA_ASSIGNMENT, Patch.MUON, Patch.FOREACH_TYPES)

_lock = threading.Lock()
_released: deque[Patch] = deque()


def _remove_unused() -> None:
    """The garbage collector may call this on a thread that holds the lock. Whoever holds it comes here next."""
    while _released and _lock.acquire(blocking=False):
        try:
            while _released:
                patch = _released.popleft()
                patch._users -= 1
                if not patch._users and patch._installed is not None:
                    patch._installed.close()
                    patch._installed = None
        finally:
            _lock.release()


class _Attribute:
    """An attribute of a class or module, and our wrappers around it, innermost first."""

    def __init__(self, owner: object, name: str) -> None:
        self._owner, self._name = owner, name
        self._is_inherited = name not in vars(owner)
        self._original = self._ours = inspect.getattr_static(owner, name)
        self.wrappers: list[Callable[[Any], object]] = []

    def is_ours(self) -> bool:
        return inspect.getattr_static(self._owner, self._name) is self._ours

    def rebuild(self) -> None:
        self._ours = self._original
        for wrap in self.wrappers:
            self._ours = wrap(self._ours)
        if self._is_inherited and not self.wrappers:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._ours)


_attributes: dict[tuple[object, str], _Attribute] = {}


@contextmanager
def replaced(owner: object, name: str, wrap: Callable[[Any], object]) -> Iterator[None]:
    """Replaces an attribute of a class or module with `wrap(attribute)`. For use in a patch's definition.

    Two patches may wrap one attribute, and end in either order. If another library has put its own wrapper around
    ours, both stay.
    """
    attribute = _attributes.get((owner, name))
    if attribute is None or not attribute.wrappers or not attribute.is_ours():
        attribute = _attributes[owner, name] = _Attribute(owner, name)
    attribute.wrappers.append(wrap)
    attribute.rebuild()
    try:
        yield
    finally:
        attribute.wrappers.remove(wrap)
        if attribute.is_ours():
            attribute.rebuild()
