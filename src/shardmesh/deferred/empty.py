"""Building a model with no parameter memory, and giving it values after it has been sharded."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from shardmesh._torch.autograd import own_buffers, own_parameters
from shardmesh._torch.dispatch import without_modes
from shardmesh._torch.patches import Patch
from shardmesh.comm import Group
from shardmesh.comm.agreement import broadcast_json, raising_together, together
from shardmesh.deferred.draws import Draws
from shardmesh.deferred.graph import Value
from shardmesh.deferred.initial import InitialValue, emptied_modules
from shardmesh.deferred.lazy import Lazy
from shardmesh.deferred.models import INITIAL_VALUE, allocate, fill_all, listed, replace, tensors_of, unwrap
from shardmesh.deferred.ranks import alone, holders
from shardmesh.deferred.recording import Recording, current_recording
from shardmesh.deferred.sources import Source
from shardmesh.errors import CheckpointError

M = TypeVar("M", bound=nn.Module)


@contextlib.contextmanager
def empty_init() -> Iterator[None]:
    """Parameters that are made in here get no memory, but remember how they were initialised.

    In the block they seem to be on the CPU, so that constructors do all they would; afterwards they are meta tensors.
    Shard the model, and then call `materialize` or `load`. Buffers and other tensors are real when the block ends.
    """
    if current_recording.get() is not None:
        yield
        return
    recording, collections = Recording(), _older_collections()

    def remember(module: object, name: object, parameter: Tensor | None) -> None:
        if parameter is not None and (view := recording.view(parameter)):
            vars(parameter)[INITIAL_VALUE] = InitialValue(recording, view)

    Patch.EMPTY_PARAMETERS.apply_while_alive(recording)
    # The hook sees a parameter before its layer can shard it; the search afterwards finds copies and the rest.
    with register_module_parameter_registration_hook(remember), recording.running():
        yield
    objects = gc.get_objects(0) + gc.get_objects(1) if _older_collections() == collections else gc.get_objects()
    alive = [x for x in objects if issubclass(type(x), Tensor)]
    made = [(x, view) for x in alive if type(x) is not Lazy and (view := recording.view(x))]
    empty = {view.storage for x, view in made if isinstance(x, nn.Parameter)}
    empty.update(vars(x)[INITIAL_VALUE].view.storage for x in alive if INITIAL_VALUE in vars(x))
    for x, view in made:
        if view.storage in empty:
            vars(x)[INITIAL_VALUE] = InitialValue(recording, view).watching(x)
    others = [(x, view) for x, view in made if view.storage not in empty and x.grad_fn is None]
    for (x, _), value in zip(others, recording.compute([view for _, view in others])):
        replace(x, value)


def _older_collections() -> list[int]:
    """Until one of these counts changes, every new object is in the collector's two young generations."""
    return [generation["collections"] for generation in gc.get_stats()[1:]]


@without_modes()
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
    values: dict[str, Value] = {}
    random: dict[Draws, None] = {}

    def find() -> list[int]:
        known = {name: vars(x)[INITIAL_VALUE] for name, x in needy.items() if INITIAL_VALUE in vars(x)}
        if late := [name for name, initial in known.items() if initial.misses_a_write(needy[name])]:
            raise CheckpointError(
                f"A write to {listed(late)} came after sm.empty_init() or after sharding, with no memory to hold it. "
                "Initialise inside the block and before sharding, or after sm.materialize(model)."
            )
        unknown = {name: x for name, x in needy.items() if name not in known}
        emptied = {id(p) for module in emptied_modules for p in module.parameters(recurse=False)}
        if known and (lost := [name for name, x in unknown.items() if id(x) in emptied]):
            raise CheckpointError(
                f"{listed(lost)} came after sm.empty_init(), and lost their values by a move to the meta device. "
                "Add such layers inside the block, or after sm.materialize(model)."
            )
        known |= _from_modules(model, unknown)
        values.update({name: initial.value() for name, initial in known.items()})
        unwritten = [
            name
            for name, x in needy.items()
            if x.numel() and not (values[name].shape == x.shape and values[name].is_written())
        ]
        if unwritten:
            raise CheckpointError(
                f"Nothing gives a value to {listed(unwritten)}. Build the model inside sm.empty_init() and initialise "
                "them there, or give their modules a reset_parameters method."
            )
        random.update({initial.recording.draws: None for name, initial in known.items() if values[name].is_random()})
        return [sum(len(value.history()) for value in values.values()), *(len(draws.steps) for draws in random)]

    if len({tuple(sizes) for sizes in together(group, "materialize", find)}) > 1:
        raise CheckpointError("The ranks built their models differently. Build the same model on every rank.")
    if random:
        _agree_on_draws(list(random), group)
    return [(x, values[name]) for name, x in needy.items()]


def _agree_on_draws(recorded: list[Draws], group: Group) -> None:
    """All ranks take the first rank's draws. Those that were seeded like it also end in its random state."""
    before, states = torch.get_rng_state(), []
    with raising_together(group, "materialize: draw"):
        if group.rank == 0:
            for draws in recorded:
                draws.resolve()
            at_steps = [step.random_state for draws in recorded for step in draws.steps]
            states = [before, torch.get_rng_state(), *filter(torch.is_tensor, at_steps)]
    if group.size == 1:
        return
    sizes = broadcast_json(group, "materialize: draw", [len(state) for state in states])
    joined = torch.cat(states) if states else torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
    start, end, *states = (state.clone() for state in group.broadcast(joined, label="materialize: draw").split(sizes))
    for draws in recorded:
        draws.take_over(states[: len(draws.steps)])
        del states[: len(draws.steps)]
    if torch.equal(start, before):
        torch.set_rng_state(end)


def _from_modules(model: nn.Module, needy: dict[str, Tensor]) -> dict[str, InitialValue]:
    """Records what the modules' own initialisers do to stand-ins for all of the model's tensors."""
    if not needy:
        return {}
    recording, wanted = Recording(), set(map(id, needy.values()))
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
        with Patch.EMPTY_PARAMETERS.applied(), recording.running(), torch.no_grad():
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
    return {name: InitialValue(recording, recording.adopt(x)) for name, x in values.items()}
