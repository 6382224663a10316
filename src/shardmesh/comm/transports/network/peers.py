"""What a rank knows of a group's other members: its links to them, who has gone, and what each waits in.

Note [How news travels]
A rank that closes the group says farewell to every rank that it has a link with. A link that ends without one means a
death. Listeners pass both on to their neighbours in the group's tree, so all ranks hear, whatever they are doing. Only
the departure that most limits the group is passed on, or a job's end would take a message for every pair of ranks.
"""

import asyncio
import errno
import math
import os
import socket
import threading
import time
from collections.abc import Collection, Iterable, Sequence
from enum import StrEnum
from typing import NamedTuple

from shardmesh.comm.transports.base import Members
from shardmesh.comm.transports.network import sockets
from shardmesh.comm.transports.network.links import TICK, Link
from shardmesh.comm.transports.network.listener import Address, Listener, Message, encode, tell

_ANSWER_SECONDS = 0.5
_FAREWELL_SECONDS = 2.0
_AT_ONCE = 64
"""The most connections that a roll call keeps open."""

waits: dict[int, tuple[str, float]] = {}
"""For each thread that has waited between hosts: in which call, and when it was last seen there."""


class Lane(StrEnum):
    """Each has links of its own, so that a collective and a `recv` never read from one stream."""

    COLLECTIVE = "collective"
    MAIL = "mail"


_REST = {Lane.COLLECTIVE: 2 * TICK, Lane.MAIL: 0.005}
"""A sender of large mail waits for the listener. The ranks of a collective come to read by themselves."""


class Departure(NamedTuple):
    """The news that `rank` has gone.

    Attributes:
        finished: How many collectives it had finished, or None if it died.
        lost: The rank whose loss made it leave, if one did.
        missing: The ranks that it gave up waiting for, each with what it was waiting in, or else "".
    """

    rank: int
    finished: int | None
    lost: int | None = None
    missing: Sequence[tuple[int, str]] = ()


