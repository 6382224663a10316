"""Building a model with no parameter memory, and giving it values after it has been sharded."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from shardmesh._torch.autograd import own_buffers, own_parameters
from shardmesh._torch.tensor import version
from shardmesh.checkpoint.collector import collector_paused, new_tensors
from shardmesh.checkpoint.models import RECIPE, allocate, fill_all, listed, replace, tensors_of, unwrap
from shardmesh.checkpoint.ranks import alone, holders
from shardmesh.checkpoint.recipes import Initial, Recipe, follow_recipes
from shardmesh.checkpoint.recorder import recording
from shardmesh.checkpoint.tape import Tape
from shardmesh.checkpoint.tensorfile import Source
from shardmesh.comm import Group, RankLocal
from shardmesh.comm.agreement import raising_together, together
from shardmesh.errors import CheckpointError

M = TypeVar("M", bound=nn.Module)

_inside: RankLocal[bool] = RankLocal(bool)


@contextlib.contextmanager
def empty_init() -> Iterator[None]:
    """Parameters that are made in here get no memory, but remember how they were initialised.

    Shard the model, and then call `materialize` or `load`. Buffers and other tensors are real when the block ends.
    """
    if _inside.get():
        yield
        return
    tape = Tape()

    def remember(module: object, name: object, parameter: Tensor | None) -> None:
        if parameter is not None and (view := tape.view(parameter)):
            vars(parameter)[RECIPE] = Recipe(tape, view)

    follow_recipes()
    _inside.set(True)
    try:
        # The hook sees a parameter before its layer can shard it; the search afterwards finds copies and the rest.
        with new_tensors() as alive, register_module_parameter_registration_hook(remember), recording(tape):
            yield
    finally:
        _inside.set(False)
    made = [(x, view) for x in alive if (view := tape.view(x))]
    held = [vars(x).get("_local", x) for x in alive if isinstance(x, nn.Parameter)]
    empty = {view.memory for view in map(tape.view, held) if view}
    empty.update(vars(x)[RECIPE].view.memory for x in alive if RECIPE in vars(x))
    for x, view in made:
        if view.memory in empty:
            vars(x)[RECIPE] = Recipe(tape, view, (x.detach(), version(x)))
    others = [(x, view) for x, view in made if view.memory not in empty and x.grad_fn is None]
    for (x, _), value in zip(others, tape.values([view for _, view in others])):
        replace(x, value)


@collector_paused()
def materialize(model: M, device: torch.device | str | None = None) -> M:
    """Gives memory and initial values to whatever the model has on the meta device, and returns the model.

    Every rank of a sharded model calls it. The values do not depend on the mesh: after `empty_init` they are those
    that ordinary construction draws from the first rank's random state. Other meta tensors get theirs from their
    modules' `reset_parameters` or transformers' `_init_weights`, and any that stay unwritten are named in an error.
    """
    inner = unwrap(model)
    tensors = tensors_of(inner)
    group = holders(tensors.values(), None, alone)
    pairs = initial_values(inner, {name: x for name, x in tensors.items() if x.is_meta}, group)
    allocate(inner, device)
    fill_all(pairs, group, "materialize: fill")
    return model


def initial_values(model: nn.Module, needy: dict[str, Tensor], group: Group) -> list[tuple[Tensor, Source]]:
    """Where each of these meta tensors gets its value. The model does not change."""
    recipes: dict[str, Recipe] = {}

    def find() -> list[int]:
        recipes.update({name: vars(x)[RECIPE] for name, x in needy.items() if RECIPE in vars(x)})
        if late := [name for name, recipe in recipes.items() if recipe.misses_a_write(needy[name])]:
            raise CheckpointError(
                f"A write to {listed(late)} came after sm.empty_init() or after sharding, with no memory to hold it. "
                "Initialise inside the block and before sharding, or after sm.materialize(model)."
            )
        recipes.update(_from_modules(model, {name: x for name, x in needy.items() if name not in recipes}))
        unwritten = [name for name, x in needy.items() if x.numel() and not _is_written(recipes[name], x)]
        if unwritten:
            raise CheckpointError(
                f"Nothing gives a value to {listed(unwritten)}. Build the model inside sm.empty_init() and initialise "
                "them there, or give their modules a reset_parameters method."
            )
        return [len(tape) for tape in dict.fromkeys(recipe.tape for recipe in recipes.values())]

    if len({tuple(sizes) for sizes in together(group, "materialize", find)}) > 1:
        raise CheckpointError("The ranks built their models differently. Build the same model on every rank.")
    _agree_on_draws(list(dict.fromkeys(r.tape for r in recipes.values() if r.tape.is_random(r.view))), group)
    return [(x, Initial(recipes[name])) for name, x in needy.items()]


def _is_written(recipe: Recipe, tensor: Tensor) -> bool:
    return recipe.view.shape == tensor.shape and recipe.tape.is_written(recipe.view)


def _agree_on_draws(tapes: list[Tape], group: Group) -> None:
    """All ranks take the first rank's draws. Those that were seeded like it also end in its random state."""
    if tapes:
        before = torch.get_rng_state()

        with raising_together(group, "materialize: draw"):
            if group.rank == 0:
                for tape in tapes:
                    tape.pin()
        start, end, states = group.broadcast_object((before, torch.get_rng_state(), [tape.states for tape in tapes]))
        for tape, theirs in zip(tapes, states):
            tape.states = theirs
        if torch.equal(start, before):
            torch.set_rng_state(end)


def _from_modules(model: nn.Module, needy: dict[str, Tensor]) -> dict[str, Recipe]:
    """Records what the modules' own initialisers do to stand-ins for all of the model's tensors."""
    if not needy:
        return {}
    tape, wanted = Tape(), set(map(id, needy.values()))
    tables = [(module, table(module)) for module in model.modules() for table in (own_parameters, own_buffers)]
    slots = [(table, key, x) for _, table in tables for key, x in table.items() if x is not None]
    holding = {module for module, table in tables if wanted.intersection(map(id, table.values()))}
    stand_ins: dict[int, Tensor] = {}

    def initialise(module: nn.Module, owner: Any) -> bool:
        owner = module if hasattr(module, "_init_weights") and hasattr(module, "config") else owner
        below = [initialise(child, owner) for child in module.children()]
        if not any(below) and module not in holding:
            return False
        if reset := getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None)):
            reset()
        if owner is not None:
            owner._init_weights(module)
        return True

    try:
        with recording(tape), torch.no_grad():
            for table, key, x in slots:
                if id(x) not in stand_ins:
                    blank = torch.empty(x.shape, dtype=x.dtype)
                    stand_ins[id(x)] = nn.Parameter(blank, x.requires_grad) if isinstance(x, nn.Parameter) else blank
                table[key] = stand_ins[id(x)]
            initialise(model, None)
            # An initialiser may have assigned a new tensor rather than written the old one.
            final = {id(x): table[key] for table, key, x in slots if table[key] is not stand_ins[id(x)]}
            values = {name: final.get(id(x), stand_ins[id(x)]).to("meta") for name, x in needy.items()}
    finally:
        for table, key, x in slots:
            table[key] = x
    return {name: Recipe(tape, tape.adopt(x)) for name, x in values.items()}
