"""What a layer has as its `weight` while that is in parts, and the product with it."""

import copy
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from shardmesh._nested import map_tensors
from shardmesh._torch.linear import linear
from shardmesh._torch.tensor import hide_from_compiler, without_interception
from shardmesh.layout import Layout, Shard
from shardmesh.quantised.format import CODES, SCALES, Format, Parts, Region
from shardmesh.tensor import DTensor, local_of, wrap

_FACTS = {"shape", "dtype", "ndim", "layout", "size", "dim", "numel", "nelement", "element_size", "__len__", "__hash__"}
_FACTS |= {"requires_grad", "grad", "grad_fn", "is_leaf", "is_floating_point", "is_complex", "is_nested", "is_sparse"}
_WHEREABOUTS = {"device", "is_cpu", "is_cuda", "is_meta"}
_WRITES = {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}
# What PEFT asks of a library's weight when it merges an adapter into it.
_FOR_MERGING = {"quant_state", "SCB"}


class QuantisedWeight(Tensor):
    """A matrix with no memory of its own. Reading it dequantises the layer's parts, and writing it is an error."""

    format: Format
    layer: nn.Linear
    parameter_names: dict[str, str]  # by part
    goes_before_dtensor = True

    @staticmethod
    def make(format: Format, layer: nn.Linear) -> "QuantisedWeight":
        weight = torch.empty(format.shape, dtype=format.dtype, device="meta").as_subclass(QuantisedWeight)
        vars(weight).update(format.library_attributes(), format=format, layer=layer)
        weight.parameter_names = {part: f"weight_{format.label}_{part}" for part in format.empty_parts()}
        return weight

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """PEFT chooses how it will merge an adapter by `isinstance`."""
        return vars(self).get("__class__", QuantisedWeight)

    @property
    def parts(self) -> Parts:
        """The layer's parameters, or during forward what FSDP has gathered in their place."""
        return {part: getattr(self.layer, name) for part, name in self.parameter_names.items()}

    def shards(self, shard: Shard, ranks: int) -> dict[str, Shard]:
        """How tensor parallelism cuts the parts, for this cut of the weight. Scales that it cuts through stay whole."""
        format, parts = self.format, self.parts
        if parts[SCALES].ndim == 1:
            return {CODES: shard}
        if shard.dim == 1:
            bytes_in_block = format.blocksize / format.codes_per_byte
            by_codes, by_scales = (shard.runs(parts[name].shape[1], ranks) for name in (CODES, SCALES))
            if by_codes != [(owner, count * bytes_in_block) for owner, count in by_scales]:
                return {CODES: shard}
        return {CODES: shard, SCALES: shard}

    def held(self) -> tuple[Parts, Region, Layout | None]:
        """The plain tensors that this rank computes with, their region, and the weight's layout if it is split."""
        parts = self.parts
        if any(type(x) is DTensor and x._owner is not None for x in parts.values()):  # FSDP has not gathered them.
            parts = {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in parts.items()}
        codes = parts[CODES]
        if not isinstance(codes, DTensor):
            return parts, self.format.whole(), None
        layout = codes.sharding
        if (shard := layout.placements[0]).is_shard(1):
            assert isinstance(shard, Shard)
            runs, left = [], self.format.shape[1]
            for owner, count in shard.runs(codes.shape[1], layout.mesh.size):
                runs.append((owner, min(left, count * self.format.codes_per_byte)))
                left -= runs[-1][1]
            shard = Shard.from_runs(1, runs, layout.mesh.size)
        layout = Layout(layout.mesh, [shard], self.format.shape)
        region = Region(tuple(layout.spans(0)), tuple(layout.spans(1)), isinstance(parts[SCALES], DTensor))
        return {name: local_of(x) for name, x in parts.items()}, region, layout

    def product(self, x: Tensor, parts: Parts, region: Region, bias: Tensor | None = None) -> Tensor:
        """`F.linear` with a region of the weight. Backward dequantises it again, and so only the parts are kept."""
        cast = x.to(self.format.compute_dtype(self.layer, x))
        y = _Product.apply(cast, self, region, *parts.values())
        y = y if bias is None else y + bias.to(y.dtype)
        return y if cast is x else y.to(x.dtype)

    def dequantised(self) -> Tensor:
        parts, region, layout = self.held()
        local = self.format.dequantise(parts, region, self.format.dtype)
        return local if layout is None else wrap(local, layout)

    @classmethod
    @hide_from_compiler
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        first = args[0] if args else kwargs.get("tensor", kwargs.get("input"))
        if type(first) is QuantisedWeight:
            name = func.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]
            if name in _FACTS:
                with without_interception():
                    return func(*args, **kwargs)
            if name in _WHEREABOUTS:
                return getattr(first.parts[CODES], name)
            if name in ("data", "detach"):
                return first
            if name in ("requires_grad_", "__set__") and any(x is False for x in (*args[1:], *kwargs.values())):
                return first  # It is frozen already.
            if name in _WRITES or name == "dequantize" or (name.endswith("_") and not name.endswith("__")):
                _refuse_write()
        if type(kwargs.get("out")) is QuantisedWeight:
            _refuse_write()
        args, kwargs = map_tensors(lambda x: x.dequantised() if type(x) is QuantisedWeight else x, (args, kwargs))
        return func(*args, **kwargs)

    def __getattr__(self, name: str) -> NoReturn:
        if name in _FOR_MERGING:
            _refuse_write(AttributeError)
        raise AttributeError(f"A quantised weight of a sharded model has no attribute {name!r}.")

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantisedWeight":
        twin = memo[id(self)] = QuantisedWeight.make(self.format, self.layer)
        twin.layer = copy.deepcopy(self.layer, memo)
        return twin

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"QuantisedWeight({self.format})"


def _refuse_write(error: type[Exception] = RuntimeError) -> NoReturn:
    raise error(
        "A quantised weight cannot be changed while its model is sharded. To merge an adapter into it, call "
        "sm.unshard(model) first, or export the adapter and merge it in one process."
    )


class _Product(torch.autograd.Function):
    """The product of an input and a frozen, quantised weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: QuantisedWeight, region: Region, *parts: Tensor) -> Tensor:
        ctx.format, ctx.region, ctx.names = weight.format, region, tuple(weight.parameter_names)
        ctx.save_for_backward(*parts)  # which lets FSDP free them, and gather them again
        return weight.format.multiply(weight.layer, x, dict(zip(ctx.names, parts)), region)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values = ctx.format.dequantise(dict(zip(ctx.names, ctx.saved_tensors)), ctx.region, ctx.format.dtype)
        return linear(gradient, values.to(gradient.dtype).t()), *(None,) * (2 + len(ctx.names))
