"""GPU tensors through NCCL, which on ROCm is RCCL.

The group has compared headers on the CPU by now. Each operation runs on NCCL's own stream, after what the current
stream has queued, and `wait` orders the current stream after it. Nothing here waits for the device.
"""

import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardmesh._torch.distributed import make_nccl, operation, options
from shardmesh.comm.calls import Call, ReduceOp, fold
from shardmesh.comm.plans import even_sizes
from shardmesh.comm.transports.alone import Alone
from shardmesh.comm.transports.base import DeviceType, Members, Tensors, Transport, copy_all, flat
from shardmesh.comm.transports.network.connect import patience
from shardmesh.comm.transports.network.gloo import Counts
from shardmesh.comm.transports.shm import segment
from shardmesh.errors import CommunicationError

_PADDING = 1 << 20
"""Uneven parts are padded to the longest, unless that doubles the bytes and adds more than this many."""


class NcclTransport(Transport):
    """NCCL takes equal parts, and reduces only some dtypes as PyTorch does. The rest is built from what it has."""

    def __init__(self, members: Members, group: dist.ProcessGroup) -> None:
        super().__init__(members)
        self._nccl = group

    def barrier(self, call: Call) -> None:
        pass

    def broadcast(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        for source, target in zip(inputs, outputs):
            if self.rank == call.root:
                copy_all([source], [target])
            self._broadcast(target, call.root)

    def all_reduce(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        native = []
        for source, target in zip(map(flat, inputs), map(flat, outputs)):
            if not source.numel():
                continue
            if _is_native(source.dtype, call.op):
                copy_all([source], [target])
                native.append([_real(target)])
            else:
                sizes = even_sizes(source.numel(), self.size)
                own = self._fold(source, sizes, call.op, source.new_empty(sizes[self.rank]))
                self._all_gather([own], [target], [sizes])
        for (tensors,) in _by_dtype(native):
            self._run("allreduce_coalesced", tensors, options("AllreduceCoalesced", reduceOp=_op(call.op)))

    def reduce_scatter(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        even, padded = [], []
        for source, target, sizes in zip(map(flat, inputs), map(flat, outputs), call.counts):
            if not source.numel():
                continue
            if not _is_native(source.dtype, call.op):
                self._fold(source, sizes, call.op, target)
            elif min(sizes) == max(sizes):
                even.append([_real(target), _real(source)])
            elif _pads_well(sizes, source.itemsize):
                rows, row = source.new_zeros(self.size, max(sizes)), source.new_empty(max(sizes))
                for place, run in zip(rows, source.split_with_sizes(sizes)):
                    place[: len(run)] = run
                even.append([_real(row), _real(rows.view(-1))])
                padded.append((row[: len(target)], target))
            else:
                for root, run in enumerate(source.split_with_sizes(sizes)):
                    if len(run):  # Only the root's tensor is written.
                        total = target.copy_(run) if root == self.rank else run
                        self._run("reduce", [_real(total)], options("Reduce", reduceOp=_op(call.op), rootRank=root))
        for parts, wholes in _by_dtype(even):
            self._run("reduce_scatter_single_coalesced", parts, wholes, options("ReduceScatter", reduceOp=_op(call.op)))
        for source, target in padded:
            target.copy_(source)

    def all_gather(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        self._all_gather(inputs, outputs, call.counts)

    def all_to_all(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        if call.nbytes:
            self._swap(inputs[0], outputs[0], call.counts[self.rank], [row[self.rank] for row in call.counts])

    def _all_gather(self, inputs: Tensors, outputs: Tensors, counts: Counts) -> None:
        even, padded = [], []
        for source, target, sizes in zip(map(flat, inputs), map(flat, outputs), counts):
            if not target.numel():
                continue
            if min(sizes) == max(sizes):
                even.append([_bytes(target), _bytes(source)])
            elif _pads_well(sizes, source.itemsize):
                rows = source.new_empty(self.size, max(sizes))
                rows[self.rank, : len(source)] = source
                even.append([_bytes(rows), _bytes(rows[self.rank])])
                padded.append(([row[:size] for row, size in zip(rows, sizes)], target))
            else:
                runs = target.split_with_sizes(sizes)
                copy_all([source], [runs[self.rank]])
                for root, run in enumerate(runs):
                    self._broadcast(run, root)
        for wholes, parts in _by_dtype(even):
            self._run("all_gather_single_coalesced", wholes, parts, options("Allgather"))
        for trimmed, target in padded:
            torch.cat(trimmed, out=target)

    def _broadcast(self, x: Tensor, root: int) -> None:
        if x.numel():
            self._run("broadcast", [_bytes(x)], options("Broadcast", rootRank=root))

    def _swap(self, source: Tensor, target: Tensor, sent: Sequence[int], received: Sequence[int]) -> None:
        sizes = ([count * source.itemsize for count in counts] for counts in (received, sent))
        self._run("all_to_all_single", _bytes(target), _bytes(source), *sizes, options("AllToAll"))

    def _fold(self, source: Tensor, sizes: Sequence[int], op: ReduceOp, out: Tensor) -> Tensor:
        """A reduce-scatter in which NCCL only moves the parts."""
        parts = source.new_empty(self.size, sizes[self.rank])
        self._swap(source, parts, sizes, [sizes[self.rank]] * self.size)
        return fold(parts.unbind(), op, out)

    def _run(self, name: str, *arguments: Any) -> None:
        try:
            operation(self._nccl, name)(*arguments).wait()
        except dist.DistError as error:
            message = f'NCCL failed in group "{self.members.name}": {error}\nSet NCCL_DEBUG=WARN to hear its reason.'
            raise CommunicationError(message, rank=self.rank, backend=self.members.backend) from None

    def close(self, error: CommunicationError | None) -> None:
        """Aborting frees a stream that waits for a lost rank. Either way out may wait for the others, so we do not."""
        if error is None and self.members.device.type == "cuda":
            with suppress(RuntimeError):
                torch.cuda.synchronize(self.members.device)  # Others need this rank's queued collectives to end.
        leaving = threading.Thread(target=self._nccl.abort if error else self._nccl.shutdown, daemon=True)
        leaving.start()
        leaving.join(0.2 if error else 2)


def _is_native(dtype: torch.dtype, op: ReduceOp) -> bool:
    """NCCL has no int16 and no complex product, and its max and min drop NaN. PyTorch adapts its ops to booleans."""
    if dtype.is_floating_point or dtype.is_complex:
        return op in (ReduceOp.SUM, ReduceOp.AVG) or (op is ReduceOp.PRODUCT and not dtype.is_complex)
    return dtype is not torch.int16


def _pads_well(sizes: Sequence[int], itemsize: int) -> bool:
    return (len(sizes) * max(sizes) - sum(sizes)) * itemsize <= max(sum(sizes) * itemsize, _PADDING)


def _op(op: ReduceOp) -> Any:
    return getattr(dist.ReduceOp, op.name)


def _bytes(x: Tensor) -> Tensor:
    return flat(x).view(torch.uint8)


def _real(x: Tensor) -> Tensor:
    return x.view(x.dtype.to_real()) if x.is_complex() else x


def _by_dtype(rows: Iterable[list[Tensor]]) -> list[list[list[Tensor]]]:
    """The columns of the rows of each dtype: one launch takes many tensors, but of one dtype."""
    batches = defaultdict(list)
    for row in rows:
        batches[row[0].dtype].append(row)
    return [list(map(list, zip(*batch))) for batch in batches.values()]


def identify(device: torch.device) -> list[str]:
    """Names for a GPU, of which ranks that share it have at least one in common. MIG slices share a PCI address."""
    gpu: Any = torch.cuda.get_device_properties(device)
    return [str(gpu.uuid), f"{segment.host_key()} {gpu.pci_domain_id}:{gpu.pci_bus_id}:{gpu.pci_device_id}"]


class NcclBackend:
    name = "nccl"
    priority = 40
    device_types = (DeviceType.CUDA, DeviceType.ROCM)

    def is_available(self) -> bool:
        return dist.is_nccl_available() and torch.cuda.device_count() > 0  # Counting starts no CUDA context.

    def create(self, members: Members) -> Transport | None:
        if members.size == 1:
            return Alone(members)
        names = [name for own in members.exchange(identify(members.device)) for name in own]
        if len(set(names)) < len(names):  # NCCL refuses two ranks on one GPU.
            return None
        store = dist.PrefixStore(members.key, members.store)
        return NcclTransport(members, make_nccl(store, members.rank, members.size, members.device, patience(members)))
