"""LoRA that PEFT adds to layers which are split already."""

from typing import Any

from torch import nn

from shardmesh._torch.patches import Patch
from shardmesh.parallel.check import SharedForward
from shardmesh.parallel.tp import modules
from shardmesh.parallel.tp.forwards import Row


def _registered(parent: nn.Module, name: str, child: Any) -> None:
    """The ranks take the first rank's random state before they draw new factors for a split layer.

    Making the factors equal afterwards is too late: DoRA's magnitudes, some initialisations and a merge compute
    shards from them at once. For each new adapter, PEFT extends the wrapper's `lora_dropout` before it draws.
    """
    if name == "lora_dropout":
        mark(parent, child)
    elif (layer := vars(parent).get("_split_layer")) is not None and layer.entry is not None:
        layer.check.agree("adding LoRA", {"layer": layer.name}, next(layer.module.parameters()).device)


Patch.MODULE_REGISTRATION.define(lambda: nn.modules.module.register_module_module_registration_hook(_registered))


def mark(wrapper: nn.Module, dropouts: Any) -> None:
    """Lets a wrapper's table of dropouts know the split layer, if any, that it belongs to."""
    if isinstance(dropouts, nn.ModuleDict) and (layer := SharedForward.of(modules.base_of(wrapper))) is not None:
        vars(dropouts)["_split_layer"] = layer


def adopt(model: nn.Module) -> None:
    """A factor that was added to a row layer stays whole, but must hand back a plain tensor like it."""
    for name, module in model.named_modules():
        base = SharedForward.of(modules.base_of(module))
        if isinstance(base, Row) and base.entry is not None:
            for part, layer in modules.parts_of(name, module, "lora_A"):
                if "forward" not in vars(layer) and isinstance(layer, nn.Linear):
                    Row(layer, base.entry, base.mesh, part)
