"""From a collective's signature to its plan: validation, the header, and the shapes of the results.

Every function here is pure, and takes the caller's rank and the group's size first, so that plans can be cached.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch

from shardmesh.comm.calls import Call, ReduceOp, describe

Shape = tuple[int, ...]
Spec = tuple[torch.dtype, Shape]
Sizes = tuple[int, ...]
Cut = tuple[int, Sizes] | None
"""A dimension and each rank's length along it; None where the ranks' parts already follow each other in memory."""

_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_COMPLEX = (torch.complex64, torch.complex128)


@dataclass(frozen=True, slots=True)
class CollectivePlan:
    """How one rank carries out a collective: the transport's method, and for each tensor its result and cuts."""

    method: str
    call: Call
    shapes: Sequence[Shape]
    splits: list[Cut]
    joins: list[Cut]
    has_result: bool = True


def even_sizes(length: int, parts: int) -> Sizes:
    """The lengths that `torch.tensor_split` gives."""
    base, extra = divmod(length, parts)
    return (base + 1,) * extra + (base,) * (parts - extra)


def check_rank(what: str, value: Any, size: int) -> int:
    if not 0 <= operator.index(value) < size:
        raise ValueError(f"{what} {value} is outside the group: its ranks are 0 to {size - 1}")
    return operator.index(value)


def check_dim(dim: int, shape: Shape) -> int:
    """A non-negative dimension. A scalar counts as one element along dimension 0."""
    ndim = max(len(shape), 1)
    if not -ndim <= operator.index(dim) < ndim:
        raise IndexError(f"dim {dim} is out of range for a tensor of shape {list(shape)}")
    return operator.index(dim) % ndim


def _check_op(op: Any, specs: Sequence[Spec]) -> ReduceOp:
    op = ReduceOp(op)
    for dtype, _ in specs:
        if dtype not in _INTEGERS + _FLOATS + _COMPLEX:
            raise TypeError(f"cannot reduce {dtype}: convert it to a wider dtype first")
        if op is ReduceOp.AVG and dtype in _INTEGERS:
            raise ValueError(f'cannot average {dtype}: convert it to a floating dtype, or use "sum" and divide')
        if op in (ReduceOp.MAX, ReduceOp.MIN) and dtype in _COMPLEX:
            raise ValueError(f"cannot take the {op} of {dtype}: complex numbers have no order; reduce abs() instead")
    return op


def _check_sizes(sizes: Sizes, size: int) -> Sizes:
    if len(sizes) != size or min(sizes) < 0:
        raise ValueError(f"sizes must be one length, zero or more, for each of the {size} ranks; got {list(sizes)}")
    return sizes


@dataclass(frozen=True)
class _Parts:
    """A whole tensor that is cut into one part for each rank."""

    dtype: torch.dtype
    shape: Shape
    dim: int
    sizes: Sizes

    @classmethod
    def of_whole(cls, size: int, spec: Spec, dim: int, sizes: Sizes | None) -> "_Parts":
        dim, shape = check_dim(dim, spec[1]), tuple(spec[1]) or (1,)
        sizes = even_sizes(shape[dim], size) if sizes is None else _check_sizes(sizes, size)
        if sum(sizes) != shape[dim]:
            raise ValueError(f"sizes {list(sizes)} add up to {sum(sizes)}, but dim {dim} of {list(shape)} does not")
        return cls(spec[0], shape, dim, sizes)

    @classmethod
    def of_part(cls, rank: int, size: int, spec: Spec, dim: int, sizes: Sizes | None) -> "_Parts":
        dim, shape = check_dim(dim, spec[1]), tuple(spec[1]) or (1,)
        sizes = (shape[dim],) * size if sizes is None else _check_sizes(sizes, size)
        if sizes[rank] != shape[dim]:
            raise ValueError(f"sizes {list(sizes)} gives rank {rank} {sizes[rank]} along dim {dim}, not {list(shape)}")
        return cls(spec[0], _with(shape, dim, sum(sizes)), dim, sizes)

    def part(self, rank: int) -> Shape:
        return _with(self.shape, self.dim, self.sizes[rank])

    @property
    def counts(self) -> Sizes:
        row = prod(_with(self.shape, self.dim, 1))
        return tuple(length * row for length in self.sizes)

    @property
    def cut(self) -> Cut:
        return (self.dim, self.sizes) if prod(self.shape[: self.dim]) > 1 and len(self.sizes) > 1 else None

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def text(self, *, whole: bool) -> str:
        """The tensor that each rank passes: the whole, or its own part."""
        dim = f" dim={self.dim}" if self.dim else ""
        if whole:
            even = self.sizes == even_sizes(self.shape[self.dim], len(self.sizes))
            return describe(self.dtype, self.shape) + dim + ("" if even else f" sizes={list(self.sizes)}")
        if len(set(self.sizes)) == 1:
            return describe(self.dtype, self.part(0)) + dim
        return f"{describe(self.dtype, _with(self.shape, self.dim, '*'))}{dim} sizes={list(self.sizes)}"


