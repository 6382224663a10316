"""Tensors that stand for values in a file, or on other ranks.

transformers and PEFT rename, cast, stack and split whole state dicts. Given these tensors, their own code runs at no
cost, and leaves for each result a `Source` that says how to get any part of it. A lazy tensor that is used in any
other way turns into a real one first, so no code can see the difference.
"""

import contextlib
import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh._torch.dispatch import leaves, map_only
from shardmesh._torch.tensor import without_interception
from shardmesh.checkpoint.models import replace
from shardmesh.checkpoint.tensorfile import Source, box_shape, overlap, read_whole, whole_box
from shardmesh.layout import Box

_PRETENCE = {"device": torch.device("cpu"), "is_cpu": True, "is_meta": False}
_FACTS = {"shape", "dtype", "ndim", "layout", "itemsize", "nbytes", "size", "dim", "numel", "nelement", "stride"}
_FACTS |= {"element_size", "__len__", "__hash__", "grad", "grad_fn", "requires_grad", "requires_grad_", "register_hook"}


class Conversion:
    """While one is open, functions of its lazy tensors give lazy tensors."""

    def __init__(self) -> None:
        self.is_open = False

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        self.is_open = True
        try:
            yield
        finally:
            self.is_open = False

    def tensor(self, source: Source) -> "Lazy":
        x = torch.empty(tuple(source.shape), dtype=source.dtype, device="meta")
        x.__class__ = Lazy
        vars(x).update(_source=source, _conversion=self, _origin=None)
        return x  # type: ignore[return-value]

    def take_over(self, tensor: Tensor, source: Source) -> None:
        """Makes a parameter or buffer lazy, in place."""
        is_parameter = isinstance(tensor, nn.Parameter)
        replace(tensor, torch.empty(tuple(source.shape), dtype=source.dtype, device="meta"), Lazy)
        vars(tensor).update(_source=source, _conversion=self, _origin=None, _is_param=is_parameter)


class Lazy(Tensor):
    _source: Source
    _conversion: Conversion
    # The lazy tensor of which this is `.data` or `.detach()`. A write through either must reach both.
    _origin: Tensor | None

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(realise(self), memo)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, getattr(function, "__name__", "")
        name = getattr(function.__self__, "__name__", "") if kind in ("__get__", "__set__") else kind
        x = args[0] if args and type(args[0]) is Lazy else None
        if x is not None:
            if name in _PRETENCE:
                return _PRETENCE[name]
            if name in _FACTS or (name.startswith("is_") and name not in ("is_nonzero", "is_set_to")):
                with without_interception():
                    return function(*args, **kwargs)
            if name in ("data", "detach") and kind != "__set__":
                alias = x._conversion.tensor(x._source)
                alias._origin = None if x._conversion.is_open else x
                return alias
            if name == "data" and args[1] is x:
                return None
            if name in ("to", "cpu") and not any(isinstance(other, Tensor) for other in args[1:]):
                like = function(torch.empty((0,) * x.ndim, dtype=x.dtype, device="cpu"), *args[1:], **kwargs)
                if like.is_cpu and like.dtype == x.dtype and not kwargs.get("copy"):
                    return x
                if like.is_cpu:
                    function, args, kwargs = Tensor.to, (x, like.dtype), {}
        operands = [y for y in leaves((args, kwargs)) if type(y) is Lazy]
        writes = kind.startswith("__set") or "out" in kwargs or (name.endswith("_") and not name.endswith("__"))
        if operands[0]._conversion.is_open and not writes and not name.startswith("__i"):
            with contextlib.suppress(RuntimeError, TypeError):  # It needs the values, as `item` and `numpy` do.
                return _postpone(operands[0]._conversion, function, args, kwargs)
        for y in operands:
            realise(y)
        return function(*args, **kwargs)


def source_of(x: Tensor) -> Source | None:
    """Where a tensor's values are, or None if it has them."""
    if type(x) is not Lazy:
        return None
    if x._origin is None or source_of(x._origin):
        return x._source
    realise(x)
    return None


