"""Waiting for ranks on other hosts, and whom to blame when a wait cannot end."""

import ctypes
import struct
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from torch import Tensor

from shardmesh.comm.calls import Call
from shardmesh.comm.transports.base import Members, Transport
from shardmesh.comm.transports.network import sockets
from shardmesh.comm.transports.network.links import TICK, Link, LinkEnded, Watch
from shardmesh.comm.transports.network.peers import Departure, Lane, Peers, note_wait
from shardmesh.comm.transports.network.tree import Node
from shardmesh.errors import CommunicationError, CommunicationTimeoutError, PeerLostError

Combine = Callable[[Sequence[bytearray]], bytearray]
"""Makes one value of those of neighbouring runs of hosts, and may overwrite the first."""

_GRACE = 0.4
"""Seconds for which messages may still be on their way after their sender, or a rank that they let finish, died."""
_ROLL_CALL_SECONDS = 0.0005
"""About what a roll call takes for each rank."""
_HEADER = struct.Struct("<qq")  # The digest, and the length of the value that follows.
_DIFFERENT = -1
"""In place of a digest: they are not all equal."""
_ANY_MEMORY = ctypes.c_char * 2**48


class Wire(Transport):
    """The part of a network transport that compares headers, carries messages and explains failures.

    `hosts` lists the ranks of each host. The first of each is its *leader*, and the leaders form the tree.
    """

    def __init__(self, members: Members, hosts: Sequence[Sequence[int]]) -> None:
        super().__init__(members)
        self._hosts, self._home = hosts, next(host for host in hosts if self.rank in host)
        leaders = [host[0] for host in hosts]
        self._node = Node.of(self.rank, leaders) if self.rank in leaders else None
        # A host's other ranks hang below its leader. Their links carry no headers, and only show that they live.
        self._neighbours = Node.of(self.rank, self._home).neighbours + (self._node.neighbours if self._node else [])
        self._peers = Peers(members, self._neighbours)
        self._links: dict[int, Link] = {}
        self._mail: dict[int, Link] = {}
        self._call = Call("init")
        self._missing: Sequence[tuple[int, str]] = ()
        self.needs_everyone = True
        """Whether the current wait is for a header, and so cannot end if any rank at all has died."""
        self.stage = 0
        """For subclasses to count within a collective."""
        weakref.finalize(self, self._peers.close)

    @contextmanager
    def collective(self, call: Call) -> Iterator[None]:
        """Brackets the exchanges that make up one collective."""
        peers = self._peers
        peers.entered = self.sequence = self.sequence + 1
        self._call, self.needs_everyone, self.stage = call, True, 0
        if not self._links:
            self._links = {peer: self._connect(peer, Lane.COLLECTIVE, self.watch) for peer in self._neighbours}
        if peers.departures or peers.closed:
            self.watch(time.monotonic())
        yield
        peers.finished = self.sequence

    def combine_hosts(self, digest: int, value: bytearray | None, combine: Combine) -> bytearray | None:
        """The combination of all leaders' values, in host order. None if digests differ, or any leader passes None.

        Digests are compared on the way up the tree, and the result comes back down.
        """
        node = self._node
        assert node is not None
        parts = [value, *(self._read(child, digest) for child in node.children)]
        value = _combined(parts, combine)
        if node.parent is not None:
            self._write([node.parent], digest, value)
            theirs = self._read(node.parent, digest)
            if node.half is None:
                value = theirs
            else:
                value = _combined([theirs, value] if node.half else [value, theirs], combine)
        self._write(node.children[::-1], digest, value)  # The deepest subtree first.
        return value

    def _write(self, peers: Sequence[int], digest: int, value: bytearray | None) -> None:
        message = _HEADER.pack(_DIFFERENT, 0) if value is None else _HEADER.pack(digest, len(value)) + value
        for peer in peers:
            with suppress(LinkEnded):  # The peer's death is reported by the next wait that needs it.
                self._links[peer].write(memoryview(message), self.watch)

    def _read(self, peer: int, digest: int) -> bytearray | None:
        link, header = self._links[peer], bytearray(_HEADER.size)
        try:
            link.read(memoryview(header), self.watch)
            theirs, length = _HEADER.unpack(header)
            value = bytearray(length)
            if length:
                link.read(memoryview(value), self.watch)
        except LinkEnded:
            raise self.missed(peer) from None
        return value if theirs == digest else None

    def send(self, tensor: Tensor, to: int) -> None:
        link = self._mail.get(to) or self._open_mail(to)
        if to in self._peers.departures or self._peers.closed:
            raise self.missed(to)
        try:
            link.write(_memory(tensor), partial(self._watch_mail, "send(to={})", to))
        except LinkEnded:
            raise self.missed(to) from None

    def recv(self, tensor: Tensor, source: int) -> None:
        link = self._mail.get(source) or self._open_mail(source)
        try:
            link.read(_memory(tensor), partial(self._watch_mail, "recv(source={})", source))
        except LinkEnded:
            raise self.missed(source) from None

    def has_mail(self, source: int) -> bool | None:
        link = self._mail.get(source) or self._open_mail(source)
        with suppress(LinkEnded):
            if link.has_bytes():
                return True
            if not _is_absent(link):
                return False
        error = self.missed(source)
        departure, _ = self._peers.departures.get(source, (None, 0))
        if departure is not None and departure.finished is None:
            raise error
        return None

    def _open_mail(self, peer: int) -> Link:
        """Even a rank that only receives connects, to find out if its peer is there."""
        watch = partial(self._watch_mail, "connecting to rank {}", peer)
        return self._mail.setdefault(peer, self._connect(peer, Lane.MAIL, watch))

    def _connect(self, peer: int, lane: Lane, watch: Watch) -> Link:
        link = self._peers.link(peer, lane)
        self._check_open()
        try:
            link.connect(watch)
        except OSError as error:
            if error.errno in sockets.OUT_OF_FILES:
                raise sockets.too_many_files(self.members, self.rank) from None
            raise sockets.unreachable(self.members, f"rank {self.rank} cannot reach rank {peer}: {error}") from None
        return link

    def close(self, error: CommunicationError | None) -> None:
        lost = error.peer if isinstance(error, PeerLostError) else None
        if error is None and (died := [each for each, _ in self._peers.departures.values() if each.finished is None]):
            lost = died[0].rank  # Those who miss this rank should not take it for the cause.
        is_collective = isinstance(error, CommunicationTimeoutError) and self._peers.finished < self.sequence
        self._peers.close(lost, self._missing if is_collective else ())

    # Waiting

    def watch(self, started: float, awaited: Collection[int] = ()) -> None:
        """Raises if the current collective cannot end. `awaited` are the ranks whose large tensors are under way."""
        self._check_open()
        note_wait(f'{self._call.text}  on group "{self.members.name}"')
        self._check_departures(started, awaited)
        for peer, link in self._links.items():
            if _is_absent(link):
                raise self._blame(peer)
        # Low ranks go first, and tell the others: if all held a roll call, that would take a message for every pair.
        if self.expired(started + self.rank.bit_length() * self.size * _ROLL_CALL_SECONDS):
            others = [rank for rank in range(self.size) if rank != self.rank]
            answers = self._peers.roll_call(others)
            if len(answers) < len(others):
                time.sleep(_GRACE)  # A rank may have timed out first and left, with its farewell still on the way.
            self._check_departures(started, awaited)
            late = [rank for rank in others if rank not in answers or answers[rank][0] < self.sequence]
            self._missing = [(rank, answers.get(rank, (0, ""))[1]) for rank in late or awaited or others]
            raise self._timeout(self._call.text, self._missing)

    def _check_departures(self, started: float, awaited: Collection[int]) -> None:
        for rank, (departure, heard) in self._peers.departures.items():
            if departure.finished is not None:
                is_needed = departure.finished < self.sequence
            else:  # It may have done its part first, and then the wait is about to end.
                is_needed = (self.needs_everyone or rank in awaited) and _is_past_grace(max(heard, started))
            if is_needed:
                raise self._blame(rank)

    def _watch_mail(self, words: str, peer: int, started: float) -> None:
        """A message depends on nobody but its peer."""
        self._check_open()
        note_wait(f'{words.format(peer)}  on group "{self.members.name}"')
        if _is_absent(self._peers.link(peer, Lane.MAIL)):
            raise self._blame(peer)
        if self.expired(started):
            _, waits = self._peers.roll_call([peer]).get(peer, (0, ""))
            raise self._timeout(words.format(peer), [(peer, waits)])

    def _check_open(self) -> None:
        if self._peers.closed:
            raise self.closed()
        if self._peers.listener.out_of_files:
            raise sockets.too_many_files(self.members, self.rank)

    # Failures

    def missed(self, peer: int) -> CommunicationError:
        """The error for a peer whose connection has ended. Its farewell may still be on the way."""
        started, peers = time.monotonic(), self._peers
        while not (peers.closed or peer in peers.departures or self._first_failure() or _is_past_grace(started)):
            time.sleep(TICK / 50)
        return self._blame(peer)

    def _blame(self, peer: int) -> CommunicationError:
        """The error for a peer that has gone, which names the first cause."""
        if self._peers.closed:
            return self.closed()
        departure, _ = self._peers.departures.get(peer, (None, 0))
        if departure is None or departure.finished is None:
            departure = self._first_failure()
        if departure is None:
            return self.lost(peer, "died, left or refused the connection")
        if departure.finished is None:
            return self.lost(departure.rank)
        if self.rank in dict(departure.missing):
            return self.lost(departure.rank, "gave up waiting and left")
        if departure.missing:
            self._missing = departure.missing
            return self._timeout(self._call.text, departure.missing)
        if departure.lost is not None and departure.lost != self.rank:
            return self.lost(departure.lost)
        return self.lost(departure.rank, "left")

    def _first_failure(self) -> Departure | None:
        """The earliest departure that could have made others leave."""
        for each, _ in self._peers.departures.values():
            if each.finished is None or each.finished < self.sequence or each.lost is not None:
                return each
        return None

    def _timeout(self, text: str, missing: Sequence[tuple[int, str]]) -> CommunicationTimeoutError:
        waits: Mapping[int, str] = {self.members.ranks[rank]: words for rank, words in missing if words}
        return self.timed_out(text, [rank for rank, _ in missing], waits)


def _combined(parts: Sequence[bytearray | None], combine: Combine) -> bytearray | None:
    values = [part for part in parts if part is not None]
    if len(values) < len(parts):
        return None
    return combine(values) if len(values) > 1 else values[0]


def _memory(x: Tensor) -> memoryview:
    return memoryview(_ANY_MEMORY.from_address(x.data_ptr())).cast("B")[: x.nbytes]


def _is_past_grace(moment: float) -> bool:
    return time.monotonic() - moment > _GRACE


def _is_absent(link: Link) -> bool:
    return (moment := link.absent_since()) is not None and _is_past_grace(moment)
