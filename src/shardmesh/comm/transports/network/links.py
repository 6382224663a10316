"""A stream of bytes each way between two ranks, for headers, small tensors and point-to-point messages.

Note [One connection each way]
A rank writes only to a connection that it opened, and reads only from one that it accepted. So either may begin, with
no handshake. And what a rank has written arrives even if it exits at once: closing a socket loses unsent bytes only if
there are unread ones.

Note [Who reads]
The thread that waits for bytes reads them itself, straight into their place, since a hand-over between threads costs
more than a small message does. When nobody waits, the listener takes what arrives, so that no sender is held up.
"""

import asyncio
import os
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from shardmesh.comm.transports.network import sockets
from shardmesh.comm.transports.network.listener import Address, Message, Selector, encode, readable

Watch = Callable[[float], None]
"""Runs at every tick of a wait. It takes when the wait began, and raises if the wait should end."""

TICK = 0.05
_CHUNK = 256 << 10


class LinkEnded(Exception):
    """The rank at the other end has closed the link, or died."""


class Link:
    """This rank's end of a link. One thread at a time may write, and one may read.

    Args:
        greeting: What tells the peer which link a new connection belongs to.
        rest: For how many seconds the listener leaves the link alone after a thread has read from it.
    """

    def __init__(self, address: Address, greeting: Message, rest: float) -> None:
        self._address, self._greeting, self._rest = address, greeting, rest
        self._outgoing: socket.socket | None = None
        self._incoming: socket.socket | None = None
        self._connecting, self._reading = threading.Lock(), threading.Lock()
        self._accepted = threading.Event()
        self._arrivals = Selector()
        self._unread: deque[memoryview] = deque()
        self._was_read = self._ended = False
        self._refused_at: float | None = None

    def connect(self, watch: Watch) -> None:
        """Opens the outgoing connection, unless that has been tried. Raises OSError if the fault is not the peer's."""
        with self._connecting:
            if self._outgoing is not None:
                return
            self._outgoing = connection = sockets.new_socket(self._address.ip)
            try:
                with suppress(BlockingIOError):
                    connection.connect((self._address.ip, self._address.port))
                self._wait_until_writable(connection, watch)
                if code := connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                    raise OSError(code, os.strerror(code))
                connection.sendall(encode({"token": self._address.token, **self._greeting}))
            except ConnectionError:
                self._refused_at = time.monotonic()

    def write(self, data: memoryview, watch: Watch) -> None:
        """Returns once the system has taken all of `data`. The link must have been connected."""
        assert self._outgoing is not None
        while data:
            try:
                data = data[self._outgoing.send(data) :]
            except BlockingIOError:
                self._wait_until_writable(self._outgoing, watch)
            except OSError:
                raise LinkEnded from None

    def read(self, target: memoryview, watch: Watch) -> None:
        """Fills `target` with the next bytes."""
        with self._reading:
            while target:
                self._was_read = True
                if self._unread:
                    chunk = self._unread.popleft()
                    count = min(len(chunk), len(target))
                    target[:count] = chunk[:count]
                    if count < len(chunk):
                        self._unread.appendleft(chunk[count:])
                elif not (count := self._receive(target)):
                    self._wait_until_readable(watch)
                target = target[count:]

    def has_bytes(self) -> bool:
        """Whether `read` would get any at once. Raises LinkEnded if it never will."""
        with self._reading:
            return bool(self._unread) or self._take_chunk()

    def absent_since(self) -> float | None:
        """Since when the peer, which has never connected, has been known to refuse or drop this rank's connection."""
        if self._incoming is not None:
            return None
        if self._refused_at is None and self._outgoing is not None and not self._connecting.locked():
            try:
                self._outgoing.recv(1)  # The peer never writes here, so only the end makes this return.
            except BlockingIOError:
                return None
            except OSError:
                pass
            self._refused_at = time.monotonic()
        return self._refused_at

    async def serve(self, connection: socket.socket) -> None:
        """Takes the incoming connection, on the listener's thread, until it ends. See Note [Who reads]."""
        self._arrivals.register(connection, selectors.EVENT_READ)
        self._incoming = connection
        self._accepted.set()
        while not self._ended:
            await readable(connection)
            if not self._was_read and self._take_if_free():
                continue
            self._was_read = True
            while self._was_read:
                self._was_read = False
                await asyncio.sleep(self._rest)

    def close(self) -> None:
        self._ended = True
        self._unread.clear()
        if self._outgoing is not None:
            self._outgoing.close()

    def _take_if_free(self) -> bool:
        """Keeps what has arrived for a later `read`. False if another thread is reading, or the link has ended."""
        if not self._reading.acquire(False):
            return False
        try:
            self._take_chunk()
        except LinkEnded:
            return False
        finally:
            self._reading.release()
        return True

    def _take_chunk(self) -> bool:
        if count := self._receive(buffer := memoryview(bytearray(_CHUNK))):
            self._unread.append(buffer if count == _CHUNK else memoryview(bytes(buffer[:count])))
        return count > 0

    def _receive(self, target: memoryview) -> int:
        """Reads what has arrived, which may be nothing."""
        if self._incoming is None:
            return 0
        try:
            if not self._ended and (count := self._incoming.recv_into(target)):
                return count
        except BlockingIOError:
            return 0
        except OSError:
            pass
        self._ended = True
        raise LinkEnded

    def _wait_until_readable(self, watch: Watch) -> None:
        started = time.monotonic()
        while self._incoming is None and not self._accepted.wait(TICK):
            watch(started)
        while not self._arrivals.select(TICK):
            watch(started)

    def _wait_until_writable(self, connection: socket.socket, watch: Watch) -> None:
        """The peer may be writing too, and would not read before it is done. So this reads meanwhile."""
        started, selector = time.monotonic(), Selector()
        try:
            selector.register(connection, selectors.EVENT_WRITE)
            if self._incoming is not None and not self._ended:
                selector.register(self._incoming, selectors.EVENT_READ)
        except ValueError:  # Another thread has just closed one.
            return watch(started)
        while True:
            ready = [key.fileobj for key, _ in selector.select(TICK)]
            if connection in ready:
                return None
            if not ready:
                watch(started)
            elif not self._take_if_free():
                selector.unregister(ready[0])
