"""Tagged messages, and messages from any source, on top of a group's one queue for each pair of ranks."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from shardmesh.comm import plans
from shardmesh.comm.calls import describe
from shardmesh.comm.group import Group
from shardmesh.comm.handle import Handle
from shardmesh.comm.packing import check_tensors, check_writable
from shardmesh.comm.runtime import Worker
from shardmesh.errors import RankMismatchError
from shardmesh.integrations.torch_backend.work import Promise

_SMALL = 2**16
"""Up to this many bytes, a message is read sooner by whoever waits for it than by another thread."""


class _Receipt(Promise):
    """A handle whose receive is put off until someone asks: `start(waiting)` then reads, or has a thread read."""

    start: Callable[[bool], None] | None = None

    def _start(self, waiting: bool) -> None:
        start, self.start = self.start, None
        if start is not None:
            start(waiting)

    def wait(self) -> int:
        self._start(True)
        return super().wait()

    def done(self) -> bool:
        self._start(False)
        return super().done()

    def try_wait(self, timeout: float) -> bool:
        self._start(False)
        return super().try_wait(timeout)

    def add_done_callback(self, callback: Callable[[Handle[int]], object]) -> None:
        self._start(False)
        super().add_done_callback(callback)


@dataclass(eq=False)
class _Request:
    """A posted receive. Its handle gives the rank that sent."""

    source: int | None
    tag: int
    target: Tensor
    stream: torch.cuda.Stream | None
    posted: float = field(default_factory=time.monotonic)
    handle: _Receipt = field(default_factory=_Receipt)

    def takes(self, source: int, tag: int) -> bool:
        return tag == self.tag and self.source in (None, source)


class Mailbox:
    """A thread for each source reads while some receive is for that source, and keeps what nobody has asked for."""

    def __init__(self, group: Group) -> None:
        self._mail, channel = group._mail, group._channel
        self._channel, self._rank, self._size = channel, channel.members.rank, channel.members.size
        self._matching = threading.RLock()
        self._reading = [threading.Lock() for _ in range(self._size)]
        self._requests: list[_Request] = []
        self._early: list[tuple[int, int, Tensor]] = []
        self._readers: dict[int | None, Worker] = defaultdict(partial(Worker, "shardmesh mailbox"))

    def send(self, x: Tensor, to: int, tag: int) -> None:
        check_tensors(x, "send takes")
        if plans.check_rank("dst", to, self._size) == self._rank:
            return self._deliver(to, tag, x.to("cpu", copy=True))
        self._mail.send(x.cpu(), to, "", tag)  # On the CPU it belongs to no stream until a receive has matched it.

    def recv(self, x: Tensor, source: int | None, tag: int) -> Handle[int]:
        check_writable(check_tensors(x, "recv takes"))
        if source is not None:
            plans.check_rank("src", source, self._size)
        self._channel.check_open()
        request = _Request(source, tag, x, torch.cuda.current_stream(x.device) if x.is_cuda else None)
        with self._matching:
            index = next((i for i, (sender, tag, _) in enumerate(self._early) if request.takes(sender, tag)), None)
            if index is None:
                self._requests.append(request)
                if x.nbytes <= _SMALL and source not in (None, self._rank):
                    request.handle.start = partial(self._start, request)
                else:
                    self._start(request, False)
                return request.handle
            sender, _, message = self._early.pop(index)
        request.handle.keep(lambda: self._fill(request, sender, message))
        return request.handle

    def _start(self, request: _Request, waiting: bool) -> None:
        source = request.source
        if source is None or source == self._rank:
            self._readers[source].run(partial(self._serve, self._poll, request))
        elif waiting and self._reading[source].acquire(False):
            try:
                self._serve(lambda _: self._fetch(source), request)
            finally:
                self._reading[source].release()
        else:
            self._readers[source].run(partial(self._serve, self._read, request))

    def _serve(self, read: Callable[[_Request], None], request: _Request) -> None:
        try:
            while request in self._requests:
                self._channel.close_on_error(read, request)
        except BaseException as error:  # Even after Ctrl-C, or a second wait would never end.
            with self._matching:
                if request not in self._requests:
                    return
                self._requests.remove(request)
            request.handle.fail(error)

    def _read(self, request: _Request) -> None:
        assert request.source is not None
        with self._reading[request.source]:
            if request in self._requests:
                self._fetch(request.source)

    def _poll(self, request: _Request) -> None:
        host, peers = self._channel.host, [peer for peer in range(self._size) if peer != self._rank]
        left = []
        for peer in peers if request.source is None else ():
            if self._reading[peer].acquire(False):  # Otherwise that source's own reader delivers.
                try:
                    if state := host.has_mail(peer):
                        return self._fetch(peer)
                    left += [peer] * (state is None)
                finally:
                    self._reading[peer].release()
        if peers and left == peers and request in self._requests:
            raise host.lost(peers[0], "left, as did all the rest,")
        if host.expired(request.posted):
            raise host.timed_out("recv()", [peer for peer in peers if peer not in left])
        time.sleep(min((time.monotonic() - request.posted) / 8, 0.02))

    def _fetch(self, source: int) -> None:
        header = self._mail.peek(source)
        if (request := self._match(source, header.tag)) is None:
            self._deliver(source, header.tag, self._mail.recv(source, ""))
        else:
            fits = request.stream is None and (header.like.dtype, header.shape) == (
                request.target.dtype,
                request.target.shape,
            )
            out = request.target if fits else None
            request.handle.keep(lambda: self._fill(request, source, self._mail.recv(source, "", out)))

    def _match(self, source: int, tag: int) -> _Request | None:
        """Takes out the oldest receive that is for such a message."""
        with self._matching:
            if request := next((request for request in self._requests if request.takes(source, tag)), None):
                self._requests.remove(request)
            return request

    def _deliver(self, source: int, tag: int, message: Tensor) -> None:
        with self._matching:
            if (request := self._match(source, tag)) is None:
                return self._early.append((source, tag, message))
        request.handle.keep(lambda: self._fill(request, source, message))

    def _fill(self, request: _Request, source: int, message: Tensor) -> int:
        if message is request.target:
            return source
        if (message.dtype, message.shape) != (request.target.dtype, request.target.shape):
            sent, wanted = (describe(x.dtype, x.shape) for x in (message, request.target))
            error = RankMismatchError(
                f'rank {source} of group "{self._channel.members.name}" sent {sent} with tag {request.tag}, but rank '
                f"{self._rank} receives it into {wanted}\nBoth must pass the same shape and dtype.",
                expected=sent,
                actual=wanted,
                rank=self._rank,
                backend=self._channel.host.members.backend,
            )
            self._channel.fail(error)
            raise error
        with torch.inference_mode(), torch.cuda.stream(request.stream) if request.stream else nullcontext():
            request.target.copy_(message)
        return source
