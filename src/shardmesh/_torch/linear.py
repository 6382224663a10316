"""`F.linear`, through oneDNN where that is faster.

PyTorch sends float32 products to MKL, which on an AMD processor with AVX-512 runs at half of oneDNN's speed. The choice
depends on the machine and the shapes alone, and never on a timing, so that runs repeat bit for bit.
"""

import functools
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardmesh._torch.autograd import in_transform
from shardmesh._torch.tensor import apply_directly

# Multiplications below which oneDNN's fixed cost outweighs its speed. Reading the weight counts as a few more rows.
_WORTHWHILE, _READING = 2**21, 7


@functools.cache
def prefers_onednn() -> bool:
    backends, info = torch.backends, Path("/proc/cpuinfo")
    if not (backends.mkl.is_available() and backends.mkldnn.is_available() and info.exists()):
        return False
    return backends.cpu.get_cpu_capability() == "AVX512" and "AuthenticAMD" in info.read_text()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (
        not torch.compiler.is_compiling()
        and x.is_cpu
        and x.numel() * len(weight) + _READING * weight.numel() >= _WORTHWHILE
        and prefers_onednn()
        and x.numel()
        and all(t is None or (t.is_cpu and t.dtype is torch.float32) for t in (x, weight, bias))
        and torch.backends.mkldnn.enabled
        and not torch.is_autocast_enabled("cpu")
        and x.layout is torch.strided
        and not x.is_nested
        and x.shape[-1:] == weight.shape[1:]
        and (bias is None or bias.shape == weight.shape[:1])
        and not in_transform()
        and torch.autograd.forward_ad._current_level < 0
    ):
        return F.linear(x, weight, bias)
    return _apply(x, weight, bias) if torch.is_grad_enabled() else _product(x, weight, bias)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not (weight.is_contiguous() or weight.t().is_contiguous()):
        weight = weight.contiguous()  # oneDNN has fast kernels for these two layouts only
    bias = None if bias is None else bias.contiguous()  # oneDNN ignores its stride
    if x.ndim == 1:
        return _product(x[None], weight, bias)[0].clone()
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        for_x, for_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
        ctx.transposed = not weight.is_contiguous()
        return _product(x, weight, bias).detach()  # a view that is made in here could not be written

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows, for_weight = grad.reshape(-1, grad.shape[-1]), None
        with torch.autocast("cpu", enabled=False):
            if x is not None:  # in the weight's own layout, which saves autograd a copy
                columns = x.reshape(-1, x.shape[-1]).t()
                for_weight = linear(columns, rows.t()).t() if ctx.transposed else linear(rows.t(), columns)
            for_x = None if weight is None else linear(grad, weight.t())
        return for_x, for_weight, rows.sum(0) if ctx.needs_input_grad[2] else None


_apply = apply_directly(_Linear)
