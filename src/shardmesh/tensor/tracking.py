"""What a call on a model's DTensors is: a write, a use on a rank's own data, or a step in computing a later write.

See Note [Provenance] in history.py for the first and the last.

Note [Own data]
Where ranks hold batches of their own, a weight that meets a rank's own data is being used, inside forward or not. It
is gathered, the result is plain, and its gradient is averaged. Two kinds of plain operand are not data, and leave the
weight sharded: an elementwise operand that proves equal on all ranks, such as a mask, and an optimizer's number in a
0-dim tensor, which the digest compares later.
"""

import numbers
import zlib
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardmesh._nested import flatten, map_tensors, tensors_in
from shardmesh._torch.optim import is_stepping
from shardmesh._torch.tensor import is_alias
from shardmesh.comm.agreement import extremes
from shardmesh.layout import DeviceMesh
from shardmesh.tensor.dtensor import DTensor
from shardmesh.tensor.fingerprints import checksum, dense_parts
from shardmesh.tensor.generators import keeping_own_seeds
from shardmesh.tensor.history import History, Provenance, this_thread
from shardmesh.tensor.plans import Args, Kwargs
from shardmesh.tensor.recipes import own_value, write_recipe
from shardmesh.tensor.registry import OPS, Op, Role

Run = Callable[[Op, Args, Kwargs], Any]

_SHAPED_LIKE: dict[str, Any] = {"view_as": Tensor.view, "reshape_as": Tensor.reshape, "expand_as": Tensor.expand}


def run_tracked(op: Op, args: Args, kwargs: Kwargs, values: list[Any], run: Run) -> Any:
    """Makes a call by `run`, and keeps the record. `values` are its arguments, flattened.

    An optimizer may come here ten times for each parameter, so the operands are sorted in one loop.
    """
    state: list[DTensor] = []
    outputs: list[DTensor] = []
    has_others = False
    for x in values:
        if type(x) is DTensor and (provenance := x._provenance) is not None:
            (outputs if provenance.memory is None else state).append(x)
        elif isinstance(x, Tensor):
            has_others = True
    role = op.role
    if not (state or outputs):
        return run(op, args, kwargs)
    if role is Role.BACKWARD:
        return label_gradients(run(op, args, kwargs), args)
    history = _provenance((state or outputs)[0]).history
    if state and role is Role.FOREACH:
        return _run_foreach(op, args, kwargs, history, run)
    written = targets = op.written(args, kwargs)
    if written and (has_others or outputs or type(written[0]) is not DTensor or len(written) > 1):
        written = tensors_in(written)
        targets = [x for x in written if _is_state(x) or (state and _is_untracked(x))]
    mesh = history.data_mesh
    if state and (has_others or outputs) and (mesh is not None or this_thread.listener is None):
        others = [x for x in values if isinstance(x, Tensor) and _may_be_data(x, mesh)]
        if others and (not targets or _is_rebinding(op, targets[0])) and _is_use(op, state, others, mesh):
            return _run_gathered(op, args, kwargs, others[0])
    if state and op.handler is not None:  # Every random function has one.
        run = partial(_run_keeping_seeds, history, run)
    if len(targets) == 1 and _is_statistic(targets[0]):
        provenance = _provenance(targets[0])
        provenance.value, provenance.recipe = _hash(op, values, history, written), None
        return run(op, args, kwargs)
    if targets:
        history = (targets[0]._provenance or _provenance(state[0])).history
        with history.writing():
            _record(history, _hash(op, values, history, written), targets)
            return run(op, args, kwargs)
    if this_thread.listener is not None:
        return run(op, args, kwargs)
    if outputs or role is Role.LOSS:
        history.note_call(op, args, kwargs)
        if role is Role.LOSS:  # Different targets would give every rank the same wrong loss.
            history.compare_inputs(f"a call in which {op.name} mixes sharded and plain tensors")
        result = run(op, args, kwargs)
        for y in _unlabelled(result):
            y._provenance = history.of_outputs
        return result
    result = run(op, args, kwargs)
    if type(result) is DTensor and (role is Role.LIKE or op.name == "cuda" or "device" in kwargs):
        op, args, kwargs = _essentials(op, args, kwargs, result)
        values = flatten(args, kwargs)
    made = _hash(op, values, history)
    for index, y in enumerate(_unlabelled(result)):
        _label(y, made + index, state[0], has_constants=len(values) > len(state))
        if mesh is not None and not is_stepping():
            _provenance(y).recipe = write_recipe(op, args, kwargs, index, history)
    return result


