"""Shared memory within each host, and Gloo between hosts."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardmesh.comm.calls import Call, ReduceOp, widened
from shardmesh.comm.transports.alone import Alone
from shardmesh.comm.transports.base import DeviceType, Members, Tensors, Transport
from shardmesh.comm.transports.network.gloo import Counts, GlooBackend, GlooTransport, Runs
from shardmesh.comm.transports.shm import ShmBackend, segment
from shardmesh.errors import CommunicationError, PeerLostError, RankMismatchError


class HierarchicalTransport(GlooTransport):
    """`local` joins the ranks of this host, and numbers them by their seats in it.

    It knows nothing of other hosts, so its errors are told again from the links, which reach every rank.
    """

    def __init__(self, members: Members, hosts: Sequence[Sequence[int]], local: Transport) -> None:
        super().__init__(members, hosts)
        self._local = local
        self._seat = self._seats[self.rank]
        self._keepers = [self._seats[rank] % len(self._home) for rank in range(self.size)]
        local.expired = self._watch_from_home  # type: ignore[method-assign]

    def _watch_from_home(self, started: float) -> bool:
        """Runs whenever a wait in shared memory wakes."""
        self.watch(started, ())
        return False

    def _at_home(
        self, method: str, call: Call, inputs: Tensors, outputs: Tensors, counts: Callable[[], Counts] = tuple
    ) -> None:
        """Runs one stage of `call` among this host's ranks, under the digest of the whole."""
        self.stage += 1
        key = (self.members.key, method, self.stage)
        if (stage := call.cache.get(key)) is None:
            nbytes = max(sum(x.nbytes for x in tensors) for tensors in (inputs, outputs))
            if method == "all_to_all":  # Its tensors differ between ranks, and `nbytes` may not.
                nbytes = call.nbytes
            op = ReduceOp.SUM if call.op is ReduceOp.AVG else call.op  # The last stage divides.
            stage = call.cache[key] = Call(
                call.name, op=op, root=self._keepers[call.root], counts=counts(), nbytes=nbytes
            )
            stage.digest, stage.text = call.digest, call.text
        self._local.expects_delay = method in ("broadcast", "all_gather")  # These follow an exchange between hosts.
        try:
            getattr(self._local, method)(stage, inputs, outputs) if inputs else self._local.barrier(stage)
        except CommunicationError as error:
            if error.backend != self._local.members.backend:
                raise
            if isinstance(error, RankMismatchError):
                raise self.dispute() from None
            if isinstance(error, PeerLostError) and error.peer is not None:
                raise self.missed(self._home[error.peer]) from None
            raise

    def _kept(self, runs: Runs) -> Counts:
        """For each run, the counts that give all of it to the rank of this host that is its owner's agent."""
        seats = range(len(self._home))
        return [
            [x.numel() * (seat == keeper) for seat in seats] for keeper, row in zip(self._keepers, runs) for x in row
        ]

    def _meet_at_home(self, call: Call) -> None:
        self._at_home("barrier", call, (), ())

    def _broadcast_at_home(self, call: Call, tensors: Tensors) -> None:
        self._at_home("broadcast", call, tensors, tensors)

    def _spread_at_home(self, call: Call, runs: Runs) -> None:
        own = [x if keeper == self._seat else x.new_empty(0) for keeper, row in zip(self._keepers, runs) for x in row]
        self._at_home("all_gather", call, own, [x for row in runs for x in row], lambda: self._kept(runs))

    def _reduce_at_home(self, call: Call, runs: Runs) -> dict[int, Tensors]:
        runs = [self._widened(row) for row in runs]
        shares = [
            [self._scratch.take(x.numel() * (keeper == self._seat), x.dtype) for x in row]
            for keeper, row in zip(self._keepers, runs)
        ]
        inputs, outputs = ([x for row in rows for x in row] for rows in (runs, shares))
        self._at_home("reduce_scatter", call, inputs, outputs, lambda: self._kept(runs))
        return {rank: shares[rank] for rank in (self.rank, *self._clients)}

    def _all_reduce_at_home(self, call: Call, inputs: Tensors) -> Tensors:
        inputs = self._widened(inputs)
        shares = [self._scratch.take(x.numel(), x.dtype) for x in inputs]
        self._at_home("all_reduce", call, inputs, shares)
        return shares

    def _widened(self, runs: Tensors) -> Tensors:
        """A host's share of half precision stays in float32, so that the result is rounded once, wherever ranks run."""
        return [x if (wide := widened(x.dtype)) is x.dtype else self._scratch.take(len(x), wide).copy_(x) for x in runs]

    def _swap_at_home(self, call: Call, sources: Tensors, targets: Tensors) -> None:
        counts = [[call.counts[source][target] for target in self._home] for source in self._home]
        sent, received = _as_one(sources), _as_one(targets)
        inbox = sources[0].new_empty(sum(map(len, targets))) if received is None else received
        self._at_home("all_to_all", call, [torch.cat(list(sources)) if sent is None else sent], [inbox], lambda: counts)
        if received is None:
            for target, run in zip(targets, inbox.split_with_sizes(list(map(len, targets)))):
                target.copy_(run)

    def close(self, error: CommunicationError | None) -> None:
        super().close(error)  # First, so that a neighbour who finds this rank gone has heard why.
        self._local.close(None)


def _as_one(runs: Tensors) -> Tensor | None:
    """Runs of one tensor as a single view, if they follow each other, as they do when a host's ranks do."""
    length = sum(map(len, runs))
    gapless = runs[-1].storage_offset() + len(runs[-1]) - runs[0].storage_offset() == length
    return runs[0].as_strided((length,), (1,)) if gapless else None


class HierarchicalBackend:
    name = "hierarchical"
    priority = 20
    device_types = (DeviceType.CPU,)

    def is_available(self) -> bool:
        return ShmBackend().is_available() and GlooBackend().is_available()

    def create(self, members: Members) -> Transport | None:
        keys = members.exchange(segment.host_key())
        if len(set(keys)) == members.size:
            return None
        home = [rank for rank, key in enumerate(keys) if key == keys[members.rank]]
        with members.among(home, backend="shm") as neighbours:
            local = ShmBackend().create(neighbours)
        # Ranks that look like neighbours, but cannot map each other's memory, count as hosts of their own.
        firsts = members.exchange(members.rank if local is None else home[0])
        hosts = [[rank for rank, first in enumerate(firsts) if first == leader] for leader in sorted(set(firsts))]
        if local is None:
            local = Alone(members.select([members.rank], backend="shm"))
        return HierarchicalTransport(members, hosts, local)
