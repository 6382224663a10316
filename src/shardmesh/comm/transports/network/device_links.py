"""NCCL links for messages from one GPU to another: one for each sender and receiver, apart from all collectives.

Connecting needs both ranks, and a send must not wait for its receiver. So the two agree through the job's store: the
sender offers its GPU with its first message, the receiver answers when it reads that, and the link connects with the
first message after the answer. Until then, and between ranks that share a GPU, messages pass through the host.
"""

import dataclasses
import json
from contextlib import suppress

import torch
import torch.distributed as dist
from torch import Tensor

from shardmesh.comm.transports.base import Members, flat
from shardmesh.comm.transports.network import communicator
from shardmesh.comm.transports.network.communicator import Communicator
from shardmesh.errors import CommunicationError

_RECEIVER, _SENDER = 0, 1
"""Their ranks in a link's communicator."""


class DeviceLinks:
    """One member's links. One thread at a time may send, and one may receive from each source."""

    def __init__(self, members: Members, uses_nccl: bool) -> None:
        self._members, self._uses_nccl = members, uses_nccl
        self._offered: dict[int, torch.device] = {}
        self._answers: dict[int, bool] = {}
        self._accepted: dict[int, torch.device | None] = {}
        self._links: dict[tuple[int, int], Communicator] = {}
        self._streams: dict[int, torch.cuda.Stream] = {}

    def reaches(self, to: int, device: torch.device) -> bool:
        """Whether the next message to `to` can take a link. The first call makes the offer."""
        if to not in self._answers and self._uses_nccl and communicator.is_available():
            store = self._store(self._members.rank, to)
            with suppress(dist.DistError):  # The store's owner may have left the job.
                if to not in self._offered:
                    store.set("offer", json.dumps(communicator.identify(device)))
                    self._offered[to] = device
                elif store.check(["answer"]):
                    self._answers[to] = json.loads(store.get("answer"))
        return self._answers.get(to, False) and self._offered[to] == device

    def answer(self, source: int, device: torch.device) -> bool:
        """Answers the offer of `source`, if it has made one. Tells whether this call has accepted it."""
        if source in self._accepted or not self._uses_nccl:
            return False
        store, self._accepted[source] = self._store(source, self._members.rank), None
        with suppress(dist.DistError):
            if store.check(["offer"]):
                is_shared = set(json.loads(store.get("offer"))) & set(communicator.identify(device))
                self._accepted[source] = device if communicator.is_available() and not is_shared else None
                store.set("answer", json.dumps(self._accepted[source] is not None))
        return self._accepted[source] is not None

    def send(self, x: Tensor, to: int) -> None:
        """Queues the sending of a contiguous tensor that nobody will write again. The current stream does not wait."""
        link = self._link(self._members.rank, to, x.device)
        stream = self._streams.get(to) or self._streams.setdefault(to, torch.cuda.Stream(x.device))
        stream.wait_stream(torch.cuda.current_stream(x.device))
        x.record_stream(stream)
        with torch.cuda.stream(stream):
            link.run("send", [flat(x).view(torch.uint8)], _RECEIVER, 0)

    def device_for(self, source: int) -> torch.device:
        """The GPU on which the link from `source` ends."""
        device = self._accepted[source]
        assert device is not None
        return device

    def recv(self, x: Tensor, source: int) -> None:
        """Queues the filling of a contiguous tensor on `device_for(source)`, and orders the current stream after it."""
        self._link(source, self._members.rank, x.device).run("recv", [flat(x).view(torch.uint8)], _SENDER, 0)

    def close(self, error: CommunicationError | None) -> None:
        for link in list(self._links.values()):
            link.close(error)

    def _key(self, sender: int, receiver: int) -> str:
        return f"{self._members.key}/messages/{sender}>{receiver}"

    def _store(self, sender: int, receiver: int) -> dist.Store:
        return dist.PrefixStore(self._key(sender, receiver), self._members.store)

    def _link(self, sender: int, receiver: int, device: torch.device) -> Communicator:
        if (sender, receiver) not in self._links:
            pair = self._members.select([receiver, sender], device=device, backend="nccl")
            pair = dataclasses.replace(pair, key=self._key(sender, receiver))
            self._links[sender, receiver] = Communicator(pair, only_sends=pair.rank == _SENDER)
        return self._links[sender, receiver]
