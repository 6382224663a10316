"""What a parameter without memory knows of its initial value."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh._torch.initialisers import in_module_conversion, report_skipped_initialisers
from shardmesh._torch.tensor import storage_id, version
from shardmesh.checkpoint.models import RECIPE
from shardmesh.checkpoint.tape import Tape, View
from shardmesh.layout import Box
from shardmesh.tensor import DTensor, local_of

_CASTS = ("to", "type", "type_as", "double", "float", "half", "bfloat16", "contiguous", "clone", "detach")
_TRACE = "_shardmesh_trace"


@dataclass(frozen=True)
class Recipe:
    """How to compute a tensor's initial value."""

    tape: Tape
    view: View
    # A tensor that shares the parameter's count of writes, and that count when the tape ended.
    witness: tuple[Tensor, int] | None = None
    # The dtypes that the parameter has left behind since, each of which has rounded it.
    casts: tuple[torch.dtype, ...] = ()

    def __deepcopy__(self, memo: Any) -> "Recipe":
        return self

    def misses_a_write(self, tensor: Tensor) -> bool:
        """Whether the tensor was written after the tape had ended, or as a DTensor, which no tape follows."""
        if isinstance(tensor, DTensor) and version(tensor._local):
            return True
        return self.witness is not None and version(self.witness[0]) != self.witness[1]


def _recorded(x: Tensor) -> View | None:
    """The view of a parameter whose tape is still running."""
    recipe = vars(x)[RECIPE]
    return recipe.tape.view(x) if recipe.witness is None else None


def _traced(x: Tensor, source: int, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    """Marks `x` as the values in the storage `source` after casts to `dtypes`. Its own casts are marked in turn."""

    def cast(name: str, *args: Any, **kwargs: Any) -> Any:
        result = getattr(type(x), name)(x, *args, **kwargs)
        if result is x or not isinstance(result, Tensor) or version(local_of(x)) != writes:
            return result
        return _traced(result, source, (*dtypes, result.dtype))

    writes = version(local_of(x))
    vars(x).update({name: functools.partial(cast, name) for name in _CASTS}, **{_TRACE: (source, dtypes, writes)})
    return x


def _casts_to(x: Tensor, value: Tensor) -> tuple[torch.dtype, ...] | None:
    """The dtypes that `x` has passed through to become `value`, or None if that may hold other values."""
    old, new = local_of(x), local_of(value)
    source, dtypes, writes = vars(value).get(_TRACE, (None, (), 0))
    if source == storage_id(old) and writes == version(new):
        return dtypes
    same = (storage_id(old), old.dtype, old.stride()) == (storage_id(new), new.dtype, new.stride())
    return (x.dtype,) if same or in_module_conversion() else None


@functools.cache
def follow_recipes() -> None:
    """Makes a recipe follow its parameter's copies and casts, and makes the writes count that PyTorch does not."""

    def count_write(x: Tensor) -> None:
        torch.autograd.graph.increment_version(local_of(x))

    def counting(data: Any) -> property:
        def assign(x: Tensor, value: Tensor) -> None:
            if (recipe := vars(x).get(RECIPE)) is None:
                return data.__set__(x, value)
            casts = _casts_to(x, value)
            data.__set__(x, value)
            if view := _recorded(x):
                vars(x)[RECIPE] = Recipe(recipe.tape, view)
            elif casts is None:
                count_write(x)
            elif set(casts) != {x.dtype}:
                vars(x)[RECIPE] = replace(recipe, casts=(*recipe.casts, *casts))

        def read(x: Tensor) -> Tensor:
            if RECIPE not in vars(x):
                return data.__get__(x)
            return x.detach() if _recorded(x) else _traced(x.detach(), storage_id(local_of(x)), (x.dtype,))

        return property(read, assign)

    def copy(x: Tensor, memo: dict[int, Any], plain: Any = nn.Parameter.__deepcopy__) -> Tensor:
        twin = plain(x, memo)
        if (recipe := vars(x).get(RECIPE)) is not None:
            if view := recipe.tape.view(twin):
                recipe = Recipe(recipe.tape, view)
            elif not recipe.misses_a_write(x):
                recipe = replace(recipe, witness=(twin.detach(), version(twin)))
            vars(twin)[RECIPE] = recipe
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
        if set(self._recipe.casts) <= {self.dtype}:
            return self._read(box, out)
        self._read(box, part := torch.empty(out.shape, dtype=self.dtype, device="cpu"))
        out.copy_(functools.reduce(Tensor.to, self._recipe.casts, part))

    def _read(self, box: Box, out: Tensor) -> None:
        tape, view = self._recipe.tape, self._recipe.view
        if self._value is None:
            if tape.read_part(view, box, out):
                return
            self._value = tape.values([view])[0]
        out.copy_(self._value[box])
