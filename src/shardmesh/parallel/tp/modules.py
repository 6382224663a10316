"""Recognises modules by their attributes, so that transformers and PEFT need not be imported."""

import re
from collections.abc import Iterator

from torch import nn

from shardmesh.quantised import QuantisedWeight

# Names of the layer that ends an MLP.
DOWN = re.compile(r"down.*|w_?down|w2|wo")
_HEAD_COUNT = re.compile(r"(n|num)?_?(attention_|attn_|query_|q_)?heads?|nh|h", re.IGNORECASE)
_HEAD_WIDTH = re.compile(r"(attention_)?head_(dim|size)|(d|dim)_(head|k)|key_value_proj_dim|hd")


def is_transposed(module: nn.Module) -> bool:
    """Whether this is GPT-2's linear layer, whose weight is [in, out]."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def is_linear(module: nn.Module) -> bool:
    return (isinstance(module, nn.Linear) or is_transposed(module)) and _has_ordinary_weight(module)


def is_embedding(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) and _has_ordinary_weight(module)


def _has_ordinary_weight(module: nn.Module) -> bool:
    """Lazy, reparametrised and already sharded weights are not, nor quantised ones that have not been taken apart."""
    if type(weight := vars(module).get("weight")) is QuantisedWeight:
        return all(type(part) is nn.Parameter for part in weight.parts.values())
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    return type(weight) is nn.Parameter and weight.ndim == 2 and (weight.is_floating_point() or weight.is_complex())


def is_depthwise(module: nn.Module) -> bool:
    """Whether this convolves each channel of a sequence by itself."""
    return isinstance(module, nn.Conv1d) and module.groups == module.in_channels > 1


def base_of(module: nn.Module) -> nn.Module:
    """The layer inside PEFT's wrappers, or the module itself."""
    children = dict(module.named_children())
    inner = children.get("base_layer", children.get("original_module"))
    return module if inner is None else base_of(inner)


def parts_of(name: str, module: nn.Module, factor: str) -> Iterator[tuple[str, nn.Module]]:
    """The layers that are split alike: a layer, PEFT's copies of it, and the LoRA `factor` on the side that is cut."""
    if base_of(module) is module:
        yield name, module
        return
    for key, child in module.named_children():
        if key in ("base_layer", "original_module"):
            yield from parts_of(f"{name}.{key}", child, factor)
        elif key in ("modules_to_save", factor):
            for adapter, layer in child.named_children():
                yield f"{name}.{key}.{adapter}", layer


def features(module: nn.Module) -> tuple[int, int]:
    """A linear layer's input and output widths."""
    rows, columns = base_of(module).weight.shape  # type: ignore[misc]
    return (rows, columns) if is_transposed(base_of(module)) else (columns, rows)


def head_count(module: nn.Module, width: int) -> int | None:
    """Into how many attention heads `module` says that it divides queries of this width."""
    for source in (module, getattr(module, "config", None)):
        numbers = {k: v for k, v in getattr(source, "__dict__", {}).items() if type(v) is int and v > 0}
        for pattern in (_HEAD_COUNT, _HEAD_WIDTH):
            for key, number in numbers.items():
                if pattern.fullmatch(key) and width % number == 0:
                    return number if pattern is _HEAD_COUNT else width // number
    return None
