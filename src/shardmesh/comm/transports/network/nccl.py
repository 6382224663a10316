"""GPU tensors through NCCL, which on ROCm is RCCL.

The group has compared headers on the CPU by now. Each operation runs on NCCL's own stream, after what the current
stream has queued, and `wait` orders the current stream after it. Nothing here waits for the device.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardmesh._torch.distributed import options
from shardmesh.comm.calls import Call, ReduceOp, fold
from shardmesh.comm.plans import even_sizes
from shardmesh.comm.transports.alone import Alone
from shardmesh.comm.transports.base import DeviceType, Members, Tensors, Transport, copy_all, flat
from shardmesh.comm.transports.network import communicator
from shardmesh.comm.transports.network.communicator import Communicator
from shardmesh.errors import CommunicationError

_PADDING = 1 << 24
"""Uneven parts are padded to the longest, unless that doubles a call's bytes and adds more than this many."""


class _Divided(NamedTuple):
    """A flat tensor that is divided among the ranks."""

    whole: Tensor
    part: Tensor
    """This rank's."""
    sizes: Sequence[int]

    @property
    def is_even(self) -> bool:
        return min(self.sizes) == max(self.sizes)


class NcclTransport(Transport):
    """A gather is one NCCL call, and a reduction one for each dtype, however many tensors and ranks there are.

    NCCL is fastest with equal parts, so others are padded. Where a few ranks hold nearly everything, that would waste
    too much: then each rank's parts are joined, and PyTorch broadcasts or reduces these runs in one launch.
    """

    def __init__(self, members: Members) -> None:
        super().__init__(members)
        self._communicator = Communicator(members)
        self._run = self._communicator.run

    def barrier(self, call: Call) -> None:
        pass

    def broadcast(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        for source, target in zip(inputs, outputs):
            if self.rank == call.root:
                copy_all([source], [target])
            if target.numel():
                self._run("broadcast", [_bytes(target)], options("Broadcast", rootRank=call.root))

    def all_reduce(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        native = defaultdict(list)
        for source, target in zip(map(flat, inputs), map(flat, outputs)):
            if not source.numel():
                continue
            if _is_native(source.dtype, call.op):
                copy_all([source], [target])
                native[_real(target).dtype].append(_real(target))
            else:
                sizes = even_sizes(source.numel(), self.size)
                own = self._fold(source, sizes, call.op, source.new_empty(sizes[self.rank]))
                self._all_gather([_Divided(target, own, sizes)])
        for tensors in native.values():
            self._run("allreduce_coalesced", tensors, options("AllreduceCoalesced", reduceOp=_op(call.op)))

    def reduce_scatter(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        native = defaultdict(list)
        for x in _divided(inputs, outputs, call.counts):
            if _is_native(x.whole.dtype, call.op):
                native[x.whole.dtype].append(x)
            else:
                self._fold(x.whole, x.sizes, call.op, x.part)
        for tensors in native.values():
            (self._reduce_padded if _pads_well(tensors) else self._reduce_runs)(tensors, call.op)

    def all_gather(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        self._all_gather(_divided(outputs, inputs, call.counts))

    def all_to_all(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        if call.nbytes:
            self._swap(inputs[0], outputs[0], call.counts[self.rank], [row[self.rank] for row in call.counts])

    def _all_gather(self, tensors: Sequence[_Divided]) -> None:
        if tensors:
            (self._gather_padded if _pads_well(tensors) else self._gather_runs)(tensors)

    def _gather_padded(self, tensors: Sequence[_Divided]) -> None:
        wholes, parts, padded = [], [], []
        for x in tensors:
            whole, part = x.whole, x.part
            if not x.is_even:
                whole = x.whole.new_empty(self.size, max(x.sizes))
                part = whole[self.rank]
                part[: len(x.part)] = x.part
                padded.append((x, whole))
            wholes.append(_bytes(whole))
            parts.append(_bytes(part))
        self._run("all_gather_single_coalesced", wholes, parts, options("Allgather"))
        for x, rows in padded:
            for block, in_rows in _blocks(x, rows):
                block.copy_(in_rows)

    def _reduce_padded(self, tensors: Sequence[_Divided], op: ReduceOp) -> None:
        wholes, parts, padded = [], [], []
        for x in tensors:
            whole, part = x.whole, x.part
            if not x.is_even:
                whole, part = x.whole.new_zeros(self.size, max(x.sizes)), x.part.new_empty(max(x.sizes))
                for block, in_rows in _blocks(x, whole):
                    in_rows.copy_(block)
                padded.append((x, part))
            wholes.append(_real(flat(whole)))
            parts.append(_real(part))
        self._run("reduce_scatter_single_coalesced", parts, wholes, options("ReduceScatter", reduceOp=_op(op)))
        for x, row in padded:
            x.part.copy_(row[: len(x.part)])

    def _gather_runs(self, tensors: Sequence[_Divided]) -> None:
        pieces, lengths = _by_rank([(_bytes(x.whole), [n * x.whole.itemsize for n in x.sizes]) for x in tensors])
        own = torch.cat([_bytes(x.part) for x in tensors])
        joined = own.new_empty(sum(lengths))
        self._run("allgather", [list(joined.split_with_sizes(lengths))], [own], options("Allgather"))
        torch.split_with_sizes_copy(joined, [len(piece) for piece in pieces], out=pieces)

    def _reduce_runs(self, tensors: Sequence[_Divided], op: ReduceOp) -> None:
        pieces, lengths = _by_rank([(x.whole, x.sizes) for x in tensors])
        runs = torch.cat(pieces).split_with_sizes(lengths)
        own = torch.empty_like(runs[self.rank])
        self._run("reduce_scatter", [_real(own)], [list(map(_real, runs))], options("ReduceScatter", reduceOp=_op(op)))
        torch.split_with_sizes_copy(own, [len(x.part) for x in tensors], out=[x.part for x in tensors])

    def _swap(self, source: Tensor, target: Tensor, sent: Sequence[int], received: Sequence[int]) -> None:
        sizes = ([count * source.itemsize for count in counts] for counts in (received, sent))
        self._run("all_to_all_single", _bytes(target), _bytes(source), *sizes, options("AllToAll"))

    def _fold(self, source: Tensor, sizes: Sequence[int], op: ReduceOp, out: Tensor) -> Tensor:
        """A reduce-scatter in which NCCL only moves the parts."""
        parts = source.new_empty(self.size, sizes[self.rank])
        self._swap(source, parts, sizes, [sizes[self.rank]] * self.size)
        return fold(parts.unbind(), op, out)

    def close(self, error: CommunicationError | None) -> None:
        self._communicator.close(error)


def _divided(wholes: Tensors, parts: Tensors, counts: Iterable[Sequence[int]]) -> list[_Divided]:
    return [_Divided(flat(whole), flat(part), sizes) for whole, part, sizes in zip(wholes, parts, counts) if any(sizes)]


def _blocks(x: _Divided, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """For each stretch of ranks whose parts are equally long: those parts in `x.whole`, and in the padded `rows`."""
    start = rank = 0
    for length, stretch in groupby(x.sizes):
        count = len(list(stretch))
        if length:
            yield x.whole[start : start + count * length].view(count, length), rows[rank : rank + count, :length]
        start, rank = start + count * length, rank + count


def _by_rank(wholes: Sequence[tuple[Tensor, Sequence[int]]]) -> tuple[list[Tensor], list[int]]:
    """The pieces of all tensors, with rank 0's first and no empty one, and how many elements each rank has."""
    pieces = zip(*(whole.split_with_sizes(sizes) for whole, sizes in wholes))
    lengths = [sum(own) for own in zip(*(sizes for _, sizes in wholes))]
    return [piece for own in pieces for piece in own if len(piece)], lengths


def _is_native(dtype: torch.dtype, op: ReduceOp) -> bool:
    """NCCL has no int16 and no complex product, and its max and min drop NaN. PyTorch adapts its ops to booleans."""
    if dtype.is_floating_point or dtype.is_complex:
        return op in (ReduceOp.SUM, ReduceOp.AVG) or (op is ReduceOp.PRODUCT and not dtype.is_complex)
    return dtype is not torch.int16


def _pads_well(tensors: Sequence[_Divided]) -> bool:
    needed = sum(x.whole.nbytes for x in tensors)
    padded = sum(len(x.sizes) * max(x.sizes) * x.whole.itemsize for x in tensors)
    return padded - needed <= max(needed, _PADDING)


def _op(op: ReduceOp) -> dist.ReduceOp:
    return getattr(dist.ReduceOp, op.name)


def _bytes(x: Tensor) -> Tensor:
    return flat(x).view(torch.uint8)


def _real(x: Tensor) -> Tensor:
    return x.view(x.dtype.to_real()) if x.is_complex() else x


class NcclBackend:
    name = "nccl"
    priority = 40
    device_types = (DeviceType.CUDA, DeviceType.ROCM)

    def is_available(self) -> bool:
        return communicator.is_available()

    def create(self, members: Members) -> Transport | None:
        if members.size == 1:
            return Alone(members)
        names = [name for own in members.exchange(communicator.identify(members.device)) for name in own]
        if len(set(names)) < len(names):  # NCCL refuses two ranks on one GPU.
            return None
        return NcclTransport(members)
