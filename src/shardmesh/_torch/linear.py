"""`F.linear`, through oneDNN where that is faster.

PyTorch sends float32 products to MKL, which on an AMD processor with AVX-512 runs at half of oneDNN's speed. The choice
depends on the machine and the shapes alone, and never on a timing, so that runs repeat bit for bit.

One product and one derivative serve three kinds of caller:

- Eager code calls them through an autograd function, which costs less than an operator.
- `torch.compile` records the operator `shardmesh::linear`, so compiled code keeps the speed.
- A dispatch mode, such as `FlopCounterMode`, knows only PyTorch's own operators, and so is given those.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardmesh._torch.autograd import in_transform
from shardmesh._torch.tensor import apply_directly

# Multiplications below which oneDNN's fixed cost outweighs its speed. Reading the weight counts as a few more rows.
_WORTHWHILE, _READING = 2**21, 7

_active_modes = torch._C._len_torch_dispatch_stack


@functools.cache
def prefers_onednn() -> bool:
    backends, info = torch.backends, Path("/proc/cpuinfo")
    if not (backends.mkl.is_available() and backends.mkldnn.is_available() and info.exists()):
        return False
    return backends.cpu.get_cpu_capability() == "AVX512" and "AuthenticAMD" in info.read_text()


def _uses_onednn() -> bool:
    return prefers_onednn() and bool(torch.backends.mkldnn.enabled)


# What `torch.compiler.assume_constant_result` does, without importing the compiler.
_uses_onednn._dynamo_marked_constant = True  # type: ignore[attr-defined]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (
        x.is_cpu
        and _uses_onednn()
        and x.numel() * weight.shape[0] + _READING * weight.numel() >= _WORTHWHILE
        and x.numel() > 0
        and all(t is None or (t.is_cpu and t.dtype is torch.float32) for t in (x, weight, bias))
        and not torch.is_autocast_enabled("cpu")
        and x.layout is torch.strided
        and not x.is_nested
        and x.shape[-1:] == weight.shape[1:]
        and (bias is None or bias.shape == weight.shape[:1])
        and not in_transform()
        and torch.autograd.forward_ad._current_level < 0
    ):
        return F.linear(x, weight, bias)
    if torch.compiler.is_compiling():
        # An exported program must run where shardmesh is not installed.
        return (F.linear if torch.compiler.is_exporting() else _operator)(x, weight, bias)
    return _apply(x, weight, bias) if torch.is_grad_enabled() else _product(x, weight, bias)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # Decided under autograd, so that a recomputation saves the same tensors whether or not a mode is active by then.
    if _active_modes():
        return F.linear(x, weight, bias)
    if not (weight.is_contiguous() or weight.t().is_contiguous()):
        weight = weight.contiguous()  # oneDNN has fast kernels for these two layouts only
    bias = None if bias is None else bias.contiguous()  # oneDNN ignores its stride
    if x.ndim == 1:
        return _product(x[None], weight, bias)[0].clone()
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _save(ctx: Any, x: Tensor, weight: Tensor) -> None:
    for_x, for_weight = ctx.needs_input_grad[:2]
    ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
    ctx.transposed = not weight.is_contiguous()


def _gradients(product: Callable[..., Tensor], ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    rows, for_weight = grad.reshape(-1, grad.shape[-1]), None
    with torch.autocast("cpu", enabled=False):
        if x is not None:  # in the weight's own layout, which saves autograd a copy
            columns = x.reshape(-1, x.shape[-1]).t()
            for_weight = product(columns, rows.t(), None).t() if ctx.transposed else product(rows.t(), columns, None)
        for_x = None if weight is None else product(grad, weight.t(), None)
    return for_x, for_weight, rows.sum(0) if ctx.needs_input_grad[2] else None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        _save(ctx, x, weight)
        return _product(x, weight, bias).detach()  # a view that is made in here could not be written

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _gradients(linear, ctx, grad)


_apply = apply_directly(_Linear)

_library = torch.library.Library("shardmesh", "FRAGMENT")
_library.define("linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
_library.impl("linear", _product, "CPU")
_library.impl("linear", lambda x, weight, bias: x.new_empty(*x.shape[:-1], weight.shape[0]), "Meta")
_operator = torch.ops.shardmesh.linear.default
torch.library.register_autograd(
    _operator,
    functools.partial(_gradients, _operator),
    setup_context=lambda ctx, inputs, output: _save(ctx, *inputs[:2]),
    lib=_library,
)
