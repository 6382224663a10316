"""Reaches the tensors in a call's arguments."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

from torch import Tensor


def map_tensors(fn: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Applies `fn` throughout. A container in which nothing changes stays itself, so a callee can still fill it."""
    if isinstance(value, Tensor):
        return fn(value)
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
        return getattr(value, "_make", type(value))(changes.get(at, item) for at, item in enumerate(value))
    twin = copy.copy(value)
    for key, new in changes.items():
        if isinstance(twin, list | MutableMapping):
            twin[key] = new
        else:
            object.__setattr__(twin, key, new)
    return twin