def _with(shape: Shape, dim: int, length: Any) -> Shape:
    return (*shape[:dim], length, *shape[dim + 1 :])


def _detail(texts: Sequence[str], device: str) -> str:
    return ", ".join(texts) + ("" if device == "cpu" else f" on {device}")


def _whole(name: str, specs: Sequence[Spec], device: str, **header: Any) -> Call:
    nbytes = sum(prod(shape) * dtype.itemsize for dtype, shape in specs)
    return Call(name, _detail([describe(*spec) for spec in specs], device), nbytes=nbytes, **header)


def _parted(name: str, parts: Sequence[_Parts], device: str, *, whole: bool, **header: Any) -> Call:
    header.setdefault("counts", [part.counts for part in parts])
    detail = _detail([part.text(whole=whole) for part in parts], device)
    return Call(name, detail, nbytes=sum(part.nbytes for part in parts), **header)


def _per_tensor(sizes: Sequence[Sizes | None] | None, specs: Sequence[Spec]) -> Sequence[Sizes | None]:
    if sizes is not None and len(sizes) != len(specs):
        raise ValueError(f"sizes must have one sequence for each of the {len(specs)} tensors, not {len(sizes)}")
    return sizes or [None] * len(specs)


@functools.cache
def settled(build: Callable[..., CollectivePlan]) -> Callable[..., CollectivePlan]:
    """What builds the plans of `build` for calls that an earlier exchange has settled."""

    def build_settled(*arguments: object) -> CollectivePlan:
        plan = build(*arguments)
        plan.call.settle()
        return plan

    return build_settled


def broadcast(rank: int, size: int, specs: Sequence[Spec], device: str, label: str, root: int) -> CollectivePlan:
    call = _whole("broadcast", specs, device, label=label, root=check_rank("root", root, size))
    return CollectivePlan("broadcast", call, [shape for _, shape in specs], [None] * len(specs), [None] * len(specs))


def all_reduce(rank: int, size: int, specs: Sequence[Spec], device: str, label: str, op: Any) -> CollectivePlan:
    call = _whole("all_reduce", specs, device, label=label, op=_check_op(op, specs))
    return CollectivePlan("all_reduce", call, [shape for _, shape in specs], [None] * len(specs), [None] * len(specs))


def reduce(rank: int, size: int, specs: Sequence[Spec], device: str, label: str, op: Any, root: int) -> CollectivePlan:
    """A reduce-scatter in which the root's part is everything."""
    root = check_rank("root", root, size)
    counts = [_with((0,) * size, root, prod(shape)) for _, shape in specs]
    call = _whole("reduce", specs, device, label=label, op=_check_op(op, specs), root=root, counts=counts)
    shapes = [shape if rank == root else (0,) for _, shape in specs]
    return CollectivePlan(
        "reduce_scatter", call, shapes, [None] * len(specs), [None] * len(specs), has_result=rank == root
    )


def reduce_scatter(
    rank: int, size: int, specs: Sequence[Spec], device: str, label: str, op: Any, dim: int, sizes: Any
) -> CollectivePlan:
    parts = [_Parts.of_whole(size, spec, dim, own) for spec, own in zip(specs, _per_tensor(sizes, specs))]
    call = _parted("reduce_scatter", parts, device, whole=True, label=label, op=_check_op(op, specs))
    return CollectivePlan(
        "reduce_scatter", call, [p.part(rank) for p in parts], [p.cut for p in parts], [None] * len(specs)
    )


