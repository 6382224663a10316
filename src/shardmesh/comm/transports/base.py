"""What a transport must do, and what a backend gives to make one."""

import copy
import dataclasses
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import StrEnum
from typing import Any, Protocol
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from shardmesh.comm.calls import SAME_GRAPH, WITH_GRAD, Call, name_ranks, tabulate
from shardmesh.comm.config import CommunicationConfig
from shardmesh.comm.plans import CollectivePlan
from shardmesh.errors import CommunicationError, CommunicationTimeoutError, PeerLostError, RankMismatchError

Tensors = Sequence[Tensor]

_SAME_ORDER = "Ranks must make their calls in the same order, across groups too, and each recv needs a send."


def flat(x: Tensor) -> Tensor:
    """The elements of a contiguous tensor. Unlike `view`, this gives one element, or none, a stride of 1 too."""
    return x.as_strided((x.numel(),), (1,))


def copy_all(sources: Tensors, targets: Tensors) -> None:
    """Copies contiguous tensors, except those that are their own targets."""
    for source, target in zip(sources, targets):
        if source.data_ptr() != target.data_ptr():
            flat(target).copy_(flat(source))


class DeviceType(StrEnum):
    """The kinds of device whose tensors a backend can move."""

    CPU = "cpu"
    CUDA = "cuda"
    ROCM = "rocm"


@dataclasses.dataclass(frozen=True)
class Members:
    """The ranks that are making a transport together.

    Attributes:
        name: The group's name, for errors.
        rank: This rank's index in `ranks`.
        ranks: The members' ranks in the world.
        key: The same on every member, and different for any other transport of the job.
        store: The job's store. Put `key` in front of what you write there.
        exchange: Takes a JSON value from each member and returns them all. Valid only while the transport is made.
        device: The device whose tensors the transport will move.
        backend: The name of the backend that is being tried.
        users: This rank's threads that have made the group, or a call on it.
    """

    name: str
    rank: int
    ranks: tuple[int, ...]
    config: CommunicationConfig
    key: str
    store: dist.Store
    exchange: Callable[[Any], list[Any]]
    device: torch.device = dataclasses.field(default_factory=lambda: torch.device("cpu"))
    backend: str = ""
    users: WeakSet[threading.Thread] = dataclasses.field(default_factory=WeakSet)

    @property
    def size(self) -> int:
        return len(self.ranks)

    def select(self, indices: Sequence[int], **changes: Any) -> "Members":
        """The members at `indices`, as this rank sees them; its rank is -1 if it is not one."""
        return dataclasses.replace(
            self,
            rank=indices.index(self.rank) if self.rank in indices else -1,
            ranks=tuple(self.ranks[index] for index in indices),
            key=f"{self.key}/{indices[0] if indices else ''}",
            **changes,
        )

    @contextmanager
    def among(self, indices: Sequence[int], **changes: Any) -> Iterator["Members"]:
        """Lets disjoint parts make transports at once. Every member enters, with its part or with none.

        The parts may exchange different numbers of times: those that are done keep the others company.
        """

        def exchange(value: Any) -> list[Any]:
            values = self.exchange([value])
            return [values[index][0] for index in indices]

        try:
            yield self.select(indices, exchange=exchange, **changes)
        finally:
            while any(self.exchange([])):
                pass


