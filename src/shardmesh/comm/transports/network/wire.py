"""Checked exchanges between ranks, and whom to blame when one does not end."""

import time
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from torch import Tensor

from shardmesh.comm.calls import Call
from shardmesh.comm.runtime import Worker
from shardmesh.comm.transports.base import Members, Tensors, Transport
from shardmesh.comm.transports.network.connect import patience
from shardmesh.comm.transports.network.links import Kind, Link, Links, Tag, empty, pack, unpack
from shardmesh.errors import CommunicationError, CommunicationTimeoutError, PeerLostError

T = TypeVar("T")
Watch = Callable[[float, Collection[int]], None]
"""Takes when a wait began and whom it is for, and raises if it should end."""

_TICK = 0.1
_GRACE = 0.4
"""Seconds for which messages may still be on their way after their sender, or a rank that they let finish, died."""
_SMALL = 32 << 10
"""Tensors under this many bytes are cheaper to copy into one message than to send one by one."""


class Wire(Transport):
    """The part of a network transport that moves bytes, checks headers and explains failures."""

    def __init__(self, members: Members) -> None:
        super().__init__(members)
        self._links = Links(members)
        self._helpers: dict[Tag, Worker] = {}
        self._call = Call("init")
        self._all_arrived = False
        self.stage = 0
        """For subclasses to count within a collective."""
        weakref.finalize(self, self._links.close, {}, 2.0)

    @contextmanager
    def collective(self, call: Call) -> Iterator[None]:
        """Brackets the exchanges that make up one collective."""
        self._links.entered = self.sequence = self.sequence + 1
        self._call, self._all_arrived, self.stage = call, False, 0
        if self._links.departed or self._links.disputed or self._links.closed:
            self.watch(time.monotonic(), ())
        yield
        self._links.finished = self.sequence

    def exchange(
        self, peers: Collection[int], outgoing: Mapping[int, Tensors], incoming: Mapping[int, Tensors]
    ) -> None:
        """Swaps headers with `peers`, and data with those of them that the mappings name.

        Gloo moves nothing until its receiver asks, and that waits for the headers, so a mismatch writes no output.
        """
        links, digest = self._links.to, self._call.digest
        sends: list[tuple[int, Any]] = []
        for peer in peers:
            if peer not in outgoing:
                links[peer].post(Kind.CALL, digest)
                continue
            small, large, inline = self._sort(outgoing[peer])
            links[peer].post(Kind.CALL, digest, small if inline else ())
            if not inline:
                large.append(empty(sum(x.nbytes for x in small)))
                pack(small, large[-1].data_ptr())
            sends += [(peer, links[peer].start("send", x, Tag.COLLECTIVE)) for x in large]
        started, bodies = time.monotonic(), {}
        for peer in peers:
            theirs, bodies[peer] = self._take(links[peer].calls, peer, started, self.watch)
            if theirs != digest:
                raise self.dispute()
        self._all_arrived = True
        receives, packets = [], []
        for peer, tensors in incoming.items():
            small, large, inline = self._sort(tensors)
            if not inline:
                large.append(empty(sum(x.nbytes for x in small)))
            packets.append((bodies[peer] if inline else large[-1], small))
            receives += [(peer, links[peer].start("recv", x, Tag.COLLECTIVE)) for x in large]
        if receives or sends:
            self._finish(receives + sends, Tag.COLLECTIVE, self.watch)
        for packet, small in packets:
            unpack(packet, small)
            self._links.reuse(packet)

    def _sort(self, tensors: Tensors) -> tuple[list[Tensor], list[Tensor], bool]:
        """The tensors that share a packet, those that travel alone, and whether the packet rides with the header."""
        sizes, inline = [x.nbytes for x in tensors], self._links.inline
        if sum(sizes) <= inline:
            return list(tensors), [], True
        small = [x for x, size in zip(tensors, sizes) if size <= _SMALL]
        large = [x for x, size in zip(tensors, sizes) if size > _SMALL]
        return small, large, sum(size for size in sizes if size <= _SMALL) <= inline

    def send(self, tensor: Tensor, to: int) -> None:
        link, inline = self._links.to[to], tensor.nbytes <= self._links.inline
        if link.gone is not None:
            raise self._blame(link)
        works = [link.post(Kind.MAIL, tensor.nbytes, [tensor] if inline else ())]
        if not inline:
            works.append(link.start("send", tensor, Tag.MAIL))
        # The peer's reader takes the message whatever its rank is doing. Once it has left, this process may exit.
        self._finish([(to, work) for work in works], Tag.MAIL, self._watcher(f"send(to={to})"))
        link.forget(works[0])  # The peer may never send anything that would confirm it.

    def recv(self, tensor: Tensor, source: int) -> None:
        data = self._take(self._links.to[source].mail, source, time.monotonic(), self._watcher(f"recv({source=})"))
        unpack(data, [tensor])
        self._links.reuse(data)

    def has_mail(self, source: int) -> bool | None:
        link = self._links.to[source]
        if link.reader.is_alive():
            return not link.mail.empty()
        if link.mail.qsize() > 1:  # The last item marks the end.
            return True
        if link.finished is None:
            raise self._blame(link)
        return None

    def close(self, error: CommunicationError | None) -> None:
        cause: dict[str, Any] = {}
        if isinstance(error, PeerLostError):
            cause["lost"] = error.peer
        elif isinstance(error, CommunicationTimeoutError) and self._links.finished < self.sequence:
            cause["missing"] = error.missing
        self._links.close(cause, linger=2.0 if error is None else 0.2)
        self._helpers.clear()

    # Waiting

    def _take(self, queue: "SimpleQueue[T | None]", peer: int, started: float, watch: Watch) -> T:
        while True:
            try:
                item = queue.get(timeout=_TICK)
            except Empty:
                watch(started, [peer])
                continue
            if item is None:
                queue.put(None)
                if self.sequence in self._links.disputed and queue is self._links.to[peer].calls:
                    raise self.dispute()
                raise self._blame(self._links.to[peer])
            return item

    def _finish(self, works: list[tuple[int, Any]], tag: Tag, watch: Watch) -> None:
        """Waits for Gloo's sends and receives, each of which belongs to a peer."""
        pending, timeout = deque(works), patience(self.members)
        ended: SimpleQueue[None] = SimpleQueue()

        def wait() -> None:
            with suppress(RuntimeError):
                while pending and pending[0][1] is not None:
                    pending[0][1].wait(timeout)
                    pending.popleft()
            ended.put(None)

        helper = self._helpers.get(tag) or self._helpers.setdefault(tag, Worker(f"shardmesh {self.members.name} wire"))
        helper.run(wait)
        started, left = time.monotonic(), len(works)
        while True:
            with suppress(Empty):
                ended.get(timeout=_TICK)
                break
            if len(pending) < left:
                started, left = time.monotonic(), len(pending)
            if left:
                watch(started, [works[-left][0]])
        if pending:
            link = self._links.to[pending[0][0]]
            link.reader.join(_GRACE)  # It may yet find the peer's reason.
            raise self._blame(link)

    def watch(self, started: float, awaited: Collection[int]) -> None:
        """Raises if the current collective cannot end."""
        links = self._links
        if self.sequence in links.disputed:
            raise self.dispute()
        for link in links.departed:
            if link.finished is not None and link.finished < self.sequence:
                raise self._blame(link)
        # A rank that died without a word may have finished first, but only if everyone had arrived.
        self._check_alive(started, awaited, () if self._all_arrived else links.departed)
        if self.expired(started):
            raise self.timed_out(self._call.text, self._roll_call() or awaited or links.to)

    def _watcher(self, text: str) -> Watch:
        """The watch for a wait that depends on nobody but those whom it is for."""

        def watch(started: float, awaited: Collection[int]) -> None:
            self._check_alive(started, awaited)
            if self.expired(started):
                raise self.timed_out(text, awaited)

        return watch

    def _check_alive(self, started: float, awaited: Collection[int], others: Collection[Link] = ()) -> None:
        if self._links.closed:
            raise self.closed()
        links = [self._links.to[peer] for peer in awaited]
        for link in links:
            link.post(Kind.PING)  # Only a new send reveals a peer that died in the middle of a message.
        for link in (*links, *(other for other in others if other.finished is None)):
            if link.gone is not None and time.monotonic() - max(link.gone, started) > _GRACE:
                raise self._blame(link)

    # Failures

    def dispute(self) -> CommunicationError:
        """The error for digests that differ. Every rank hears of the dispute, and answers with its own call."""
        links, watch = self._links.to, self._watcher(self._call.text)
        for link in links.values():
            link.post(Kind.DISPUTE, self.sequence, text=self._call.text)
        started = time.monotonic()
        while silent := [peer for peer, link in links.items() if self.sequence not in link.disputes]:
            waited = time.monotonic() - started
            if waited > _TICK:
                watch(started, silent)
            time.sleep(min(waited / 4, _TICK))
        texts = {peer: link.disputes[self.sequence] for peer, link in links.items()}
        return self.mismatch([texts.get(rank, self._call.text) for rank in range(self.size)])

    def _roll_call(self) -> list[int]:
        """The ranks that have not reached the current collective, or do not answer."""
        links = [link for link in self._links.to.values() if link.finished is None]
        for link in links:
            link.answer = None
            link.post(Kind.PING)
        deadline = time.monotonic() + _GRACE
        while time.monotonic() < deadline and any(link.answer is None and link.finished is None for link in links):
            time.sleep(0.002)
        return [link.peer for link in links if link.finished is None and (link.answer or 0) < self.sequence]

    def _blame(self, link: Link) -> CommunicationError:
        """The error for a peer that has gone, which names the first cause."""
        if self._links.closed:
            return self.closed()
        if link.finished is None:
            return self.lost(next((other for other in self._links.departed if other.finished is None), link).peer)
        if self.rank in link.cause.get("missing", ()):
            return self.lost(link.peer, "gave up waiting and left")
        if link.cause.get("missing"):
            return self.timed_out(self._call.text, link.cause["missing"])
        if link.cause.get("lost") not in (None, self.rank):
            return self.lost(link.cause["lost"])
        return self.lost(link.peer, "left")

    def missed(self, peer: int) -> CommunicationError:
        """The error for a peer that was found, in some other way, to have gone."""
        self._links.to[peer].reader.join(_TICK)
        link = self._links.to[peer]
        return self.lost(peer) if link.gone is None else self._blame(link)
