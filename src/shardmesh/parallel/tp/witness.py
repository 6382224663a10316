"""Tells whether arguments that could not be compared made any difference to a forward."""

from numbers import Number
from typing import Any

import torch
from torch import Tensor

from shardmesh._nested import tensors_in
from shardmesh.parallel.tp.arguments import is_readable, leaves
from shardmesh.tensor import DTensor, checksum
from shardmesh.tensor.registry import Op

# These take only a dtype, device or shape from a second tensor.
_LIKE = {"to", "type_as", "view_as", "reshape_as", "expand_as"}
_ADDING = {"addmm", "addbmm", "baddbmm", "addmv", "addr"}


class Witness:
    """Notes each value that split work takes for a replica. The ranks compare their notes once, after the forward."""

    def __init__(self) -> None:
        # Whether a split layer has compared its input on the spot.
        self.begun = False
        self._texts: dict[str, str] = {}
        self._remote: list[Tensor] = []

    def __call__(self, op: Op, args: Any, kwargs: Any) -> None:
        """Hears of every call on the mesh's DTensors."""
        if op.name in _LIKE:
            return
        # These may come from `torch.empty`: what is written, and the addend that `addmm` and its kind leave out.
        unread = set(map(id, tensors_in(op.written(args, kwargs), {})))
        if op.name in _ADDING and kwargs.get("beta") == 0:
            unread.add(id(args[0] if args else kwargs["input"]))
        for value in (*args, *kwargs.values()):
            for x in value if isinstance(value, list | tuple) else (value,):
                if isinstance(x, Number | slice):
                    self._add(f"argument of {op.name}", repr(x))
                elif isinstance(x, Tensor) and not isinstance(x, DTensor) and id(x) not in unread:
                    self.note(f"plain operand of {op.name}", x)

    def note(self, name: str, value: Any) -> None:
        """Notes the plain tensors in `value`."""
        for path, x in leaves(name, value):
            if isinstance(x, Tensor) and is_readable(x):
                if x.is_cuda:
                    self._remote.append(checksum(x))
                self._add(path, f"{list(x.shape)}" + ("" if x.is_cuda else f" with checksum {int(checksum(x)):016x}"))

    def _add(self, name: str, text: str) -> None:
        self._texts[f"{name} (value {len(self._texts) + 1} of the call)"] = text

    def notes(self) -> dict[str, Any]:
        return self._texts | ({"values inside the call": torch.stack(self._remote)} if self._remote else {})
