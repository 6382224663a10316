"""PEFT's LoRA on stacks of experts. Its factors are gathered, and each rank adds their product to its own experts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Adapter(NamedTuple):
    """One adapter of one wrapper, which goes by its name within the outermost."""

    wrapper: str
    name: str
    scaling: float

    @property
    def factors(self) -> list[str]:
        return [f"{self.wrapper}.{factor}.{self.name}.weight".removeprefix(".") for factor in ("lora_A", "lora_B")]


def wrappers_of(module: nn.Module) -> dict[str, Any]:
    """PEFT puts one around the experts for each stack that it adapts."""
    wrappers, path = {}, list[str]()
    while isinstance(inner := getattr(module, "base_layer", None), nn.Module):
        wrappers[".".join(path)] = module
        module = inner
        path.append("base_layer")
    return wrappers


def is_lora(wrapper: Any, count: int) -> bool:
    return hasattr(wrapper, "get_delta_factors") and wrapper.num_experts == count and wrapper.get_param().itemsize > 1


def active_adapters(module: nn.Module) -> list[Adapter] | None:
    """Those that a call would apply now. None if it would first take a merged one out of the weights."""
    found = []
    for path, wrapper in wrappers_of(module).items():
        if wrapper.disable_adapters and wrapper.merged:
            return None
        if not (wrapper.disable_adapters or wrapper.merged):
            names = [name for name in wrapper.active_adapters if name in wrapper.lora_A]
            found += [Adapter(path, name, float(wrapper.scaling[name])) for name in names]
    return found


def apply_adapters(copy: nn.Module, adapters: Sequence[Adapter], experts: slice) -> None:
    """Adds them to the stacks of a shallow copy, which has only these `experts`."""
    for adapter in adapters:
        wrapper: Any = copy.get_submodule(adapter.wrapper)
        left, right, _ = wrapper.get_delta_factors(adapter.name)
        stack: Tensor = wrapper.get_param()
        with torch.autocast(stack.device.type, enabled=False):
            adapted = torch.baddbmm(stack, left[experts], right[experts], alpha=adapter.scaling)
        vars(wrapper.get_base_layer())[wrapper.parameter_name] = adapted
