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
from shardmesh.comm.transports.base import DeviceType, Members, Tensors, Transport
from shardmesh.comm.transports.network.wire import Wire

Runs = Sequence[Tensors]
"""For each rank, its run of each tensor."""

_DIRECT = 256 << 10
"""An all-reduce that would send a rank no more bytes than this takes one exchange of whole tensors, instead of two."""
_STEP = 16 << 20
"""About how many bytes a reduction takes on at a time, which bounds its scratch memory."""


class GlooTransport(Wire):
    def __init__(self, members: Members, hosts: Sequence[Sequence[int]]) -> None:
        super().__init__(members)
        self._home = next(host for host in hosts if self.rank in host)
        self._seats = {rank: seat for host in hosts for seat, rank in enumerate(host)}
        self._agents = [host[self._seats[self.rank] % len(host)] for host in hosts]
        self._clients = [rank for rank in self._served_by(self._seats[self.rank]) if rank != self.rank]
        # Headers go to someone on every other host, in an order that spares any one rank from being everybody's first.
        peers = {*self._agents, *self._clients} - {self.rank}
        self._peers = sorted(peers, key=lambda peer: (peer - self.rank) % self.size)

    def _served_by(self, seat: int) -> list[int]:
        """The ranks whose agent on this host is the rank in `seat`."""
        return [rank for rank in range(self.size) if self._seats[rank] % len(self._home) == seat]

    def barrier(self, call: Call) -> None:
        with self.collective(call):
            self._meet_at_home(call)
            self.exchange(self._peers, {}, {})

    def broadcast(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        with self.collective(call):
            self._meet_at_home(call)
            runs = [outputs if rank == call.root else () for rank in range(self.size)]
            self._gather(call, inputs if self.rank == call.root else (), runs)

    def all_gather(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        with self.collective(call):
            self._meet_at_home(call)
            self._gather(call, inputs, _runs(outputs, call.counts))

    def reduce_scatter(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        with self.collective(call):
            self._scatter(call, _runs(inputs, call.counts), [x.view(-1) for x in outputs])

    def all_reduce(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        with self.collective(call):
            if call.nbytes * (len(self._agents) - 1) <= _DIRECT:
                shares = self._all_reduce_at_home(call, inputs)
                self._reduce(call, dict.fromkeys([self.rank, *self._clients], shares), outputs)
            else:
                counts = [even_sizes(x.numel(), self.size) for x in inputs]
                runs = _runs(outputs, counts)
                self._scatter(call, _runs(inputs, counts), runs[self.rank])
                self._gather(call, runs[self.rank], runs)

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
        for source, target in zip(own, runs[self.rank]):
            if source.data_ptr() != target.data_ptr():
                target.view(-1).copy_(source.view(-1))
        self._spread_at_home(call, runs)

    def _scatter(self, call: Call, runs: Runs, outputs: Tensors) -> None:
        for step in _steps(runs):
            pieces = [[tensors[index][part] for index, part in step] for tensors in runs]
            self._reduce(call, self._reduce_at_home(call, pieces), [outputs[index][part] for index, part in step])

    def _reduce(self, call: Call, shares: dict[int, Tensors], outputs: Tensors) -> None:
        """Sends each client this host's share, and combines the hosts' shares of this rank's result, in host order."""
        own = shares[self.rank]
        received = {agent: [torch.empty_like(x) for x in own] for agent in self._agents if agent != self.rank}
        self.exchange(self._peers, shares, received)
        for output, *parts in zip(outputs, *(received.get(agent, own) for agent in self._agents)):
            fold(parts, call.op, out=output, count=self.size)

    # What the ranks of one host do among themselves. The first of these in each collective compares their headers.

    def _meet_at_home(self, call: Call) -> None:
        pass

    def _spread_at_home(self, call: Call, runs: Runs) -> None:
        """Fills all runs, of which each rank has its own and its clients'."""

    def _reduce_at_home(self, call: Call, runs: Runs) -> dict[int, Tensors]:
        """This host's share of the runs of this rank and its clients."""
        return dict(enumerate(runs))

    def _all_reduce_at_home(self, call: Call, inputs: Tensors) -> Tensors:
        return inputs

    def _swap_at_home(self, call: Call, sources: Tensors, targets: Tensors) -> None:
        targets[0].copy_(sources[0])


def _runs(tensors: Tensors, counts: Sequence[Sequence[int]]) -> Runs:
    return list(zip(*(x.view(-1).split_with_sizes(list(sizes)) for x, sizes in zip(tensors, counts))))


def _steps(runs: Runs) -> Iterator[list[tuple[int, slice]]]:
    """Cuts the runs into steps, each a list of tensor indices with the slice to take of every rank's run."""
    step: list[tuple[int, slice]] = []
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
