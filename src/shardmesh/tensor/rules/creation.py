"""New tensors that take their shape, dtype or device from a DTensor. They never read its values."""

from typing import Any

import torch

from shardmesh._nested import map_tensors
from shardmesh.layout import Layout
from shardmesh.tensor.dtensor import DTensor, wrap
from shardmesh.tensor.registry import handler, rule
from shardmesh.tensor.rules.pointwise import inherited_strides
from shardmesh.tensor.solver import Operand, Solution, Unsupported


@rule("empty_like zeros_like ones_like full_like", exact=False)
def like(func: Any, x: Operand, *args: Any, **kwargs: Any) -> Solution:
    if x.plain or kwargs.get("layout") not in (None, torch.strided):
        raise Unsupported
    preserves = kwargs.get("memory_format") in (None, torch.preserve_format)
    strides = inherited_strides([x], list(x.shape)) if preserves else None
    return Solution({x: x.layout}, results=[x.layout.gradient], strides=strides)


@rule("new_empty new_zeros new_ones new_full")
def new(func: Any, x: Operand, *args: Any, **kwargs: Any) -> Solution:
    """The result is sharded like `x` in the dimensions that have the same length."""
    if "size" in kwargs:
        shape, rest = kwargs["size"], 0
    else:
        shape, rest = (args[0], 1) if args and isinstance(args[0], list | tuple) else (args, len(args))
    if x.plain or any(type(n) is not int or n < 0 for n in shape):
        raise Unsupported
    unlike = [d for d in range(x.ndim) if len(shape) != x.ndim or shape[d] != x.shape[d]]
    source = x.layout.gradient.without(axis for d in unlike for axis in x.layout.cutters.get(d, ()))
    layout = Layout(source.mesh, source.placements, shape)

    def kernel(local: Any, *args: Any, size: Any = None, **kwargs: Any) -> Any:
        return func(local, layout.local_shape, *args[rest:], **kwargs)

    return Solution({x: x.layout}, results=[layout], kernel=kernel)


@handler("new new_tensor new_empty_strided")
def new_whole(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = map_tensors(lambda y: y.full_tensor() if type(y) is DTensor else y, (args, kwargs))
    if type(x) is not DTensor:
        return func(x, *args, **kwargs)
    result = func(x._local, *args, **kwargs)
    return wrap(result, Layout.whole(x.mesh, result.shape))
