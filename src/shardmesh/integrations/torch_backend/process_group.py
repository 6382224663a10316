"""The operations of `torch.distributed.ProcessGroup`, in terms of a `Group`."""

# PyTorch's stubs overload each method, and name its parameters differently in each form.
# mypy: disable-error-code="override, assignment"

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardmesh._torch.distributed import PythonProcessGroup, premul_factor, settled
from shardmesh._torch.patches import Patch
from shardmesh.comm.calls import describe, name_ranks
from shardmesh.comm.channel import CPU
from shardmesh.comm.group import Group
from shardmesh.errors import CommunicationTimeoutError
from shardmesh.integrations.torch_backend.mailbox import Mailbox
from shardmesh.integrations.torch_backend.work import Promise, Work

_Op = dist.ReduceOp
_OPS = {_Op.SUM: "sum", _Op.AVG: "avg", _Op.PRODUCT: "product", _Op.MAX: "max", _Op.MIN: "min", _Op.PREMUL_SUM: "sum"}
_BITWISE = {_Op.BAND: torch.bitwise_and, _Op.BOR: torch.bitwise_or, _Op.BXOR: torch.bitwise_xor}


class ProcessGroup(PythonProcessGroup):
    """`opts` is PyTorch's options object. Programs that call a group directly may pass the op or the root instead."""

    def __init__(self, store: dist.Store, group: Group) -> None:
        super().__init__(store, group.rank, group.size, "shardmesh")
        self.group = group
        self._mailbox = Mailbox(group)
        group._channel.outlives_shutdown = True
        self._remove_patch = Patch.MONITORED_BARRIER.apply_while_alive(self)

    def _run(self, opts: Any, outputs: list[Tensor], fn: Callable[[], object], like: Tensor | None = None) -> Work:
        if not getattr(opts, "asyncOp", True):
            fn()
            return self.started(Work((), outputs))
        device = next((x.device for x in (*outputs, like) if x is not None), CPU)
        if device.type == "cuda":
            return self.started(Work([self.group.submit(fn, device)], outputs))
        # The work ends inside the group's order. So the collectives that its future's callbacks make, as DDP's hooks
        # do, come next on every rank, and a callback can wait for them.
        promise = Promise()
        self.group.submit(lambda: promise.keep(fn))
        return self.started(Work([promise], outputs))

    def joined(self, works: list[Work]) -> Work:
        return Work([handle for work in works for handle in work.handles], [x for work in works for x in work.outputs])

    def shutdown(self) -> None:
        self._remove_patch()
        self.group.close()

    def abort(self) -> None:
        self._remove_patch()
        self.group._channel.close()

    def barrier(self, opts: Any = None) -> Work:
        if torch.cuda.is_initialized():  # As with NCCL, a rank has arrived when its GPU has.
            torch.cuda.synchronize()
        return self._run(opts, [], self.group.barrier)

    def monitored_barrier(self, timeout: timedelta | float | None = None, wait_all_ranks: bool = False) -> None:
        """A barrier with a timeout of its own. Every rank that came raises, and names all that did not."""
        group, members = self.group, self.group._channel.members
        store = dist.PrefixStore(f"{members.key}/monitored barriers", members.store)
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout or group.config.timeout
        arrivals = store.add(str(group.rank), 1)
        if group.try_barrier(seconds, label="monitored_barrier"):
            return
        missing = [rank for rank in range(group.size) if store.add(str(rank), 0) < arrivals]
        if not missing:  # The last rank came just now.
            group.barrier(label="monitored_barrier")
            return
        message = f'{name_ranks(missing)} of group "{group.name}" did not reach monitored_barrier within {seconds:g} s'
        error = CommunicationTimeoutError(message, timeout=seconds, missing=missing, rank=group.rank)
        group._channel.fail(error)
        raise error

    def broadcast(self, tensors: Any, opts: Any = 0) -> Work:
        xs, root = _data(tensors), getattr(opts, "rootRank", opts)
        return self._run(opts, _listed(tensors), lambda: self.group.broadcast_(_unlisted(xs), root))

    # Reductions

    def allreduce(self, tensors: Any, opts: Any = _Op.SUM) -> Work:
        tensors = _listed(tensors)
        if len(tensors) == 1 and tensors[0].is_sparse:
            return self._run(opts, tensors, lambda: self._all_reduce_sparse(tensors[0], opts))
        xs = _data(tensors)
        op, inputs = _reduction(opts, xs)
        if op in _BITWISE:
            return self._run(opts, tensors, lambda: [x.copy_(self._bitwise(op, self.group.all_gather, x)) for x in xs])
        if inputs is not xs:
            return self._run(opts, tensors, lambda: _fill(xs, self.group.all_reduce(inputs)))
        return self._run(opts, tensors, lambda: self.group.all_reduce_(_unlisted(xs), _OPS[op]))

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Any, opts: Any = 0) -> Work:
        (x,), root = _data(tensors), getattr(opts, "rootRank", opts)
        op, (source,) = _reduction(opts if opts is not root else _Op.SUM, [x])

        def run() -> None:
            if op in _BITWISE:
                total = self._bitwise(op, self.group.all_gather, x, f" to rank {root}")
            else:
                total = self.group.reduce(source, _OPS[op], root)
            if self.group.rank == root:
                x.copy_(total)

        return self._run(opts, _listed(tensors), run)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = _Op.SUM) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = _Op.SUM) -> Work:
        parts, wholes = _data(outputs), _data(inputs)
        wholes = [x.reshape(self._whole(part, x, "input")) for part, x in zip(parts, wholes, strict=True)]
        op, wholes = _reduction(opts, wholes)
        if op in _BITWISE:
            return self._run(
                opts, outputs, lambda: _fill(parts, [self._bitwise(op, self.group.all_to_all, x) for x in wholes])
            )
        source, target = _unlisted(wholes), _unlisted(parts)
        return self._run(opts, outputs, lambda: self.group.reduce_scatter(source, _OPS[op], out=target))

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = _Op.SUM) -> Work:
        (out,), parts = _data(outputs), _data(inputs[0])
        whole, sizes = _joined(parts), self._sizes(parts, out, "input_list")
        op, (whole,) = _reduction(opts, [whole])

        def run() -> None:
            if op in _BITWISE:
                _fill([out], [self._bitwise(op, functools.partial(self.group.all_to_all, split_sizes=sizes), whole)])
            else:
                _fill([out], [self.group.reduce_scatter(whole, _OPS[op], sizes=sizes)])

        return self._run(opts, outputs, run)

    def _bitwise(self, op: Any, move: Callable[..., Tensor], x: Tensor, detail: str = "") -> Tensor:
        """Combines the equal parts, one from each rank, that `move` brings."""
        parts = move(x, label=op.name.lower() + detail).tensor_split(self.group.size)
        return functools.reduce(_BITWISE[op], parts)

    def _all_reduce_sparse(self, x: Tensor, opts: Any) -> None:
        if _reduction(opts, [])[0] != _Op.SUM:
            raise ValueError("sparse tensors can only be summed: call to_dense() first")
        own, label = x.detach().coalesce(), f"sum of sparse {describe(x.dtype, x.shape)}"
        indices, values = (self.group.all_gather_list(part, label=label) for part in (own.indices(), own.values()))
        total = torch.sparse_coo_tensor(torch.cat(indices, 1), torch.cat(values), x.shape, check_invariants=False)
        with torch.no_grad():
            x.copy_(total.coalesce())

    # Moves

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        parts, wholes = _data(inputs), _data(outputs)
        shapes = [self._whole(part, x, "output") for part, x in zip(parts, wholes, strict=True)]
        if not all(x.is_contiguous() for x in wholes):
            return self._run(opts, outputs, lambda: _fill(wholes, self.group.all_gather(parts)))
        views = [x.view(shape) for x, shape in zip(wholes, shapes)]
        return self._run(opts, outputs, lambda: self.group.all_gather(_unlisted(parts), out=_unlisted(views)))

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Work:
        xs, lists = _data(inputs), [_data(parts) for parts in outputs]
        sizes = [self._sizes(parts, x, "tensor_list") for parts, x in zip(lists, xs, strict=True)]
        even = all(part.shape == parts[0].shape for parts in lists for part in parts)

        def run() -> None:
            wholes = (
                self.group.all_gather(xs) if even else self.group.all_gather([x.flatten() for x in xs], sizes=sizes)
            )
            for parts, whole in zip(lists, wholes):
                _split_into(parts, whole)

        return self._run(opts, [x for parts in outputs for x in parts], run)

    def allgather_coalesced(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Work:
        return self.allgather([list(parts) for parts in zip(*outputs, strict=True)], inputs, opts)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = 0) -> Work:
        (x,), root = _data(inputs), getattr(opts, "rootRank", opts)
        parts = self._equal_parts(outputs, x, root, "gather_list")

        def run() -> None:
            whole = self.group.gather(x, root, sizes=[len(x)] * self.group.size)
            if whole is not None:
                _split_into(parts, whole)

        return self._run(opts, outputs[0] if parts else [], run, like=x)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = 0) -> Work:
        (out,), root = _data(outputs), getattr(opts, "rootRank", opts)
        parts = self._equal_parts(inputs, out, root, "scatter_list")
        whole, label = _joined(parts) if parts else None, f"parts of {describe(out.dtype, out.shape)}"
        return self._run(
            opts, outputs, lambda: _into(out, functools.partial(self.group.scatter, whole, root, label=label))
        )

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_sizes: list[int], input_sizes: list[int], opts: Any = None
    ) -> Work:
        out, x = _data([output, input])
        _check_dtypes([out], x, "output")
        sent, received = self._elements(x, input_sizes), self._elements(out, output_sizes)
        return self._run(opts, [output], lambda: _into(out, functools.partial(self._swap, x.flatten(), sent, received)))

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        targets, sources = _data(outputs), _data(inputs)
        sent = self._sizes(sources, targets[self.group.rank], "input_tensor_list")
        received, whole = self._sizes(targets, sources[self.group.rank], "output_tensor_list"), _joined(sources)
        return self._run(opts, outputs, lambda: _split_into(targets, self._swap(whole, sent, received)))

    def _swap(self, x: Tensor, sent: list[int], received: list[int], out: Tensor | None = None) -> Tensor:
        return self.group.all_to_all(x, out=out, split_sizes=sent, concat_sizes=received)

    # The names of PyTorch before 2.13.
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    # Point to point

    def send(self, tensors: list[Tensor], dst: int, tag: int) -> Work:
        for x in _data(tensors):
            self._mailbox.send(x, dst, tag)
        return self.started(Work((), tensors))

    def recv(self, tensors: list[Tensor], src: int | None, tag: int) -> Work:
        return self.started(Work([self._mailbox.recv(x, src, tag) for x in _data(tensors)], tensors))

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self.recv(tensors, None, tag)

    # Arguments

    def _whole(self, part: Tensor, whole: Tensor, what: str) -> tuple[int, ...]:
        """The shape of all ranks' parts, concatenated, which `whole` must have room for."""
        _check_dtypes([whole], part, what)
        if whole.numel() != self.group.size * part.numel():
            raise ValueError(
                f"{what} is {describe(whole.dtype, whole.shape)}, but must have as many elements as "
                f"{describe(part.dtype, part.shape)} on each of {self.group.size} ranks"
            )
        return self.group.size * part.shape[0], *part.shape[1:]

    def _sizes(self, parts: list[Tensor], own: Tensor, what: str) -> list[int]:
        """The element counts of a list with a tensor for each rank, in which this rank's is like `own`."""
        _check_dtypes(parts, own, what)
        if len(parts) != self.group.size:
            raise ValueError(f"{what} must have a tensor for each of the {self.group.size} ranks, not {len(parts)}")
        if (listed := parts[self.group.rank]).numel() != own.numel():
            raise ValueError(f"{what} has shape {list(listed.shape)} for this rank, whose tensor has {list(own.shape)}")
        return [x.numel() for x in parts]

    def _equal_parts(self, lists: list[list[Tensor]], own: Tensor, root: int, what: str) -> list[Tensor]:
        parts = _data(lists[0]) if self.group.rank == root else []
        if self.group.rank == root and len(set(self._sizes(parts, own, what))) > 1:
            raise ValueError(f"the tensors of {what} must have one shape, not {[list(x.shape) for x in parts]}")
        return parts

    def _elements(self, x: Tensor, rows: Sequence[int]) -> list[int]:
        """How many elements of `x` are for each rank, from their numbers of rows."""
        size = self.group.size
        rows = rows or [len(x) // size] * size
        if len(rows) != size or sum(rows) != len(x):
            raise ValueError(f"cannot split {len(x)} rows among {size} ranks as {list(rows)}: pass sizes that add up")
        return [count * x.shape[1:].numel() for count in rows]


def _listed(tensors: Any) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _unlisted(tensors: list[Tensor]) -> Any:
    """A lone tensor takes the group's quicker way."""
    return tensors[0] if len(tensors) == 1 else tensors


def _data(tensors: Any) -> list[Tensor]:
    """Aliases that autograd does not watch, as PyTorch's own backends write. A scalar counts as one element."""
    aliases = [settled(x).data for x in _listed(tensors)]
    return [x if x.ndim else x.view(1) for x in aliases]


def _reduction(opts: Any, inputs: list[Tensor]) -> tuple[Any, list[Tensor]]:
    """The kind of reduction, and the tensors to reduce: `inputs`, unless they are to be scaled first."""
    reduction = getattr(opts, "reduceOp", opts)
    op = getattr(reduction, "op", reduction)
    if op in _BITWISE and any(x.is_floating_point() or x.is_complex() for x in inputs):
        raise ValueError(f"{op.name} takes integers and booleans, not {inputs[0].dtype}")
    return op, [(x * premul_factor(reduction)).to(x.dtype) for x in inputs] if op == _Op.PREMUL_SUM else inputs


def _check_dtypes(tensors: list[Tensor], like: Tensor, what: str) -> None:
    for x in tensors:
        if x.dtype != like.dtype or x.device != like.device:
            raise ValueError(f"{what} must be {like.dtype} on {like.device}, not {x.dtype} on {x.device}")


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat([x.flatten() for x in parts])


def _fill(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources):
        target.copy_(source.view(target.shape))


def _into(target: Tensor, call: Callable[..., Tensor]) -> None:
    """Fills `target` with the flat result of a call that takes `out`."""
    if target.is_contiguous():
        call(out=target.view(-1))
    else:
        _fill([target], [call()])


def _split_into(parts: list[Tensor], whole: Tensor) -> None:
    _fill(parts, whole.view(-1).split_with_sizes([x.numel() for x in parts]))
