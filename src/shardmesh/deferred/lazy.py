"""Tensors that stand for values in a file, or on other ranks.

transformers and PEFT rename, cast, stack and split whole state dicts. Given these tensors, their own code runs at no
cost, and leaves a graph that says how to get any part of each result. A lazy tensor that is used in any other way
turns into a real one first, so no code can see the difference.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh._nested import tensors_in
from shardmesh._torch.dispatch import OperatorMode, leaves, written_arguments
from shardmesh._torch.tensor import mark_parameter, without_interception
from shardmesh.deferred.graph import Evaluation, Graph, NeedsValues, Storage, View
from shardmesh.deferred.models import replace
from shardmesh.deferred.recording import SEEMS_ON_CPU, changes_nothing, name_of
from shardmesh.deferred.sources import Source

_ANSWERS = {**SEEMS_ON_CPU, "is_cpu": True}
_FACTS = {"shape", "dtype", "ndim", "layout", "itemsize", "nbytes", "size", "dim", "numel", "nelement", "stride"}
_FACTS |= {"element_size", "__len__", "__hash__", "grad", "grad_fn", "requires_grad", "requires_grad_", "register_hook"}


class Conversion(Graph):
    """The graph of some lazy tensors. While it is open, functions of them give lazy tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.is_open = False
        self.realised: dict[Storage, torch.UntypedStorage] = {}

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        self.is_open = True
        try:
            yield
        finally:
            self.is_open = False

    def tensor(self, source: Source) -> Tensor:
        return self.make_lazy(self.add_source(source))

    def make_lazy(self, x: Tensor) -> Tensor:
        x.__class__, vars(x)["_conversion"] = Lazy, self
        return x

    def take_over(self, tensor: Tensor, source: Source) -> None:
        """Makes a parameter or buffer lazy, in place."""
        if isinstance(tensor, nn.Parameter):
            mark_parameter(tensor)
        replace(tensor, self.add_source(source))
        self.make_lazy(tensor)


class _Operators(OperatorMode):
    """Records operators that write nothing, draw nothing and stay on the CPU."""

    def __init__(self, conversion: Conversion) -> None:
        super().__init__()
        self._conversion = conversion

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        conversion, kwargs = self._conversion, kwargs or {}
        is_pure = (
            not written_arguments(operator, args, kwargs) and torch.Tag.nondeterministic_seeded not in operator.tags
        )
        is_ours = all(conversion.view(x) for x in tensors_in(args, kwargs) if not x.is_cpu)
        if not (is_pure and is_ours and torch.device(kwargs.get("device") or "cpu").type in ("cpu", "meta")):
            raise NeedsValues
        return conversion.run(operator, args, kwargs, [])[0]


class Lazy(Tensor):
    """A meta tensor of a conversion, which seems to be on the CPU."""

    _conversion: Conversion

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(realise(self), memo)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, is_assignment = kwargs or {}, name_of(function), getattr(function, "__name__", "") == "__set__"
        if args and type(x := args[0]) is Lazy:
            if name in _ANSWERS:
                return _ANSWERS[name]
            with without_interception():
                if name in _FACTS or (name.startswith("is_") and name not in ("is_nonzero", "is_set_to")):
                    return function(*args, **kwargs)
                if (name in ("data", "detach") and not is_assignment) or (name == "__getitem__" and args[1] is ...):
                    return x._conversion.make_lazy(x.detach())
                if name in ("to", "cpu") and changes_nothing(function, args, kwargs):
                    return x
            if name == "data" and args[1] is x:
                return None
        operands = [x for x in leaves((args, kwargs)) if type(x) is Lazy]
        conversion = operands[0]._conversion
        if conversion.is_open and not is_assignment and not any(map(_has_memory, operands)):
            with contextlib.suppress(NeedsValues, RuntimeError, TypeError):
                return _recorded(conversion, function, args, kwargs)
        for x in operands:
            realise(x)
        return function(*args, **kwargs)


def _recorded(conversion: Conversion, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with without_interception():
        with _Operators(conversion):
            result = function(*args, **kwargs)
        results = leaves(result)
        if not results or not all(isinstance(x, Tensor) and conversion.view(x) for x in results):
            raise NeedsValues
    for x in results:
        conversion.make_lazy(x)
    return result


def _view(x: Lazy) -> View:
    with without_interception():
        return x._conversion.adopt(x)


def _has_memory(x: Lazy) -> bool:
    """Whether another view of the same storage has been realised, and so may have been written."""
    return bool(x._conversion.realised) and _view(x).storage in x._conversion.realised


def source_of(x: Tensor) -> Source | None:
    """Where a tensor's values are, or None if it has them."""
    if type(x) is not Lazy:
        return None
    if _has_memory(x):
        realise(x)
        return None
    value = x._conversion.value(_view(x))
    return (step.source if (step := value.origin()) else None) or value


def realise(x: Tensor) -> Tensor:
    """Gives a lazy tensor its values, in place."""
    if type(x) is Lazy:
        conversion, view = x._conversion, _view(x)
        if view.storage not in conversion.realised:
            conversion.realised[view.storage] = Evaluation().compute(conversion.value(view))[0].untyped_storage()
        release(x, view.on(conversion.realised[view.storage]))
    return x


def release(x: Tensor, value: Tensor) -> None:
    """Turns a lazy tensor into an ordinary one, in place."""
    replace(x, value, nn.Parameter if isinstance(x, nn.Parameter) else Tensor)
    for name in ("_conversion", "_is_param"):
        vars(x).pop(name, None)