class Peers:
    """One member's links and news. Every member makes one at the same time.

    Attributes:
        entered, finished: How many collectives this rank has begun and completed, which it tells its peers.
        departures: By rank, earliest first, each with when it was heard. It is replaced, and never changed.
    """

    def __init__(self, members: Members, neighbours: Collection[int]) -> None:
        self.entered = self.finished = 0
        self.departures: dict[int, tuple[Departure, float]] = {}
        self.closed = False
        self._rank, self._neighbours, self._process = members.rank, neighbours, os.getpid()
        self._links: dict[tuple[int, Lane], Link] = {}
        self._serving: set[asyncio.Task[object]] = set()
        self._addresses: list[Address] = []
        self.ip = sockets.own_ip(members)
        try:
            self.listener, self._address = Listener.join(self.ip, self._handle)
        except OSError as error:  # Only this rank can tell, and the others would wait for it.
            self._check_listening(members, members.exchange(error.errno or errno.EIO))
            raise
        try:
            self._check_listening(members, offers := members.exchange(self._address))
        except BaseException:
            self.close()
            raise
        self._addresses = [Address(*offer) for offer in offers]

    @staticmethod
    def _check_listening(members: Members, offers: Sequence[object]) -> None:
        for rank, offer in enumerate(offers):
            if offer in sockets.OUT_OF_FILES:
                raise sockets.too_many_files(members, rank)
            if isinstance(offer, int):
                raise sockets.unreachable(members, f"rank {rank} cannot listen: {os.strerror(offer)}")

    def link(self, peer: int, lane: Lane) -> Link:
        """It costs nothing until either end connects it."""
        if (link := self._links.get((peer, lane))) is None:
            link = Link(self._addresses[peer], {"link": [self._rank, lane]}, _REST[lane])
            link = self._links.setdefault((peer, lane), link)
        return link

    def roll_call(self, ranks: Collection[int]) -> dict[int, tuple[int, str]]:
        """For each of `ranks` that answers: how many collectives it has entered, and what it waits in."""
        asking = self.listener.submit(self._tell_all(ranks, {"ask": True}, _ANSWER_SECONDS, has_reply=True))
        replies = asking.result(timeout=60 + len(ranks))  # Another thread may close the group, and stop the listener.
        return {rank: (reply["entered"], reply["waits"]) for rank, reply in zip(ranks, replies) if reply}

    def close(self, lost: int | None = None, missing: Sequence[tuple[int, str]] = ()) -> None:
        """Says farewell, with the cause as in `Departure`, and ends the links."""
        if self.closed or self._process != os.getpid():
            return
        self.closed = True
        self.listener.leave(self._address, self._say_farewell(Departure(self._rank, self.finished, lost, missing)))

    async def _say_farewell(self, departure: Departure) -> None:
        hearers: Iterable[int] = {peer for peer, _ in list(self._links)}
        if departure.missing and departure.missing not in [each.missing for each, _ in self.departures.values()]:
            hearers = range(len(self._addresses))  # A missing rank may be stopped, and would pass nothing on.
        hearers = [rank for rank in hearers if rank != self._rank and rank not in self.departures]
        has_failed = departure.lost is not None or departure.missing
        await self._tell_all(hearers, {"gone": departure}, _ANSWER_SECONDS if has_failed else _FAREWELL_SECONDS)
        for link in list(self._links.values()):
            link.close()
        for task in self._serving:
            task.cancel()

    async def _tell_all(
        self, ranks: Iterable[int], message: Message, seconds: float, has_reply: bool = False
    ) -> list[Message | None]:
        room = asyncio.Semaphore(_AT_ONCE)

        async def tell_one(rank: int) -> Message | None:
            async with room:
                return await tell(self._addresses[rank], message, seconds, has_reply=has_reply)

        return await asyncio.gather(*map(tell_one, ranks))

    async def _handle(self, greeting: Message, connection: socket.socket) -> None:
        """Serves one connection, on the listener's thread."""
        while not self._addresses and not self.closed:  # The peer has got all addresses before this rank has.
            await asyncio.sleep(0.001)
        if self.closed:
            return
        if "link" in greeting:
            await self._serve_link(greeting["link"][0], Lane(greeting["link"][1]), connection)
        elif "gone" in greeting:
            await self._hear(Departure(*greeting["gone"]))
        else:
            reply = encode({"entered": self.entered, "waits": _current_waits()})
            await asyncio.get_running_loop().sock_sendall(connection, reply)

    async def _serve_link(self, peer: int, lane: Lane, connection: socket.socket) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._serving.add(task)
        task.add_done_callback(self._serving.discard)
        await self.link(peer, lane).serve(connection)
        await asyncio.sleep(2 * TICK)  # A farewell is sent first, but on a connection of its own.
        await self._hear(Departure(peer, finished=None))

    async def _hear(self, departure: Departure) -> None:
        """See Note [How news travels]."""
        known = {rank: each.finished for rank, (each, _) in self.departures.items()}
        if departure.rank == self._rank or known.get(departure.rank) is not None:
            return
        if departure.finished is None:
            if departure.rank in known:
                return
            matters = True
        else:
            matters = departure.finished < min((n for n in known.values() if n is not None), default=math.inf)
        self.departures = {**self.departures, departure.rank: (departure, time.monotonic())}
        if matters:
            hearers = [rank for rank in self._neighbours if rank not in self.departures]
            await self._tell_all(hearers, {"gone": departure}, _FAREWELL_SECONDS)


def note_wait(text: str) -> None:
    """Notes that this thread is still waiting in the call `text`."""
    waits[threading.get_ident()] = text, time.monotonic()


def _current_waits() -> str:
    from shardmesh.comm.transports.shm import deadlocks

    recent = time.monotonic() - 2 * _ANSWER_SECONDS  # A thread's own roll call interrupts its notes.
    texts = {thread: wait.text for thread, wait in deadlocks.waits.copy().items()}
    texts |= {thread: text for thread, (text, seen) in waits.copy().items() if seen > recent}
    return ", and ".join(texts.values())
