"""Point-to-point messages: an envelope that describes the tensor, then its bytes unless they fit into the envelope.

Envelopes travel on the CPU. A GPU tensor's bytes take an NCCL link where there is one, and else pass through the host.

An NCCL send occupies its GPU until the receive runs, and whatever synchronises that GPU waits as long. So a rank with
such links has a thread that takes in the messages for which it has not yet asked.
"""

import functools
import json
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from shardmesh._torch.versions import bump_versions
from shardmesh.comm.calls import describe
from shardmesh.comm.channel import Channel
from shardmesh.comm.handle import Handle
from shardmesh.comm.packing import copy_bytes, is_dense, pack
from shardmesh.comm.pages import fresh
from shardmesh.comm.streams import Arrival, ArrivalHandle, on_current_stream
from shardmesh.comm.transports.staged import Staged
from shardmesh.errors import CommunicationError

_ENVELOPE_BYTES = 512
_LINKED = "nccl"
"""In a header, the device of a GPU tensor that takes a link."""
_READ_AHEAD_SECONDS = 0.02


class _Header(NamedTuple):
    text: bytes
    """A line of JSON, which starts the envelope."""
    like: Tensor
    """An empty tensor of the message's dtype."""
    shape: torch.Size
    device: str
    tag: int
    nbytes: int
    enclosed: bool


@functools.lru_cache(1024)
def _parse(text: bytes) -> _Header:
    dtype, shape, device, tag = json.loads(text)
    like, shape = torch.empty(0, dtype=getattr(torch, dtype), device="cpu"), torch.Size(shape)
    nbytes = 0 if device == "meta" else shape.numel() * like.itemsize
    return _Header(text, like, shape, device, tag, nbytes, device == "cpu" and len(text) + nbytes <= _ENVELOPE_BYTES)


@functools.lru_cache(1024)
def _header(dtype: torch.dtype, shape: torch.Size, device: str, tag: int) -> _Header:
    text = json.dumps([str(dtype).removeprefix("torch."), shape, device, tag]).encode() + b"\n"
    if len(text) > _ENVELOPE_BYTES:
        raise ValueError(f"cannot send a tensor of {len(shape)} dimensions: flatten it first")
    return _parse(text)


class _Envelope:
    """Memory that one message after another uses."""

    def __init__(self) -> None:
        self.bytes = bytearray(_ENVELOPE_BYTES)
        with torch.inference_mode(False):
            self.tensor = torch.frombuffer(self.bytes, dtype=torch.uint8)
        self.address = self.tensor.data_ptr()


class _Source:
    """What has come from one rank.

    Attributes:
        early: The messages that were taken in before they were asked for, oldest first.
        unread: The header that is in the envelope, if its message is still to be read.
        reading: Held by the thread that uses the others.
        stream: For receives that the caller's stream must not wait for yet.
    """

    def __init__(self) -> None:
        self.envelope = _Envelope()
        self.early: deque[tuple[_Header, Arrival]] = deque()
        self.unread: _Header | None = None
        self.reading = threading.Lock()
        self.stream: torch.cuda.Stream | None = None

    def stream_on(self, device: torch.device) -> torch.cuda.Stream:
        if self.stream is None or self.stream.device != device:
            self.stream = torch.cuda.Stream(device)
        return self.stream


