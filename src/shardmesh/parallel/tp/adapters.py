"""LoRA that PEFT adds to layers which are split already."""

import functools
from typing import Any

from torch import nn

from shardmesh.layout import DeviceMesh
from shardmesh.parallel.tp import modules, replicas
from shardmesh.parallel.tp.forwards import Forward, Row


@functools.cache
def watch() -> None:
    """From now on, the ranks take the first rank's random state before they draw new factors for a split layer.

    Making the factors equal afterwards is too late: DoRA's magnitudes, some initialisations and a merge compute
    shards from them at once. For each new adapter, PEFT extends the wrapper's `lora_dropout` before it draws.
    """
    nn.modules.module.register_module_module_registration_hook(_registered)


def _registered(parent: nn.Module, name: str, child: Any) -> None:
    if name == "lora_dropout":
        mark(parent, child)
    elif isinstance(layer := vars(parent).get("_split_layer"), Forward):
        replicas.check_call(layer.mesh, "adding LoRA", {"layer": layer.name}, replicas.device_of(layer.module))


def mark(wrapper: nn.Module, dropouts: Any) -> None:
    """Lets a wrapper's table of dropouts know the split layer, if any, that it belongs to."""
    if isinstance(dropouts, nn.ModuleDict):
        vars(dropouts)["_split_layer"] = vars(modules.base_of(wrapper)).get("forward")


def adopt(model: nn.Module, mesh: DeviceMesh) -> None:
    """A factor that was added to a row layer stays whole, but must hand back a plain tensor like it."""
    for name, module in model.named_modules():
        if isinstance(vars(modules.base_of(module)).get("forward"), Row):
            for part, layer in modules.parts_of(name, module, "lora_A"):
                if "forward" not in vars(layer) and isinstance(layer, nn.Linear):
                    Row(layer, mesh, part)
