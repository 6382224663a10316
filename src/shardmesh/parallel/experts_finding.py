"""Finds a model's mixtures of experts by their structure: equal weights, one set for each output of a router."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from torch import Tensor, nn

# How transformers calls a module that holds all the experts of a layer.
_ROUTED_ARGUMENTS = ["self", "hidden_states", "top_k_index", "top_k_weights"]
_ROUTER_NAME = re.compile("gate|gating|rout")


class Form(Enum):
    """How a model holds and calls its experts."""

    # One module takes `(tokens, expert ids, expert weights)`, and every parameter in it holds the experts' parts in
    # order along dimension 0. Its code also runs on some of the experts, given their parts and their `num_experts`.
    ROUTED = auto()
    # Parameters of the shape [experts, ...], which the model's own code uses in some way that we do not know.
    STACKED = auto()
    # A container with a module for each expert.
    SEPARATE = auto()


@dataclass(frozen=True)
class Mixture:
    """One layer's experts. All names are those in the model.

    Attributes:
        block: The module that has both the router and the experts.
        router: The module or parameter that scores the experts. Routed experts are known without one.
        holders: The modules that hold the experts. Stacks may lie in several, or in the block itself.
        weights: The parameters that belong to experts.
        width: The width of a token.
    """

    form: Form
    block: str
    router: str | None
    holders: tuple[str, ...]
    weights: tuple[str, ...]
    count: int
    width: int


def find_mixtures(model: nn.Module) -> list[Mixture]:
    """Only routed experts are certain. The other forms are guesses, on which speed may depend, but never a result."""
    modules = dict(model.named_modules())
    found = [_routed(modules, name) for name, module in modules.items() if _is_routed(module)]
    taken = {name for mixture in found for name in mixture.weights}
    for name, module in modules.items():
        mixture = _stacked(name, module) or _separate(name, module)
        if mixture is not None and taken.isdisjoint(mixture.weights):
            found.append(mixture)
            taken.update(mixture.weights)
    return found


def _is_routed(module: nn.Module) -> bool:
    count = getattr(module, "num_experts", None)
    if type(count) is not int or next(module.buffers(), None) is not None:
        return False
    # The names of the arguments alone would not promise that a part of the experts can run by itself.
    declared = "has_gate" in vars(module) or (
        type(module).__module__.startswith("transformers.")
        and list(inspect.signature(type(module).forward).parameters) == _ROUTED_ARGUMENTS
    )
    weights = dict(module.named_parameters())
    ordinary = all(type(p) is nn.Parameter and p.ndim > 1 and "parametrizations." not in k for k, p in weights.items())
    if not (declared and weights and ordinary):
        return False
    shapes = {p.shape for p in weights.values()}
    return all(shape[0] == count for shape in shapes) or (len(shapes) == 1 and shapes.pop()[0] % count == 0)


def _routed(modules: dict[str, nn.Module], name: str) -> Mixture:
    experts = modules[name]
    block = re.sub(r"(\.base_layer)+$", "", name).rpartition(".")[0]
    count, weights = vars(experts)["num_experts"], dict(experts.named_parameters(name))
    down = max(reversed(weights.values()), key=Tensor.dim)
    width = down.shape[-1 if getattr(experts, "is_transposed", False) else 1]
    scorers = _routers(block, modules[block], count, {name})
    router = next((router for router, its_width in scorers if its_width == width), None)
    return Mixture(Form.ROUTED, block, router, (name,), tuple(weights), count, width)


def _stacked(name: str, block: nn.Module) -> Mixture | None:
    stacks: dict[int, dict[str, nn.Module]] = {}
    for place, holder in [(name, block), *(_unwrapped(*child) for child in _children(name, block))]:
        if not hasattr(holder, "kernel_size"):  # A convolution's weight has three dimensions too.
            for p in holder.parameters(recurse=False):
                if type(p) is nn.Parameter and p.ndim == 3 and min(p.shape) > 1:
                    stacks.setdefault(len(p), {})[place] = holder
    for count, holders in stacks.items():
        owned = {key: p for place, holder in holders.items() for key, p in holder.named_parameters(place, False)}
        for router, width in _routers(name, block, count, set(holders) - {name}):
            weights = {key: p for key, p in owned.items() if key != router and p.ndim > 1 and len(p) == count}
            if all(width in p.shape[1:] for p in weights.values() if p.ndim == 3):
                return Mixture(Form.STACKED, name, router, tuple(holders), tuple(weights), count, width)
    return None


def _separate(name: str, block: nn.Module) -> Mixture | None:
    for place, container in _children(name, block):
        experts = list(container.children()) if isinstance(container, nn.ModuleList | nn.ModuleDict) else []
        shapes = {tuple(_matrices(expert)) for expert in experts}
        if len(experts) < 2 or len(shapes) > 1:
            continue
        widths = {length for shape in shapes.pop() for length in shape}
        for router, width in _routers(name, block, len(experts), {place}):
            # Two layers in a row and a classifier with two labels have this structure too.
            if width in widths and ("expert" in _leaf(place) or _ROUTER_NAME.search(_leaf(router))):
                weights = tuple(key for key, _ in container.named_parameters(place))
                return Mixture(Form.SEPARATE, name, router, (place,), weights, len(experts), width)
    return None


def _routers(name: str, block: nn.Module, count: int, holders: set[str]) -> Iterator[tuple[str, int]]:
    """The parts of a block that could turn a token into `count` scores, and the width of that token."""
    for place, child in _children(name, block):
        if _unwrapped(place, child)[0] not in holders and not isinstance(child, nn.Embedding):
            yield from ((place, columns) for rows, columns in _matrices(child) if rows == count)
    for key, p in block.named_parameters(name, recurse=False):
        # Its shape does not tell a router that is a bare parameter from the experts' biases.
        if _ROUTER_NAME.search(_leaf(key)) and "bias" not in _leaf(key) and p.ndim == 2 and count in p.shape:
            yield key, p.numel() // count


def _children(name: str, module: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(f"{name}.{key}" if name else key, child) for key, child in module.named_children()]


def _unwrapped(name: str, module: nn.Module) -> tuple[str, nn.Module]:
    """The layer inside PEFT's wrappers."""
    inner = dict(module.named_children()).get("base_layer")
    return (name, module) if inner is None else _unwrapped(f"{name}.base_layer", inner)


def _matrices(module: nn.Module) -> list[tuple[int, ...]]:
    return [tuple(p.shape) for p in module.parameters() if not nn.parameter.is_lazy(p) and p.ndim == 2]


def _leaf(name: str) -> str:
    return name.rpartition(".")[2].lower()
