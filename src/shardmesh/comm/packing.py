"""Between the tensors that callers pass and the contiguous, separate runs of memory that transports take."""

import ctypes
from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from shardmesh.comm.calls import describe
from shardmesh.comm.pages import fresh
from shardmesh.comm.plans import CollectivePlan, Cut

_NEVER = -(2**62)

copy_bytes = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
)
"""`ctypes.memmove` that keeps the GIL, which can take longer to get back than a message takes to copy."""


def check_tensors(value: Any, what: str = "a collective takes") -> list[Tensor]:
    """A tensor, or a list of tensors on one device, as a list."""
    tensors = list(value) if isinstance(value, (list, tuple)) else [value]
    for x in tensors:
        if not isinstance(x, Tensor):
            raise TypeError(f"{what} tensors, not {type(x).__name__}")
        if type(x) is not Tensor and type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise TypeError(f"{what} plain tensors, not {type(x).__name__}: pass its local data, as from to_local()")
        if x.layout is not torch.strided or x.is_nested or x.is_quantized:
            raise TypeError(f"{what} dense tensors: convert a sparse, nested or quantized one first")
        try:
            address = x.data_ptr()
        except RuntimeError:
            raise TypeError(
                f"{what} tensors with memory of their own, which those inside torch.vmap, torch.func.grad and the like "
                "lack: call it outside the transform, on the whole batch"
            ) from None
        if address <= x.storage_offset() * x.itemsize and not x.is_meta and x.numel():
            raise ValueError(f"{what} tensors with data, but the storage of {describe(x.dtype, x.shape)} was freed")
        if x is not tensors[0] and x.device != tensors[0].device:
            raise ValueError(f"{what} tensors on one device, not on {tensors[0].device} and {x.device}")
    return tensors


def check_outputs(out: Any, plan: CollectivePlan, inputs: Sequence[Tensor]) -> list[Tensor]:
    outputs = check_tensors(out, "out takes")
    if len(outputs) != len(inputs):
        raise ValueError(f"out has {len(outputs)} tensors for {len(inputs)} inputs")
    check_writable(outputs)
    for output, shape, x in zip(outputs, plan.shapes, inputs):
        if output.shape != shape or output.dtype != x.dtype or output.device != x.device:
            raise ValueError(
                f"out is {describe(output.dtype, output.shape)} on {output.device}, "
                f"but {plan.call.name} gives {describe(x.dtype, shape)} on {x.device}"
            )
    return outputs


def check_writable(tensors: Sequence[Tensor]) -> None:
    for x in tensors:
        if not x.is_contiguous() and any(stride == 0 and length > 1 for stride, length in zip(x.stride(), x.shape)):
            raise ValueError("cannot write to an expanded tensor, whose elements share memory: clone() it first")


def as_tensor(data: bytearray) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8, device="cpu")


def is_dense(x: Tensor) -> bool:
    return x.is_contiguous() and not x.is_conj() and not x.is_neg()


def pack(x: Tensor, cut: Cut = None) -> Tensor:
    """The values of `x` in one run of memory, with the ranks' parts one after another."""
    if cut is None:
        return x if is_dense(x) else fresh(x, x.shape).copy_(x)
    packed = fresh(x, [x.numel()])
    for run, part in _runs(packed, x, cut):
        run.copy_(part)
    return packed


def _runs(packed: Tensor, whole: Tensor, cut: tuple[int, tuple[int, ...]]) -> list[tuple[Tensor, Tensor]]:
    parts = whole.split_with_sizes(cut[1], cut[0])
    runs = packed.view(-1).split_with_sizes([prod(part.shape) for part in parts])
    return [(run.view(part.shape), part) for run, part in zip(runs, parts)]


def unpack(packed: Tensor, output: Tensor, cut: Cut) -> None:
    for run, part in [(packed, output)] if cut is None else _runs(packed, output, cut):
        part.copy_(run)


def landing(
    plan: CollectivePlan, rank: int, sources: Sequence[Tensor], outputs: Sequence[Tensor], new: bool
) -> list[Tensor]:
    """Where the transport should write: the outputs themselves, or stand-ins for those that it could not take."""
    direct = [cut is None and (new or is_dense(output)) for output, cut in zip(outputs, plan.joins)]
    if not new and any(direct) and _overlap(plan, rank, sources, outputs, direct):
        direct = [False] * len(outputs)
    return [x if ok else fresh(x, x.shape) for x, ok in zip(outputs, direct)]


def needs_no_copy(plan: CollectivePlan, rank: int, inputs: Sequence[Tensor], out: Sequence[Tensor] | None) -> bool:
    """Whether a transport that takes views can use these very tensors."""
    for x in inputs if not out or out is inputs else (*inputs, *out):
        if x.is_conj() or x.is_neg():
            return False
    return not out or not _overlap(plan, rank, inputs, out, [True] * len(out))


def extent(x: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if x.is_contiguous():
        return x.nbytes
    return (1 + sum((length - 1) * stride for length, stride in zip(x.shape, x.stride()))) * x.itemsize


def alias(plan: CollectivePlan, rank: int, index: int, source: Tensor, output: Tensor) -> int:
    """How many bytes into an output its input may start and still share memory with it, or else `_NEVER`."""
    dense = source.is_contiguous() and output.is_contiguous()
    if plan.method in ("all_reduce", "broadcast") and (dense or source.stride() == output.stride()):
        return 0
    if plan.method == "all_gather" and dense and plan.joins[index] is None:
        return sum(plan.call.counts[index][:rank]) * source.itemsize
    return _NEVER


def _overlap(
    plan: CollectivePlan, rank: int, sources: Sequence[Tensor], outputs: Sequence[Tensor], direct: list[bool]
) -> bool:
    """Whether an output may share memory with another tensor, other than in the ways that transports allow."""
    in_place = plan.method in ("all_reduce", "broadcast")
    if in_place and len(outputs) == 1 and sources[0] is outputs[0]:
        return False
    spans = []
    for index, (source, output) in enumerate(zip(sources, outputs)):
        start, written = source.data_ptr(), output.data_ptr()
        if direct[index]:
            spans.append((written, nbytes := extent(output), True))
            if source is output and in_place:
                continue
            if 0 <= start - written < nbytes and start - written == alias(plan, rank, index, source, output):
                continue
        spans.append((start, extent(source), False))
    any_end = written_end = 0
    for start, nbytes, is_written in sorted(spans):
        if nbytes and start < (any_end if is_written else written_end):
            return True
        any_end = max(any_end, start + nbytes)
        written_end = max(written_end, start + nbytes) if is_written else written_end
    return False
