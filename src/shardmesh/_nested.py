"""The one walk over nested arguments and results."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor

_LEAVES = {type(None), bool, int, float, str}
_SEQUENCES = (list, tuple)


def flatten(args: Iterable[Any], kwargs: Mapping[str, Any] | None = None) -> list[Any]:
    """An operator's arguments, with the items of each list or tuple in its place."""
    found = []
    for value in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(value, _SEQUENCES):
            found += flatten(value)
        else:
            found.append(value)
    return found


def tensors_in(args: Iterable[Any], kwargs: Mapping[str, Any] | None = None) -> list[Any]:
    """The tensors among an operator's arguments."""
    return [value for value in flatten(args, kwargs) if isinstance(value, Tensor)]


def items_of(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """The (key, item) pairs of a list, tuple, mapping or dataclass, and None for anything else."""
    if isinstance(value, _SEQUENCES):
        return enumerate(value)
    if isinstance(value, Mapping):
        return value.items()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return ((field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value))
    return None


def map_tensors(fn: Callable[[Any], Any], value: Any, undo: ExitStack | None = None) -> Any:
    """Applies `fn` to every tensor in `value`. A container in which something changes is copied.

    With `undo`, containers other than tuples are changed in place instead, so that whoever shares them sees what is
    added to them. Closing `undo` puts the old tensors back.
    """
    if isinstance(value, Tensor):
        return fn(value)
    if type(value) in _LEAVES or (items := items_of(value)) is None:
        return value
    changes = {key: (old, new) for key, old in items if (new := map_tensors(fn, old, undo)) is not old}
    if not changes:
        return value
    if isinstance(value, tuple):
        replaced = [changes[at][1] if at in changes else item for at, item in enumerate(value)]
        return getattr(value, "_make", type(value))(replaced)
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return value
    container = copy.copy(value) if undo is None else value
    for key, (old, new) in changes.items():
        _put(container, key, new)
        if undo is not None:
            undo.callback(_put_back, container, old, new)
    return container


def _put(container: Any, key: Any, item: Any) -> None:
    if isinstance(container, list | MutableMapping):
        container[key] = item
    else:
        object.__setattr__(container, key, item)


def _put_back(container: Any, old: Any, new: Any) -> None:
    for key, item in list(items_of(container) or ()):
        if item is new:
            _put(container, key, old)
