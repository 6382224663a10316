"""A group of ranks and its operations."""

import operator
import pickle
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import prod
from typing import Any, Literal, NoReturn, Self, TypeVar, overload

import torch
from torch import Tensor

from shardmesh.comm import differentiable, plans, registry
from shardmesh.comm.calls import Call, ReduceOp, describe
from shardmesh.comm.channel import CPU, Channel, wrap
from shardmesh.comm.config import CommunicationConfig
from shardmesh.comm.handle import Handle, check_timeout
from shardmesh.comm.messages import Mail
from shardmesh.comm.packing import check_tensors, check_writable
from shardmesh.comm.streams import on_current_stream
from shardmesh.comm.transports.base import Members
from shardmesh.comm.transports.simulator import is_simulated

T = TypeVar("T")
Op = ReduceOp | str
Many = TypeVar("Many", Tensor, Sequence[Tensor])
Lengths = Sequence[int]
"""A length for each rank."""
ManyLengths = Lengths | Sequence[Lengths | None]


class Group:
    """Ranks that communicate. `init` and `spawn` give the world, and `subgroup` gives the others.

    Every member must make the same collective calls in the same order, and each call is checked for that. `label`
    says what a call is for: it is part of the check, and shows in errors and logs. With `async_op=True` a call returns
    a `Handle`. Uneven splits follow `torch.tensor_split`, unless `sizes` gives each rank's length. A call that takes a
    list of tensors returns a list, and takes lists for `sizes` and `out`.

    `broadcast`, `all_reduce`, `all_gather`, `all_gather_list`, `reduce_scatter` and `all_to_all` are differentiable,
    with the ranks' losses counted as a sum. The results of other calls have no autograd history.

    Attributes:
        rank: This rank within the group, or -1 for an outsider, whose calls return their input.
        size: The number of members, or 0 for an outsider.
        ranks: The members' ranks in the world.
        backend: The name of the backend that was asked for, or else of the one chosen for CPU tensors.
    """

    _channel: Channel

    def __init__(self, members: Members, backend: str | None) -> None:
        self.name: str = members.name
        self.config: CommunicationConfig = members.config
        self.ranks: tuple[int, ...] = members.ranks
        self.rank: int = members.rank
        self.is_member: bool = members.rank >= 0
        self.size: int = members.size if self.is_member else 0
        self.backend: str = backend or members.backend
        self._arrival: Handle[None] | None = None
        self._collective: Callable[..., Any] = _pass_through
        if self.is_member:
            self._channel = channel = Channel(members, backend, differentiable.collective)
            shortcuts = channel.shortcuts
            self._collective = shortcuts.collective if shortcuts else partial(differentiable.collective, channel)
            self._mail = Mail(channel)
            self.backend = backend or channel.host.members.backend

    def __repr__(self) -> str:
        return f"Group({self.name!r}, rank={self.rank}, size={self.size}, backend={self.backend!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(f'cannot pickle group "{self.name}": it has a meaning only in the rank that made it')

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if self.is_member:
            if kind is None:
                self._channel.drain()
            self._channel.close()

    def close(self) -> None:
        """Finishes this rank's asynchronous collectives, and leaves the group. Closing twice is harmless."""
        self.__exit__(None)

    def abort(self, cause: BaseException) -> None:
        """Leaves the group at once, cutting short what is under way. Later calls raise an error that names `cause`."""
        if self.is_member:
            self._channel.abort(cause)

    @property
    def closed(self) -> bool:
        """Whether this rank has left the group, or an error has closed it."""
        return self.is_member and self._channel.error is not None

    # Collectives on tensors

    @overload
    def broadcast(self, x: Many, root: int = 0, *, label: str = "", async_op: Literal[False] = False) -> Many: ...
    @overload
    def broadcast(self, x: Many, root: int = 0, *, label: str = "", async_op: Literal[True]) -> Handle[Many]: ...
    def broadcast(self, x: Many, root: int = 0, *, label: str = "", async_op: bool = False) -> object:
        """The root's tensor."""
        return self._collective(plans.broadcast, x, None, label, async_op, root)

    @overload
    def broadcast_(self, x: Many, root: int = 0, *, label: str = "", async_op: Literal[False] = False) -> Many: ...
    @overload
    def broadcast_(self, x: Many, root: int = 0, *, label: str = "", async_op: Literal[True]) -> Handle[Many]: ...
    def broadcast_(self, x: Many, root: int = 0, *, label: str = "", async_op: bool = False) -> object:
        """Overwrites `x` with the root's tensor, and returns it."""
        return self._collective(plans.broadcast, x, x, label, async_op, root)

    @overload
    def all_reduce(self, x: Many, op: Op = "sum", *, label: str = "", async_op: Literal[False] = False) -> Many: ...
    @overload
    def all_reduce(self, x: Many, op: Op = "sum", *, label: str = "", async_op: Literal[True]) -> Handle[Many]: ...
    def all_reduce(self, x: Many, op: Op = "sum", *, label: str = "", async_op: bool = False) -> object:
        """The reduction, with the same bits on every rank."""
        return self._collective(plans.all_reduce, x, None, label, async_op, op)

    @overload
    def all_reduce_(self, x: Many, op: Op = "sum", *, label: str = "", async_op: Literal[False] = False) -> Many: ...
    @overload
    def all_reduce_(self, x: Many, op: Op = "sum", *, label: str = "", async_op: Literal[True]) -> Handle[Many]: ...
    def all_reduce_(self, x: Many, op: Op = "sum", *, label: str = "", async_op: bool = False) -> object:
        """Overwrites `x` with the reduction, and returns it."""
        return self._collective(plans.all_reduce, x, x, label, async_op, op)

    @overload
    def reduce(
        self, x: Many, op: Op = "sum", root: int = 0, *, label: str = "", async_op: Literal[False] = False
    ) -> Many | None: ...
    @overload
    def reduce(
        self, x: Many, op: Op = "sum", root: int = 0, *, label: str = "", async_op: Literal[True]
    ) -> Handle[Many | None]: ...
    def reduce(self, x: Many, op: Op = "sum", root: int = 0, *, label: str = "", async_op: bool = False) -> object:
        """The reduction on the root, and None elsewhere."""
        return self._collective(plans.reduce, x, None, label, async_op, op, root)

    @overload
    def all_gather(
        self,
        x: Many,
        dim: int = 0,
        out: Many | None = None,
        *,
        sizes: ManyLengths | None = None,
        label: str = "",
        async_op: Literal[False] = False,
    ) -> Many: ...
    @overload
    def all_gather(
        self,
        x: Many,
        dim: int = 0,
        out: Many | None = None,
        *,
        sizes: ManyLengths | None = None,
        label: str = "",
        async_op: Literal[True],
    ) -> Handle[Many]: ...
    def all_gather(
        self,
        x: Many,
        dim: int = 0,
        out: Many | None = None,
        *,
        sizes: ManyLengths | None = None,
        label: str = "",
        async_op: bool = False,
    ) -> object:
        """The ranks' tensors, concatenated along `dim`. Their shapes are equal, unless `sizes` says otherwise."""
        sizes = None if sizes is None else _sizes_of_each(x, sizes)
        return self._collective(plans.all_gather, x, out, label, async_op, dim, sizes)

    @overload
    def reduce_scatter(
        self,
        x: Many,
        op: Op = "sum",
        dim: int = 0,
        out: Many | None = None,
        *,
        sizes: ManyLengths | None = None,
        label: str = "",
        async_op: Literal[False] = False,
    ) -> Many: ...
    @overload
    def reduce_scatter(
        self,
        x: Many,
        op: Op = "sum",
        dim: int = 0,
        out: Many | None = None,
        *,
        sizes: ManyLengths | None = None,
        label: str = "",
        async_op: Literal[True],
    ) -> Handle[Many]: ...
    def reduce_scatter(
        self,
        x: Many,
        op: Op = "sum",
        dim: int = 0,
        out: Many | None = None,
        *,
        sizes: ManyLengths | None = None,
        label: str = "",
        async_op: bool = False,
    ) -> object:
        """This rank's part, along `dim`, of the reduction."""
        sizes = None if sizes is None else _sizes_of_each(x, sizes)
        return self._collective(plans.reduce_scatter, x, out, label, async_op, op, dim, sizes)

    @overload
    def all_gather_list(self, x: Tensor, *, label: str = "", async_op: Literal[False] = False) -> list[Tensor]: ...
    @overload
    def all_gather_list(self, x: Tensor, *, label: str = "", async_op: Literal[True]) -> Handle[list[Tensor]]: ...
    def all_gather_list(self, x: Tensor, *, label: str = "", async_op: bool = False) -> object:
        """One tensor from each rank. Their shapes may differ."""
        if not self.is_member:
            return wrap(x, async_op)
        check_tensors([x])
        channel = self._channel

        def run() -> list[Tensor]:
            shapes = channel.share(channel.header("all_gather_list", describe(x.dtype, ["..."]), label), tuple(x.shape))
            counts, flat = tuple(map(prod, shapes)), [x.detach().reshape(-1)]
            plan = channel.plan(plans.all_gather, flat, label, 0, (counts,), "all_gather_list")
            parts = channel.execute(plan, flat)[0].split_with_sizes(counts)
            return [part.view(shape).data for part, shape in zip(parts, shapes)]

        call = partial(channel.issue, run, "all_gather_list", label, x.device, async_op)
        if differentiable.needs_gradient(x):
            return differentiable.all_gather_list(channel, x, label, async_op, call)
        return call()

    @overload
    def scatter(
        self,
        x: Tensor | None,
        root: int = 0,
        dim: int = 0,
        *,
        out: Tensor | None = None,
        sizes: Lengths | None = None,
        label: str = "",
        async_op: Literal[False] = False,
    ) -> Tensor: ...
    @overload
    def scatter(
        self,
        x: Tensor | None,
        root: int = 0,
        dim: int = 0,
        *,
        out: Tensor | None = None,
        sizes: Lengths | None = None,
        label: str = "",
        async_op: Literal[True],
    ) -> Handle[Tensor]: ...
    def scatter(
        self,
        x: Tensor | None,
        root: int = 0,
        dim: int = 0,
        *,
        out: Tensor | None = None,
        sizes: Lengths | None = None,
        label: str = "",
        async_op: bool = False,
    ) -> object:
        """This rank's part, along `dim`, of the root's tensor. Other ranks may pass None."""
        if not self.is_member:
            return wrap(x, async_op)
        channel, root, sizes = self._channel, plans.check_rank("root", root, self.size), _sizes(sizes)
        dim, outputs = operator.index(dim), _outputs(out)
        offer: Any = None
        if self.rank == root:
            try:
                (x,) = check_tensors([x], "the root of a scatter passes")
                offer = {"dtype": str(x.dtype).removeprefix("torch."), "shape": x.shape, "device": x.device.type}
            except (TypeError, ValueError) as error:  # Only the root can tell, and the others would wait for it.
                x, offer = None, {"error": str(error), "is_type_error": isinstance(error, TypeError)}

        def run() -> Tensor:
            offered = channel.share(channel.header("scatter", "", label, root), offer)[root]
            if "error" in offered:
                raise (TypeError if offered["is_type_error"] else ValueError)(offered["error"])
            spec, device = (getattr(torch, offered["dtype"]), tuple(offered["shape"])), offered["device"]
            source = x if offer and x is not None else torch.empty(0, dtype=spec[0], device=device)
            plan = channel.plan(plans.scatter, [source], label, spec, root, dim, sizes)
            return channel.execute_into(plan, source, outputs)

        if offer and x is not None:
            return channel.issue(run, "scatter", label, x.device, async_op, outputs)
        return channel.issue(on_current_stream(run), "scatter", label, CPU, async_op, outputs)

    @overload
    def gather(
        self,
        x: Tensor,
        root: int = 0,
        dim: int = 0,
        *,
        out: Tensor | None = None,
        sizes: Lengths | None = None,
        label: str = "",
        async_op: Literal[False] = False,
    ) -> Tensor | None: ...
    @overload
    def gather(
        self,
        x: Tensor,
        root: int = 0,
        dim: int = 0,
        *,
        out: Tensor | None = None,
        sizes: Lengths | None = None,
        label: str = "",
        async_op: Literal[True],
    ) -> Handle[Tensor | None]: ...
    def gather(
        self,
        x: Tensor,
        root: int = 0,
        dim: int = 0,
        *,
        out: Tensor | None = None,
        sizes: Lengths | None = None,
        label: str = "",
        async_op: bool = False,
    ) -> object:
        """The inverse of `scatter`: the concatenated parts on the root, and None elsewhere."""
        if not self.is_member:
            return wrap(x, async_op)
        channel, root, sizes = self._channel, plans.check_rank("root", root, self.size), _sizes(sizes)
        dim, outputs = plans.check_dim(dim, check_tensors([x])[0].shape), _outputs(out if self.rank == root else None)

        def run() -> Tensor | None:
            lengths = sizes or self._lengths(channel.header("gather", "", label, root), x, dim, "sizes")
            whole = channel.execute_into(channel.plan(plans.gather, [x], label, root, dim, lengths), x, outputs)
            return whole if self.rank == root else None

        return channel.issue(run, "gather", label, x.device, async_op, outputs)

    @overload
    def all_to_all(
        self,
        x: Tensor,
        split_dim: int = 0,
        concat_dim: int = 0,
        *,
        out: Tensor | None = None,
        split_sizes: Lengths | None = None,
        concat_sizes: Lengths | None = None,
        label: str = "",
        async_op: Literal[False] = False,
    ) -> Tensor: ...
    @overload
    def all_to_all(
        self,
        x: Tensor,
        split_dim: int = 0,
        concat_dim: int = 0,
        *,
        out: Tensor | None = None,
        split_sizes: Lengths | None = None,
        concat_sizes: Lengths | None = None,
        label: str = "",
        async_op: Literal[True],
    ) -> Handle[Tensor]: ...
    def all_to_all(
        self,
        x: Tensor,
        split_dim: int = 0,
        concat_dim: int = 0,
        *,
        out: Tensor | None = None,
        split_sizes: Lengths | None = None,
        concat_sizes: Lengths | None = None,
        label: str = "",
        async_op: bool = False,
    ) -> object:
        """Part `j` along `split_dim` goes to rank `j`, which concatenates what it gets along `concat_dim`.

        `split_sizes[j]` is the length of the part for rank `j`, and `concat_sizes[j]` that of the part from rank `j`.
        They may differ between ranks when the two dimensions are the same.
        """
        if not self.is_member:
            return wrap(x, async_op)
        channel, sent, received = self._channel, _sizes(split_sizes), _sizes(concat_sizes)
        dims = [plans.check_dim(dim, check_tensors([x])[0].shape) for dim in (split_dim, concat_dim)]
        channel.plan(plans.all_to_all, [x], label, *dims, sent, None)
        outputs = _outputs(out)

        def run() -> Tensor:
            header = channel.header("all_to_all", "", label)
            if dims[0] != dims[1]:
                lengths = received or self._lengths(header, x, dims[1], "concat_sizes")
                plan = channel.plan(plans.all_to_all, [x], label, *dims, sent, lengths)
            elif sent or received:
                plan = channel.plan(
                    plans.ragged_all_to_all, [x], label, dims[0], self._table(header, x, dims[0], sent, received)
                )
            else:
                plan = channel.plan(plans.all_to_all, [x], label, *dims, None, None)
            return channel.execute_into(plan, x, outputs)

        call = partial(channel.issue, run, "all_to_all", label, x.device, async_op, outputs)
        if not differentiable.needs_gradient(x):
            return call()
        differentiable.refuse_out(out, "all_to_all")
        exchange = partial(self.all_to_all, label=differentiable.backward_label("all_to_all", label))
        backward = differentiable.all_to_all_backward(exchange, self.size, x.shape, dims, sent, received)
        return differentiable.record(channel, "all_to_all", label, [x], [backward], call, async_op)

    def _lengths(self, header: Call, x: Tensor, dim: int, argument: str) -> plans.Sizes:
        """Every rank's length along `dim`, if the ranks hold the parts that `torch.tensor_split` would give."""
        specs = self._channel.share(header, (describe(x.dtype, x.shape), x.shape[dim] if x.ndim else 1))
        lengths = tuple(length for _, length in specs)
        if lengths != plans.even_sizes(sum(lengths), self.size):
            remedy = f"The lengths along dim {dim} must be those of torch.tensor_split. For others, pass {argument}=."
            self._channel.disagree([f"{header.text}  {text}" for text, _ in specs], remedy)
        return lengths

    def _table(
        self, header: Call, x: Tensor, dim: int, sent: Lengths | None, received: Lengths | None
    ) -> tuple[plans.Sizes, ...]:
        """The lengths that every rank sends to every other, checked against what each expects."""
        pairs = self._channel.share(header, (sent or plans.even_sizes(x.shape[dim], self.size), received))
        table = tuple(tuple(row) for row, _ in pairs)
        if any(expected not in (None, list(column)) for (_, expected), column in zip(pairs, zip(*table))):
            texts = [f"{header.text}  split_sizes={row} concat_sizes={expected}" for row, expected in pairs]
            self._channel.disagree(texts, "concat_sizes[j] on rank i must equal split_sizes[i] on rank j.")
        return table

    # Point to point

    @overload
    def send(self, x: Tensor, to: int, *, label: str = "", async_op: Literal[False] = False) -> None: ...
    @overload
    def send(self, x: Tensor, to: int, *, label: str = "", async_op: Literal[True]) -> Handle[None]: ...
    def send(self, x: Tensor, to: int, *, label: str = "", async_op: bool = False) -> object:
        """Sends `x` to the rank `to`. The message is buffered, so this does not wait for the receiver."""
        if not self.is_member:
            return wrap(None, async_op)
        channel, to = self._channel, self._peer("to", to)
        check_tensors([x])
        send = partial(self._mail.send, x, to, label)
        if x.is_cpu and not channel.may_write(x):
            return wrap(channel.prepared(send, "send", label)(), async_op)
        # An asynchronous call may be writing `x`, so this message, and those after it, keep their place in the order.
        result = channel.issue(send, "send", label, x.device, async_op)
        if async_op and x.is_cpu:
            channel.note_writer(result)
        return result

    @overload
    def recv(
        self, source: int, *, out: Tensor | None = None, label: str = "", async_op: Literal[False] = False
    ) -> Tensor: ...
    @overload
    def recv(
        self, source: int, *, out: Tensor | None = None, label: str = "", async_op: Literal[True]
    ) -> Handle[Tensor]: ...
    def recv(self, source: int, *, out: Tensor | None = None, label: str = "", async_op: bool = False) -> object:
        """The next tensor that the rank `source` has sent. `out` must have its shape and dtype."""
        if not self.is_member:
            return wrap(None, async_op)
        source = self._peer("source", source)
        _outputs(out)
        return self._mail.receive(source, label, out, async_op)

    def _peer(self, what: str, rank: int) -> int:
        if rank == self.rank:
            raise ValueError(f"{what}={rank} is this rank itself: a message needs another rank")
        return plans.check_rank(what, rank, self.size)

    # Control

    @overload
    def barrier(self, *, label: str = "", async_op: Literal[False] = False) -> None: ...
    @overload
    def barrier(self, *, label: str = "", async_op: Literal[True]) -> Handle[None]: ...
    def barrier(self, *, label: str = "", async_op: bool = False) -> object:
        """Waits until every rank has arrived."""
        if not self.is_member:
            return wrap(None, async_op)
        channel, arrival = self._channel, self._arrival
        if arrival is not None and not channel.order.is_inside():
            self._arrival = None
            channel.insist()
            return arrival if async_op else arrival.wait()
        return channel.meet(channel.header("barrier", "", label), async_op)

    def try_barrier(self, timeout: float, *, label: str = "") -> bool:
        """Whether every rank arrived within `timeout` seconds.

        After False this rank's arrival stands, and its next barrier call goes on waiting for the same barrier.
        """
        check_timeout(timeout)
        if not self.is_member:
            return True
        if self._arrival is None:
            self._arrival = self._channel.try_meeting(self._channel.header("barrier", "", label))
            timeout = max(timeout, 0.02)  # The progress thread needs a moment to arrive and look.
        if not self._arrival.try_wait(timeout):
            return False
        self._arrival = None
        return True

    def agree(self, value: str, label: str = "") -> None:
        """A barrier that raises RankMismatchError, showing each rank's `value`, unless all are equal."""
        if self.is_member:
            self._channel.meet(self._channel.header("agree", str(value), label))

    @overload
    def all_gather_object(self, obj: T, *, label: str = "", async_op: Literal[False] = False) -> list[T]: ...
    @overload
    def all_gather_object(self, obj: T, *, label: str = "", async_op: Literal[True]) -> Handle[list[T]]: ...
    def all_gather_object(self, obj: T, *, label: str = "", async_op: bool = False) -> object:
        """A list with every rank's `obj`. Objects are pickled, so this is for control data among trusted ranks."""
        return self._objects("all_gather_object", label, obj, None, async_op)

    @overload
    def broadcast_object(self, obj: T, root: int = 0, *, label: str = "", async_op: Literal[False] = False) -> T: ...
    @overload
    def broadcast_object(self, obj: T, root: int = 0, *, label: str = "", async_op: Literal[True]) -> Handle[T]: ...
    def broadcast_object(self, obj: T, root: int = 0, *, label: str = "", async_op: bool = False) -> object:
        """The root's `obj`, pickled."""
        root = plans.check_rank("root", root, self.size) if self.is_member else root
        return self._objects("broadcast_object", label, obj, root, async_op)

    def _objects(self, name: str, label: str, obj: Any, root: int | None, async_op: bool) -> Any:
        if not self.is_member:
            return wrap(obj, async_op)
        channel = self._channel
        try:
            data = pickle.dumps(obj) if root in (None, self.rank) else b""
        except Exception as error:  # Only this rank can tell, and the others would wait for it.
            data = f"{name} cannot pickle the {type(obj).__name__} of rank {self.rank}: {error}".encode(
                errors="replace"
            )

        def run() -> Any:
            start = time.perf_counter()
            items = channel.share_bytes(channel.header(name, "", label, root), data)
            if failures := [item for item in items if item and not item.startswith(pickle.PROTO)]:
                raise TypeError(failures[0].decode())
            channel.report(name, label, sum(map(len, items)), start)
            return list(map(pickle.loads, items)) if root is None else pickle.loads(items[root])

        return channel.issue(run, name, label, CPU, async_op)

    def submit(self, fn: Callable[[], T], device: torch.device | str = CPU, label: str = "") -> Handle[T]:
        """Runs `fn()` in the group's order, on its progress thread, in the caller's grad mode.

        `fn` may make blocking calls on this group, and on groups that only such functions use. For a GPU, `fn` runs
        at once under a communication stream, and `wait` orders the current stream after it. The handle keeps `fn`,
        and so the tensors that it holds, alive for as long as the stream may use them.
        """
        if not self.is_member:
            return Handle.completed(fn())
        handle = self._channel.issue(fn, "submit", label, torch.device(device), async_op=True)
        self._channel.note_writer(handle)
        return handle

    def shared_buffer(self, nbytes: int, *, label: str = "") -> Tensor | None:
        """A zeroed uint8 tensor that is the same memory on every member, or None on all if they cannot share memory.

        The memory lasts for as long as a tensor views it, even after the group closes.
        """
        if operator.index(nbytes) < 0:
            raise ValueError(f"nbytes must be zero or more, not {nbytes}")
        if not self.is_member:
            return None
        channel, call = self._channel, Call("shared_buffer", f"{nbytes} bytes", label=label)
        run = partial(channel.perform, call, channel.host.shared_buffer, call, nbytes)
        return channel.issue(run, call.name, label, CPU, False)

    def settled(self) -> "Group":
        """A view of this group, for collectives that an earlier exchange has shown every rank to make.

        Its `broadcast`, `all_reduce`, `reduce`, `all_gather` and `reduce_scatter` keep their place in the group's
        order, and send no header where that would cost an exchange: for large tensors between hosts, and on GPUs.
        """
        view, collective = object.__new__(Group), self._collective
        vars(view).update(vars(self))
        view._collective = lambda build, *arguments: collective(plans.settled(build), *arguments)
        return view

    # New groups

    def subgroup(self, ranks: Iterable[int], *, name: str | None = None, backend: str | None = None) -> "Group":
        """The group of `ranks`, which are ranks of this group, in that order. Every rank calls this."""
        return self.split([ranks], name=name, backend=backend)

    def split(self, parts: Iterable[Iterable[int]], *, name: str | None = None, backend: str | None = None) -> "Group":
        """Makes many disjoint subgroups in one step, and returns this rank's. Every rank passes the same `parts`."""
        if not self.is_member:
            return self
        lists = [list(map(operator.index, part)) for part in parts]
        listed = [rank for part in lists for rank in part]
        if not lists or not all(lists) or len(set(listed)) < len(listed):
            raise ValueError(f"a subgroup needs at least one rank, and no rank may appear twice; got {lists}")
        for rank in (min(listed), max(listed)):
            plans.check_rank("rank", rank, self.size)
        own = next((part for part in lists if self.rank in part), lists[0] if len(lists) == 1 else [])
        channel, backend = self._channel, registry.resolve(backend) or self._channel.requested
        call = Call("subgroup", ", ".join(map(str, lists)), label=name or "")
        name = name or f"{self.name}{own}"

        def run() -> Group:
            channel.close_on_error(channel.host.barrier, call)
            if is_simulated():  # These ranks need no exchanges to find each other.
                return Group(channel.child().select(own, name=name, backend=self.backend), backend)
            with channel.child().among(own, name=name, backend=self.backend) as members:
                return Group(members, backend)

        return channel.issue(run, call.name, name, CPU, False)

    def duplicate(self, name: str) -> "Group":
        """A new group of the same members, with an order of its own."""
        return self.split([range(self.size)], name=name)


def _outputs(out: Tensor | None) -> list[Tensor] | None:
    if out is None:
        return None
    check_writable(outputs := check_tensors([out], "out takes"))
    return outputs


def _sizes(sizes: Iterable[int] | None) -> plans.Sizes | None:
    return None if sizes is None else tuple(map(operator.index, sizes))


def _sizes_of_each(x: object, sizes: Any) -> tuple[plans.Sizes | None, ...]:
    return tuple(map(_sizes, [sizes] if isinstance(x, Tensor) else sizes))


def _pass_through(build: object, x: object, out: object, label: str, async_op: bool, *_: object) -> Any:
    """An outsider's collective."""
    return wrap(x, async_op)
