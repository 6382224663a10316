"""Python values as JSON, with no pickle. What JSON lacks becomes an object with one key that starts with "$"."""

import base64
import math
from argparse import Namespace
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardmesh.checkpoint.manifest import dtype_name, dtype_named
from shardmesh.errors import CheckpointTypeError

# A subclass comes before its base, and any other subclass comes back as the base.
_SEQUENCES: dict[str, Any] = {
    "$size": torch.Size,
    "$tuple": tuple,
    "$set": set,
    "$frozenset": frozenset,
    "$deque": deque,
}
_MAPPINGS = {"$counter": Counter, "$ordered": OrderedDict, "$dict": dict}
_TEXTS: dict[str, tuple[Any, Callable[[Any], str], Callable[[str], Any]]] = {
    "$float": (float, lambda value: repr(float(value)), float),
    "$complex": (complex, repr, complex),
    "$bytes": (bytes | bytearray, lambda value: base64.b64encode(value).decode(), base64.b64decode),
    "$dtype": (torch.dtype, dtype_name, dtype_named),
    "$device": (torch.device, str, torch.device),
    "$path": (PurePath, str, Path),
}
_MAX_DEPTH = 100

Refer = Callable[[Tensor, str], dict[str, Any]]


def encode(value: Any, where: str, refer: Refer, depth: int = 0) -> Any:
    """`refer(tensor, where)` keeps a tensor, and returns `{"$tensor": ...}` to stand for it."""

    def inner(item: Any, step: object) -> Any:
        return encode(item, f"{where}/{step}", refer, depth + 1)

    if isinstance(value, Tensor) and not value.is_quantized and not value.is_nested:
        if value.layout is torch.strided:
            return refer(value, where)
        if value.is_sparse:
            value = value.coalesce()
            return {"$sparse": [inner(value.indices(), "indices"), inner(value.values(), "values"), list(value.shape)]}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        tensor = torch.from_numpy(np.array(value, dtype=value.dtype.newbyteorder("="), order="C"))
        return {"$array" if isinstance(value, np.ndarray) else "$scalar": refer(tensor, where)}
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if depth > _MAX_DEPTH:
        raise CheckpointTypeError(f"Cannot save {where:.60}...: it contains itself, or is over {_MAX_DEPTH} deep.")
    if isinstance(value, Mapping):
        tag = next((tag for tag, kind in _MAPPINGS.items() if isinstance(value, kind)), "$dict")
        if tag == "$dict" and all(type(key) is str and not key.startswith("$") for key in value):
            return {key: inner(item, key) for key, item in value.items()}
        if any(isinstance(key, Tensor) for key in value):
            raise CheckpointTypeError(f"Cannot save {where}: it has a tensor as a key. Use the tensor's name.")
        return {tag: [[inner(key, "key"), inner(item, key)] for key, item in value.items()]}
    if isinstance(value, list | tuple | set | frozenset | deque):
        items = [inner(item, index) for index, item in enumerate(value)]
        if isinstance(value, deque):
            return {"$deque": [items, value.maxlen]}
        return next(({tag: items} for tag, kind in _SEQUENCES.items() if isinstance(value, kind)), items)
    for tag, (kind, write, _) in _TEXTS.items():
        if isinstance(value, kind):
            return {tag: write(value)}
    remedy = "Pass its state_dict()." if hasattr(value, "state_dict") else "Use JSON values, tensors and state dicts."
    if isinstance(value, Namespace) or is_dataclass(value):
        remedy = "Pass its fields as a dict, as vars() gives them."
    raise CheckpointTypeError(f"Cannot save {where}, a {type(value).__name__}: checkpoints hold no pickles. {remedy}")


def decode(node: Any, fetch: Callable[[dict[str, Any]], Any]) -> Any:
    """The inverse of `encode`. `fetch` gets what `refer` returned."""
    if isinstance(node, list):
        return [decode(item, fetch) for item in node]
    if not isinstance(node, dict):
        return node
    tag = next(iter(node), "")
    if not tag.startswith("$"):
        return {key: decode(item, fetch) for key, item in node.items()}
    if tag == "$tensor":
        return fetch(node)
    value = decode(node[tag], fetch)
    if tag == "$sparse":
        return torch.sparse_coo_tensor(*value, is_coalesced=True, check_invariants=True)
    if tag in ("$array", "$scalar"):
        return value.cpu().numpy() if tag == "$array" else value.cpu().numpy()[()]
    if tag == "$deque":
        return deque(*value)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(value))
    return _SEQUENCES[tag](value) if tag in _SEQUENCES else _TEXTS[tag][2](value)
