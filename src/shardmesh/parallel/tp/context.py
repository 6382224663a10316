"""`TensorParallel`: the group that parallel layers use unless they are given one."""

import contextlib
import inspect
import operator
import weakref
from collections.abc import Callable, Iterable
from contextvars import Context, ContextVar
from functools import partial
from typing import Any, Self

from shardmesh._torch.autograd import context_of_backward
from shardmesh.comm import Group, init
from shardmesh.comm.agreement import report_failure, together
from shardmesh.errors import CommunicationError
from shardmesh.layout import DeviceMesh

_stack: ContextVar[tuple["TensorParallel", ...]] = ContextVar("tensor_parallel", default=())
# Layers that were given the same group share one mesh. A mesh keeps its group, and so that group's id, alive.
_meshes: weakref.WeakValueDictionary[int, DeviceMesh] = weakref.WeakValueDictionary()


class TensorParallel:
    """Borrows a group or 1-D mesh (by default the world), or with `size` makes a group of its own.

    Making one is a call for every rank of the world, which is divided into runs of `size` consecutive ranks.
    Contexts nest, and each thread or task has its own. Leaving the last `with` block closes the context.
    """

    def __init__(
        self, group: Group | DeviceMesh | None = None, *, size: int | None = None, backend: str | None = None
    ) -> None:
        self._made: list[Group] = []
        self._entries: list[None] = []  # one for each open `with` block; appending is safe across threads
        if group is not None and (size is not None or backend is not None):
            raise ValueError("TensorParallel borrows a group, or makes one from size= and backend=, but not both.")
        if size is not None or backend is not None:
            world = init()
            size = world.size if size is None else operator.index(size)
            if size < 1 or world.size % size:
                raise ValueError(f"TensorParallel got size={size}, which does not divide the {world.size} ranks.")
            parts = [range(first, first + size) for first in range(0, world.size, size)]
            group = world.split(parts, name="tp", backend=backend)
            self._made.append(group)
        self._given = init() if group is None else group
        self.group: Group = self._given if isinstance(self._given, Group) else as_mesh(self._given).group()
        self.rank, self.size = self.group.rank, self.group.size

    def __repr__(self) -> str:
        return f"TensorParallel(rank={self.rank}, size={self.size})"

    def __enter__(self) -> Self:
        if self.group.closed:
            raise RuntimeError(f"{self} cannot be entered, because its group is closed. Make a new one.")
        _stack.set((*_stack.get(), self))
        self._entries.append(None)
        return self

    def __exit__(self, *exception: object) -> None:
        stack = list(_stack.get())
        if self in stack:  # A generator may leave its block out of order, or in another task.
            del stack[-1 - stack[::-1].index(self)]
        _stack.set(tuple(stack))
        self._entries.pop()
        while self._made and not self._entries:
            self._made.pop().__exit__(*exception)

    def close(self) -> None:
        """Closes the groups that this context made, and no others. Closing twice is harmless."""
        while self._made:
            self._made.pop().close()

    @staticmethod
    def current() -> "TensorParallel":
        """The innermost context of this thread or task."""
        if (context := TensorParallel.try_current()) is None:
            raise RuntimeError("No TensorParallel context is active. Enter `with sm.TensorParallel(group):` first.")
        return context

    @staticmethod
    def try_current() -> "TensorParallel | None":
        """The innermost context, or None outside all."""
        stack = _stack.get() or (context_of_backward() or Context()).get(_stack, ())
        return stack[-1] if stack else None

    @staticmethod
    def is_active() -> bool:
        return TensorParallel.try_current() is not None

    @property
    def mesh(self) -> DeviceMesh:
        """The group as a mesh of one axis."""
        return as_mesh(self._given)

    def create_group(self, ranks: Iterable[int]) -> Group:
        """A subgroup of these ranks of `group`, which closes with the context. Every rank calls this."""
        group = self.group.subgroup(ranks)
        if group is not self.group:  # an outsider gets the borrowed group back
            self._made.append(group)
        return group

    def run_on(self, rank: int, fn: Callable[[], Any]) -> Any:
        """`fn()` on one rank, and None on the others, which do not wait. For a coroutine function, await the call."""
        if self.group.is_member and not 0 <= operator.index(rank) < self.size:
            raise ValueError(f"run_on got rank {rank}, but the ranks of this group are 0 to {self.size - 1}.")
        if self.group.is_member and rank == self.rank:
            return fn()
        return _nothing() if _is_async(fn) else None

    def run_on_main(self, fn: Callable[[], Any]) -> Any:
        """`run_on` for rank 0."""
        return self.run_on(0, fn)

    def run_on_all(self, fn: Callable[[], Any]) -> Any:
        """`fn()` on every rank, returning when all are done. An exception on one rank is raised on all."""
        if not self.group.is_member:
            return self.run_on_main(fn)
        try:
            result = fn()
        except Exception as error:
            report_failure(self.group, "run_on_all", error)
            raise
        if inspect.isawaitable(result):
            return self._await_all(result)
        self._report_success()
        return result

    async def _await_all(self, pending: Any) -> Any:
        try:
            result = await pending
        except Exception as error:
            with contextlib.suppress(CommunicationError):  # a broken group must not hide the cause
                await self.group.submit(partial(report_failure, self.group, "run_on_all", error))
            raise
        await self.group.submit(self._report_success)
        return result

    def _report_success(self) -> None:
        together(self.group, "run_on_all", lambda: None)


def as_mesh(where: Group | DeviceMesh | TensorParallel | None) -> DeviceMesh:
    """The mesh of one axis that `where` stands for; None stands for the current context."""
    where = TensorParallel.current() if where is None else where
    if isinstance(where, TensorParallel):
        return where.mesh
    if isinstance(where, Group):
        return _meshes.get(id(where)) or _meshes.setdefault(id(where), DeviceMesh({"tp": -1}, group=where))
    if not isinstance(where, DeviceMesh):
        raise TypeError(f"Tensor parallelism runs on an sm.Group or sm.DeviceMesh, not on {where!r}.")
    if where.ndim != 1:
        raise ValueError(f'Tensor parallelism needs a mesh of one axis, but got {where}. Take one, as in mesh["tp"].')
    return where


def _is_async(fn: Callable[[], Any]) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


async def _nothing() -> None:
    return None
