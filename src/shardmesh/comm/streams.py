"""Asynchronous calls on GPU tensors, which a stream carries instead of a thread."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from shardmesh.comm.handle import Handle, Order, check_timeout

T = TypeVar("T")


class StreamHandle(Handle[T]):
    """Work that is queued on a communication stream. `wait` orders the current stream after it, and never blocks."""

    _inputs: object = None

    def __init__(self, value: T, fn: Callable[[], T], stream: torch.cuda.Stream, origin: torch.cuda.Stream) -> None:
        super().__init__()
        self._value, self._device, self._origin = value, stream.device, origin
        self._end = stream.record_event()
        # The inputs, which `fn` holds, belong to `origin`: freed early, they would be reused while still being read.
        self._inputs = fn
        self._finish()

    def __del__(self) -> None:
        """The inputs of a call that nobody waited for are freed now, so their stream must not run ahead of it."""
        if self._inputs is not None and torch.cuda.is_initialized():  # It is not in a forked child.
            self._origin.wait_event(self._end)

    def done(self) -> bool:
        return self._end.query()

    def wait(self) -> T:
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(self._end)
        _record(self._value, stream)
        if stream == self._origin:
            self._inputs = None
        return self._value

    def try_wait(self, timeout: float) -> bool:
        check_timeout(timeout)
        deadline = time.monotonic() + timeout
        while not self.done():
            if time.monotonic() >= deadline:
                return False
            time.sleep(1e-4)
        self.wait()
        return True


def _record(value: Any, stream: torch.cuda.Stream) -> None:
    """Tells the allocator that results, which the communication stream allocated, are now used on `stream`."""
    if isinstance(value, torch.Tensor):
        if value.is_cuda:
            value.record_stream(stream)
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _record(item, stream)


def on_current_stream(fn: Callable[[], T]) -> Callable[[], T]:
    """Wraps a function that learns only from a peer that its result is on a GPU, and that another thread may run.

    The current device and stream belong to a thread, so the caller's are carried along. The result is complete before
    it is returned, since nothing tells on which stream it will be awaited.
    """
    if not torch.cuda.is_initialized():
        return fn
    stream, caller = torch.cuda.current_stream(), threading.get_ident()

    def run() -> T:
        with torch.cuda.stream(stream):
            result = fn()
        if getattr(result, "is_cuda", False) and threading.get_ident() != caller:
            stream.synchronize()
        return result

    return run


class Arrival(NamedTuple):
    """A tensor that was received on a stream of its own, and for a GPU tensor the event that follows its last write."""

    tensor: torch.Tensor
    end: torch.cuda.Event | None

    @classmethod
    def on(cls, stream: torch.cuda.Stream, receive: Callable[[], torch.Tensor]) -> "Arrival":
        with torch.cuda.stream(stream):
            x = receive()
            return cls(x, torch.cuda.current_stream(x.device).record_event() if x.is_cuda else None)

    def take(self) -> torch.Tensor:
        """The tensor, ready for the current stream."""
        if self.end is not None:
            stream = torch.cuda.current_stream(self.tensor.device)
            stream.wait_event(self.end)
            self.tensor.record_stream(stream)
        return self.tensor


class ArrivalHandle(Handle[torch.Tensor]):
    """A receive that is done once it is queued on `stream`. `wait` then orders the current stream after it.

    On the caller's stream it would come at an unknown place, perhaps before a collective that the sender made first.
    """

    def __init__(self, inbox: Order, stream: torch.cuda.Stream, receive: Callable[[], torch.Tensor]) -> None:
        super().__init__()
        issued = torch.cuda.current_stream(stream.device).record_event()

        def run() -> Arrival:
            stream.wait_event(issued)  # The caller's earlier work may still use the tensor that is to be filled.
            return Arrival.on(stream, receive)

        self._queued = inbox.submit(run)
        self._queued.add_done_callback(lambda _: self._finish())

    def wait(self) -> torch.Tensor:
        if not self._finished:
            self._park()
        return self._queued.wait().take()


class CommunicationStream:
    """One group's stream on one device."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._running: deque[StreamHandle[Any]] = deque()

    def launch(self, fn: Callable[[], T]) -> Handle[T]:
        origin = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(origin)
        try:
            with torch.cuda.stream(self._stream):
                handle = StreamHandle(fn(), fn, self._stream, origin)
        except BaseException:
            origin.wait_stream(self._stream)  # No handle will keep the buffers of what `fn` had queued.
            raise
        self._running = deque(old for old in self._running if old._inputs is not None and not old.done())
        self._running.append(handle)
        return handle

    def synchronize(self) -> None:
        self._stream.synchronize()

    def join(self) -> None:
        """Orders the current stream after everything launched so far."""
        stream = torch.cuda.current_stream(self._stream.device)
        if stream != self._stream:
            stream.wait_stream(self._stream)
            self._running = deque(handle for handle in self._running if handle._origin != stream)
