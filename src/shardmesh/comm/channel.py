"""The machinery behind a group: its transports, its one order, its first error, and the reporting."""

import copy
import dataclasses
import itertools
import json
import operator
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from shardmesh._torch.autograd import in_transform, outside_transforms
from shardmesh._torch.versions import bump_versions
from shardmesh.comm import packing, registry, reports
from shardmesh.comm.calls import Call, ReduceOp
from shardmesh.comm.handle import Handle, Order
from shardmesh.comm.pages import fresh
from shardmesh.comm.plans import CollectivePlan
from shardmesh.comm.runtime import Event, RankLocal, current
from shardmesh.comm.streams import CommunicationStream
from shardmesh.comm.transports.base import Members, Transport
from shardmesh.comm.transports.network.device_links import DeviceLinks
from shardmesh.comm.transports.shm import shortcuts_for
from shardmesh.comm.transports.staged import Staged
from shardmesh.errors import CommunicationError

T = TypeVar("T")
CPU = torch.device("cpu")

_CACHED_PLANS = 4096
_PLAIN = {str, int, tuple, type(None), ReduceOp}
"""The types of arguments whose hash stands for their value."""
_INLINE = 248
"""Shared values of up to this many bytes travel with their length, in one exchange."""

channels: "RankLocal[weakref.WeakSet[Channel]]" = RankLocal(weakref.WeakSet)
"""This rank's ends of all its groups."""


