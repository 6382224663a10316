"""The patches that a wrapper tensor needs. Plain tensors pass through them as before."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import _muon
from torch.optim.optimizer import _foreach_supported_types as _optimizer_foreach_types
from torch.utils._foreach_utils import _foreach_supported_types as _clipping_foreach_types

from shardmesh._torch.patches import replaced
from shardmesh._torch.tensor import APPLY


@contextmanager
def intercepting_functions(
    cls: type[Tensor],
    takes: Callable[[Any], bool],
    instead: Callable[..., Any],
    after: Callable[[Any], Any],
    exempt: type[torch.autograd.Function],
    deferred: type[Tensor],
    compute: Callable[[Tensor], object],
) -> Iterator[None]:
    """Makes `Function.apply` look for this subclass, for which PyTorch has no hook.

    `instead(function, args, kwargs)` runs a call with an argument that it `takes`. `after` maps the others' results,
    and may pass the subclass to the Function `exempt`. Before all that, `compute` gets each `deferred` argument.
    """

    def apply(function: type, /, *args: Any, **kwargs: Any) -> Any:
        for x in (*args, *kwargs.values()) if kwargs else args:
            if type(x) is deferred:
                compute(x)
            # Checkpointing in torch 2.11 keeps its inputs through this Function, and must get them back as they are.
            if type(x) is cls and takes(x) and function.__name__ != "_NoopSaveInputs":
                return instead(function, args, kwargs)
        result = APPLY(function, *args, **kwargs)
        if type(result) is tuple:
            return tuple(map(after, result)) if cls in map(type, result) else result
        return after(result) if type(result) is cls else result

    def refusing_aliases(function: type, static: Any) -> object:
        name, own = function.__name__, static.__get__(None, function)

        @functools.wraps(own)
        def forward(*args: Any, **kwargs: Any) -> Any:
            if any((type(x) is deferred or (type(x) is cls and takes(x))) and x.requires_grad for x in args):
                raise RuntimeError(
                    f"{name} got a DTensor through an alias of {name}.apply, where this version of PyTorch would lose "
                    f"its gradient. Call {name}.apply(...) itself, pass x.full_tensor(), or use sm.local_map."
                )
            return own(*args, **kwargs)

        return staticmethod(forward)

    frames = torch._C._dynamo.eval_frame
    for fn in (apply, takes, instead, after):  # The compiler skips these, but not the Function that they call.
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(fn.__code__, strategy)
    with ExitStack() as stack:
        owner: type = torch.autograd.function._SingleLevelFunction
        if vars(torch.autograd.Function)["apply"] is APPLY:
            # From torch 2.14 on `apply` is all C++, so an older `op = Function.apply` never comes to the hook.
            owner = torch.autograd.Function
            for function in _subclasses(owner):
                if "forward" in vars(function) and function is not exempt:
                    stack.enter_context(replaced(function, "forward", functools.partial(refusing_aliases, function)))
        stack.enter_context(replaced(owner, "apply", lambda _: classmethod(apply)))
        yield


def _subclasses(cls: type) -> set[type]:
    children: list[type] = cls.__subclasses__()
    return {found for child in children for found in (child, *_subclasses(child))}


@contextmanager
def accepted_by_foreach(cls: type[Tensor]) -> Iterator[None]:
    """Lets optimizers and gradient clipping take their foreach paths for this subclass."""
    _optimizer_foreach_types.append(cls)
    _clipping_foreach_types.append(cls)
    try:
        yield
    finally:
        _optimizer_foreach_types.remove(cls)
        _clipping_foreach_types.remove(cls)


def intercepting_muon(cls: type[Tensor]) -> AbstractContextManager[None]:
    """Makes Muon's Newton-Schulz iteration one function to this subclass, and not fifteen matrix products."""

    def wrap(iterate: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @functools.wraps(iterate)
        def orthogonalise(matrix: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if type(matrix) is cls:
                return cls.__torch_function__(iterate, (cls,), (matrix, *args), kwargs)
            return iterate(matrix, *args, **kwargs)

        return orthogonalise

    return replaced(_muon, "_zeropower_via_newtonschulz", wrap)


@contextmanager
def intercepting_data_assignment(cls: type[Any]) -> Iterator[None]:
    """Guards `plain.data = x` for this subclass, whose null storage PyTorch would adopt, and then crash on.

    A parameter takes the values. Any other tensor raises, from the one operator that the assignment calls.
    """

    def wrap(data: Any) -> property:
        def assign(parameter: Tensor, value: Any) -> None:
            data.__set__(parameter, value.detach().full_tensor() if type(value) is cls else value)

        return property(data.__get__, assign)

    def is_compatible(target: Tensor, source: Tensor) -> bool:
        if type(source) is cls and type(target) is not cls:
            raise TypeError("A plain tensor's .data cannot be a DTensor. Assign x.full_tensor() or x.to_local().")
        with torch._C.DisableTorchFunction():
            return torch.ops.aten._has_compatible_shallow_copy_type.default.decompose(target, source)

    with torch.library._scoped_library("aten", "IMPL") as aten, replaced(torch.nn.Parameter, "data", wrap):
        # Only tensor subclasses and dispatch modes have this key, so calls on plain tensors never come here.
        aten.impl("_has_compatible_shallow_copy_type", is_compatible, "PythonTLSSnapshot")
        yield
