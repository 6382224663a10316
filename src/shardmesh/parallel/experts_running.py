"""Runs some of a layer's routed experts by the module's own code. Both axes that divide experts build on this."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

from torch import Tensor, nn

from shardmesh._forward import StandIn
from shardmesh._torch.autograd import own_children
from shardmesh.layout import Shard

Routed = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes tokens, the experts that each has chosen and their scores, and gives each token's weighted sum."""


class SomeExperts(ABC):
    """A `forward` under which this rank has only some of a layer's experts."""

    @abstractmethod
    def run_through(self, experts: Routed, tokens: Tensor, chosen: Tensor, scores: Tensor) -> Tensor:
        """The layer's result, where `experts` computes with this rank's, which it counts from zero."""


def by_experts(length: int, count: int, ranks: int) -> Shard:
    """The split of a dimension 0 of this length that leaves each of `count` experts whole."""
    return Shard(0, None if length == count else Shard(0).cut(count, ranks)[0])


class Copier:
    """Makes shallow copies of a module, and of those inside it, that compute on other weights."""

    def __init__(self, module: nn.Module) -> None:
        # LoRA on a stack is a parametrization, which changes the module's class and its parameters' names.
        self._parts = {name: (part, type(part)) for name, part in module.named_modules()}

    def with_weights(self, weights: Mapping[str, Tensor], count: int, holder: str = "") -> nn.Module:
        """A copy in which the module `holder` has only `count` experts."""
        copies = {name: object.__new__(cls) for name, (_, cls) in self._parts.items()}
        for name, (part, _) in self._parts.items():
            copy, children = copies[name], own_children(part)
            for key, value in vars(part).copy().items():
                if key != "forward" and not isinstance(value, StandIn):  # These would call the original.
                    vars(copy)[key] = children.copy() if value is children else value
            if name.startswith(holder):
                vars(copy)["num_experts"] = count
            if name:
                owner, _, attribute = name.rpartition(".")
                own_children(copies[owner])[attribute] = copy
        for name, weight in weights.items():
            owner, _, attribute = name.rpartition(".")
            vars(copies[owner])[attribute] = weight
        return copies[""]
