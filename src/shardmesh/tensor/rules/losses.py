"""Losses: each sample's loss is computed where it lies, and cross-entropy never gathers the vocabulary."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardmesh.tensor.registry import Role, role, rule
from shardmesh.tensor.rules.across import widened
from shardmesh.tensor.rules.pointwise import pointwise
from shardmesh.tensor.solver import Composite, Operand, Rule, Unsupported

_ELEMENTWISE = """
    F.mse_loss F.l1_loss F.smooth_l1_loss F.huber_loss F.binary_cross_entropy F.binary_cross_entropy_with_logits
"""
_OVER_CLASSES = "F.cross_entropy F.nll_loss"


def _reduction(options: dict[str, Any]) -> str:
    reduction = options.get("reduction", "mean")
    legacy = options.get("size_average") is not None or options.get("reduce") is not None
    if legacy or reduction not in ("none", "sum", "mean"):
        raise Unsupported
    return reduction


@rule(_ELEMENTWISE)
def elementwise_loss(func: Any, x: Operand, target: Operand, **options: Any) -> Rule | Composite:
    reduction = _reduction(options)
    if x.shape != target.shape or (options.get("weight") is not None and "entropy" not in func.__name__):
        raise Unsupported
    if reduction == "none":
        return pointwise(func, x, target, **options)
    return Composite(lambda *args, **kwargs: getattr(func(*args, **{**kwargs, "reduction": "none"}), reduction)())


@rule(_OVER_CLASSES)
def cross_entropy(
    func: Any,
    x: Operand,
    target: Operand,
    weight: Operand | None = None,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    **options: Any,
) -> Rule | Composite:
    reduction, classes = _reduction(options), x.dim(int(x.ndim > 1))
    ignored, smoothing = ignore_index, label_smoothing
    samples = [d for d in range(x.ndim) if d != classes]
    soft = func is F.cross_entropy and target.dtype.is_floating_point and target.shape == x.shape
    hard = target.dtype is torch.int64 and list(target.shape) == [x.shape[d] for d in samples]
    fits = (soft or hard) and (weight is None or weight.shape == (x.shape[classes],)) and 0 <= smoothing <= 1
    if not (fits and x.dtype.is_floating_point and x.layout.axes(range(x.ndim))) or 0 in x.shape:
        raise Unsupported
    split = bool(x.layout.axes([classes]))
    if reduction == "none" and not split:
        return Rule({x: range(x.ndim), target: range(x.ndim) if soft else samples}, samples, pads=True)

    def run(x: Tensor, target: Tensor, weight: Any = None, **options: Any) -> Tensor:
        kind = torch.float32 if torch.is_autocast_enabled(x.device.type) and x.dtype.itemsize == 2 else x.dtype
        counted: Any = None if soft else target != ignored
        labels = target if counted is None else target.where(counted, 0)
        shares: Any = counted if soft or weight is None else weight[labels.reshape(-1)].view(labels.shape) * counted
        if not split:
            losses = widened(func(x, target, weight, **{**options, "reduction": "none"}))
        else:
            scores = widened(x)
            shift = scores.logsumexp(classes, True) if func is F.cross_entropy else 0
            weights = 1 if weight is None else weight.view(-1, *[1] * (x.ndim - classes - 1))
            if soft:
                losses = ((shift - scores) * target * weights).sum(classes)
            else:
                losses = (shift - scores.gather(classes, labels.unsqueeze(classes))).squeeze(classes) * shares
            if smoothing:
                losses = (1 - smoothing) * losses + smoothing * ((shift - scores) * weights).mean(classes)
            losses = losses if counted is None else losses.where(counted, 0)
        if reduction != "none":
            count = 1 if reduction == "sum" else losses.numel() if shares is None else shares.sum()
            losses = losses.sum() / count
        return losses.to(kind)

    return Composite(run)


role(f"{_ELEMENTWISE} {_OVER_CLASSES} F.kl_div", Role.LOSS)
