"""Computes a result of weights again, from whole weights, if ranks made it with numbers of their own.

`table[:length]` or `token.expand(batch, -1)` runs on the shards, before anyone knows that `length` or `batch` differs
between ranks. Those shards are no parts of one tensor, so gathering them would give nonsense. Each such result
therefore keeps its recipe, which holds the parameters but none of the tensors in between.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh._nested import flatten, map_tensors, tensors_in
from shardmesh.comm.agreement import extremes
from shardmesh.errors import RankMismatchError
from shardmesh.tensor.dtensor import DTensor
from shardmesh.tensor.history import History
from shardmesh.tensor.plans import Args, Kwargs
from shardmesh.tensor.registry import Op
from shardmesh.tensor.snapshot import Snapshot

_MOST_CALLS = 64


@dataclass(frozen=True)
class Recipe:
    """One call, whose operands are parameters or have recipes themselves.

    Attributes:
        arguments: The call's `(args, kwargs)`, with the recipe of each operand that has one in its place.
        index: Which of the call's results this is.
        calls: How many calls it takes in all.
        digest: The model's at the time. A later write spoils the recipe.
    """

    op: Op
    arguments: Any
    index: int
    calls: int
    digest: int
    grad_enabled: bool

    def follow(self) -> Tensor:
        args, kwargs = self.arguments
        with torch.set_grad_enabled(self.grad_enabled and torch.is_grad_enabled()):
            result = self.op.func(*map(_whole, args), **{name: _whole(x) for name, x in kwargs.items()})
        return flatten([result])[self.index]


def _whole(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_whole, value))
    if isinstance(value, Recipe):
        return value.follow()
    return value.full_tensor() if type(value) is DTensor else value


def _recipe_of(x: Tensor, history: History) -> Recipe | None:
    recipe = x._provenance.recipe if type(x) is DTensor and x._provenance is not None else None
    return recipe if isinstance(recipe, Recipe) and recipe.digest == history.digest else None


def write_recipe(op: Op, args: Args, kwargs: Kwargs, index: int, history: History) -> Recipe | None:
    """The recipe for one result of a call, or None if an operand cannot be made again."""
    calls = 1
    for x in tensors_in(args, kwargs):
        if recipe := _recipe_of(x, history):
            calls += recipe.calls
        elif not (type(x) is DTensor and isinstance(x, nn.Parameter)):
            return None
    if calls > _MOST_CALLS:
        return None
    arguments = map_tensors(lambda x: _recipe_of(x, history) or x, (args, kwargs))
    return Recipe(op, arguments, index, calls, history.digest, torch.is_grad_enabled())


def own_value(x: DTensor) -> Tensor:
    """The whole of `x`, as one process would have it with this rank's numbers. All data-parallel ranks call this."""
    assert x._provenance is not None
    history = x._provenance.history
    # Where gathering sends nothing, neither does this: one rank may log a norm alone.
    is_local = x.sharding.is_replicated and type(x._owner) is not Snapshot and not (x.requires_grad and x.ndim)
    if history.data_mesh is None or is_local or isinstance(x, nn.Parameter):
        return x.full_tensor()
    group, recipe = history.data_mesh.group(), _recipe_of(x, history)
    least, greatest = extremes(group, "a use of a weight", [x._provenance.read() % 2**31, recipe is None])
    if least[0] == greatest[0]:
        return x.full_tensor()
    if recipe is None or greatest[1]:
        raise RankMismatchError(
            f"Ranks have computed {x!r} from the model's state with different numbers, so its shards do not belong "
            "together. To use a rank's own number, start from weight.full_tensor().",
            expected="the same numbers",
            actual="different numbers",
            rank=group.rank,
            backend=group.backend,
        )
    return recipe.follow()
