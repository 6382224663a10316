"""Foreach functions and fused optimizer kernels: one local call, and at most one collective, for a whole list."""

from collections.abc import Sequence
from math import inf
from typing import Any

import torch
from torch import Tensor

from shardmesh._torch.tensor import FOREACH, FUSED_OPTIMIZERS, UNSCALE_GRADIENTS
from shardmesh.layout import DeviceMesh, Layout
from shardmesh.tensor.dispatch import on_twins, takes_owned
from shardmesh.tensor.dtensor import DTensor, shards_of, wrap
from shardmesh.tensor.registry import OPS, Role, handler, role, rule
from shardmesh.tensor.rules.across import widened
from shardmesh.tensor.rules.pointwise import pointwise
from shardmesh.tensor.snapshot import note_writes

_POINTWISE = """
    abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min clone copy cos cosh div erf erfc exp expm1 floor
    frac lerp lgamma log log10 log1p log2 maximum minimum mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt
    sub tan tanh trunc zero
"""
_ELEMENTWISE = [func for name, func in FOREACH.items() if name.rstrip("_") in _POINTWISE.split()]
# This serves the entries of a list that are not laid out alike, one at a time.
rule(_ELEMENTWISE, exact=False)(pointwise)
role([*FOREACH.values(), *FUSED_OPTIMIZERS, UNSCALE_GRADIENTS], Role.FOREACH)


