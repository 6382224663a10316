"""Collectives between hosts. Small ones travel with their headers, and Gloo moves large ones once those have met.

For a large one, each rank has an *agent* on every host: the rank there with the same position, or itself on its own
host. The rank is that agent's *client*. An agent takes its clients' data for its host, and sends them its host's share
of a reduction, so no byte crosses between two hosts twice. In this file's backend, every rank counts as a host.
"""

import json
from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from shardmesh.comm.calls import Call, fold
from shardmesh.comm.packing import copy_bytes
from shardmesh.comm.plans import even_sizes
from shardmesh.comm.transports.alone import Alone
from shardmesh.comm.transports.base import DeviceType, Members, Tensors, Transport, copy_all
from shardmesh.comm.transports.network.connect import Connections, check_room
from shardmesh.comm.transports.network.headers import HeaderExchange, address_of, pack, unpack
from shardmesh.errors import CommunicationError

Counts = Sequence[Sequence[int]]
Runs = Sequence[Tensors]
"""For each rank, its run of each tensor."""
Step = list[tuple[int, slice]]
"""Indices of tensors, each with the slice to take of every rank's run."""

_SMALL = 512 << 10
"""A collective travels with its headers if that has no leader send more than about this many bytes."""
_FACTS = 2 << 10
"""So does an all-gather of this many bytes a rank, however large the group: that is how groups are made."""
_PACKED = 32 << 10
"""Tensors of up to this many bytes are cheaper to copy into one message than to send one by one."""
_ADDRESS_BYTES = 1024
_STEP = 8 << 20
"""About how many bytes a reduction takes on at a time, which bounds its scratch memory and keeps it in the cache."""


