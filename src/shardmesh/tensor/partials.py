"""Gradients between a Partial DTensor and its plain parts.

Inside a DTensor the gradient of a partial value is that of the reduced value. A part's own gradient is the same
for a sum, and otherwise differs by the derivative of the reduction.
"""

from typing import Any

import torch
from torch import Tensor

from shardmesh.layout import Layout, Partial
from shardmesh.tensor.routes import Route, Step, stacked


class _Substitute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None


def substitute(source: Tensor, values: Tensor) -> Tensor:
    """`values`, with its gradient going to `source` unchanged."""
    return _Substitute.apply(source, values.detach())


def _is_special(local: Tensor, layout: Layout) -> bool:
    if not (layout.is_partial and local.requires_grad and torch.is_grad_enabled()):
        return False
    return any(isinstance(p, Partial) and p.op != "sum" for p in layout.placements)


def _reduce(local: Tensor, layout: Layout) -> Tensor:
    """The reduced value, by functions whose derivatives autograd knows."""
    reductions: Any = {"sum": torch.sum, "avg": torch.mean, "product": torch.prod, "max": torch.amax, "min": torch.amin}
    for axis, p in enumerate(layout.placements):
        if isinstance(p, Partial):
            local = reductions[p.op](stacked(local, layout.mesh.group(axis), "partial"), 0)
    return local


def enter_partial(part: Tensor, layout: Layout) -> Tensor:
    """The shard of a DTensor made from `part`."""
    if part.dtype == torch.bool and Partial() in layout.placements:
        raise TypeError('A sum of bools is not linear. Use Partial("max") for "any", or cast the parts to integers.')
    return substitute(_reduce(part, layout), part) if _is_special(part, layout) else part


def leave_partial(local: Tensor, layout: Layout) -> Tensor:
    """The plain part. Its backward undoes that of `enter_partial`, so that a round trip changes nothing."""
    if not _is_special(local, layout):
        return local
    part = local.detach().requires_grad_()
    (slope,) = torch.autograd.grad(_reduce(part, layout), part, torch.ones_like(part))
    group = layout.mesh.group(*(axis for axis, p in enumerate(layout.placements) if p.is_partial()))

    def project(grad: Tensor, label: str) -> Tensor:
        along, norm = group.all_reduce([grad * slope, slope * slope], label=label)
        return torch.where(norm == 0, 0, along / norm)

    return Route([Step(None, project, None)])(local, "to_local")