def _is_list(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and len(value) > 0


def _layouts(tensors: Sequence[Any]) -> list[Layout | None]:
    return [x.sharding if type(x) is DTensor else None for x in tensors]


def _shared(value: Any) -> Any:
    """An argument that all entries use, such as a clipping coefficient."""
    if type(value) is not DTensor:
        return value
    return value._local if value.sharding.is_replicated else value.full_tensor()


def _await_copies(tensors: Sequence[Tensor]) -> None:
    """GradScaler and fused optimizers copy their numbers to the gradients' device with `non_blocking=True`.

    For offloaded gradients that device is the CPU, whose kernels would read the numbers before they had arrived.
    """
    if torch.cuda.is_initialized() and any(x.is_cpu and x.is_pinned() for x in shards_of(tensors)):
        for gpu in range(torch.cuda.device_count()):
            if torch.cuda.memory_reserved(gpu):  # The numbers came from a GPU that is in use.
                torch.cuda.synchronize(gpu)


def _misfits(lists: list[Sequence[Any]], layouts: list[Layout | None]) -> set[int]:
    """The entries for which the function of the shards is not the shard of the function."""
    odd = {i for i, layout in enumerate(layouts) if layout is not None and layout.is_partial}
    for others in lists[1:]:
        if len(others) != len(layouts):
            raise RuntimeError(f"The lists must have the same length, but have {len(layouts)} and {len(others)}.")
        if (theirs := _layouts(others)) != layouts:
            odd.update([i for i, x in enumerate(others) if theirs[i] is not layouts[i] and not _is_constant(x)])
    return odd


def _is_constant(x: Any) -> bool:
    return type(x) is float or not isinstance(x, Tensor) or (type(x) is not DTensor and not (x.ndim or x.requires_grad))


@handler(_ELEMENTWISE)
@handler(FUSED_OPTIMIZERS, writes=lambda args, kwargs: [value for value in args if _is_list(value)])
@takes_owned
def elementwise(func: Any, *args: Any, **kwargs: Any) -> Any:
    op, values = OPS[func], (*args, *kwargs.values())
    lists = [value for value in values if _is_list(value)]
    layouts = _layouts(lists[0])
    odd = _misfits(lists, layouts)
    shared = [value for value in values if isinstance(value, Tensor)]
    _await_copies(shared)
    if any(x.requires_grad or (type(x) is DTensor and x._owner is not None) for x in shared):
        odd = set(range(len(layouts)))

    def arguments(of_list: Any, of_other: Any) -> tuple[list[Any], dict[str, Any]]:
        taken = [of_list(value) if _is_list(value) else of_other(value) for value in values]
        return taken[: len(args)], dict(zip(kwargs, taken[len(args) :]))

    def fitting(entries: Sequence[Any]) -> Sequence[Any]:
        return [x for i, x in enumerate(entries) if i not in odd] if odd else entries

    alone = {i: on_twins(op, *arguments(lambda xs, i=i: [xs[i]], lambda x: x)) for i in sorted(odd)}
    found: Sequence[Tensor] = ()
    if len(odd) < len(layouts):
        shards, named = arguments(lambda xs: shards_of(fitting(xs)), _shared)
        found = func(*shards, **named)
    if op.in_place:
        for written in op.written(args, kwargs):
            note_writes(written)
        return None if func in FUSED_OPTIMIZERS else lists[0]
    results = [y if layout is None else wrap(y, layout) for y, layout in zip(found, fitting(layouts))]
    for i, (y,) in alone.items():
        results.insert(i, y)
    return tuple(results)


def _joint(layouts: Sequence[Layout | None]) -> DeviceMesh:
    return DeviceMesh.joint([layout.mesh for layout in dict.fromkeys(layouts) if layout is not None])


@handler([FOREACH["norm"]])
@takes_owned
def norms(func: Any, tensors: Sequence[Tensor], ord: float = 2, dtype: torch.dtype | None = None) -> Any:
    """Every rank gathers the norms of all shards, and takes the norm of those that make up each tensor."""
    layouts = _layouts(tensors)
    tracked = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    if tracked or ord <= 0 or any(layout is not None and layout.is_partial for layout in layouts):
        return tuple(torch.linalg.vector_norm(x, ord, dtype=dtype) for x in tensors)
    shards, mesh = shards_of(tensors), _joint(layouts)
    if ord == inf:  # It has no value for an empty shard.
        shards = [local if local.numel() or not x.numel() else local.new_zeros(1) for x, local in zip(tensors, shards)]
    cut = [i for i, layout in enumerate(layouts) if layout is not None and not layout.is_replicated]
    halves = {i for i in cut if dtype is None and shards[i].dtype in (torch.float16, torch.bfloat16)}
    found = list(func([local.new_zeros(1) if i in halves else local for i, local in enumerate(shards)], ord, dtype))
    if cut:
        # Half precision is rounded once, at the end, as in one process.
        exact = dict(zip(halves, func([shards[i] for i in halves], ord, torch.float32))) if halves else {}
        counts = {layout: layout.on(mesh).is_first_replica() for layout in set(layouts) if layout is not None}
        device = found[cut[0]].device
        parts = [exact.get(i, found[i]) if counts[layouts[i]] else torch.zeros_like(found[i]) for i in cut]  # type: ignore[index]
        mine = widened(torch.stack([part if part.device == device else part.to(device) for part in parts]))
        totals = torch.linalg.vector_norm(mesh.group().all_gather(mine[None], label="foreach_norm"), ord, 0)
        for i, total in zip(cut, totals.unbind()):
            found[i] = total.to(found[i])
    scalar = Layout.whole(mesh, ())
    return tuple(y if layout is None else wrap(y, scalar) for y, layout in zip(found, layouts))


@handler([FOREACH["max"]])
def maxima(func: Any, tensors: Sequence[Tensor]) -> Any:
    return tuple(x.max() for x in tensors)


@handler([UNSCALE_GRADIENTS], writes=lambda args, kwargs: args[:2])
@takes_owned
def unscale(func: Any, gradients: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """For GradScaler. If any rank finds an overflow, all skip the step."""
    _await_copies([found_inf, inverse_scale])
    (flag,) = shards_of([found_inf])
    func(shards_of(gradients), flag, _shared(inverse_scale))
    note_writes(gradients)
    _joint(_layouts([*gradients, found_inf, inverse_scale])).group().all_reduce_(flag, "max", label="found_inf")
