"""Finds the tensors, arrays, numbers and strings in a call's arguments, however deep they lie."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardmesh.tensor import DTensor

_SCALARS = (int, float, complex, str, bytes, range, torch.dtype)
_ARRAYS = (Tensor, np.ndarray, np.generic)
# Objects that serve one rank, and are no part of a batch.
_LOCAL_TYPES = (type, ModuleType, BuiltinFunctionType, torch.device)
_LOCAL_PACKAGES = {"shardmesh", "logging", "tqdm", "queue", "threading", "multiprocessing", "asyncio", "_io", "_thread"}


class Leaf(NamedTuple):
    name: str
    # For an iterator, which cannot be read without using it up, None.
    value: Any
    # Whether ranks may differ in it as long as the model does not use it, as in a cache that is not yet filled.
    loose: bool


def leaves(arguments: Mapping[str, Any]) -> Iterator[Leaf]:
    """Private attributes are loose, and so is floating-point data in an object other than a container or dataclass."""
    stack: list[tuple[str, Any, bool, tuple[Any, ...]]] = [(name, x, False, ()) for name, x in arguments.items()][::-1]
    seen: dict[int, Any] = {}  # It keeps temporaries alive, so that no id comes twice.
    while stack:
        name, value, inside, above = stack.pop()
        parts: Iterable[tuple[str, Any]] = ()
        if isinstance(value, Tensor) and not (isinstance(value, DTensor) or value.is_meta or is_readable(value)):
            parts = [("", _dense_parts(value.detach()))]
        elif isinstance(value, np.ndarray) and value.dtype.hasobject:
            parts = [("", value.tolist())]
        elif isinstance(value, _SCALARS + _ARRAYS):
            yield Leaf(name, value, "._" in name or (inside and _is_inexact(value)))
        elif value is None or _is_local(value) or any(value is outer for outer in above):
            continue
        elif isinstance(value, Sequence):
            parts = [(f"[{index}]", item) for index, item in enumerate(value)]
        elif isinstance(value, Mapping):
            parts = [(f"[{key if isinstance(key, _SCALARS) else at!r}]", value[key]) for at, key in enumerate(value)]
        elif isinstance(value, Set):
            yield Leaf(name, sorted(repr(item) for item in value if isinstance(item, _SCALARS)), "._" in name)
        elif isinstance(value, Iterator):
            yield Leaf(name, None, True)
        elif isinstance(value, FunctionType | MethodType | functools.partial):
            # A callback may well know its rank, so nothing that it holds need be equal.
            yield from (Leaf(f"{name} ({at})", x, True) for at, x in enumerate(_held(value)) if isinstance(x, _ARRAYS))
        elif id(value) not in seen:
            seen[id(value)] = value
            parts, inside = _state(value), inside or not dataclasses.is_dataclass(value)
        stack += [(name + suffix, part, inside, (*above, value)) for suffix, part in reversed(list(parts))]


def is_readable(tensor: Tensor) -> bool:
    plain = not isinstance(tensor, DTensor) and tensor.layout is torch.strided
    return plain and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


def _is_inexact(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point() or value.is_complex()
    return isinstance(value, np.ndarray) and value.dtype.kind in "fc"


def _is_local(value: Any) -> bool:
    """transformers' streamers go to one rank, and its caches hold what the model made of inputs that were compared."""
    kind = type(value)
    streams, caches = hasattr(kind, "put") and hasattr(kind, "end"), hasattr(kind, "get_seq_length")
    return streams or caches or isinstance(value, _LOCAL_TYPES) or kind.__module__.partition(".")[0] in _LOCAL_PACKAGES


def _dense_parts(tensor: Tensor) -> Any:
    if tensor.is_nested:
        return tensor.unbind()
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.is_mkldnn:
        return tensor.to_dense()
    entries = tensor.to_sparse_coo().coalesce()
    return {"shape": entries.shape, "indices": entries.indices(), "values": entries.values()}


def _held(fn: Any) -> Iterator[Any]:
    if isinstance(fn, functools.partial):
        yield from (*fn.args, *fn.keywords.values(), *_held(fn.func))
    elif isinstance(fn, MethodType):
        yield from getattr(fn.__self__, "__dict__", {}).values()
    elif isinstance(fn, FunctionType):
        yield from (*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values())
        for cell in fn.__closure__ or ():
            with contextlib.suppress(ValueError):  # a variable with no value yet
                yield cell.cell_contents


def _state(value: Any) -> Iterator[tuple[str, Any]]:
    """What pickling would save, which reaches slots and the contents of extension types too."""
    try:
        parts = value.__reduce_ex__(4)[1:3]
    except Exception:
        parts = [object.__getstate__(value)]
    pieces = [piece for part in parts for piece in (part if type(part) is tuple else [part])]
    for at, piece in enumerate(pieces):
        yield from [(f".{key}", item) for key, item in piece.items()] if type(piece) is dict else [(f" ({at})", piece)]