class Channel:
    """One member's end of a group. Its shortcuts leave the calls that they do not know to `collective(self, ...)`."""

    def __init__(self, members: Members, requested: str | None, collective: Callable[..., Any]) -> None:
        members = dataclasses.replace(members, users=weakref.WeakSet([threading.current_thread()]))
        host = registry.connect(members, requested)
        assert host is not None
        self.host, self.pid = host, os.getpid()
        self.members, self.requested = members, requested
        self.order = Order(members.name)
        self.error: CommunicationError | None = None
        self.outlives_shutdown = False  # The groups of torch.distributed end with destroy_process_group.
        self._writer: weakref.ref[Handle[Any]] | None = None
        """The last asynchronous call that may write to a caller's tensor."""
        self._written: set[int] | None = None
        """The storages to which it and unfinished calls before it write, or None if they may write to any."""
        self._tried: Event | None = None
        """While the last call is a barrier that was only tried: set once the calls before it are done."""
        self._plans: dict[Any, Any] = {}
        self._devices: dict[torch.device, Transport] = {}
        self.device_links = DeviceLinks(members, uses_nccl=requested in (None, "nccl"))
        self._streams: dict[torch.device, CommunicationStream] = {}
        self._inboxes: dict[int, Order] = {}
        self._children = 0
        self._failing = threading.RLock()
        self._observers = reports.observers.get()
        self.forward_numbers = itertools.count(1)
        """Numbers the differentiable calls, alike on every member."""
        self.shortcuts = shortcuts_for(host, self.order, partial(collective, self), self.close_on_error)
        channels.get().add(self)
        if members.config.log:
            reports.start_logging()

    def collective(
        self, build: Callable[..., CollectivePlan], x: Any, out: Any, label: str, async_op: bool, *arguments: Any
    ) -> Any:
        """Any collective whose plan follows from this rank's arguments. `x` and `out` are tensors, or lists of them."""
        inputs, outputs = packing.check_tensors(x), None
        if not _PLAIN.issuperset(map(type, arguments)):  # A root in a tensor, say, which may change between calls.
            arguments = tuple(map(by_value, arguments))
            repeatable = False
        else:
            repeatable = not async_op and type(label) is str
        plan = self.plan(build, inputs, label, *arguments)
        if out is not None:
            if out is x and plan.method in ("broadcast", "all_reduce"):
                packing.check_writable(outputs := inputs)
            else:
                outputs = packing.check_outputs(out, plan, inputs)

        def run() -> Any:
            if not isinstance(x, Tensor):
                results = self.execute(plan, inputs, outputs)
                return results if plan.has_result else None
            signature = (build, x, out, label, async_op, *arguments) if repeatable and plan.has_result else None
            (result,) = self.execute(plan, inputs, outputs, signature)
            return result if plan.has_result else None

        device = CPU if not inputs or inputs[0].is_cpu else inputs[0].device
        return self.issue(run, plan.call.name, label, device, async_op, outputs)

    def note_writer(self, handle: Handle[Any], outputs: Sequence[Tensor] | None = None) -> None:
        """Notes an asynchronous call that writes `outputs`, or else anything."""
        written = self._written if self._is_writing() else set()
        if outputs is not None and written is not None and len(written) < _CACHED_PLANS:
            written.update(x.untyped_storage().data_ptr() for x in outputs)
        else:
            written = None
        self._written, self._writer = written, weakref.ref(handle)

    def may_write(self, x: Tensor) -> bool:
        """Whether an unfinished asynchronous call may write to `x`."""
        return self._is_writing() and (self._written is None or x.untyped_storage().data_ptr() in self._written)

    def _is_writing(self) -> bool:
        writer = self._writer() if self._writer else None
        return writer is not None and not writer._finished

    def meet(self, call: Call, async_op: bool = False) -> Any:
        """A barrier under the header `call`."""
        return self.issue(lambda: self.perform(call, self.host.barrier, call), call.name, call.label, CPU, async_op)

    def check(self, call: Call, async_op: bool = False) -> None:
        """Compares a header in the group's order, unreported. If that fails in the background, the next call raises."""
        self.insist()
        self.members.users.add(threading.current_thread())
        compare = partial(self.close_on_error, self.host.barrier, call)
        (self.order.submit if async_op else self.order.run)(compare)

    def try_meeting(self, call: Call) -> Handle[None]:
        """Starts a barrier that does not time out, until another call is issued and so has to wait for it."""
        tried = current.runtime.event()

        def run() -> None:
            tried.set()
            self.host.patient_until = float("inf")
            if self._tried is not tried:
                self.host.patient_until = 0.0
            self.perform(call, self.host.barrier, call)
            self.host.patient_until = 0.0
            if self._tried is tried:
                self._tried = None

        self.insist()
        self._tried = tried
        return self.order.submit(self.prepared(run, call.name, call.label))

    def insist(self) -> None:
        """Starts the clock of a barrier that was only tried."""
        self.check_open()
        self._tried = None
        self.host.patient_until = min(self.host.patient_until, time.monotonic())

    def prepared(self, fn: Callable[[], T], name: str, label: str) -> Callable[[], T]:
        """`fn`, made ready to run as an operation."""
        self.members.users.add(threading.current_thread())
        fn = partial(_untransformed, fn) if in_transform() else fn
        return reports.follow(fn, name, label) if self._observers else fn

    def issue(
        self,
        fn: Callable[[], T],
        name: str,
        label: str,
        device: torch.device,
        async_op: bool,
        writes: Sequence[Tensor] | None = None,
    ) -> Any:
        """Runs `fn` in the group's order: now, or later for a handle. It `writes` to these of the caller's tensors."""
        if self._tried is not None or self.error is not None:
            self.insist()
        fn = self.prepared(fn, name, label)
        if device is not CPU and device.type == "cuda":
            return self._issue_on_gpu(fn, device, async_op)
        if not async_op:
            return self.order.run(fn)
        handle = self.order.submit(fn)
        if writes:
            self.note_writer(handle, writes)
        return handle

    def _issue_on_gpu(self, fn: Callable[[], T], device: torch.device, async_op: bool) -> Any:
        if device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        if device not in self._streams:
            self._streams[device] = CommunicationStream(device)
        stream, origin = self._streams[device], torch.cuda.current_stream(device)

        def run() -> Any:
            with torch.cuda.stream(origin):  # The progress thread, which has streams of its own, may be running this.
                if async_op:
                    return stream.launch(fn)
                stream.join()
                return fn()

        if self.order.queue or self.order.turn.locked():
            self.order.run(lambda: None)  # So that `fn` stays on this thread, under its autocast and other modes.
        return self.order.run(run)

    def inbox(self, source: int) -> Order:
        """Messages from one source arrive in order, but a waiting `recv` holds up no other call."""
        self.check_open()
        return self._inboxes.get(source) or self._inboxes.setdefault(source, Order(self.members.name))

    def plan(
        self, build: Callable[..., CollectivePlan], tensors: Sequence[Tensor], label: str, *arguments: Any
    ) -> CollectivePlan:
        specs = tuple([(x.dtype, x.shape) for x in tensors])
        device = "cpu" if not tensors or tensors[0].is_cpu else tensors[0].device.type
        key = (build, specs, device, label, *arguments)
        return self._plans.get(key) or self._remember(key, build(self.members.rank, self.members.size, *key[1:]))

    def header(self, name: str, detail: str = "", label: str = "", root: int | None = None) -> Call:
        """The header of a call that has no plan."""
        key = (name, detail, label, root)
        return self._plans.get(key) or self._remember(key, Call(name, detail, label=label, root=root))

    def _remember(self, key: Any, value: T) -> T:
        if len(self._plans) >= _CACHED_PLANS:
            self._plans.clear()
        self._plans[key] = value
        return value

    def execute(
        self, plan: CollectivePlan, inputs: Sequence[Tensor], out: list[Tensor] | None = None, signature: Any = None
    ) -> list[Tensor]:
        """Carries out a plan, in the group's order. A shortcut may be learned for `signature`."""
        host, outputs = self.host, out or list(map(fresh, inputs, plan.shapes))
        if not inputs or inputs[0].is_meta:
            self.perform(plan.call, host.barrier, plan.call)
        elif host.takes_views and inputs[0].is_cpu and packing.needs_no_copy(plan, host.rank, inputs, out):
            self.perform(plan.call, host.carry_out, plan, inputs, outputs)
            if signature and self.shortcuts and not self.members.config.log and not self._observers:
                self.shortcuts.learn(signature, plan, inputs[0], outputs[0])
                if self._observers or self.error:  # Another thread came in between.
                    self.forget_shortcuts()
        else:
            self._execute_packed(plan, inputs, outputs, new=not out)
        if out:
            bump_versions(out)
        return outputs

    def forget_shortcuts(self) -> None:
        if self.shortcuts:
            self.shortcuts.forget()

    def execute_into(self, plan: CollectivePlan, x: Tensor, out: list[Tensor] | None) -> Tensor:
        """Carries out a plan that the ranks had to work out together, so that `out` can be checked only now."""
        try:
            outputs = out and packing.check_outputs(out, plan, [x])
        except ValueError:
            self.execute(plan, [x])  # The other ranks are under way, and would wait for this one.
            raise
        return self.execute(plan, [x], outputs)[0]

    def _execute_packed(
        self, plan: CollectivePlan, inputs: Sequence[Tensor], outputs: Sequence[Tensor], new: bool
    ) -> None:
        with torch.set_grad_enabled(False):
            sources = [packing.pack(x, cut) for x, cut in zip(inputs, plan.splits)]
            targets = packing.landing(plan, self.members.rank, sources, outputs, new)
            transport = self.host if inputs[0].is_cpu else self.device_transport(inputs[0].device, plan.call)
            self.perform(plan.call, getattr(transport, plan.method), plan.call, sources, targets)
            for target, output, cut in zip(targets, outputs, plan.joins):
                if target is not output:
                    packing.unpack(target, output, cut)

    def device_transport(self, device: torch.device, call: Call) -> Transport:
        """The transport for a GPU. The call is checked on the CPU first, unless it is about to travel there."""
        if device.type != "cuda":
            raise ValueError(f"collectives take CPU, CUDA and ROCm tensors, not tensors on {device}")
        if device not in self._devices:
            # A header of its own, or a rank that has used its device before would take this barrier for the call.
            self.close_on_error(self.host.barrier, Call(call.text, "(the first call on its device)"))
            members = dataclasses.replace(self.child(), device=device)
            self._devices[device] = self.close_on_error(registry.connect, members, self.requested) or Staged(self.host)
        elif not call.settled and not isinstance(self._devices[device], Staged):
            self.close_on_error(self.host.barrier, call)
        return self._devices[device]

    def perform(self, call: Call, fn: Callable[..., T], *arguments: Any) -> T:
        """Makes a call on a transport, and reports it."""
        start = time.perf_counter()
        result = self.close_on_error(fn, *arguments)
        self.report(call.name, call.label, call.nbytes, start)
        return result

    def report(self, name: str, label: str, nbytes: int, start: float) -> None:
        if self._observers or self.members.config.log:
            seconds = time.perf_counter() - start
            done = reports.Record(self.members.name, name, label, nbytes, seconds, start, self.members.ranks)
            if self.members.config.log:
                reports.log(self.members.rank, done)
            reports.publish(done, self._observers)

    def close_on_error(self, fn: Callable[..., T], *arguments: Any) -> T:
        """Makes a call on a transport. A failure leaves the ranks out of step, so it closes the group."""
        self.check_open()
        try:
            return fn(*arguments)
        except BaseException as error:
            self.fail(error)
            raise

    def share(self, call: Call, value: Any) -> list[Any]:
        """Every rank's `value`, as JSON gives it back, under the header `call`, unreported."""
        return [json.loads(item) for item in self.share_bytes(call, json.dumps(value).encode())]

    def share_bytes(self, call: Call, data: bytes) -> list[bytes]:
        slots = self._gather_bytes(call, len(data).to_bytes(8) + data[:_INLINE].ljust(_INLINE), None)
        lengths = [int.from_bytes(slot[:8]) for slot in slots]
        if max(lengths) <= _INLINE:
            return [bytes(slot[8 : 8 + length]) for slot, length in zip(slots, lengths)]
        return list(map(bytes, self._gather_bytes(call, data, lengths)))

    def _gather_bytes(self, header: Call, data: bytes, lengths: list[int] | None) -> list[memoryview]:
        lengths = lengths or [len(data)] * self.members.size
        key = (header.digest, *lengths)
        if (call := self._plans.get(key)) is None:
            call = self._remember(key, Call(header.text, "(object)", counts=[lengths], nbytes=sum(lengths)))
            call.text = header.text
        received = bytearray(call.nbytes)
        tensors = [[packing.as_tensor(buffer)] for buffer in (bytearray(data), received)]
        self.close_on_error(self.host.all_gather, call, *tensors)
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
        with self._failing:  # Every waiting thread meets a peer's death at the same moment.
            if self.error is not None:
                return
            self.error = error or self.host.closed()
        self.forget_shortcuts()
        self.device_links.close(error)
        for transport in (*self._devices.values(), self.host):
            transport.close(error)

    def abort(self, cause: BaseException) -> None:
        """Fails for a cause from outside. Peers are not handed another group's error, whose ranks are that group's."""
        if self.error is None:
            self.fail(self.host.closed(f"a call was cut short by {cause!r}"))
            if isinstance(cause, CommunicationError):
                self.error = copy.copy(cause)

    def drain(self) -> None:
        """Waits for the asynchronous calls and the GPU's work, but not for a barrier that was only tried."""
        if self.error is not None:
            return
        if (tried := self._tried) is not None:
            tried.wait()
        else:
            self.order.run(lambda: None)
        for stream in self._streams.values() if self.error is None else ():
            stream.synchronize()  # Not the whole device: that would wait for a message that nobody receives.

    def close(self) -> None:
        self.fail(None)
        for order in (self.order, *self._inboxes.values()):
            order.stop()
        self._plans.clear()


def _untransformed(fn: Callable[[], T]) -> T:
    """Under `torch.func.grad` and its like, each new tensor would be wrapped in one that has no memory."""
    with outside_transforms():
        return fn()


def by_value(argument: Any) -> Any:
    """An argument in a form that can be the key of a plan."""
    if isinstance(name := getattr(argument, "name", None), str) and not isinstance(argument, int):
        return name  # A member of torch.distributed.ReduceOp, whose number means nothing here.
    return operator.index(argument) if hasattr(argument, "__index__") else argument


def wrap(value: T, async_op: bool) -> T | Handle[T]:
    """The result of a call that had nothing to do."""
    return Handle.completed(value) if async_op else value


def _disown() -> None:
    """A forked child inherits the mappings and sockets, but is no rank: it may neither use them nor say goodbye."""
    for channel in channels.get():
        channel.error = channel.host.closed("this process is a forked child of the rank, such as a DataLoader worker")
        channel.forget_shortcuts()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
