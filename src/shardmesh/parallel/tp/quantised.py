"""Split layers whose weights are quantised. Each rank multiplies by the region whose codes it holds."""

from typing import Any

from torch import Tensor, nn

from shardmesh._torch.tensor import hide_from_compiler
from shardmesh.layout import Shard
from shardmesh.parallel.tp.forwards import Column, Row
from shardmesh.quantised.layers import QuantisedForward
from shardmesh.quantised.weight import QuantisedWeight
from shardmesh.tensor import DTensor, local_of, shard_as, wrap


def is_quantised(layer: nn.Module) -> bool:
    return type(vars(layer).get("weight")) is QuantisedWeight


def needs_whole_inputs(layer: nn.Module) -> bool:
    return is_quantised(layer) and vars(layer)["weight"].format.needs_whole_inputs


def shards_of_parts(layer: nn.Module, shard: Shard, ranks: int) -> dict[int, Shard]:
    """By each part's identity."""
    weight = vars(layer)["weight"]
    return {id(weight.parts[name]): cut for name, cut in weight.shards(shard, ranks).items()}


def _fits(layer: Column | Row, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this is an ordinary call of an ordinary layer. Any other computes with the dequantised DTensor."""
    if not (isinstance(layer.own, QuantisedForward) and is_quantised(layer.module) and len(args) == 1 and not kwargs):
        return False
    x, parts = args[0], layer.module.weight.parts.values()
    if not all(layer.is_local(part) for part in parts if isinstance(part, DTensor)):
        return False
    return (type(x) is Tensor or layer.is_local(x)) and not x.is_nested and x.shape[-1:] == (layer.inputs,)


def _prepare(layer: Column | Row, x: Tensor) -> tuple[Any, Any]:
    """Readies the layer for this input, and returns the parts and the region of the weight that this rank holds."""
    layer.check.note_input(layer.name, x)
    parts, region, layout = layer.module.weight.held()
    shard = layout.placements[0]
    assert isinstance(shard, Shard)
    layer.prepare(x.shape, shard.moved(x.ndim - 1))
    return parts, region


class QuantisedColumn(Column):
    """Each rank holds the codes of some outputs."""

    @hide_from_compiler
    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if not _fits(self, args, kwargs):
            return super().run(*args, **kwargs)
        x, weight, bias = args[0], self.module.weight, self.module.bias
        parts, region = _prepare(self, x)
        y = wrap(weight.product(self._shared(x), parts, region, None if bias is None else local_of(bias)), self.result)
        return self.handed_out(self.whole(y)) if self.gather else y


class QuantisedRow(Row):
    """Each rank holds the codes of some inputs."""

    @hide_from_compiler
    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if not _fits(self, args, kwargs):
            return super().run(*args, **kwargs)
        x, weight, bias = args[0], self.module.weight, self.module.bias
        parts, region = _prepare(self, x)
        y = self.reduce(weight.product(shard_as(x, self.source, self.name), parts, region), self.name)
        if self.result is not None:
            y = wrap(y, self.result)
        return self.handed_out(y if bias is None else y + bias.to(y.dtype))
