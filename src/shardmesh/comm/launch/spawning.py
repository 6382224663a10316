"""Running a function on local ranks."""

import copy
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from shardmesh.comm import job, registry
from shardmesh.comm.config import CommunicationConfig
from shardmesh.comm.group import Group
from shardmesh.comm.launch.processes import Processes, first_cause, for_caller, pickle_task
from shardmesh.comm.stopping import StopHandlers, has_signal
from shardmesh.comm.transports.base import Members
from shardmesh.comm.transports.simulator import Simulator

T = TypeVar("T")


def spawn(
    fn: Callable[..., T],
    size: int,
    *args: Any,
    backend: str | None = None,
    config: CommunicationConfig | None = None,
) -> list[T]:
    """Runs `fn(world, *args)` on `size` local ranks, and returns their results in rank order.

    The ranks are new processes that share this machine's cores, or threads with `backend="simulated"`. `fn` may be a
    closure, or defined in a notebook. If a rank raises, its exception is raised here, and no rank is left running.
    """
    if not callable(fn):
        raise TypeError(f"spawn takes the function first, then the number of ranks; got {fn!r}")
    if operator.index(size) < 1:
        raise ValueError(f"size must be at least 1, not {size}")
    backend, config = registry.resolve(backend), job.check_config(config)
    if backend == "simulated":
        return _simulate(fn, size, args, config)
    task = pickle_task(fn, args, backend, config)
    with Processes(size, backend) as processes:
        return processes.run(task, size)


def run_rank(join: Callable[[], Group], fn: Callable[..., T], args: tuple[Any, ...]) -> T:
    try:
        result = fn(join(), *args)
        job.shutdown()
        return result
    finally:
        job.leave(drain=False)


def _own_copy(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A simulated rank gets its own arguments, as a process would. What cannot be copied is shared."""
    copies, memo = list(args), {}  # type: ignore[var-annotated]
    for index, arg in enumerate(args):
        known = set(memo)
        try:
            # One memo serves all: it has an entry under its own address, which another object would inherit.
            copies[index] = copy.deepcopy(arg, memo)
        except Exception:
            for key in memo.keys() - known:
                del memo[key]
    return tuple(copies)


def _simulate(fn: Callable[..., T], size: int, args: tuple[Any, ...], config: CommunicationConfig) -> list[T]:
    results: dict[int, T] = {}
    errors: dict[int, BaseException] = {}
    ranks, store = tuple(range(size)), dist.HashStore()
    simulator = Simulator(size)
    handlers: StopHandlers | None = None

    def was_signalled() -> bool:
        nonlocal handlers
        handlers = handlers or StopHandlers()
        return bool(handlers.received)

    def main(rank: int) -> None:
        has_signal.set(lambda _: simulator.on_calling_thread(was_signalled))
        members = Members("world", rank, ranks, config, "world", store, exchange=lambda value: [value])
        try:
            results[rank] = run_rank(lambda: job.enter(Group(members, "simulated")), fn, _own_copy(args))
        except BaseException as error:
            error.add_note(f"Raised on rank {rank} of {size}.")
            errors[rank] = for_caller(error, rank, size)

    try:
        simulator.run(main)
    finally:
        if handlers is not None:
            handlers.remove()
    if errors:
        raise first_cause(errors)
    return [results[rank] for rank in ranks]