class Mail:
    """One member's messages. Any thread may send, and one at a time may receive from each source."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._host, self._links = channel, channel.host, channel.device_links
        self._outgoing, self._sending = _Envelope(), threading.Lock()
        self._sources: dict[int, _Source] = defaultdict(_Source)
        self._linked: list[int] = []

    def send(self, x: Tensor, to: int, label: str, tag: int = 0) -> None:
        channel, envelope, start = self._channel, self._outgoing, time.perf_counter()
        device = "cpu" if x.is_cpu else x.device.type
        payload = x if is_dense(x) else pack(x.detach())
        with self._sending:
            is_linked = device == "cuda" and x.numel() > 0 and self._links.reaches(to, x.device)
            header = _header(x.dtype, x.shape, _LINKED if is_linked else device, tag)
            envelope.bytes[: len(header.text)] = header.text
            if header.enclosed:
                copy_bytes(envelope.address + len(header.text), payload.data_ptr(), header.nbytes)
            channel.close_on_error(self._host.send, envelope.tensor, to)
            if is_linked:
                channel.close_on_error(self._links.send, x.detach().clone() if payload is x else payload, to)
            elif header.nbytes and not header.enclosed:
                channel.close_on_error((self._host if x.is_cpu else Staged(self._host)).send, payload.detach(), to)
        channel.report("send", label, header.nbytes, start)

    def peek(self, source: int) -> _Header:
        """Waits for the next message from `source` that has not been taken in, and leaves it unread."""
        incoming = self._sources[source]
        if incoming.unread is None:
            envelope = incoming.envelope
            self._channel.close_on_error(self._host.recv, envelope.tensor, source)
            incoming.unread = _parse(bytes(envelope.bytes[: envelope.bytes.index(b"\n") + 1]))
        return incoming.unread

    def receive(self, source: int, label: str, out: Tensor | None, async_op: bool) -> Tensor | Handle[Tensor]:
        """`recv` in the order of that source's receives, which is not the group's."""
        inbox = self._channel.inbox(source)
        receive = self._channel.prepared(functools.partial(self.recv, source, label, out), "recv", label)
        if not torch.cuda.is_initialized():
            return inbox.submit(receive) if async_op else inbox.run(receive)
        if not async_op:
            inbox.run(lambda: None)  # With the earlier receives done, this one stays on this thread and its stream.
            return inbox.run(on_current_stream(receive))
        stream = self._sources[source].stream_on(out.device if out is not None and out.is_cuda else _current_gpu())
        if out is not None and out.is_cuda:
            out.record_stream(stream)
        return ArrivalHandle(inbox, stream, receive)

    def recv(self, source: int, label: str, out: Tensor | None = None) -> Tensor:
        channel, incoming, start = self._channel, self._sources[source], time.perf_counter()
        with incoming.reading:
            header = incoming.early[0][0] if incoming.early else self.peek(source)
            if out is not None and (out.shape != header.shape or out.dtype is not header.like.dtype):
                raise ValueError(
                    f"out is {describe(out.dtype, out.shape)}, but rank {source} sent "
                    f"{describe(header.like.dtype, header.shape)}. The message is kept for the next recv."
                )
            x = (
                incoming.early.popleft()[1].take()
                if incoming.early
                else channel.close_on_error(self._read, source, out)
            )
        if out is not None:
            if x is not out:
                with torch.inference_mode():
                    out.copy_(x)
            bump_versions((x := out,))
        elif x.is_cuda:
            x = x.to(_current_gpu())
        channel.report("recv", label, header.nbytes, start)
        return x

    def _read(self, source: int, out: Tensor | None = None) -> Tensor:
        """Reads the next message, straight into `out` if that is possible."""
        header, incoming = self.peek(source), self._sources[source]
        device = self._links.device_for(source) if header.device == _LINKED else header.device
        if header.device == "cpu":
            x = out if out is not None and out.is_cpu and is_dense(out) else fresh(header.like, header.shape)
        elif out is not None and out.device == device and is_dense(out):
            x = out
        else:
            x = torch.empty(header.shape, dtype=header.like.dtype, device=device)
        incoming.unread = None
        if header.enclosed:
            copy_bytes(x.data_ptr(), incoming.envelope.address + len(header.text), header.nbytes)
        elif header.device == _LINKED:
            self._links.recv(x.data, source)
        elif header.nbytes:
            (self._host if x.is_cpu else Staged(self._host)).recv(x.data, source)
            if x.is_cuda and self._links.answer(source, x.device):
                self._expect_link(source)
        return x

    def _expect_link(self, source: int) -> None:
        self._linked.append(source)
        if self._linked[0] == source:
            take_in = weakref.WeakMethod(self._take_in)
            threading.Thread(target=_repeat, args=(take_in,), name="shardmesh messages", daemon=True).start()

    def _take_in(self) -> bool:
        """Takes in what waits from each source that has a link. Tells whether the group is still open."""
        for source in self._linked:
            incoming = self._sources[source]
            if not incoming.reading.acquire(blocking=False):
                continue
            try:
                with suppress(CommunicationError):  # The next recv meets the same error.
                    while self._channel.error is None and (incoming.unread or self._host.has_mail(source)):
                        stream = incoming.stream_on(self._links.device_for(source))
                        read = functools.partial(self._channel.close_on_error, self._read, source)
                        incoming.early.append((self.peek(source), Arrival.on(stream, read)))
            finally:
                incoming.reading.release()
        return self._channel.error is None


def _current_gpu() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def _repeat(reference: "weakref.WeakMethod[Callable[[], bool]]") -> None:
    """Calls a method now and then, until it returns False or its object is gone."""
    while (method := reference()) is not None and method():
        del method
        time.sleep(_READ_AHEAD_SECONDS)
