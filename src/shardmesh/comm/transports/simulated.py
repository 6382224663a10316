"""The transport of simulated ranks, which is plain PyTorch."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from shardmesh.comm.calls import Call, fold
from shardmesh.comm.runtime import current
from shardmesh.comm.transports.alone import Alone
from shardmesh.comm.transports.base import DeviceType, Members, Tensors, Transport, UniformTransport
from shardmesh.comm.transports.simulator import SimulatedRank, Wait
from shardmesh.errors import CommunicationError


@dataclass
class _Meeting:
    """What the members of one group share."""

    arrivals: dict[int, tuple[Call, Tensors, Tensors, Wait]] = field(default_factory=dict)
    mail: dict[tuple[int, int], deque[Tensor]] = field(default_factory=lambda: defaultdict(deque))
    readers: dict[tuple[int, int], Wait] = field(default_factory=dict)
    gone: dict[int, CommunicationError | None] = field(default_factory=dict)
    buffer: Tensor | None = None


Move = Callable[[Call, list[Tensors], list[Tensors]], None]


def _broadcast(call: Call, inputs: list[Tensors], outputs: list[Tensors]) -> None:
    for targets in outputs:
        for source, target in zip(inputs[call.root], targets):
            target.copy_(source)


def _all_reduce(call: Call, inputs: list[Tensors], outputs: list[Tensors]) -> None:
    for sources, targets in zip(zip(*inputs), zip(*outputs)):
        total = fold(sources, call.op)
        for target in targets:
            target.copy_(total)


def _reduce_scatter(call: Call, inputs: list[Tensors], outputs: list[Tensors]) -> None:
    for sources, targets, counts in zip(zip(*inputs), zip(*outputs), call.counts):
        for part, target in zip(fold(sources, call.op).split(list(counts)), targets):
            target.copy_(part)


def _all_gather(call: Call, inputs: list[Tensors], outputs: list[Tensors]) -> None:
    for sources, targets in zip(zip(*inputs), zip(*outputs)):
        whole = torch.cat(sources)
        for target in targets:
            target.copy_(whole)


def _all_to_all(call: Call, inputs: list[Tensors], outputs: list[Tensors]) -> None:
    parts = [source.split(list(counts)) for (source,), counts in zip(inputs, call.counts)]
    for column, (target,) in zip(zip(*parts), outputs):
        target.copy_(torch.cat(column))


_MOVES: dict[str, Move] = {
    "broadcast": _broadcast,
    "all_reduce": _all_reduce,
    "reduce_scatter": _reduce_scatter,
    "all_gather": _all_gather,
    "all_to_all": _all_to_all,
}


class SimulatedTransport(UniformTransport):
    """The last rank to arrive at a collective carries it out for all."""

    def __init__(self, members: Members, runtime: SimulatedRank) -> None:
        super().__init__(members)
        self.runtime = runtime
        self._meeting = runtime.simulator.meetings.setdefault(members.key, _Meeting())

    def _meet(self, call: Call, move: Move | None = None, inputs: Tensors = (), outputs: Tensors = ()) -> None:
        self.sequence += 1
        self._check(self._meeting.gone)
        arrivals = self._meeting.arrivals
        wait = Wait(self.runtime, self, call.text, lambda: set(range(self.size)) - set(arrivals))
        # Detached, or inference tensors and tensors that require grad would depend on the last rank's modes.
        arrivals[self.rank] = call, [x.data.view(-1) for x in inputs], [x.data.view(-1) for x in outputs], wait
        if len(arrivals) == self.size:
            calls, all_inputs, all_outputs, waits = zip(*(arrivals.pop(rank) for rank in range(self.size)))
            texts = None if all(other.digest == call.digest for other in calls) else [other.text for other in calls]
            if move is not None and texts is None:
                with torch.inference_mode():
                    move(call, list(all_inputs), list(all_outputs))
            for other in waits:
                other.end(texts and other.transport.mismatch(texts))
        wait.block()

    def _check(self, needed: Iterable[int]) -> None:
        if self.runtime.simulator.interrupted:
            raise KeyboardInterrupt
        for peer in needed:
            if peer in self._meeting.gone:
                raise self.closed() if peer == self.rank else self.blame(peer, self._meeting.gone[peer])

    def barrier(self, call: Call) -> None:
        self._meet(call)

    def _move(self, method: str, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        self._meet(call, _MOVES[method], inputs, outputs)

    def send(self, tensor: Tensor, to: int) -> None:
        self._check([to])
        self._meeting.mail[self.rank, to].append(tensor.clone())
        if reader := self._meeting.readers.pop((self.rank, to), None):
            reader.end()

    def recv(self, tensor: Tensor, source: int) -> None:
        mail = self._meeting.mail[source, self.rank]
        if not mail:
            self._check([source, self.rank])
            wait = self._meeting.readers[source, self.rank] = Wait(
                self.runtime, self, f"recv(source={source})", lambda: [source]
            )
            wait.block()
        tensor.copy_(mail.popleft())

    def shared_buffer(self, call: Call, nbytes: int) -> Tensor:
        meeting = self._meeting
        self._meet(call)
        if meeting.buffer is None:
            meeting.buffer = torch.zeros(nbytes, dtype=torch.uint8, device="cpu")
        buffer = meeting.buffer.data  # With a version counter of its own, as in another process.
        self._meet(call)
        meeting.buffer = None
        return buffer

    def close(self, error: CommunicationError | None) -> None:
        meeting = self._meeting
        meeting.gone[self.rank] = error
        waits = [arrival[-1] for arrival in meeting.arrivals.values()]
        waits += [wait for pair, wait in meeting.readers.items() if self.rank in pair]
        meeting.arrivals.clear()
        for wait in waits:
            wait.end(wait.transport.closed() if wait.transport is self else wait.transport.blame(self.rank, error))
        if len(meeting.gone) == self.size:
            del self.runtime.simulator.meetings[self.members.key]


class SimulatedBackend:
    """The backend of simulated ranks, and the last resort of a group of one."""

    name = "simulated"
    priority = 0
    device_types = (DeviceType.CPU,)

    def is_available(self) -> bool:
        return True

    def create(self, members: Members) -> Transport | None:
        if members.size == 1:
            return Alone(members)
        runtime = current.runtime
        return SimulatedTransport(members, runtime) if isinstance(runtime, SimulatedRank) else None
