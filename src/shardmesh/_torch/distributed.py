"""The private parts of torch.distributed: backends that belong to no process group, and groups written in Python."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardmesh._torch.patches import Patch, replaced


def make_gloo(store: dist.Store, rank: int, size: int, device: Any, timeout: timedelta) -> Any:
    """Gloo connections through `device`, for `send` and `recv` only: they have no threads to run collectives."""
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices, options._timeout, options._threads = [device], timeout, 0
    return dist.ProcessGroupGloo(store, rank, size, options)


def make_nccl(store: dist.Store, rank: int, size: int, device: torch.device, timeout: timedelta) -> dist.ProcessGroup:
    """A connected NCCL group that torch.distributed does not list, so it needs no `init_process_group`."""
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = timeout
    backend = dist.ProcessGroupNCCL(store, rank, size, options)
    group, kind = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.NCCL
    group._set_default_backend(kind)
    group._register_backend(device, kind, backend)
    backend.eager_connect_single_device(device)
    return group


_OLDER_NAMES = {
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
    "all_to_all_single": "alltoall_base",
}


def operation(group: dist.ProcessGroup, name: str) -> Any:
    """A method of `group`, by its name in PyTorch 2.13."""
    return getattr(group, name, None) or getattr(group, _OLDER_NAMES[name])


def options(kind: str, **fields: Any) -> Any:
    """The options of an asynchronous operation, such as "Allgather"."""
    result = getattr(torch._C._distributed_c10d, f"{kind}Options")()
    for name, value in {"asyncOp": True, **fields}.items():
        setattr(result, name, value)
    return result


def register_backend(name: str, create: Callable[..., object]) -> None:
    """Registers a backend for good, in a way that leaves alone the groups that do not use it.

    PyTorch picks the default backend of a group such as "cpu:gloo" by the first of its plugins' keys, if there is one,
    and leaves it unset if the group does not use that plugin. So this one is left out of those keys.
    """

    class Plugins(dict[str, Any]):
        def keys(self) -> Any:
            return [key for key in self if key != name.upper()]

    @Patch.BACKEND_NAME.define
    def install() -> AbstractContextManager[None]:
        dist.Backend.register_backend(name, create, extended_api=True, devices=["cpu", "cuda"])
        return replaced(dist.Backend, "_plugins", lambda plugins: Plugins(plugins.items()))

    Patch.BACKEND_NAME.apply_while_alive(dist)


@Patch.MONITORED_BARRIER.define
@contextmanager
def _allowing_monitored_barrier() -> Iterator[None]:
    """PyTorch's function refuses every backend that is not called "gloo"."""

    def wrap(original: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(original)
        def monitored_barrier(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> None:
            chosen = dist.group.WORLD if group is None else group
            if isinstance(chosen, PythonProcessGroup):
                return chosen.monitored_barrier(timeout, wait_all_ranks)
            return original(group, timeout, wait_all_ranks)

        return monitored_barrier

    with replaced(dist, "monitored_barrier", wrap), replaced(dist.distributed_c10d, "monitored_barrier", wrap):
        yield


def settled(x: Tensor) -> Tensor:
    """The plain tensor behind the result of a functional collective, once it has arrived."""
    return x.trigger_wait() if type(x).__name__ == "AsyncCollectiveTensor" else x  # type: ignore[attr-defined]


def premul_factor(op: Any) -> Any:
    """What a PREMUL_SUM multiplies by."""
    return op.__getstate__()[1]


class PythonWork(dist.Work):
    """A `Work` written in Python. PyTorch asks for its source by a private name."""

    def _source_rank(self) -> int:
        return self.source_rank()


class PythonProcessGroup(dist.ProcessGroup):
    """What PyTorch asks of a group besides its operations. The base class would pass all of it to a C++ backend."""

    supports_splitting = supports_coalescing = supports_time_estimate = False

    def __init__(self, store: dist.Store, rank: int, size: int, backend: str) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg, arg-type]  # The form with a store loses the overrides.
        self._store, self._backend, self._name, self._description = store, backend, "", ""
        self._batch: list[Any] | None = None
        for device in ("cpu", "cuda")[: 1 + (torch.cuda.device_count() > 0)]:
            self._register_backend(torch.device(device), dist.ProcessGroup.BackendType.CUSTOM, None)

    def get_group_store(self) -> dist.Store:
        return self._store

    def getBackendName(self) -> str:
        return self._backend

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def started(self, work: Any) -> Any:
        """Every operation returns its work through here."""
        if self._batch is not None:
            self._batch.append(work)
        return work

    def monitored_barrier(self, timeout: timedelta | float | None = None, wait_all_ranks: bool = False) -> None:
        raise NotImplementedError

    def joined(self, works: list[Any]) -> Any:
        """One work that stands for several."""
        raise NotImplementedError

    def _start_coalescing(self, device: torch.device) -> None:
        self._batch = []

    def _end_coalescing(self, device: torch.device) -> Any:
        works, self._batch = self._batch or [], None
        return self.joined(works)

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def _allgather_base(self, *args: Any, **kwargs: Any) -> Any:
        return self.all_gather_single(*args, **kwargs)

    def _reduce_scatter_base(self, *args: Any, **kwargs: Any) -> Any:
        return self.reduce_scatter_single(*args, **kwargs)