def all_gather(
    rank: int, size: int, specs: Sequence[Spec], device: str, label: str, dim: int, sizes: Any, name: str = "all_gather"
) -> CollectivePlan:
    parts = [_Parts.of_part(rank, size, spec, dim, own) for spec, own in zip(specs, _per_tensor(sizes, specs))]
    call = _parted(name, parts, device, whole=False, label=label)
    return CollectivePlan("all_gather", call, [p.shape for p in parts], [None] * len(specs), [p.cut for p in parts])


def scatter(
    rank: int, size: int, _: Sequence[Spec], device: str, label: str, spec: Spec, root: int, dim: int, sizes: Any
) -> CollectivePlan:
    """An all-to-all in which only the root sends. The others pass an empty tensor."""
    parts = _Parts.of_whole(size, spec, dim, sizes)
    counts = _with(((0,) * size,) * size, root, parts.counts)  # type: ignore[arg-type]
    call = _parted("scatter", [parts], device, whole=True, label=label, root=root, counts=counts)
    return CollectivePlan("all_to_all", call, [parts.part(rank)], [parts.cut if rank == root else None], [None])


def gather(
    rank: int, size: int, specs: Sequence[Spec], device: str, label: str, root: int, dim: int, sizes: Any
) -> CollectivePlan:
    """An all-to-all in which only the root receives."""
    parts = _Parts.of_part(rank, size, specs[0], dim, sizes)
    counts = [_with((0,) * size, root, count) for count in parts.counts]
    call = _parted("gather", [parts], device, whole=False, label=label, root=root, counts=counts)
    shape, cut = (parts.shape, parts.cut) if rank == root else ((0,), None)
    return CollectivePlan("all_to_all", call, [shape], [None], [cut])


def all_to_all(
    rank: int,
    size: int,
    specs: Sequence[Spec],
    device: str,
    label: str,
    split_dim: int,
    concat_dim: int,
    split_sizes: Sizes | None,
    concat_sizes: Sizes | None,
) -> CollectivePlan:
    """Every rank splits alike. Along two different dimensions, that moves a tensor from one sharding to another."""
    sent = _Parts.of_whole(size, specs[0], split_dim, split_sizes)
    received = _Parts.of_part(rank, size, (sent.dtype, sent.part(rank)), concat_dim, concat_sizes)
    if sent.dim == received.dim:
        counts, text = [sent.counts] * size, sent.text(whole=True)
    else:
        row = prod(_with(_with(sent.shape, sent.dim, 1), received.dim, 1))
        counts = [tuple(row * held * length for length in sent.sizes) for held in received.sizes]
        whole = _with(sent.shape, received.dim, sum(received.sizes))
        text = f"{describe(sent.dtype, whole)} from dim {received.dim} {list(received.sizes)}"
        text += f" to dim {sent.dim} {list(sent.sizes)}"
    return _exchange(sent, received, _detail([text], device), label, counts)


def ragged_all_to_all(
    rank: int, size: int, specs: Sequence[Spec], device: str, label: str, dim: int, lengths: Sequence[Sizes]
) -> CollectivePlan:
    """Along one dimension, rank `s` sends `lengths[s][r]` to rank `r`."""
    sent = _Parts.of_whole(size, specs[0], dim, lengths[rank])
    received = _Parts.of_part(rank, size, (sent.dtype, sent.part(rank)), dim, tuple(row[rank] for row in lengths))
    row = prod(_with(sent.shape, sent.dim, 1))
    counts = [tuple(row * length for length in sizes) for sizes in lengths]
    return _exchange(
        sent, received, _detail([describe(sent.dtype, _with(sent.shape, dim, "*"))], device), label, counts
    )


def _exchange(sent: _Parts, received: _Parts, detail: str, label: str, counts: Sequence[Sizes]) -> CollectivePlan:
    nbytes = max(*map(sum, counts), *map(sum, zip(*counts))) * sent.dtype.itemsize
    call = Call("all_to_all", detail, label=label, counts=counts, nbytes=nbytes)
    return CollectivePlan("all_to_all", call, [received.shape], [sent.cut], [received.cut])
