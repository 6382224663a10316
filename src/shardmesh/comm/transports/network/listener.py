"""The one port and the one thread through which other ranks reach this process, whatever its groups and their sizes.

Every connection begins with a greeting: a JSON object that names a group's token. What follows is up to that group.
"""

import asyncio
import json
import os
import secrets
import selectors
import socket
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from shardmesh.comm.runtime import parked
from shardmesh.comm.transports.network import sockets

T = TypeVar("T")
Message = dict[str, Any]
Handler = Callable[[Message, socket.socket], Awaitable[None]]
"""Takes a greeting and its connection, which is closed when it returns."""

Selector: type[selectors.BaseSelector] = getattr(selectors, "PollSelector", selectors.SelectSelector)
"""Unlike epoll, poll takes no descriptor, and has no state that a forked child would share."""

_LENGTH_BYTES = 4
_LONGEST_MESSAGE = 16 << 20


class Address(NamedTuple):
    """Where one member of one group is reached. The token tells it from whoever has the port after a restart."""

    ip: str
    port: int
    token: str


class Listener:
    """Runs from when the first group joins it until the last one leaves.

    Attributes:
        out_of_files: Whether a connection is waiting that the limit on open files keeps it from accepting.
    """

    def __init__(self, ip: str) -> None:
        self.out_of_files = False
        self._ip, self._server = ip, sockets.new_socket(ip)
        self._handlers: dict[str, Handler] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        try:
            self._server.bind((ip, 0))
            self._server.listen(socket.SOMAXCONN)
            self._loop = asyncio.SelectorEventLoop(Selector())
        except OSError:
            self._server.close()
            raise
        self._stopping = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="shardmesh listener", daemon=True)
        self._thread.start()

    @staticmethod
    def join(ip: str, handler: Handler) -> tuple["Listener", Address]:
        """This process's listener on `ip`, and a new address at which `handler` takes the connections."""
        with _lock:
            listener = _listeners.get(ip) or _listeners.setdefault(ip, Listener(ip))
            address = Address(ip, listener._server.getsockname()[1], secrets.token_hex(8))
            listener._handlers[address.token] = handler
        return listener, address

    def leave(self, address: Address, last: Coroutine[Any, Any, None]) -> None:
        """Runs `last`, then gives up `address`. It waits for that, unless the garbage collector has called it here."""

        async def finish() -> None:
            await last
            with _lock:
                del self._handlers[address.token]
                if not self._handlers:
                    del _listeners[self._ip]
                    self._loop.call_soon(self._stopping.set)

        finished = self.submit(finish())
        if threading.current_thread() is not self._thread:
            with suppress(TimeoutError):
                finished.result(timeout=5)
            if _listeners.get(self._ip) is not self:
                self._thread.join(timeout=1)

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Starts `work` on the listener's thread."""
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _run(self) -> None:
        parked[threading.get_ident()] = lambda: True
        try:
            with self._server, asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                self._tasks.add(self._loop.create_task(self._accept()))
                runner.run(self._stopping.wait())
        finally:
            del parked[threading.get_ident()]

    async def _accept(self) -> None:
        while True:
            await readable(self._server)
            try:
                connection = sockets.adopt(self._server.accept()[0])
            except OSError as error:
                self.out_of_files = error.errno in sockets.OUT_OF_FILES
                await asyncio.sleep(0.01)
            else:
                self.out_of_files = False
                self._start_serving(connection)

    def _start_serving(self, connection: socket.socket) -> None:
        task = asyncio.create_task(self._serve(connection))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        # Even if the task is cancelled before it starts: a connection left open would tell the peer that we are here.
        task.add_done_callback(lambda _: connection.close())

    async def _serve(self, connection: socket.socket) -> None:
        with suppress(OSError, ValueError):
            greeting = await _receive(connection)
            if handler := self._handlers.get(str(greeting.get("token"))):
                await handler(greeting, connection)


_lock = threading.RLock()
_listeners: dict[str, Listener] = {}


def encode(message: Message) -> bytes:
    text = json.dumps(message).encode()
    return len(text).to_bytes(_LENGTH_BYTES) + text


async def _receive(connection: socket.socket) -> Message:
    """The next message. Raises ValueError for anything else, such as a port scanner's probe."""

    async def read(length: int) -> bytes:
        data = b""
        while len(data) < length:
            if not (chunk := await asyncio.get_running_loop().sock_recv(connection, length - len(data))):
                raise ConnectionResetError
            data += chunk
        return data

    length = int.from_bytes(await read(_LENGTH_BYTES))
    if length > _LONGEST_MESSAGE or not isinstance(message := json.loads(await read(length)), dict):
        raise ValueError("not a message")
    return message


async def tell(address: Address, message: Message, seconds: float, *, has_reply: bool = False) -> Message | None:
    """Sends one message on a connection of its own. Returns the reply, if one is expected and comes in time."""
    loop = asyncio.get_running_loop()
    with suppress(OSError, ValueError), sockets.new_socket(address.ip) as connection:
        async with asyncio.timeout(seconds):
            await loop.sock_connect(connection, (address.ip, address.port))
            await loop.sock_sendall(connection, encode({"token": address.token, **message}))
            if has_reply:
                return await _receive(connection)
    return None


async def readable(sock: socket.socket) -> None:
    loop, ready, descriptor = asyncio.get_running_loop(), asyncio.Event(), sock.fileno()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)


def _forget() -> None:
    """A forked child has none of the listeners' threads. If it makes a job of its own, it needs new ones."""
    global _lock
    _lock = threading.RLock()
    _inherited.extend(_listeners.values())
    _listeners.clear()


_inherited: list[Listener] = []
"""Kept, since asyncio complains of the tasks of a loop that is collected."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
