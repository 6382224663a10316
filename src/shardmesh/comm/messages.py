"""Point-to-point messages: an envelope that describes the tensor, then its bytes unless they fit into the envelope.

GPU tensors pass through host memory. A send on the GPU's own transport would hold up its stream until the receiver
came, and so could deadlock against a collective, unseen by any check.
"""

import functools
import json
import threading
import time
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from shardmesh._torch.versions import bump_versions
from shardmesh.comm.calls import describe
from shardmesh.comm.channel import Channel
from shardmesh.comm.packing import copy_bytes, is_dense, pack
from shardmesh.comm.pages import fresh
from shardmesh.comm.transports.staged import Staged

_ENVELOPE_BYTES = 512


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
    """Memory that one message after another uses. `unread` is the header of one that is still in it."""

    def __init__(self) -> None:
        self.bytes = bytearray(_ENVELOPE_BYTES)
        with torch.inference_mode(False):
            self.tensor = torch.frombuffer(self.bytes, dtype=torch.uint8)
        self.address = self.tensor.data_ptr()
        self.unread: _Header | None = None


class Mail:
    """One member's messages. Any thread may send, and one at a time may receive from each source."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._host, self._sending = channel, channel.host, threading.Lock()
        self._outgoing = _Envelope()
        self._incoming: dict[int, _Envelope] = defaultdict(_Envelope)

    def send(self, x: Tensor, to: int, label: str, tag: int = 0) -> None:
        channel, envelope, start = self._channel, self._outgoing, time.perf_counter()
        header = _header(x.dtype, x.shape, "cpu" if x.is_cpu else x.device.type, tag)
        payload, length = x if is_dense(x) else pack(x.detach()), len(header.text)
        with self._sending:
            envelope.bytes[:length] = header.text
            if header.enclosed:
                copy_bytes(envelope.address + length, payload.data_ptr(), header.nbytes)
            channel.guard(self._host.send, envelope.tensor, to)
            if header.nbytes and not header.enclosed:
                channel.guard((self._host if x.is_cpu else Staged(self._host)).send, payload.detach(), to)
        channel.report("send", label, header.nbytes, start)

    def peek(self, source: int) -> _Header:
        """Waits for the next message from `source`, and leaves it unread."""
        envelope = self._incoming[source]
        if envelope.unread is None:
            self._channel.guard(self._host.recv, envelope.tensor, source)
            envelope.unread = _parse(bytes(envelope.bytes[: envelope.bytes.index(b"\n") + 1]))
        return envelope.unread

    def recv(self, source: int, label: str, out: Tensor | None = None) -> Tensor:
        channel, start = self._channel, time.perf_counter()
        header = self.peek(source)
        if out is not None and (out.shape != header.shape or out.dtype is not header.like.dtype):
            raise ValueError(
                f"out is {describe(out.dtype, out.shape)}, but rank {source} sent "
                f"{describe(header.like.dtype, header.shape)}. The message is kept for the next recv."
            )
        direct = out is not None and out.is_cpu and header.device == "cpu" and is_dense(out)
        x = channel.guard(self._read, source, header, out if direct else None)
        if out is not None:
            if not direct:
                with torch.inference_mode():
                    out.copy_(x)
            bump_versions((x := out,))
        channel.report("recv", label, header.nbytes, start)
        return x

    def _read(self, source: int, header: _Header, x: Tensor | None) -> Tensor:
        if x is None:
            x = fresh(header.like if header.device == "cpu" else header.like.to(header.device), header.shape)
        envelope = self._incoming[source]
        envelope.unread = None
        if header.enclosed:
            copy_bytes(x.data_ptr(), envelope.address + len(header.text), header.nbytes)
        elif header.nbytes:
            (self._host if x.is_cpu else Staged(self._host)).recv(x.data, source)
        return x
