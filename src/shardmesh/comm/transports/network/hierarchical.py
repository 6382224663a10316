"""Shared memory within each host, and Gloo between hosts."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardmesh.comm.calls import Call, ReduceOp, widened
from shardmesh.comm.packing import as_tensor
from shardmesh.comm.transports.alone import Alone
from shardmesh.comm.transports.base import DeviceType, Members, Tensors, Transport
from shardmesh.comm.transports.network.gloo import Counts, GlooBackend, GlooTransport, Runs
from shardmesh.comm.transports.network.headers import DigestsDiffer
from shardmesh.comm.transports.shm import ShmBackend, segment
from shardmesh.errors import CommunicationError, PeerLostError


class HierarchicalTransport(GlooTransport):
    """`local` joins the ranks of this host, and numbers them by their seats in it.

    It knows nothing of other hosts, so its errors are told again from the news, which reaches every rank.
    """

    def __init__(self, members: Members, hosts: Sequence[Sequence[int]], local: Transport) -> None:
        super().__init__(members, hosts)
        self._local = local
        self._seat = self._seats[self.rank]
        self._agent_seats = [self._seats[rank] % len(self._home) for rank in range(self.size)]
        local.expired = self._watch_from_home  # type: ignore[method-assign]
        local.mismatch = self._differ_at_home  # type: ignore[method-assign, assignment]

    def _watch_from_home(self, started: float) -> bool:
        """Runs whenever a wait in shared memory wakes."""
        self.watch(started)
        return False

    def _differ_at_home(self, texts: Sequence[str], remedy: str = "") -> Exception:
        """After the headers have met, only settled calls can differ, and no other host waits to hear of it."""
        if self.needs_everyone:
            return DigestsDiffer()
        return self._disagreement("ranks disagree in a settled call", dict(zip(self._home, texts)), "This is a bug.")

    def _at_home(
        self,
        method: str,
        call: Call,
        inputs: Tensors = (),
        outputs: Tensors = (),
        counts: Callable[[], Counts] = tuple,
        *,
        root: int = 0,
        after_network: bool = False,
    ) -> None:
        """Runs one stage of `call` among this host's ranks, under the digest of the whole."""
        self.stage += 1
        key = (self.members.key, method, self.stage)
        if (stage := call.cache.get(key)) is None:
            nbytes = max(sum(x.nbytes for x in tensors) for tensors in (inputs, outputs))
            if method == "all_to_all":  # Its tensors differ between ranks, and `nbytes` may not.
                nbytes = call.nbytes
            op = ReduceOp.SUM if call.op is ReduceOp.AVG else call.op  # The last stage divides.
            stage = call.cache[key] = Call(call.name, op=op, root=root, counts=counts(), nbytes=nbytes)
            stage.digest, stage.text = call.digest, call.text
        self._local.expects_delay = after_network
        try:
            getattr(self._local, method)(stage, inputs, outputs) if inputs else self._local.barrier(stage)
        except PeerLostError as error:
            if error.backend != self._local.members.backend or error.peer is None:
                raise
            raise self.missed(self._home[error.peer]) from None

    def _join_at_home(self, call: Call, data: bytearray, lengths: Sequence[int]) -> bytearray:
        if joined := bytearray(sum(lengths)):
            self._at_home("all_gather", call, [as_tensor(data)], [as_tensor(joined)], lambda: [lengths])
        else:
            self._at_home("barrier", call)
        return joined

    def _all_reduce_at_home(self, call: Call, tensors: Tensors) -> None:
        self._at_home("all_reduce", call, tensors, tensors)

    def _tell_home(self, call: Call, result: bytearray | None) -> bytearray | None:
        """A leader that has no result makes another call than the others, so they all find that digests differ."""
        try:
            if result is None:
                self._at_home("barrier", Call("explain"))
            else:
                tensors = [as_tensor(result)] if result else []
                self._at_home("broadcast", call, tensors, tensors, after_network=self._node is None)
        except DigestsDiffer:
            return None
        return result

    def _kept(self, runs: Runs) -> Counts:
        """For each run, the counts that give all of it to the rank of this host that is its owner's agent."""
        seats = range(len(self._home))
        return [
            [x.numel() * (seat == agent) for seat in seats] for agent, row in zip(self._agent_seats, runs) for x in row
        ]

    def _broadcast_at_home(self, call: Call, tensors: Tensors) -> None:
        self._at_home("broadcast", call, tensors, tensors, root=self._agent_seats[call.root], after_network=True)

    def _spread_at_home(self, call: Call, runs: Runs) -> None:
        own = [x if agent == self._seat else x.new_empty(0) for agent, row in zip(self._agent_seats, runs) for x in row]
        every = [x for row in runs for x in row]
        self._at_home("all_gather", call, own, every, lambda: self._kept(runs), after_network=True)

    def _reduce_at_home(self, call: Call, runs: Runs) -> dict[int, Tensors]:
        runs = [self._widened(row) for row in runs]
        shares = [
            [self._scratch.take(x.numel() * (agent == self._seat), x.dtype) for x in row]
            for agent, row in zip(self._agent_seats, runs)
        ]
        inputs, outputs = ([x for row in rows for x in row] for rows in (runs, shares))
        self._at_home("reduce_scatter", call, inputs, outputs, lambda: self._kept(runs))
        return {rank: shares[rank] for rank in (self.rank, *self._clients)}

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
        hosts: dict[int, list[int]] = {}
        for rank, first in enumerate(firsts):
            hosts.setdefault(first, []).append(rank)
        if local is None:
            local = Alone(members.select([members.rank], backend="shm"))
        return HierarchicalTransport(members, list(hosts.values()), local)
