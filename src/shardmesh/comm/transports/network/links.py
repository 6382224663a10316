"""Messages between two ranks, and news of whether the other is still there.

A wait in Gloo cannot be polled or interrupted, ends every connection when it times out, and is never woken by a peer
that dies in the middle of a message. So only helper threads wait in Gloo, and callers wait for them.
"""

import ctypes
import json
import os
import struct
import threading
import time
from collections import deque
from contextlib import suppress
from datetime import timedelta
from enum import IntEnum
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from shardmesh.comm.packing import copy_bytes
from shardmesh.comm.pages import fresh
from shardmesh.comm.transports.base import Members, Tensors
from shardmesh.comm.transports.network.connect import Connections

Body = bytes | Tensor
"""Bytes that have arrived."""

_INLINE = 4 << 20
"""The bytes that may travel with headers, shared among a group's links. Copying them costs less than a round trip."""
_COPIED = 64 << 10
"""A body of up to this many bytes is copied out of the inbox. A longer one keeps its buffer, which is then reused."""
_KEPT = 32 << 20
"""The longest buffer that is kept for reuse."""
_HEADER = struct.Struct("<qqqq")  # Kind, messages received so far, a number, the length of the body.
_FOREVER = timedelta(days=36500)


def empty(nbytes: int) -> Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu")


def pack(tensors: Tensors, address: int) -> None:
    for x in tensors:
        copy_bytes(address, x.data_ptr(), x.nbytes)
        address += x.nbytes


def unpack(body: Body, tensors: Tensors) -> None:
    address = body.data_ptr() if isinstance(body, Tensor) else ctypes.cast(body, ctypes.c_void_p).value or 0  # type: ignore[arg-type]
    for x in tensors:
        copy_bytes(x.data_ptr(), address, x.nbytes)
        address += x.nbytes


class Tag(IntEnum):
    HEADER = 0
    COLLECTIVE = 1
    MAIL = 2
    NEVER = 3


class Kind(IntEnum):
    """What a message is, and so what its number means."""

    CALL = 0  # The call's digest.
    MAIL = 1  # The size of the data, which follows by itself if it is not the body.
    PING = 2
    PONG = 3  # How many collectives the sender has entered.
    DISPUTE = 4  # The collective at which digests differed. The body is the sender's call in words.
    FAREWELL = 5  # How many collectives the sender has finished. The body says why it leaves.


class Link:
    """This rank's end of a connection. Its reader sorts what arrives, and puts None in the queues when it ends.

    Attributes:
        answer: The number in the peer's latest PONG.
        disputes: The peer's call in words, by collective.
        finished: The number in the peer's FAREWELL, or None if it has sent none.
        gone: When the peer was first known to have left or died.
    """

    def __init__(self, links: "Links", gloo: Any, peer: int) -> None:
        self.peer = peer
        self.calls: SimpleQueue[tuple[int, Body] | None] = SimpleQueue()
        self.mail: SimpleQueue[Body | None] = SimpleQueue()
        self.answer: int | None = None
        self.disputes: dict[int, str] = {}
        self.finished: int | None = None
        self.cause: dict[str, Any] = {}
        self.gone: float | None = None
        self._links, self._gloo = links, gloo
        self._posting = threading.RLock()
        self._sent = self._received = 0
        # Gloo stalls the connection if a pending send is freed. Each entry is a send's work and its message.
        self._unconfirmed: deque[tuple[Any, Tensor]] = deque()
        self._said_farewell = False
        self._inbox = links.buffer(_HEADER.size + links.inline)
        self._listening = self.start("recv", self._inbox, Tag.HEADER)
        self.reader = threading.Thread(target=self._read, name=f"shardmesh link {peer}", daemon=True)

    def start(self, verb: str, tensor: Tensor, tag: Tag) -> Any:
        """Starts a send or recv. Returns Gloo's work, or None if the connection has ended."""
        gloo = self._gloo
        with suppress(RuntimeError):
            if gloo is not None:
                return getattr(gloo, verb)([tensor], self.peer, tag)
        self._note_gone()
        return None

    def post(self, kind: Kind, number: int = 0, tensors: Tensors = (), text: str = "") -> Any:
        """Sends a message without waiting. Its body is a copy of `tensors`, or else `text`."""
        words = text.encode()
        length = sum([x.nbytes for x in tensors]) + len(words)
        message = empty(_HEADER.size + length) if length <= _COPIED else self._links.buffer(_HEADER.size + length)
        pack(tensors, message.data_ptr() + _HEADER.size)
        with self._posting:
            if self._said_farewell:
                return None
            self._said_farewell = kind is Kind.FAREWELL
            start = _HEADER.pack(kind, self._received, number, length) + words
            copy_bytes(message.data_ptr(), start, len(start))
            work = self.start("send", message, Tag.HEADER)
            if work is not None:
                self._sent += 1
                self._unconfirmed.append((work, message))
            return work

    def forget(self, work: Any) -> None:
        """Frees the messages up to that of `work`, which has left."""
        with self._posting:
            while any(other is work for other, _ in self._unconfirmed):
                self._links.reuse(self._unconfirmed.popleft()[1])

    def release(self) -> None:
        self._gloo = self._listening = None
        self._unconfirmed.clear()

    def _note_gone(self) -> None:
        if self.gone is None:
            self.gone = time.monotonic()
            self._links.departed.append(self)

    def _read(self) -> None:
        try:
            with suppress(RuntimeError):
                while (work := self._listening) is not None and self.finished is None:
                    work.wait(_FOREVER)
                    address = self._inbox.data_ptr()
                    kind, confirmed, number, length = _HEADER.unpack(ctypes.string_at(address, _HEADER.size))
                    body: Body
                    if kind in (Kind.CALL, Kind.MAIL) and length > _COPIED:
                        body, self._inbox = self._inbox[_HEADER.size :][:length], self._links.buffer(len(self._inbox))
                    else:
                        body = ctypes.string_at(address + _HEADER.size, length)
                    # Listening again before the message is acted on lets the peer's next one leave at once.
                    self._listening = self.start("recv", self._inbox, Tag.HEADER)
                    with self._posting:
                        self._received += 1
                        while len(self._unconfirmed) > self._sent - confirmed:
                            self._links.reuse(self._unconfirmed.popleft()[1])
                    self._act(kind, number, body)
        finally:
            self._note_gone()
            self.calls.put(None)
            self.mail.put(None)

    def _act(self, kind: int, number: int, body: Any) -> None:
        if kind == Kind.CALL:
            self.calls.put((number, body))
        elif kind == Kind.MAIL and number == len(body):
            self.mail.put(body)
        elif kind == Kind.MAIL:
            data = self._links.buffer(number)
            if (work := self.start("recv", data, Tag.MAIL)) is not None:
                work.wait(_FOREVER)
                self.mail.put(data)
        elif kind == Kind.PING:
            self.post(Kind.PONG, self._links.entered)
        elif kind == Kind.PONG:
            self.answer = number
        elif kind == Kind.DISPUTE:
            self.disputes[number] = body.decode()
            self._links.disputed.add(number)
        else:
            self.cause, self.finished = json.loads(body), number
            self.post(Kind.FAREWELL, self._links.finished, text="{}")  # Tells the peer that all it sent has arrived.