class Scratch:
    """Memory for one step, which the next reuses: faulting in fresh pages would cost more than the reduction."""

    def __init__(self) -> None:
        self._buffer, self._used = torch.empty(0, dtype=torch.uint8, device="cpu"), 0

    def clear(self) -> None:
        self._used = 0

    def take(self, length: int, dtype: torch.dtype) -> Tensor:
        nbytes = length * dtype.itemsize
        if nbytes < 1 << 14:
            return torch.empty(length, dtype=dtype, device="cpu")
        start, self._used = self._used, self._used + -(-nbytes // 64) * 64
        if self._used > len(self._buffer):
            with torch.inference_mode(False):
                self._buffer = torch.empty(2 * self._used, dtype=torch.uint8, device="cpu")
        return self._buffer[start : start + nbytes].view(dtype)


class _Parcel:
    """Tensors for one peer as Gloo moves them: the large ones by themselves, and the `small` ones in one `packet`."""

    def __init__(self, tensors: Tensors) -> None:
        self.small = [x for x in tensors if x.nbytes <= _PACKED]
        self.packet = torch.empty(sum(x.nbytes for x in self.small), dtype=torch.uint8, device="cpu")
        self.messages = [x for x in tensors if x.nbytes > _PACKED]
        if len(self.packet):
            self.messages.append(self.packet)


class GlooTransport(HeaderExchange):
    def __init__(self, members: Members, hosts: Sequence[Sequence[int]]) -> None:
        super().__init__(members, hosts)
        self._small = _SMALL // (len(hosts) - 1 or 1).bit_length()
        self._scratch = Scratch()
        self._connections: Connections | None = None
        self._seats = {rank: seat for host in hosts for seat, rank in enumerate(host)}
        self._agents = [host[self._seats[self.rank] % len(host)] for host in hosts]
        served = (rank for rank in range(self.size) if self._seats[rank] % len(self._home) == self._seats[self.rank])
        self._clients = [rank for rank in served if rank != self.rank]
        self._partners = {*self._agents, *self._clients} - {self.rank}
        self._has_room_for: set[int] = set()

    def barrier(self, call: Call) -> None:
        with self.collective(call):
            self.meet(call)

    def broadcast(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        with self.collective(call):
            is_root = self.rank == call.root
            if call.nbytes <= self._small:
                lengths = [call.nbytes if rank == call.root else 0 for rank in self._home]
                data = self.join_small(call, inputs if is_root else (), lengths, call.nbytes)
                return unpack(address_of(data), outputs)
            self._begin_large(call, self._partners)
            if is_root:
                self._transfer(call, dict.fromkeys(self._agents, inputs), {})
                copy_all(inputs, outputs)
            elif call.root in self._clients:
                self._transfer(call, {}, {call.root: outputs})
            self._broadcast_at_home(call, outputs)

    def all_gather(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        with self.collective(call):
            if call.nbytes <= max(self._small, _FACTS * self.size):
                return self._all_gather_small(call, inputs, outputs)
            self._begin_large(call, self._partners)
            self._gather(call, inputs, _runs(outputs, call.counts))

    def reduce_scatter(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        with self.collective(call):
            results = [x.view(-1) for x in outputs]
            if call.nbytes <= self._small:
                for total, counts, result in zip(self.reduce_small(call, inputs), call.counts, results):
                    part = total.narrow(0, sum(counts[: self.rank]), len(result))
                    fold([part], call.op, out=result, count=self.size)
                return
            self._begin_large(call, self._partners)
            runs = _runs(inputs, call.counts)
            for step in _steps(runs):
                self._scatter(call, [_cut(row, step) for row in runs], _cut(results, step))

    def all_reduce(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        with self.collective(call):
            if call.nbytes <= self._small:
                for total, output in zip(self.reduce_small(call, inputs), outputs):
                    fold([total], call.op, out=output.view(-1), count=self.size)
                return
            self._begin_large(call, self._partners)
            counts = [even_sizes(x.numel(), self.size) for x in inputs]
            runs, results = _runs(inputs, counts), _runs(outputs, counts)
            for step in _steps(runs):
                targets = [_cut(row, step) for row in results]
                self._scatter(call, [_cut(row, step) for row in runs], targets[self.rank])
                self._gather(call, targets[self.rank], targets)

    def all_to_all(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        sources = _runs(inputs, [call.counts[self.rank]])
        targets = _runs(outputs, [[row[self.rank] for row in call.counts]])
        with self.collective(call):
            if call.nbytes <= self._small and self._all_to_all_small(call, inputs[0], targets):
                return
            away = [rank for rank in range(self.size) if rank not in self._home]
            self._begin_large(call, {rank for rank in away if len(sources[rank][0]) or len(targets[rank][0])})
            self._transfer(call, {rank: sources[rank] for rank in away}, {rank: targets[rank] for rank in away})
            self._swap_at_home(call, [sources[r][0] for r in self._home], [targets[r][0] for r in self._home])

    def close(self, error: CommunicationError | None) -> None:
        super().close(error)  # First, so that a rank which finds Gloo's connection ended has heard why.
        connections, self._connections = self._connections, None
        if connections is not None:
            connections.close()

    # Small collectives

    def _all_gather_small(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        lengths = [
            sum(counts[rank] * x.itemsize for counts, x in zip(call.counts, inputs)) for rank in range(self.size)
        ]
        data = self.join_small(call, inputs, [lengths[rank] for rank in self._home], call.nbytes)
        starts, source = self.starts(lengths), address_of(data)
        for counts, output in zip(call.counts, outputs):
            target, itemsize = output.data_ptr(), output.itemsize
            for rank, count in enumerate(counts):
                copy_bytes(target, source + starts[rank], count * itemsize)
                target += count * itemsize
                starts[rank] += count * itemsize

    def _all_to_all_small(self, call: Call, x: Tensor, targets: Runs) -> bool:
        """Every rank gets all inputs and picks its parts, if they are small even together."""
        lengths = [sum(row) * x.itemsize for row in call.counts]
        if sum(lengths) > self._small:
            return False
        data = self.join_small(call, [x], [lengths[rank] for rank in self._home], sum(lengths))
        for rank, start in self.starts(lengths).items():
            unpack(address_of(data) + start + sum(call.counts[rank][: self.rank]) * x.itemsize, targets[rank])
        return True

    # Large collectives

    def _begin_large(self, call: Call, peers: set[int]) -> None:
        """Checks a call for which this rank needs Gloo's connections to `peers`, and makes Gloo ready."""
        if new := peers - self._has_room_for:
            check_room(self.members, len(new))  # Before the headers meet, since after that any peer may connect.
            self._has_room_for |= new
        if not call.settled:
            self.meet(call)
        if self._connections is None and len(self._hosts) > 1:
            stage, connections = self.stage, Connections(self.members, self._peers.ip)
            texts = self.share_text(
                Call(call.text, "(connecting)"), json.dumps(connections.own_address), _ADDRESS_BYTES
            )
            connections.learn(list(map(json.loads, texts)))
            self.stage, self._connections = stage, connections
        self.needs_everyone = False

    def _transfer(self, call: Call, outgoing: Mapping[int, Tensors], incoming: Mapping[int, Tensors]) -> None:
        """Sends and receives tensors, by peer. What is listed for this rank itself is left out."""
        sent = {peer: _Parcel(tensors) for peer, tensors in outgoing.items() if peer != self.rank}
        received = {peer: _Parcel(tensors) for peer, tensors in incoming.items()}
        for parcel in sent.values():
            pack(parcel.small, parcel.packet.data_ptr())
        sends, receives = ({peer: p.messages for peer, p in each.items() if p.messages} for each in (sent, received))
        if not (sends or receives):
            return
        if (connections := self._connections) is None:
            raise self.closed()
        # Gloo pairs only messages of one tag. So even settled calls that differ never write to each other's tensors.
        tag = (call.digest + self.sequence) % 2**31
        if (ended := connections.transfer(sends, receives, tag, self.watch)) is not None:
            raise self.missed(ended)
        for parcel in received.values():
            unpack(parcel.packet.data_ptr(), parcel.small)

    def _gather(self, call: Call, own: Tensors, runs: Runs) -> None:
        self._transfer(call, dict.fromkeys(self._agents, own), {rank: runs[rank] for rank in self._clients})
        copy_all(own, runs[self.rank])
        self._spread_at_home(call, runs)

    def _scatter(self, call: Call, runs: Runs, outputs: Tensors) -> None:
        self._scratch.clear()
        self._reduce(call, self._reduce_at_home(call, runs), outputs)

    def _reduce(self, call: Call, shares: dict[int, Tensors], outputs: Tensors) -> None:
        """Sends each client this host's share, and combines the hosts' shares of this rank's result, in host order."""
        own = shares[self.rank]
        others = [agent for agent in self._agents if agent != self.rank]
        received = {agent: [self._scratch.take(x.numel(), x.dtype) for x in own] for agent in others}
        self._transfer(call, shares, received)
        for output, *parts in zip(outputs, *(received.get(agent, own) for agent in self._agents)):
            fold(parts, call.op, out=output, count=self.size)

    # What the ranks of one host do among themselves

    def _broadcast_at_home(self, call: Call, tensors: Tensors) -> None:
        """Copies the tensors of the root's agent to the others."""

    def _spread_at_home(self, call: Call, runs: Runs) -> None:
        """Fills all runs, of which each rank has its own and its clients'."""

    def _reduce_at_home(self, call: Call, runs: Runs) -> dict[int, Tensors]:
        """This host's share of the runs of this rank and its clients."""
        return dict(enumerate(runs))

    def _swap_at_home(self, call: Call, sources: Tensors, targets: Tensors) -> None:
        targets[0].copy_(sources[0])


def _runs(tensors: Tensors, counts: Counts) -> Runs:
    return list(zip(*(x.view(-1).split_with_sizes(list(sizes)) for x, sizes in zip(tensors, counts))))


def _cut(tensors: Tensors, step: Step) -> Tensors:
    return [tensors[index][part] for index, part in step]


def _steps(runs: Runs) -> Iterator[Step]:
    step: Step = []
    limit = room = max(_STEP // len(runs), 1 << 16)
    for index, parts in enumerate(zip(*runs)):
        start, length, itemsize = 0, max(map(Tensor.numel, parts)), parts[0].itemsize
        while start < length:
            if room < itemsize:
                yield step
                step, room = [], limit
            taken = min(length - start, room // itemsize)
            step.append((index, slice(start, start + taken)))
            start, room = start + taken, room - taken * itemsize
    yield step


class GlooBackend:
    name = "gloo"
    priority = 10
    device_types = (DeviceType.CPU,)

    def is_available(self) -> bool:
        return dist.is_gloo_available()

    def create(self, members: Members) -> Transport | None:
        return Alone(members) if members.size == 1 else GlooTransport(members, [[rank] for rank in range(members.size)])
