"""The path of every call: describe the arguments, look up a plan, run it on the shards."""

from __future__ import annotations

import numbers
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from math import inf
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from shardmesh._nested import flatten, map_tensors, tensors_in
from shardmesh._torch.tensor import hide_from_compiler, is_alias
from shardmesh.layout import DeviceMesh, Layout
from shardmesh.tensor.dtensor import DTensor, mirror, rebind, wrap
from shardmesh.tensor.history import this_thread
from shardmesh.tensor.logits import DeferredLogits, computed
from shardmesh.tensor.plans import Args, Fallback, Kwargs, Plan, ViewPlan, put, updated
from shardmesh.tensor.registry import OPS, Op, Role, new_op
from shardmesh.tensor.routes import remember
from shardmesh.tensor.signatures import fits
from shardmesh.tensor.snapshot import Snapshot
from shardmesh.tensor.solver import Composite, Operand, Rule, Slot, Solution, Unsupported, operands_in, solve
from shardmesh.tensor.tracking import label_gradients, run_tracked

_LITERALS = {type(None), type(...), str, torch.dtype, torch.device, torch.memory_format, torch.layout, torch.Size}
_BOUNDS = {int, type(None)}
# In a key, stands for an argument that cannot be compared, and which no rule may therefore look at.
_OPAQUE = object()
# In a key, marks a guarded tensor in a list or keyword. No plan is stored under such a key.
_OWNED = object()
# PyTorch's own functions take these keywords too. Rules know only the names on the right.
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


