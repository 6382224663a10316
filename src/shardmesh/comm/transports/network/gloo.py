"""Collectives between hosts, sent straight from and into the tensors' memory.

Each rank has an agent on every host, and is its own on its own. An agent takes the rank's data for its host, and sends
the rank its host's share of a reduction, so no byte crosses between two hosts twice. Here every rank counts as a host.
"""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from shardmesh.comm.calls import Call, fold
from shardmesh.comm.plans import even_sizes
from shardmesh.comm.transports.alone import Alone
from shardmesh.comm.transports.base import DeviceType, Members, Tensors, Transport, copy_all
from shardmesh.comm.transports.network.wire import Wire

Counts = Sequence[Sequence[int]]
Runs = Sequence[Tensors]
"""For each rank, its run of each tensor."""
Step = list[tuple[int, slice]]
"""Indices of tensors, each with the slice to take of every rank's run."""

_DIRECT = 256 << 10
"""An all-reduce that would send a rank no more bytes than this takes one exchange of whole tensors, instead of two."""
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


class GlooTransport(Wire):
    def __init__(self, members: Members, hosts: Sequence[Sequence[int]]) -> None:
        super().__init__(members)
        self._hosts, self._scratch = hosts, Scratch()
        self._routes: dict[int, tuple[set[int], set[int]]] = {}
        self._home = next(host for host in hosts if self.rank in host)
        self._seats = {rank: seat for host in hosts for seat, rank in enumerate(host)}
        self._agents = self._agents_of(self.rank)
        self._clients = [rank for rank in self._served_by(self._seats[self.rank]) if rank != self.rank]
        # Headers go to someone on every other host, in an order that spares any one rank from being everybody's first.
        peers = {*self._agents, *self._clients} - {self.rank}
        self._peers = sorted(peers, key=lambda peer: (peer - self.rank) % self.size)

    def _agents_of(self, rank: int) -> list[int]:
        return [host[self._seats[rank] % len(host)] for host in self._hosts]

    def _served_by(self, seat: int) -> list[int]:
        """The ranks whose agent on this host is the rank in `seat`."""
        return [rank for rank in range(self.size) if self._seats[rank] % len(self._home) == seat]

    def barrier(self, call: Call) -> None:
        with self.collective(call):
            self._meet_at_home(call)
            self.exchange(self._peers, {}, {})

    def broadcast(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        peers, carries = self._routes.get(call.root) or self._routes.setdefault(call.root, self._route(call.root))
        with self.collective(call):
            self._meet_at_home(call)
            if self.rank == call.root:
                self.exchange(peers, dict.fromkeys(peers & carries, inputs), {})
                copy_all(inputs, outputs)
            elif peers:
                self.exchange(peers, {}, {call.root: outputs} if self.rank in carries else {})
            self._broadcast_at_home(call, outputs)

    def _route(self, root: int) -> tuple[set[int], set[int]]:
        """Whom this rank swaps headers with in a broadcast, and the ranks that carry its data.

        The hosts' first ranks swap headers in every kind of call, so they find any mismatch, and the others hear of it
        while they wait at home. Besides them, only the root's agents need the network.
        """
        teams = [set(self._agents_of(root)), {host[0] for host in self._hosts}]
        return {peer for team in teams if self.rank in team for peer in team} - {self.rank}, teams[0]

    def all_gather(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        with self.collective(call):
            self._meet_at_home(call)
            self._gather(call, inputs, _runs(outputs, call.counts))

    def reduce_scatter(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        with self.collective(call):
            runs, results = _runs(inputs, call.counts), [x.view(-1) for x in outputs]
            for step in _steps(runs):
                self._scatter(call, [_cut(row, step) for row in runs], _cut(results, step))

    def all_reduce(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        with self.collective(call):
            if call.nbytes * (len(self._agents) - 1) <= _DIRECT:
                self._scratch.clear()
                shares = self._all_reduce_at_home(call, [x.view(-1) for x in inputs])
                self._reduce(call, dict.fromkeys([self.rank, *self._clients], shares), [x.view(-1) for x in outputs])
                return
            counts = [even_sizes(x.numel(), self.size) for x in inputs]
            runs, results = _runs(inputs, counts), _runs(outputs, counts)
            for step in _steps(runs):
                targets = [_cut(row, step) for row in results]
                self._scatter(call, [_cut(row, step) for row in runs], targets[self.rank])
                self._gather(call, targets[self.rank], targets)

    def all_to_all(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        sources = _runs(inputs, [call.counts[self.rank]])
        targets = _runs(outputs, [[row[self.rank] for row in call.counts]])
        away = [rank for rank in (*range(self.rank, self.size), *range(self.rank)) if rank not in self._home]
        with self.collective(call):
            self._meet_at_home(call)
            self.exchange(away, {rank: sources[rank] for rank in away}, {rank: targets[rank] for rank in away})
            self._swap_at_home(call, [sources[r][0] for r in self._home], [targets[r][0] for r in self._home])

    def _gather(self, call: Call, own: Tensors, runs: Runs) -> None:
        self.exchange(self._peers, dict.fromkeys(self._agents, own), {rank: runs[rank] for rank in self._clients})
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
        self.exchange(self._peers, shares, received)
        for output, *parts in zip(outputs, *(received.get(agent, own) for agent in self._agents)):
            fold(parts, call.op, out=output, count=self.size)

    # What the ranks of one host do among themselves. The first of these in each collective compares their headers.

    def _meet_at_home(self, call: Call) -> None:
        pass

    def _broadcast_at_home(self, call: Call, tensors: Tensors) -> None:
        """Copies the tensors of the root's agent to the others."""

    def _spread_at_home(self, call: Call, runs: Runs) -> None:
        """Fills all runs, of which each rank has its own and its clients'."""

    def _reduce_at_home(self, call: Call, runs: Runs) -> dict[int, Tensors]:
        """This host's share of the runs of this rank and its clients."""
        return dict(enumerate(runs))

    def _all_reduce_at_home(self, call: Call, inputs: Tensors) -> Tensors:
        return inputs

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
