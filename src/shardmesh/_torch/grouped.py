"""The products of a stack of experts, through oneDNN where that is faster. See linear.py."""

import contextlib
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardmesh._torch.linear import linear, prefers_onednn


def fast_products(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """In here, `F.linear` and `F.grouped_mm` take the fastest product. The second has only a first derivative."""
    is_faster = device.type == "cpu" and prefers_onednn() and torch.backends.mkldnn.enabled
    return _FastProducts() if is_faster else contextlib.nullcontext()


class _FastProducts(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and not kwargs and args[1].ndim == 2:
            return linear(*args)
        if func is torch._grouped_mm and [key for key, value in kwargs.items() if value is not None] == ["offs"]:
            x, stack = args[:2]
            is_plain = (len(args), x.ndim, stack.ndim) == (2, 2, 3) and not torch.is_autocast_enabled("cpu")
            if is_plain and x.dtype is stack.dtype is torch.float32 and kwargs["offs"][-1] == len(x):
                return _Grouped.apply(x, stack, [0, *kwargs["offs"].tolist()])
        return func(*args, **kwargs)


class _Grouped(torch.autograd.Function):
    """`x[bounds[i] : bounds[i + 1]] @ stack[i]` for each `i`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, stack: Tensor, bounds: list[int]) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, stack)
        ctx.sizes = [stop - start for start, stop in itertools.pairwise(bounds)]
        return torch.cat([linear(rows, matrix) for rows, matrix in zip(x.split(ctx.sizes), stack.mT)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, stack = ctx.saved_tensors
        gradients, for_x, for_stack = gradient.split(ctx.sizes), None, None
        if ctx.needs_input_grad[0]:
            for_x = torch.cat([linear(rows, matrix) for rows, matrix in zip(gradients, stack)])
        if x is not None:
            for_stack = torch.empty_like(stack)  # in the weight's own layout
            for out, inputs, rows in zip(for_stack, x.split(ctx.sizes), gradients):
                if out.is_contiguous():
                    out.copy_(linear(inputs.t(), rows.t()))
                else:
                    out.t().copy_(linear(rows.t(), inputs.t()))
        return for_x, for_stack, None
