"""Normalisation, convolution and pooling."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardmesh._torch.tensor import BATCH_NORMS
from shardmesh.tensor.registry import rule, writes
from shardmesh.tensor.rules.across import widened
from shardmesh.tensor.rules.reductions import along
from shardmesh.tensor.rules.sequences import with_halo
from shardmesh.tensor.solver import Composite, Operand, Rule, Solution, Unsupported


def _normalised(func: Any, x: Operand, shape: Any, weight: Any, bias: Any, eps: Any, centred: bool) -> Rule | Composite:
    if not 0 < len(shape) <= x.ndim or x.shape[-len(shape) :] != tuple(shape):
        raise Unsupported
    dims = list(range(x.ndim - len(shape), x.ndim))
    fits = all(y is None or y.shape == tuple(shape) for y in (weight, bias)) and x.dtype.is_floating_point
    if not (x.layout.axes(dims) and fits):
        return along(x, dims)

    def run(x: Tensor, normalized_shape: Any, weight: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        kind = func(torch.zeros(1, dtype=x.dtype, device=x.device), [1]).dtype  # Autocast has a say in this.
        y = widened(x)
        if centred:
            y = y - y.mean(dims, True)
        y = y * (y.square().mean(dims, True) + (torch.finfo(y.dtype).eps if eps is None else eps)).rsqrt()
        y = y if weight is None else y * weight
        return (y if bias is None else y + (args[0] if args else kwargs["bias"])).to(kind)

    return Composite(run)


@rule("F.layer_norm torch.layer_norm")
def layer_norm(
    func: Any,
    x: Operand,
    shape: Sequence[int],
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> Rule | Composite:
    return _normalised(func, x, shape, weight, bias, eps, centred=True)


@rule("F.rms_norm torch.rms_norm")
def rms_norm(
    func: Any, x: Operand, shape: Sequence[int], weight: Operand | None = None, eps: float | None = None
) -> Rule | Composite:
    return _normalised(func, x, shape, weight, None, eps, centred=False)


@rule("F.group_norm F.pixel_shuffle F.pixel_unshuffle")
def per_sample(func: Any, x: Operand, *args: Any, **kwargs: Any) -> Rule:
    # Group norm refuses a lone value for each channel, which a shard of one sample could be.
    if x.ndim < (3 if func.__name__ == "group_norm" else 4) or x.shape[2:].numel() == 1:
        raise Unsupported
    # A sample of zeros could put NaN in the gradient of group norm's weight, and it accepts an empty batch.
    return along(x, range(1, x.ndim), pads=func.__name__ != "group_norm")


def _statistics(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    updates = kwargs.get("training", kwargs.get("use_input_stats"))
    return [*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")] if updates else []


# These kernels update their running statistics without counting a write.
writes("F.batch_norm F.instance_norm", _statistics)
writes("torch.batch_norm torch.instance_norm native_batch_norm", lambda args, kwargs: args[3:5])
writes(BATCH_NORMS, lambda args, kwargs: args[3:5])


@rule("F.batch_norm")
def batch_norm(func: Any, x: Operand, *args: Any, training: bool = False, **kwargs: Any) -> Rule:
    if training:
        raise Unsupported
    return along(x, [x.dim(1)], pads=True)


def _along_sequence(
    x: Operand, weight: Operand, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Solution | None:
    stride, padding, dilation = (
        n[0] if isinstance(n, list | tuple) and len(n) == 1 else n for n in (stride, padding, dilation)
    )
    if stride != 1 or type(padding) is not int or type(dilation) is not int:
        return None
    return with_halo(x, weight, padding, dilation, groups)


@rule("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
def convolution(func: Any, x: Operand, weight: Operand, *args: Any, **kwargs: Any) -> Rule | Solution:
    if x.ndim != weight.ndim:  # No batch.
        raise Unsupported
    if func is torch.conv1d and x.ndim == 3 and (halo := _along_sequence(x, weight, *args, **kwargs)):
        return halo
    groups, whole = args[4] if len(args) > 4 else kwargs.get("groups", 1), [None] * (x.ndim - 2)
    bias = args[0] if args else kwargs.get("bias")
    depthwise = groups == x.shape[1] == weight.shape[0]
    if "transpose" in func.__name__ or not (depthwise or groups == 1):
        return along(x, range(1, x.ndim), pads=True)

    def kernel(x: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return func(x, weight, *args[:4], **{**kwargs, "groups": len(weight)})

    operands: dict[Operand, Any] = {x: ["n", "c" if depthwise else None, *whole], weight: ["c", None, *whole]}
    operands |= {} if bias is None else {bias: "c"}
    return Rule(operands, ["n", "c", *whole], kernel=lambda _: kernel if depthwise else None, pads=True)


@rule("F.glu")
def glu(func: Any, x: Operand, dim: int = -1) -> Rule | Composite:
    if not x.layout.axes([x.dim(dim)]) or x.shape[dim] % 2 or not x.shape[dim]:
        return along(x, [x.dim(dim)], pads=True)

    def run(x: Tensor, *_: Any, **__: Any) -> Tensor:
        value, gate = x.chunk(2, dim)
        return value * gate.sigmoid()

    return Composite(run)


_POOLS = "avg_pool# max_pool# max_pool#_with_indices lp_pool# adaptive_avg_pool# adaptive_max_pool#"


@rule(" ".join(f"F.{name.replace('#', f'{n}d')}" for name in _POOLS.split() for n in (1, 2, 3)))
@rule(" ".join(f"F.adaptive_max_pool{n}d_with_indices" for n in (1, 2, 3)))
def pool(func: Any, x: Operand, *args: Any, **kwargs: Any) -> Rule:
    spatial = next(int(character) for character in func.__name__ if character.isdigit())
    return along(x, range(x.dim(-spatial), x.ndim), pads=True)


@rule("F.interpolate")
def interpolate(func: Any, x: Operand, *args: Any, **kwargs: Any) -> Rule:
    return along(x, range(2, x.ndim), pads=True)
