"""The machinery behind a group: its transports, its one order, its first error, and the reporting."""

import copy
import dataclasses
import os
import pickle
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from shardmesh.comm import observe, packing, registry
from shardmesh.comm.calls import Call
from shardmesh.comm.handle import Handle, Order
from shardmesh.comm.plans import Plan
from shardmesh.comm.streams import CommunicationStream
from shardmesh.comm.transports.base import Members, Transport
from shardmesh.comm.transports.staged import Staged
from shardmesh.errors import CommunicationError

T = TypeVar("T")
CPU = torch.device("cpu")

_CACHED_PLANS = 4096
_INLINE = 248
"""Pickles of up to this many bytes travel with their length, in one exchange."""


class Channel:
    """One member's end of a group."""

    def __init__(self, members: Members, requested: str | None) -> None:
        host = registry.connect(members, requested)
        assert host is not None
        self.host = host
        self.members, self.requested = members, requested
        self.order = Order(members.name)
        self.error: CommunicationError | None = None
        self.shortcuts: dict[Any, Any] = {}
        self.outlives_shutdown = False  # The groups of torch.distributed end with destroy_process_group.
        self._plans: dict[Any, Plan] = {}
        self._devices: dict[torch.device, Transport] = {}
        self._streams: dict[torch.device, CommunicationStream] = {}
        self._inboxes: dict[int, Order] = {}
        self._children = 0
        self.sending = threading.Lock()
        self._observers = observe.observers.get()
        observe.channels.get().add(self)
        if members.config.log:
            observe.start_logging()

    def issue(self, fn: Callable[[], T], device: torch.device = CPU, async_op: bool = False) -> Any:
        """Runs `fn` in the group's order: now, or later for a handle."""
        self.check_open()
        if self.host.patient_until == float("inf"):
            self.host.patient_until = time.monotonic()
        if device.type != "cuda":
            return self.order.submit(fn) if async_op else self.order.run(fn)
        if device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        if device not in self._streams:
            self._streams[device] = CommunicationStream(device)
        if self.order.queue or self.order.turn.locked():
            self.order.run(lambda: None)  # The launch must stay on this thread, whose current stream it follows.
        if async_op:
            return self.order.run(lambda: self._streams[device].launch(fn))
        self._streams[device].join()
        return self.order.run(fn)

    def inbox(self, source: int) -> Order:
        """Messages from one source arrive in order, but a waiting `recv` holds up no other call."""
        self.check_open()
        return self._inboxes.get(source) or self._inboxes.setdefault(source, Order(self.members.name))

    def plan(self, build: Callable[..., Plan], tensors: Sequence[Tensor], label: str, *arguments: Any) -> Plan:
        specs = tuple([(x.dtype, x.shape) for x in tensors])
        device = "cpu" if not tensors or tensors[0].is_cpu else tensors[0].device.type
        key = (build, specs, device, label, *arguments)
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) >= _CACHED_PLANS:
                self._plans.clear()
                self.shortcuts.clear()
            plan = self._plans[key] = build(self.members.rank, self.members.size, *key[1:])
        return plan

    def execute(self, plan: Plan, inputs: Sequence[Tensor], out: Sequence[Tensor] | None = None) -> list[Tensor]:
        """Carries out a plan, in the group's order."""
        with torch.no_grad():
            sources = [packing.pack(x, cut) for x, cut in zip(inputs, plan.splits)]
            outputs = list(out) if out else [x.new_empty(shape) for x, shape in zip(inputs, plan.shapes)]
            if not inputs or inputs[0].is_meta:
                self.perform(plan.call, self.host.barrier, plan.call)
                return outputs
            targets = packing.landing(plan, self.members.rank, sources, outputs, fresh=not out)
            transport = self.host if inputs[0].is_cpu else self.device_transport(inputs[0].device, plan.call)
            self.perform(plan.call, getattr(transport, plan.method), plan.call, sources, targets)
            for target, output, cut in zip(targets, outputs, plan.joins):
                if target is not output:
                    packing.unpack(target, output, cut)
        if out:
            torch.autograd.graph.increment_version(outputs)
        return outputs

    def device_transport(self, device: torch.device, call: Call) -> Transport:
        """The transport for a GPU. The call is checked on the CPU first, unless it is about to travel there."""
        if device.type != "cuda":
            raise ValueError(f"collectives take CPU, CUDA and ROCm tensors, not tensors on {device}")
        if not isinstance(self._devices.get(device), Staged):
            self.guard(self.host.barrier, call)
        if device not in self._devices:
            members = dataclasses.replace(self.child(), device=device)
            self._devices[device] = registry.connect(members, self.requested) or Staged(self.host)
        return self._devices[device]

    def perform(self, call: Call, fn: Callable[..., T], *arguments: Any) -> T:
        """Makes a call on a transport, and reports it."""
        start = time.perf_counter()
        result = self.guard(fn, *arguments)
        self.report(call.name, call.label, call.nbytes, start)
        return result

    def report(self, name: str, label: str, nbytes: int, start: float) -> None:
        if self._observers or self.members.config.log:
            done = observe.Record(self.members.name, name, label, nbytes, time.perf_counter() - start)
            if self.members.config.log:
                observe.log(self.members.rank, done)
            for observer in list(self._observers):
                observer(done)

    def guard(self, fn: Callable[..., T], *arguments: Any) -> T:
        """Makes a call on a transport. A failure leaves the ranks out of step, so it closes the group."""
        self.check_open()
        try:
            return fn(*arguments)
        except BaseException as error:
            self.fail(error)
            raise

    def share(self, call: Call, value: Any) -> list[Any]:
        """Every rank's `value`, under the header `call`, unreported."""
        data = pickle.dumps(value)
        slots = self._gather_bytes(call, len(data).to_bytes(8) + data[:_INLINE].ljust(_INLINE), None)
        lengths = [int.from_bytes(slot[:8]) for slot in slots]
        if max(lengths) <= _INLINE:
            return [pickle.loads(slot[8:]) for slot in slots]
        return [pickle.loads(item) for item in self._gather_bytes(call, data, lengths)]

    def _gather_bytes(self, header: Call, data: bytes, lengths: list[int] | None) -> list[memoryview]:
        lengths = lengths or [len(data)] * self.members.size
        call = Call(header.text, "(object)", counts=[lengths], nbytes=sum(lengths))
        call.text = header.text
        received = bytearray(call.nbytes)
        tensors = [[torch.frombuffer(buffer, dtype=torch.uint8)] for buffer in (bytearray(data), received)]
        self.guard(self.host.all_gather, call, *tensors)
        view, parts = memoryview(received), []
        for length in lengths:
            parts.append(view[:length])
            view = view[length:]
        return parts

    def child(self) -> Members:
        """These members, ready to make another transport. Every one calls this at the same point."""
        self._children += 1
        call = Call("new group")
        key = f"{self.members.key}/{self._children}"
        return dataclasses.replace(self.members, key=key, exchange=lambda value: self.share(call, value))

    def disagree(self, texts: list[str], remedy: str) -> NoReturn:
        """Raises a mismatch that every rank has found in the same data."""
        error = self.host.mismatch(texts, remedy)
        self.fail(error)
        raise error

    def check_open(self) -> None:
        if self.error is not None:
            raise copy.copy(self.error)  # A copy has no traceback, which would grow and keep tensors alive.

    def fail(self, cause: BaseException | None) -> None:
        """Closes the transports at once. Later calls raise the first cause."""
        if self.error is not None:
            return
        if cause is None or isinstance(cause, CommunicationError):
            error = copy.copy(cause)
        else:
            error = self.host.closed(f"a call was cut short by {cause!r}")
        self.error = error or self.host.closed()
        self.shortcuts.clear()
        for transport in (*self._devices.values(), self.host):
            transport.close(error)

    def drain(self) -> None:
        """Waits for the asynchronous calls, but not for a barrier that was only tried."""
        if self.error is None and self.host.patient_until != float("inf"):
            self.order.run(lambda: None)

    def close(self) -> None:
        self.fail(None)
        for order in (self.order, *self._inboxes.values()):
            order.stop()
        self._plans.clear()


def wrap(value: T, async_op: bool) -> T | Handle[T]:
    """The result of a call that had nothing to do."""
    return Handle.completed(value) if async_op else value


def _disown() -> None:
    """A forked child inherits the mappings and sockets, but is no rank: it may neither use them nor say goodbye."""
    for channel in observe.channels.get():
        channel.error = channel.host.closed("this process is a forked child of the rank, such as a DataLoader worker")
        channel.shortcuts.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