def _essentials(op: Op, args: Args, kwargs: Kwargs, result: DTensor) -> tuple[Op, Args, Kwargs]:
    """The same call without what never enters its values: a GPU's number, and a tensor that is only a pattern."""
    if op.name in _SHAPED_LIKE:
        return OPS[_SHAPED_LIKE[op.name]], (args[0], result.shape), {}
    if op.role is Role.LIKE or op.name == "cuda":
        return OPS[Tensor.to], (args[0], result.device, result.dtype), {}
    return op, args, {**kwargs, "device": result.device}


def label_gradients(result: Any, args: Args) -> Any:
    """Gives the results of `torch.autograd.grad(*args)` their provenance. `backward` has none."""
    for x, gradient in zip(flatten(args[1:2]), result or ()):
        if type(gradient) is DTensor and getattr(x, "_provenance", None):
            gradient._provenance = x._provenance.of_gradient()
    return result


_provenance: Callable[[DTensor], Provenance] = attrgetter("_provenance")  # of a tensor that has one


def _is_state(x: object) -> bool:
    return type(x) is DTensor and x._provenance is not None and x._provenance.memory is not None


def _is_untracked(x: object) -> bool:
    return type(x) is DTensor and x._provenance is None and this_thread.listener is None


def _hash(op: Op, values: Sequence[Any], history: History, written: Sequence[Tensor] | None = None) -> int:
    """Stands for a call and all that enters it. For a write, `written` has the tensors that it changes."""
    parts, floats, plain = [op.code], [], []
    for value in values:
        kind = type(value)
        if kind is DTensor:
            if (provenance := value._provenance) is None:
                plain += [value._local] if value.sharding.is_replicated else []
            elif provenance.memory is not None:
                parts.append(provenance.read())
            elif history.data_mesh is not None:  # an output, which is this rank's own
                parts.append(history.data_mesh.group().rank)
        elif kind is float:
            floats.append(value)
        elif kind is int or kind is bool:
            parts.append(2 * value)  # -1 and -2 have one hash
        elif isinstance(value, Tensor):
            if not any(value is x for x in written or ()):  # which may hold anything yet
                plain.append(value)
        elif isinstance(value, numbers.Real):
            floats.append(float(value))
        elif isinstance(value, slice | complex):
            parts.append(zlib.crc32(repr(value).encode()))
        elif isinstance(value, np.ndarray):
            parts.append(zlib.crc32(value.tobytes()))
    if floats:
        parts.append(zlib.crc32(array("f", floats)))  # in float32, since hosts may round the last bits apart
    if plain:
        parts.append(history.hash_operands(op.name, plain, written is not None))
    return hash(tuple(parts))


def _record(history: History, write: int, targets: Sequence[DTensor]) -> None:
    memories = []
    for x in targets:
        if x._provenance is None:
            x._provenance = Provenance.new(history, write)
        memories.append(x._provenance)
    history.record(write, memories)


def _unlabelled(result: Any) -> list[DTensor]:
    """The new DTensors in a result."""
    if type(result) is DTensor:
        return [result] if result._provenance is None else []
    return [y for y in flatten([result]) if type(y) is DTensor and y._provenance is None]


def _label(y: DTensor, value: int, base: DTensor, has_constants: bool) -> None:
    """Gives a result its provenance. It may be a view of `base`."""
    source, local = _provenance(base), y._local
    if has_constants and local.grad_fn is not None:  # Backward will write a gradient, which those constants enter.
        local.register_hook(lambda _: source.history.record(value))
    is_view = y._owner is not None or is_alias(local, base._local)
    y._provenance = Provenance(source.history, value, source.memory if is_view else value, not is_view)


def _run_keeping_seeds(history: History, run: Run, op: Op, args: Args, kwargs: Kwargs) -> Any:
    with keeping_own_seeds(history.data_mesh is not None):
        return run(op, args, kwargs)


