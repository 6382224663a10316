"""The tensors that modules compute on, and the autograd operation that ties them to the parameters."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import Node

from shardmesh._torch.autograd import alias_as, in_dispatch_mode, no_torch_function
from shardmesh._torch.linear import linear, prefers_onednn
from shardmesh._torch.tensor import without_interception

_LARGE = 1 << 13


class Gathered(Tensor):
    """A whole weight during forward. It computes as a plain tensor at no cost, and refuses to be written.

    It is either a passing copy, where a write would be lost, or memory that all ranks share, where it would count
    once for each rank. Spellings that these methods cannot see are found afterwards, by the version counter.
    """

    __torch_function__ = no_torch_function  # type: ignore[assignment]
    _is_param = True  # makes isinstance(weight, nn.Parameter) hold
    parameter_name: str

    @classmethod
    def of(cls, tensor: Tensor, name: str) -> "Gathered":
        alias = alias_as(cls, tensor)
        alias.parameter_name = name
        return alias

    @classmethod
    def spelling_of(cls, func: Callable[..., Any]) -> Callable[..., Any]:
        """This class's version of a method or property of Tensor."""
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__") and func.__self__ is Tensor.data:  # type: ignore[attr-defined]
            return getattr(cls.data, name)
        return getattr(cls, name) if getattr(Tensor, name, None) is func else func

    def detach(self) -> Tensor:
        return self.of(self, self.parameter_name)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise written_in_forward(self.parameter_name)

    def _data(self) -> Tensor:
        # The mode that watches a compiled graph's first run accepts only parameters whose `data` is a plain tensor.
        return Tensor.detach(self) if in_dispatch_mode() else self.detach()

    data = property(_data, _refuse)  # type: ignore[assignment]

    def __deepcopy__(self, memo: dict) -> Tensor:
        return Tensor.detach(self).clone()


_OPERATORS = ("setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow")
_METHODS = [
    name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_") and name != "requires_grad_"
]
for _name in (*_METHODS, *(f"__{operator}__" for operator in _OPERATORS)):
    setattr(Gathered, _name, Gathered._refuse)


class GatheredMatrix(Gathered):
    """A weight whose layer takes the fastest product that this machine has, as tensor-parallel layers do."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if len(types) > 1 and any(not issubclass(kind, Gathered) and kind is not Tensor for kind in types):
            return NotImplemented
        with without_interception():
            if func is F.linear and not kwargs and args[1].ndim == 2:
                return linear(*args)
            # How transformers' Conv1D spells it.
            if func is torch.addmm and not kwargs and len(args) == 3 and args[0].shape == args[2].shape[1:]:
                return linear(args[1], args[2].t(), args[0])
            return func(*args, **kwargs or {})


def gathered(tensor: Tensor, name: str) -> Gathered:
    matrix = tensor.ndim == 2 and tensor.is_cpu and tensor.dtype is torch.float32 and prefers_onednn()
    return (GatheredMatrix if matrix and tensor.numel() >= _LARGE else Gathered).of(tensor, name)


def written_in_forward(name: str | None) -> RuntimeError:
    what = "a view of a parameter" if name is None else f"the parameter {name!r}"
    return RuntimeError(
        f"The forward pass writes to {what}, which FSDP has sharded. Ranks see different batches, so "
        "such a write has no one right result. Make it between steps, on every rank, or keep the value in a buffer."
    )


class Gather(torch.autograd.Function):
    """Forward gives the whole weights. Backward hands their gradients to `reduce`.

    Nothing flows on to the parameters from here: a rank owns part of the gradients of weights that only other ranks
    used, so they cannot arrive through its own graph.
    """

    @staticmethod
    def forward(
        ctx: Any, reduce: Callable[[list[tuple[Tensor | None, Node]]], None], wholes: list[Tensor], *parameters: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.reduce = reduce
        ctx.set_materialize_grads(False)
        return tuple(whole.detach() for whole in wholes)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        ctx.reduce([(gradient, node) for gradient, (node, _) in zip(gradients, ctx.next_functions)])
        return (None,) * (2 + len(gradients))
