"""Reaches the tensors in a call's arguments."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

from torch import Tensor

_LEAVES = {type(None), bool, int, float, str}


def tensors_in(args: Iterable[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The tensors among an operator's arguments, including those in lists and tuples."""
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value, {})
    return found


def map_tensors(fn: Callable[[Any], Any], value: Any) -> Any:
    """Applies `fn` throughout. A container in which nothing changes stays itself, so a callee can still fill it."""
    if isinstance(value, Tensor):
        return fn(value)
    if type(value) in _LEAVES:
        return value
    items: Any
    if isinstance(value, list | tuple):
        items = enumerate(value)
    elif isinstance(value, MutableMapping):
        items = value.items()
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = ((field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value))
    else:
        return value
    changes = {key: new for key, old in items if (new := map_tensors(fn, old)) is not old}
    if not changes:
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))([changes.get(at, item) for at, item in enumerate(value)])
    twin = copy.copy(value)
    for key, new in changes.items():
        if isinstance(twin, list | MutableMapping):
            twin[key] = new
        else:
            object.__setattr__(twin, key, new)
    return twin