def _run_foreach(op: Op, args: Args, kwargs: Kwargs, history: History, run: Run) -> Any:
    """Each entry of the lists is a call of its own."""
    values = (*args, *kwargs.values())
    lists = [value for value in values if isinstance(value, list | tuple) and value]
    written = [entries for entries in op.written(args, kwargs) if isinstance(entries, list | tuple)]
    if written:
        history = next((_provenance(x).history for x in written[0] if _is_state(x)), history)
    shared = _hash(op, [x for x in values if not isinstance(x, list | tuple)], history, [] if written else None)
    # An entry that has no DTensor, or writes none, is no part of the model.
    counts = [DTensor in map(type, entry) for entry in zip(*written or lists)]
    columns = [[_hash_item(op, x, history) for x in compress(entries, counts)] for entries in lists]
    hashes = [hash((shared, *entry)) for entry in zip(*columns)]
    if not written:
        result = run(op, args, kwargs)
        for y, made in zip(compress(result, counts), hashes):
            if type(y) is DTensor and y._provenance is None:
                y._provenance = Provenance.new(history, made)
        return result
    with history.writing():
        for entry, write in zip(compress(zip(*written), counts), hashes):
            _record(history, write, [x for x in entry if type(x) is DTensor])
        return run(op, args, kwargs)


def _hash_item(op: Op, x: Any, history: History) -> int:
    if type(x) is DTensor and (provenance := x._provenance) is not None and provenance.memory is not None:
        return provenance.read()
    if type(x) is Tensor and not x.ndim:  # On a GPU this is an optimizer's count of steps, which the digest implies.
        x = x.item() if x.is_cpu else None
    return zlib.crc32(array("f", (x,))) if type(x) is float else _hash(op, [x], history, [])


def _is_rebinding(op: Op, target: DTensor) -> bool:
    """Whether this is like `penalty += loss`, whose result Python takes in place of its first operand."""
    is_term = target.grad_fn is not None or not target.ndim
    return op.name.startswith("__i") and is_term and _is_state(target) and _provenance(target).is_computed


def _is_statistic(x: DTensor) -> bool:
    """Whether this is a number such as a running sum of norms, which one rank may keep alone."""
    is_number = not x.ndim and x.sharding.is_replicated and not x.requires_grad
    return is_number and _is_state(x) and _provenance(x).is_computed and not is_stepping()


def _may_be_data(x: Tensor, data_mesh: DeviceMesh | None) -> bool:
    if type(x) is not DTensor:
        return True
    return data_mesh is not None and not (_is_state(x) or set(data_mesh.ranks) <= set(x.mesh.ranks))


def _is_use(op: Op, state: list[DTensor], others: list[Tensor], data_mesh: DeviceMesh | None) -> bool:
    """See Note [Own data]. The answer is the same on every rank."""
    if op.role is Role.LIKE:
        return False
    if all(x.sharding.is_replicated and not x.ndim for x in state):
        return True
    if data_mesh is None:
        return False
    if is_stepping() and not torch.is_grad_enabled() and all(x.ndim == 0 for x in others):
        return any(x.sharding.is_partial for x in state)
    if op.role is not Role.ELEMENTWISE or op.in_place:
        return True
    is_activation = any(type(x) is DTensor or x.grad_fn is not None for x in others)
    parts = [] if is_activation else [part for x in others for part in dense_parts(x)]
    mine = hash(tuple((*part.shape, int(checksum(part))) for part in parts)) % 2**31
    least, greatest = extremes(data_mesh.group(), f"plain operand of {op.name}", [mine, is_activation])
    return least != greatest or bool(greatest[1])


def _run_gathered(op: Op, args: Args, kwargs: Kwargs, data: Tensor) -> Any:
    """Weights come to the data: offloaded ones to its device, and master weights to its half precision."""
    is_half = data.dtype in (torch.float16, torch.bfloat16) and data.ndim > 0
    device = data.device if data.ndim or not data.is_cpu else None

    def gathered(x: Tensor) -> Tensor:
        if not _is_state(x):
            return x
        whole = own_value(x)  # type: ignore[arg-type]
        converts = is_half and whole.is_floating_point() and op.role is not Role.ELEMENTWISE
        return whole.to(device if whole.is_cpu else None, data.dtype if converts else None)

    args, kwargs = map_tensors(gathered, (args, kwargs))
    return op.func(*args, **kwargs)
