"""Finds the tensors, arrays, numbers and strings in a call's arguments, for ranks that must be given the same."""

import dataclasses
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardmesh._nested import items_of

OPAQUE = object()
"""Stands for what is not read. It may hold a batch, but as well a rank, a clock, scratch memory or a whole dataset."""

_SCALARS = (int, float, complex, str, bytes, range, torch.dtype, np.generic)
_LONGEST = 1000


def leaves(name: str, value: Any, in_object: bool = False, above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Looks into short lists, tuples and mappings, and for tensors and arrays into dataclasses."""
    # transformers' caches hold what the model made of inputs that were compared.
    if value is None or id(value) in above or hasattr(type(value), "get_seq_length"):
        return
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        value = value.tolist()
    if isinstance(value, Tensor | np.ndarray):
        yield name, value
    elif isinstance(value, _SCALARS):
        yield name, OPAQUE if in_object else value
    elif (items := items_of(value)) is None or (isinstance(value, Sized) and len(value) > _LONGEST):
        yield name, OPAQUE
    else:
        is_object = dataclasses.is_dataclass(value) and not isinstance(value, Mapping)
        for at, (key, item) in enumerate(items):
            suffix = f".{key}" if is_object else f"[{key if isinstance(key, _SCALARS) else at!r}]"
            yield from leaves(name + suffix, item, in_object or is_object, (*above, id(value)))