def release(x: Tensor, value: Tensor) -> Tensor:
    """Turns a lazy tensor into an ordinary one, in place."""
    replace(x, value, nn.Parameter if isinstance(x, nn.Parameter) else Tensor)
    for name in ("_source", "_conversion", "_origin", "_is_param"):
        vars(x).pop(name, None)
    return x


def realise(x: Tensor) -> Tensor:
    if type(x) is Lazy:
        release(x, read_whole(x._source) if x._origin is None else realise(x._origin))
    return x


def _postpone(conversion: Conversion, function: Any, args: Any, kwargs: Any) -> Any:
    with without_interception():
        meta_args, meta_kwargs = map_only(Tensor, lambda x: x.detach().to("meta"), (args, kwargs))
        result = function(*meta_args, **meta_kwargs)
    results = leaves(result)
    if not results or not all(isinstance(y, Tensor) and y.is_meta for y in results):
        raise TypeError("not a function from tensors to tensors")
    call = Call(function, *map_only(Tensor, lambda x: _Operand(source_of(x) or Held(x.clone())), (args, kwargs)))
    made = iter([conversion.tensor(Derived(call, index, y.dtype, y.shape)) for index, y in enumerate(results)])
    return map_only(Tensor, lambda _: next(made), result)


class Held:
    """A tensor in memory, as a source. For a DTensor, reading is collective."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.dtype, self.shape = tensor, tensor.dtype, tensor.shape

    def whole(self) -> Tensor:
        x: Any = self.tensor.detach()
        return x.full_tensor() if hasattr(x, "full_tensor") else x.to_dense()

    def read(self, box: Box, out: Tensor) -> None:
        out.copy_(self.whole()[box])


@dataclass(eq=False)
class _Operand:
    source: Source


@dataclass(eq=False)
class Call:
    function: Any
    args: Any
    kwargs: Any

    @functools.cached_property
    def sources(self) -> list[Source]:
        return [x.source for x in leaves((self.args, self.kwargs)) if isinstance(x, _Operand)]


@dataclass(eq=False)
class Derived:
    """One result of a call. Casts and joins pass a request for a part on to their operands; others need them whole."""

    call: Call
    index: int
    dtype: torch.dtype
    shape: torch.Size

    def read(self, box: Box, out: Tensor) -> None:
        function, (_, *rest), sources = self.call.function, self.call.args or [None], self.call.sources
        if out.dtype != self.dtype:  # Rounded twice, as the calls would round it.
            part = torch.empty(box_shape(box), dtype=self.dtype, device="cpu")
            self.read(box, part)
            out.copy_(part)
        elif function in (Tensor.to, Tensor.contiguous, Tensor.clone) or (
            function is Tensor.__getitem__ and rest == [...]
        ):
            sources[0].read(box, out)
        elif function in (torch.cat, torch.stack) and all(0 not in source.shape for source in sources):
            dim, start = (rest[0] if rest else self.call.kwargs.get("dim", 0)) % len(self.shape), 0
            for source in sources:
                stop = start + (source.shape[dim] if function is torch.cat else 1)
                place = tuple(slice(start, stop) if d == dim else side for d, side in enumerate(whole_box(self.shape)))
                if (shared := overlap(place, box)) and function is torch.cat:
                    source.read(shared[0], out[shared[1]])
                elif shared:
                    source.read(shared[0][:dim] + shared[0][dim + 1 :], out[shared[1]].squeeze(dim))
                start = stop
        else:
            out.copy_(evaluate(self, {})[box])


def origins(source: Source) -> list[Source]:
    """The sources from which one is computed, or itself."""
    if not isinstance(source, Derived):
        return [source]
    return list({id(leaf): leaf for operand in source.call.sources for leaf in origins(operand)}.values())


def evaluate(source: Source, known: dict[int, Any]) -> Tensor:
    """The whole value. `known` keeps what has been read or computed, by identity, for related sources."""
    if not isinstance(source, Derived):
        if id(source) not in known:
            known[id(source)] = source.whole() if isinstance(source, Held) else read_whole(source)
        return known[id(source)]
    call = source.call
    if id(call) not in known:
        args, kwargs = map_only(_Operand, lambda x: evaluate(x.source, known), (call.args, call.kwargs))
        known[id(call)] = leaves(call.function(*args, **kwargs))
    return known[id(call)][source.index]