class Links:
    """A link to each other member.

    Attributes:
        inline: The most bytes that travel with one header.
        entered, finished: How many collectives this rank has begun and completed, which it tells its peers.
        departed: The links whose peers have gone, earliest first.
        disputed: The collectives at which some peer found that digests differ.
    """

    def __init__(self, members: Members) -> None:
        self.inline = max(_INLINE // max(members.size, 4), 1 << 16)
        self.entered = self.finished = 0
        self.departed: list[Link] = []
        self.disputed: set[int] = set()
        self.closed = False
        self._process = os.getpid()
        self._spare: deque[torch.UntypedStorage] = deque(maxlen=members.size + 2)
        self._large: deque[torch.UntypedStorage] = deque(maxlen=1)
        self._connections = Connections(members)
        peers = [peer for peer in range(members.size) if peer != members.rank]
        self.to = {peer: Link(self, self._connections.gloo, peer) for peer in peers}
        for link in self.to.values():
            link.reader.start()

    def buffer(self, nbytes: int) -> Tensor:
        """Memory for a message, which has served before if possible: fresh pages cost more than sending them does."""
        usual = _HEADER.size + self.inline
        with suppress(IndexError):
            memory = (self._spare if nbytes <= usual else self._large).pop()
            if memory.nbytes() >= nbytes:
                return empty(0).set_(memory)[:nbytes]
        return fresh(empty(0), [max(nbytes, usual)])[:nbytes]

    def reuse(self, body: Body) -> None:
        """Takes back the buffer that `body` lies in, if it lies in one."""
        usual = _HEADER.size + self.inline
        if isinstance(body, Tensor) and usual <= (memory := body.untyped_storage()).nbytes() <= _KEPT:
            (self._spare if memory.nbytes() == usual else self._large).append(memory)

    def close(self, cause: dict[str, Any], linger: float) -> None:
        """Says farewell, and gives it `linger` seconds to arrive: Gloo resets its sockets, dropping unsent bytes."""
        if self.closed or self._process != os.getpid():
            return
        self.closed = True
        for link in self.to.values():
            link.post(Kind.FAREWELL, self.finished, text=json.dumps(cause))
        if self._join(linger):
            for link in self.to.values():  # A wait that times out ends every connection, which wakes the readers.
                if (work := link.start("recv", empty(1), Tag.NEVER)) is not None:
                    with suppress(RuntimeError):
                        work.wait(timedelta(milliseconds=1))
            self._join(0.1)
        for link in self.to.values():
            link.release()
        self._spare.clear()
        self._large.clear()
        del self._connections

    def _join(self, seconds: float) -> bool:
        """Waits for the readers to end, and tells whether any is left."""
        deadline = time.monotonic() + seconds
        readers = [link.reader for link in self.to.values() if link.reader is not threading.current_thread()]
        for reader in readers:
            reader.join(max(0, deadline - time.monotonic()))
        return any(reader.is_alive() for reader in readers)