class Transport(ABC):
    """Moves and reduces bytes for one group, blocking until this rank's part is done.

    Tensors arrive validated, contiguous and on the transport's device, with grad mode off. They may be empty or have
    any shape, and the dtypes in a list may differ. Inputs are never written, unless they are the outputs too; apart
    from the cases that a method names, no output overlaps another tensor.

    A CPU transport compares `call.digest` across all members before it writes any output, and adds one to `sequence`
    for each collective. If digests differ, the members exchange `call.text` and each raises `self.mismatch(texts)`. A
    waiting rank raises `self.lost(...)` within a second of a peer's death or `close`, and `self.timed_out(...)` once
    `self.expired(...)`. A GPU transport checks nothing: the group has passed the call to its CPU transport's `barrier`.

    Collectives come one at a time. `send`, `recv` (one for each source) and `close` may come from other threads
    meanwhile. After any exception the group closes the transport.
    """

    takes_views = False
    """Whether `carry_out` may be used."""

    expects_delay = False
    """Whether the next wait is likely to be long, so that spinning would only keep a core from other threads."""

    def __init__(self, members: Members) -> None:
        self.members = members
        self.rank, self.size = members.rank, members.size
        self.sequence = 0
        self.patient_until = 0.0
        """The timeout counts from no earlier than this. It is infinite while only `try_barrier` is waiting."""

    @abstractmethod
    def barrier(self, call: Call) -> None:
        """Compares headers and moves nothing, whatever kind of call it is."""

    @abstractmethod
    def broadcast(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        """Copies the inputs of `call.root` to every rank's outputs. An output may be its input."""

    @abstractmethod
    def all_reduce(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        """Reduces by `call.op`, as `calls.fold` does, to the same bits on every rank. An output may be its input."""

    @abstractmethod
    def reduce_scatter(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        """Input `i` is one run of `call.counts[i][r]` elements for each rank `r`, which gets that run's reduction."""

    @abstractmethod
    def all_gather(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        """Output `i` is one run of `call.counts[i][r]` elements from each rank `r`. An input may be its own run."""

    @abstractmethod
    def all_to_all(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        """Rank `s` sends `call.counts[s][r]` elements to rank `r`. The one input and one output are in rank order."""

    def send(self, tensor: Tensor, to: int) -> None:
        """Sends a non-empty CPU tensor without waiting for the receiver. The caller may then overwrite it."""
        raise NotImplementedError(f'backend "{self.members.backend}" carries no messages')

    def recv(self, tensor: Tensor, source: int) -> None:
        """Fills `tensor` with the oldest message from `source`, which has exactly as many bytes."""
        raise NotImplementedError(f'backend "{self.members.backend}" carries no messages')

    @abstractmethod
    def close(self, error: CommunicationError | None) -> None:
        """Leaves without waiting for peers, and makes this rank's waiting threads raise. Called once.

        `error` is what broke the group, if anything did. Peers that need this rank should blame that cause.
        """

    def has_mail(self, source: int) -> bool | None:
        """Whether a message from `source` is waiting, or None if it has left and none is. Raises if it died."""
        raise NotImplementedError(f'backend "{self.members.backend}" cannot receive from any source: name the source')

    def shared_buffer(self, call: Call, nbytes: int) -> Tensor | None:
        """Zeroed bytes that are the same memory on every member, or None on every member."""
        self.barrier(call)
        return None

    def carry_out(self, plan: CollectivePlan, inputs: Tensors, outputs: Tensors) -> None:
        """Runs `plan.method` on tensors that were not packed: they have any strides, and the plan's cuts."""
        raise NotImplementedError

    def expired(self, started: float) -> bool:
        """Whether a wait that began at `started`, by `time.monotonic`, has lasted too long."""
        return time.monotonic() - max(started, self.patient_until) > self.members.config.timeout

    def mismatch(self, texts: Sequence[str], remedy: str = "") -> RankMismatchError:
        """The error for ranks that made the calls `texts`."""
        same_operation = len({text.split()[0] for text in texts}) == 1 and re.search(r"\w\[", texts[0])
        remedy = remedy or (
            "Every rank must pass the same shape, dtype and arguments. For shapes that differ, use all_gather_list."
            if same_operation
            else "Every rank must make the same calls, with the same arguments, in the same order."
        )
        title = f'ranks disagree at collective {self.sequence} of group "{self.members.name}"'
        return self._disagreement(title, dict(enumerate(texts)), remedy)

    def deadlock(self, waits: Mapping[int, str]) -> RankMismatchError:
        """The error for ranks, numbered as in the world, that wait for each other in the calls `waits`."""
        return self._disagreement("deadlock: ranks wait for each other in different calls", waits, _SAME_ORDER)

    def timed_out(
        self, text: str, missing: Iterable[int], waits: Mapping[int, str] | None = None
    ) -> CommunicationTimeoutError:
        """The error for a wait, in the call `text`, for ranks that never came. `waits` is as for `deadlock`."""
        missing, timeout = sorted(missing), self.members.config.timeout
        why = (
            f"Ranks of the world are waiting in other calls:\n{tabulate(waits)}\n{_SAME_ORDER}\n"
            if waits
            else "A missing rank is stopped, stuck, or waiting in another call or group. "
        )
        return CommunicationTimeoutError(
            f"timed out after {timeout:g} s waiting for {self._name(missing)} in {text}\n"
            f"{why}If a rank is only slow, raise CommunicationConfig(timeout=...).",
            timeout=timeout,
            missing=missing,
            **self._origin(),
        )

    def lost(self, peer: int, how: str = "died or exited") -> PeerLostError:
        """The error for a peer that will never come."""
        message = f"{self._name([peer])} {how} while others needed it. Its own output may tell why."
        return PeerLostError(message, peer=peer, **self._origin())

    def blame(self, peer: int, cause: CommunicationError | None) -> CommunicationError:
        """The error for a peer that closed the group with `cause`. A cause that concerns all ranks is passed on."""
        if not isinstance(cause, PeerLostError | CommunicationTimeoutError | RankMismatchError):
            return self.lost(peer, "closed the group or exited")
        error = copy.copy(cause)
        error.rank = self.rank
        return error

    def closed(self, why: str = "") -> CommunicationError:
        """The error for a call on a group that this rank has closed."""
        return CommunicationError(f'group "{self.members.name}" is closed{why and ": "}{why}', **self._origin())

    def _disagreement(self, title: str, texts: Mapping[int, str], remedy: str) -> RankMismatchError:
        expected = texts[min(texts)]
        actual = next((text for text in (texts.get(self.rank, expected), *texts.values()) if text != expected), None)
        if any(WITH_GRAD in text for text in texts.values()):
            remedy = SAME_GRAPH
        message = f"{title}\n{tabulate(texts)}\n{remedy}"
        return RankMismatchError(message, expected=expected, actual=actual, **self._origin())

    def _name(self, ranks: list[int]) -> str:
        in_world = [self.members.ranks[rank] for rank in ranks]
        aside = "" if in_world == ranks else f" (world {name_ranks(in_world)})"
        return f'{name_ranks(ranks)} of group "{self.members.name}"{aside}'

    def _origin(self) -> dict[str, Any]:
        return {"rank": self.rank, "backend": self.members.backend}


class UniformTransport(Transport):
    """A transport in which one method serves every collective that moves data."""

    @abstractmethod
    def _move(self, method: str, call: Call, inputs: Tensors, outputs: Tensors) -> None: ...

    def broadcast(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        self._move("broadcast", call, inputs, outputs)

    def all_reduce(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        self._move("all_reduce", call, inputs, outputs)

    def reduce_scatter(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        self._move("reduce_scatter", call, inputs, outputs)

    def all_gather(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        self._move("all_gather", call, inputs, outputs)

    def all_to_all(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        self._move("all_to_all", call, inputs, outputs)


class Backend(Protocol):
    """A factory of transports. Of those that every member has, the one of highest priority is tried first."""

    @property
    def name(self) -> str: ...

    @property
    def priority(self) -> int: ...

    @property
    def device_types(self) -> Collection[DeviceType]: ...

    def is_available(self) -> bool:
        """Whether this process could use the backend. It should be quick."""

    def create(self, members: Members) -> Transport | None:
        """Called by all members together. Returns None on every one if the backend cannot join them."""
