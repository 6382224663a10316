"""Turns the parts of quantised weights back into what transformers would have written for them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh.deferred.models import plain_name
from shardmesh.integrations.quantised_loading import format_for, reads_quantised
from shardmesh.quantised.eight_bit import TorchaoInt8
from shardmesh.quantised.layers import install, weights_in_parts


def as_stored(model: nn.Module, state: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The state dict in the libraries' layout, and the metadata that its files need. Its tensors may be lazy."""
    stored, originals = dict(state), {}
    for layer, weight in weights_in_parts(model).items():
        prefix, format = plain_name(f"{layer}." if layer else ""), weight.format
        if all(prefix + name in stored for name in weight.parameter_names.values()):
            parts = {part: stored.pop(prefix + name) for part, name in weight.parameter_names.items()}
            stored |= {prefix + name: x for name, x in format.stored(parts).items()}
            if isinstance(format, TorchaoInt8):
                originals[f"{prefix}weight"] = format.library_weight(format.empty_parts())
    if stored.keys() != state.keys() and (conversions := getattr(model, "_weight_conversions", None)):
        # transformers would try to reverse the step that made each weight from a quantised file, and has no way to.
        vars(model)["_weight_conversions"] = [step for step in conversions if not reads_quantised(step)]
    if not originals:
        return stored, {}
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    others = {name: torch.empty(0) for name in stored.keys() & state.keys()}
    return stored, flatten_tensor_state_dict(dict(sorted((others | originals).items())))[1]


def quantise_as_saved(model: Any, names: Mapping[str, object]) -> None:
    """Gives a model that was rebuilt on the meta device empty parts, for each layer whose parts have these names."""
    layers = [name.rpartition(".")[0] for name in names if name.endswith("_codes")]
    if not layers or not (settings := getattr(model.config, "quantization_config", None)):
        return
    from transformers.quantizers import AutoQuantizationConfig

    settings = AutoQuantizationConfig.from_dict(settings)
    for layer in map(model.get_submodule, layers):
        weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.T
        format = format_for(settings, weight.to(model.config.dtype))
        install(layer, format, format.empty_parts())
