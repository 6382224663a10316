"""What a parameter without memory knows of its initial value."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh._torch.initialisers import report_skipped_initialisers
from shardmesh._torch.tensor import version
from shardmesh.checkpoint.models import RECIPE
from shardmesh.checkpoint.tape import Tape, View
from shardmesh.layout import Box
from shardmesh.tensor import DTensor


@dataclass(frozen=True)
class Recipe:
    """How to compute a tensor's initial value."""

    tape: Tape
    view: View
    # A tensor that shares the parameter's count of writes, and that count when the tape ended.
    witness: tuple[Tensor, int] | None = None

    def __deepcopy__(self, memo: Any) -> "Recipe":
        return self

    def misses_a_write(self, tensor: Tensor) -> bool:
        """Whether the tensor was written after the tape had ended, or as a DTensor, which no tape follows."""
        if isinstance(tensor, DTensor) and version(tensor._local):
            return True
        return self.witness is not None and version(self.witness[0]) != self.witness[1]


@functools.cache
def follow_recipes() -> None:
    """Makes copies of a parameter keep its recipe, and makes the writes count that PyTorch does not count."""

    def count_write(x: Tensor) -> None:
        torch.autograd.graph.increment_version(x._local if isinstance(x, DTensor) else x)

    def counting(data: Any) -> property:
        def assign(x: Tensor, value: Tensor) -> None:
            # `Module.to` assigns too, but then the tensor itself, or another dtype or order.
            if RECIPE in vars(x) and value is not x and (value.dtype, value.stride()) == (x.dtype, x.stride()):
                count_write(x)
            data.__set__(x, value)

        return property(lambda x: x.detach() if RECIPE in vars(x) else data.__get__(x), assign)

    def copy(x: Tensor, memo: dict[int, Any], plain: Any = nn.Parameter.__deepcopy__) -> Tensor:
        twin = plain(x, memo)
        if (recipe := vars(x).get(RECIPE)) is not None:
            witness = recipe.witness if recipe.misses_a_write(x) else (twin.detach(), version(twin))
            vars(twin)[RECIPE] = Recipe(recipe.tape, recipe.view, witness)
        return twin

    report_skipped_initialisers(count_write)
    nn.Parameter.__deepcopy__ = copy  # type: ignore[assignment, method-assign]
    for cls in (nn.Parameter, DTensor):
        cls.data = counting(cls.data)  # type: ignore[assignment]


class Initial:
    """A recipe as a source. It is computed once for all the pieces of a shard."""

    def __init__(self, recipe: Recipe) -> None:
        self.dtype, self.shape = recipe.view.dtype, recipe.view.shape
        self._recipe = recipe
        self._value: Tensor | None = None

    def read(self, box: Box, out: Tensor) -> None:
        tape, view = self._recipe.tape, self._recipe.view
        if self._value is None:
            if tape.read_part(view, box, out):
                return
            self._value = tape.values([view])[0]
        out.copy_(self._value[box])
