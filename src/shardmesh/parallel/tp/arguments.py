"""Finds the tensors, arrays, numbers and strings in a call's arguments."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardmesh.tensor import DTensor

# Stands for what is not read. It may hold a batch, but as well a rank, a clock, scratch memory or a whole dataset.
HIDDEN = object()
_SCALARS = (int, float, complex, str, bytes, range, torch.dtype)
_LONGEST = 1000


def leaves(name: str, value: Any, in_object: bool = False, above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Looks into short lists, tuples and mappings, and for tensors and arrays into dataclasses."""
    parts: Iterable[tuple[str, Any]] = ()
    # transformers' caches hold what the model made of inputs that were compared.
    if value is None or id(value) in above or hasattr(type(value), "get_seq_length"):
        return
    if isinstance(value, Tensor) and not (isinstance(value, DTensor) or value.is_meta or is_readable(value)):
        parts = [("", _dense_parts(value.detach()))]
    elif isinstance(value, np.ndarray) and value.dtype.hasobject:
        parts = [("", value.tolist())]
    elif isinstance(value, Tensor | np.ndarray):
        yield name, value
    elif isinstance(value, (*_SCALARS, np.generic)):
        yield name, HIDDEN if in_object else value
    elif isinstance(value, list | tuple) and len(value) <= _LONGEST:
        parts = ((f"[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, Mapping) and len(value) <= _LONGEST:
        parts = ((f"[{key if isinstance(key, _SCALARS) else at!r}]", value[key]) for at, key in enumerate(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts, in_object = ((f".{f.name}", getattr(value, f.name, None)) for f in dataclasses.fields(value)), True
    else:
        yield name, HIDDEN
    for suffix, part in parts:
        yield from leaves(name + suffix, part, in_object, (*above, id(value)))


def is_readable(tensor: Tensor) -> bool:
    plain = not isinstance(tensor, DTensor) and tensor.layout is torch.strided
    return plain and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


def _dense_parts(tensor: Tensor) -> Any:
    if tensor.is_nested:
        return tensor.unbind()
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.is_mkldnn:
        return tensor.to_dense()
    entries = tensor.to_sparse_coo().coalesce()
    return {"shape": entries.shape, "indices": entries.indices(), "values": entries.values()}