@hide_from_compiler
def torch_function(cls: type, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
    if len(types) > 1 and any(hasattr(kind, "goes_before_dtensor") for kind in types):
        return NotImplemented  # That class has no values, and calls again with a tensor that has.
    op = OPS.get(func) or new_op(func)
    return planned(op, args, kwargs) if op.handler is None else handled(op, args, kwargs or {})


def handled(op: Op, args: Args, kwargs: Kwargs) -> Any:
    if not op.is_fact and any(map(_is_guarded, _operands(args, kwargs))):
        return _guarded(op, args, kwargs)
    return op.handler(op.func, *args, **kwargs)  # type: ignore[misc]


@hide_from_compiler
def planned(op: Op, args: Args, kwargs: Kwargs | None, consented: bool = False) -> Any:
    """Runs a call by its cached plan. This is the hot path, so the commonest cases are written out.

    An operand with an owner or a provenance is guarded. `consented` says that those have heard of the call.
    """
    key: list[Any] = [op]
    shards = []
    named = {}
    layout = None
    exact = op.exact
    for value in args:
        kind = type(value)
        if kind is DTensor:
            if (value._owner is not None or value._provenance is not None) and not consented:
                return _guarded(op, args, kwargs or {})
            layout = value.sharding
            key.append(layout)
            if exact:
                key.append(value._local.dtype)
            elif value._strides or layout.is_partial:
                key += (value._strides, value._local.dtype)
            value = value._local
        elif kind is float or kind is int:
            # Multiplying by infinity or dividing by zero is not linear, which is all that most rules ask.
            key.append(value if exact else 0 < abs(value) < inf)
        elif kind in _LITERALS:
            key.append(value)
        else:
            value = _describe(value, key, exact)
        shards.append(value)
    if kwargs:
        for name, value in kwargs.items():
            key.append(name)
            named[name] = _describe(value, key, exact)
    if layout is None:
        for layout in key:
            if type(layout) is Layout:
                break
        else:
            raise TypeError(f"{op.name} got a DTensor deep inside an argument. Pass x.full_tensor() there.")
    mesh = layout.mesh
    if this_thread.listener is not None:
        this_thread.listener(op, args, kwargs or {})
    plan = mesh.plans.get(tuple(key))
    if plan is None:
        kwargs = kwargs or {}
        if _OWNED in key:
            return on_twins(op, args, kwargs) if consented else _guarded(op, args, kwargs)
        plan = remember(mesh, tuple(key), _plan(op, args, kwargs, exact and _OPAQUE in key))
    if consented and not plan.updates:
        if plan.needs_twins:
            return on_twins(op, args, kwargs or {})
        return _with_owners(plan.run(args, kwargs, shards, named), args)
    if (layout := plan.direct) is not None:
        for place in plan.shared:
            if (shards[place] if type(place) is int else named[place]).requires_grad and is_grad_enabled():
                break
        else:
            result = plan.kernel(*shards, **named) if named else plan.kernel(*shards)
            return updated(args[0]) if plan.updates else wrap(result, layout, plan.strides)
    if type(plan) is Composite:
        return plan.run(*args, **kwargs) if kwargs else plan.run(*args)
    return plan.run(args, kwargs, shards, named)


def _describe(value: Any, key: list[Any], exact: bool, nested: bool = False) -> Any:
    """Adds to `key` what a plan may depend on, and returns `value` with shards in place of DTensors."""
    kind = type(value)
    if kind is DTensor:
        local = value._local
        key += (value.sharding, local.dtype if value._owner is None and value._provenance is None else _OWNED)
        return local
    if kind is float or kind is int:
        key.append(value if exact else 0 < abs(value) < inf)
    elif kind is slice:
        start, stop, step = value.start, value.stop, value.step
        known = type(start) in _BOUNDS and type(stop) in _BOUNDS and type(step) in _BOUNDS
        key += (slice, start, stop, step) if known else (_OPAQUE,)
    elif kind in _LITERALS:
        key.append(value)
    elif (kind is tuple or isinstance(value, (list, tuple))) and not nested:
        key += (kind, len(value))
        items = []
        for item in value:
            items.append(_describe(item, key, exact, True))
        return tuple(items) if isinstance(value, tuple) else items
    elif kind is bool:
        key += (bool, value)
    elif kind is DeferredLogits:  # It may turn into a DTensor.
        return _describe(computed(value), key, exact)
    elif isinstance(value, Tensor):
        key += (Tensor, value.shape, value.dtype, exact or _strides(value))
    elif isinstance(value, numbers.Real):
        return _describe(int(value) if isinstance(value, numbers.Integral) else float(value), key, exact)
    else:
        key += (_OPAQUE, kind)
    return value


def _strides(plain: Tensor) -> tuple[int, ...] | None:
    return plain.stride() if plain.layout is torch.strided else None


def _plan(op: Op, args: Args, kwargs: Kwargs, opaque: bool) -> Plan | Composite:
    if op.rule is not None and any(ours not in kwargs and name in kwargs for name, ours in _NUMPY_KEYWORDS.items()):
        return Composite(lambda *args, **kwargs: op.func(*args, **_renamed(kwargs)))
    found: list[tuple[Slot, Tensor]] = []
    described, named = list(args), dict(kwargs)
    places: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    for place, value in places:
        if isinstance(value, Tensor):
            found.append(((place, None), value))
        elif isinstance(value, list | tuple):
            found += [((place, index), item) for index, item in enumerate(value) if isinstance(item, Tensor)]
            put(described, named, (place, None), list(value) if isinstance(value, list) else value)
    mesh = DeviceMesh.joint([x.sharding.mesh for _, x in found if type(x) is DTensor])
    operands = []
    for slot, x in found:
        layout = x.sharding.on(mesh) if type(x) is DTensor else Layout.whole(mesh, x.shape)
        operands.append(Operand(slot, layout, x.dtype, type(x) is not DTensor))
        if type(slot[0]) is int and slot[1] is None and not op.exact:
            operands[-1].strides = x._strides if type(x) is DTensor else _strides(x)
        put(described, named, slot, operands[-1])
    if kwargs.get("out") is None:
        named.pop("out", None)
    elif any(x.slot[0] != "out" for x in operands):  # Otherwise `out` gives the dtype, as it does in `randn`.
        return Composite(lambda *args, out, **kwargs: _fill(out, op.func(*args, **kwargs)))
    written = operands_in(op.written(described, named), {})
    answer = None if opaque else _ask(op, described, named, operands, written)
    if answer is None:
        return Fallback(op.func, f"{op.name} (fallback)", mesh, operands, written, Solution({}))
    if isinstance(answer, Composite):
        return answer
    return (ViewPlan if answer.view else Plan)(op.func, op.name, mesh, operands, written, answer)


def _renamed(kwargs: Kwargs) -> Kwargs:
    names = {name: ours for name, ours in _NUMPY_KEYWORDS.items() if ours not in kwargs}
    return {names.get(name, name): value for name, value in kwargs.items()}


def _ask(op: Op, args: Args, kwargs: Kwargs, operands: list[Operand], written: list[Operand]) -> Any:
    if op.rule is None or not fits(op.rule, (op.func, *args), kwargs):
        return None
    try:
        answer = op.rule(op.func, *args, **kwargs)
        if not isinstance(answer, Rule):
            return answer
        return solve(answer, written[0] if written else None)
    except Unsupported:
        return None


def _fill(out: Any, result: Any) -> Any:
    """Copies the results of a call into its `out=`."""
    for target, value in zip(tensors_in([out], {}), tensors_in([result], {}), strict=True):
        if not torch.can_cast(value.dtype, target.dtype):
            raise RuntimeError(f"result type {value.dtype} can't be cast to the desired output type {target.dtype}")
        if target.shape != value.shape:
            if isinstance(target, DTensor):
                layout = value.sharding if isinstance(value, DTensor) else target.sharding.replicated
                layout = Layout(layout.mesh, layout.placements, value.shape)
                rebind(target, target._local.new_empty(layout.local_shape), layout)
            else:
                target.resize_(value.shape)
        target.copy_(value)
    return out if isinstance(out, Tensor) else type(result)(out)


def _operands(args: Args, kwargs: Kwargs) -> list[Any]:
    values = flatten(args, kwargs)
    return list(map(computed, values)) if DeferredLogits in map(type, values) else values


def _is_guarded(x: object) -> bool:
    return type(x) is DTensor and (x._owner is not None or x._provenance is not None)


def _owners(values: Args) -> list[Any]:
    """In the order of their first operands, which is the same on every rank."""
    found: list[Any] = []
    for x in values:
        if type(x) is DTensor and (owner := x._owner) is not None and owner not in found:
            found.append(owner)
    return found


def _guarded(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Runs a call with the consent of its operands' owners, and keeps the record of their model."""
    values = _operands(args, kwargs)
    owners = _owners(values)
    for owner in owners:
        if (result := owner.intercept(op.func, tuple(args), kwargs)) is not NotImplemented:
            return label_gradients(result, args) if op.role is Role.BACKWARD else result
    return run_tracked(op, args, kwargs, values, _with_write_access if owners else _consented)


def _with_write_access(op: Op, args: Args, kwargs: Kwargs) -> Any:
    owners = _owners(flatten(op.written(args, kwargs)))
    if not owners:
        return _consented(op, args, kwargs)
    entries = args[0] if args and type(args[0]) in (list, tuple) and op.in_place else ()
    # A snapshot writes all of its copy back, which would undo what another entry did to the same base.
    if entries and Snapshot in map(type, owners) and any(_owners([x]) != owners for x in entries):
        return _entry_by_entry(op, args, kwargs)
    if len(owners) == 1:
        with owners[0].writing():
            return _consented(op, args, kwargs)
    with ExitStack() as stack:
        for owner in owners:
            stack.enter_context(owner.writing())
        return _consented(op, args, kwargs)


def _consented(op: Op, args: Args, kwargs: Kwargs) -> Any:
    if op.handler is None:
        return planned(op, args, kwargs, True)
    if getattr(op.handler, "takes_owned", False):
        return op.handler(op.func, *args, **kwargs)
    return on_twins(op, args, kwargs, handled)


def _entry_by_entry(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Runs a foreach function that writes, once for each entry of its lists."""
    for i in range(len(args[0])):
        taken = [x[i : i + 1] if isinstance(x, list | tuple) else x for x in (*args, *kwargs.values())]
        result = op.func(*taken[: len(args)], **dict(zip(kwargs, taken[len(args) :])))
    return None if result is None else args[0]


def on_twins(op: Op, args: Args, kwargs: Kwargs, run: Callable[[Op, Args, Kwargs], Any] = planned) -> Any:
    """Runs a call on twins of its guarded operands, which are not guarded. Results that alias one inherit its owner."""
    pairs: dict[int, tuple[DTensor, DTensor]] = {}

    def unowned(x: Any) -> Any:
        if not _is_guarded(x):
            return x
        return (pairs.get(id(x)) or pairs.setdefault(id(x), (x, twin(x))))[1]

    result = run(op, map_tensors(unowned, args), map_tensors(unowned, kwargs))
    for x, other in pairs.values():
        if other._local is not x._local:
            if x._owner is not None:
                raise RuntimeError(f"{op.name} would reshape {x!r}, which shares its memory. Clone it first.")
            rebind(x, other._local, other.sharding)
            x._strides, x._owner = other._strides, other._owner
        elif x._local.grad_fn is not None:  # A write may have given it one.
            mirror(x)
    originals = {id(other): x for x, other in pairs.values()}
    return _with_owners(map_tensors(lambda y: originals.get(id(y), y), result), list(originals.values()))


def _with_owners(result: Any, operands: Args) -> Any:
    """Gives each DTensor in `result` the owner of any operand that it aliases."""
    for y in (result,) if type(result) is DTensor else tensors_in([result], {}):
        while type(y) is DTensor and type(y._owner) is Snapshot:
            y = y._owner.base
        for x in operands if type(y) is DTensor and y._owner is None else ():
            if type(x) is DTensor and x._owner is not None and is_alias(y._local, x._local):
                x._aliases = weakref.WeakValueDictionary() if x._aliases is None else x._aliases
                y._owner, y._aliases, x._aliases[id(y)] = x._owner, x._aliases, y
    return result


def twin(x: DTensor) -> DTensor:
    return wrap(x._local, x.sharding, x._strides)


def takes_owned(handler: Any) -> Any:
    """Marks a handler that is given guarded tensors as they are. It returns no aliases, and calls nothing on them."""
    handler.takes_owned = True
    return handler


def install() -> None:
    """Connects DTensor to the table. Methods skip `__torch_function__`, which would cost a microsecond."""
    for member in vars(DTensor).values():
        for fn in (member, *(getattr(member, name, None) for name in ("__func__", "fget", "fset"))):
            if isinstance(fn, FunctionType):
                hide_from_compiler(fn)
    DTensor.__torch_function__ = classmethod(torch_function)  # type: ignore[assignment]
    for name in dir(Tensor):
        method = getattr(Tensor, name, None)
        # Python prefers a subclass's own reflected operator, which would turn `plain / x` into `x.__rtruediv__`.
        reflected = name.startswith("__r") and name != "__rshift__"
        # With a `__getitem__` of its own it would be a sequence, which `torch.tensor([x, y])` would look into.
        if callable(method) and method in OPS and name not in (*vars(DTensor), "__getitem__") and not reflected:
            setattr(DTensor, name, _method(OPS[method]))


def _method(op: Op) -> Callable[..., Any]:
    run = planned if op.handler is None else handled

    @hide_from_compiler
    def method(*args: Any, **kwargs: Any) -> Any:
        return run(op, args, kwargs)

    method.__name__, method.__doc__ = op.name, op.func.__doc__
    return method
