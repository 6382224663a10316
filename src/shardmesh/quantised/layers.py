"""Takes a model's quantised weights apart into plain parameters, and puts them together again."""

import contextlib
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from shardmesh._forward import StandIn
from shardmesh._torch.autograd import own_parameters
from shardmesh._torch.tensor import hide_from_compiler, swap
from shardmesh.quantised.eight_bit import LLMInt8, TorchaoInt8
from shardmesh.quantised.format import CODES, Format, Parts
from shardmesh.quantised.four_bit import FourBit
from shardmesh.quantised.weight import QuantisedWeight
from shardmesh.tensor import DTensor


class QuantisedForward(StandIn):
    """The `forward` of a linear layer whose weight is in parts."""

    @hide_from_compiler
    def __call__(self, /, *args: Any, **kwargs: Any) -> Tensor:
        (x,) = *args, *kwargs.values()
        weight, bias = self.module.weight, self.module.bias
        if type(weight) is not QuantisedWeight:  # The layer was put together, or given another weight.
            return self.own(x)
        parts, region, layout = weight.held()
        if layout is not None:
            return nn.functional.linear(x, weight.dequantised().to(x.dtype), bias)
        return weight.product(x.full_tensor() if isinstance(x, DTensor) else x, parts, region, bias)


def take_apart(model: nn.Module) -> nn.ModuleList:
    """Takes apart each weight that has a known format and belongs to one linear layer. Returns those layers."""
    users = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    weights = {}
    for name, layer in model.named_modules():
        has_own_weight = users[id(own_parameters(layer).get("weight"))] == 1
        if isinstance(layer, nn.Linear) and has_own_weight and (found := _read(name, layer)):
            weights[layer] = found
    for layer, (format, parts) in weights.items():
        original = layer.weight
        format.release(layer)
        weight = install(layer, format, parts)
        _keep_identity(layer, weight.parameter_names[CODES], original)
    return nn.ModuleList(weights)


def put_together(model: nn.Module) -> None:
    """Gives each layer whose parts are whole its library's weight again."""
    for weight in weights_in_parts(model).values():
        layer, parts = weight.layer, weight.parts
        if any(isinstance(x, DTensor) for x in parts.values()):
            continue
        if isinstance(forward := vars(layer).get("forward"), QuantisedForward):
            forward.remove()
        for name in ("weight", *weight.parameter_names.values()):
            delattr(layer, name)
        weight.format.restore(layer, {name: x.detach() for name, x in parts.items()})
        _keep_identity(layer, "weight", parts[CODES])
        _register_last(layer, "bias")


@contextlib.contextmanager
def taking_apart(model: nn.Module) -> Iterator[None]:
    """Takes the model's weights apart for good, unless the block fails."""
    layers = take_apart(model)
    try:
        yield
    except BaseException:
        put_together(layers)
        raise


@contextlib.contextmanager
def in_parts(model: nn.Module) -> Iterator[None]:
    """For a while, gives a model that is not sharded the parameters that it would have if it were."""
    layers = take_apart(model)
    try:
        yield
    finally:
        put_together(layers)


def weights_in_parts(model: nn.Module) -> dict[str, QuantisedWeight]:
    """By the layer's name."""
    weights = ((name, vars(module).get("weight")) for name, module in model.named_modules())
    return {name: weight for name, weight in weights if type(weight) is QuantisedWeight}


def install(layer: nn.Linear, format: Format, parts: Parts) -> QuantisedWeight:
    """Gives the layer these parts in place of its weight."""
    del layer.weight
    weight = vars(layer)["weight"] = QuantisedWeight.make(format, layer)
    for part, name in weight.parameter_names.items():
        layer.register_parameter(name, nn.Parameter(parts[part], requires_grad=False))
    _register_last(layer, "bias")
    if "forward" not in vars(layer) and _has_library_forward(layer):
        QuantisedForward(layer)
    return weight


def _keep_identity(layer: nn.Linear, name: str, original: Tensor) -> None:
    """Makes `original` this parameter of the layer. An optimizer that holds it stays valid, and keeps no old copy."""
    table = own_parameters(layer)
    new, table[name] = table[name], original
    swap(original, new)
    original.__dict__, new.__dict__ = new.__dict__, original.__dict__


def _register_last(layer: nn.Linear, name: str) -> None:
    """Keeps the order of the parameters, by which optimizers number them."""
    table = own_parameters(layer)
    if name in table:
        table[name] = table.pop(name)


def _class(module: str, name: str) -> Any:
    """A library's class, or for a library that has not been imported, a tuple of none."""
    return getattr(sys.modules.get(module), name, ())


def _has_library_forward(layer: nn.Linear) -> bool:
    classes = (nn.Linear, _class("bitsandbytes.nn", "Linear4bit"), _class("bitsandbytes.nn", "Linear8bitLt"))
    return any(type(layer).forward is cls.forward for cls in classes if cls)


def _read(name: str, layer: Any) -> tuple[Format, Parts] | None:
    weight = layer.weight
    if isinstance(weight, _class("torchao.quantization", "Int8Tensor")):
        is_weight_only = weight.act_quant_kwargs is None and weight.act_pre_scale is None and not weight.reduce_range
        has_flat_blocks = weight.block_size[0] == 1 or weight.scale.numel() == 1
        if is_weight_only and has_flat_blocks and (weight.zero_point is None or not weight.zero_point.any()):
            return TorchaoInt8.read({"_weight_qdata": weight.qdata, "_weight_scale": weight.scale}, weight.dtype)
        return None
    is_four_bit = isinstance(layer, _class("bitsandbytes.nn", "Linear4bit"))
    is_eight_bit = isinstance(layer, _class("bitsandbytes.nn", "Linear8bitLt")) and not layer.state.has_fp16_weights
    if not (is_four_bit or is_eight_bit) or isinstance(weight, DTensor):
        return None
    if "forward" in vars(layer) or not _has_library_forward(layer):  # Other code would look for the library's weight.
        return None
    stored = layer.state_dict()
    if not any(key == "SCB" or key.startswith("weight.") for key in stored):
        raise ValueError(
            f"The layer {name!r} has not been quantised yet. bitsandbytes does that when a model is moved, so call "
            "model.to(device) before sharding."
        )
    return FourBit.read(stored) if is_four_bit else LLMInt8.read(stored)
