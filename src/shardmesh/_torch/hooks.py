"""What a wrapper tensor changes in PyTorch for the whole process. Plain tensors pass through as before."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import _foreach_supported_types as _optimizer_foreach_types
from torch.utils._foreach_utils import _foreach_supported_types as _clipping_foreach_types

from shardmesh._torch.tensor import APPLY

_ATEN = torch.library.Library("aten", "IMPL")


def intercept_custom_functions(
    cls: type[Tensor], takes: Callable[[Any], bool], instead: Callable[..., Any], after: Callable[[Any], Any]
) -> None:
    """Makes `Function.apply` look for this subclass, for which PyTorch has no hook.

    `instead(function, args, kwargs)` runs a call with an argument that it `takes`. `after` maps the others' results.
    """

    def apply(function: type, /, *args: Any, **kwargs: Any) -> Any:
        for x in (*args, *kwargs.values()) if kwargs else args:
            # Checkpointing in torch 2.11 keeps its inputs through this Function, and must get them back as they are.
            if type(x) is cls and takes(x) and function.__name__ != "_NoopSaveInputs":
                return instead(function, args, kwargs)
        result = APPLY(function, *args, **kwargs)
        if type(result) is tuple:
            return tuple(map(after, result)) if cls in map(type, result) else result
        return after(result) if type(result) is cls else result

    frames = torch._C._dynamo.eval_frame
    for fn in (apply, takes, instead, after):  # The compiler skips these, but not the Function that they call.
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(fn.__code__, strategy)
    if vars(torch.autograd.Function)["apply"] is not APPLY:
        torch.autograd.function._SingleLevelFunction.apply = classmethod(apply)  # type: ignore[attr-defined]
        return
    # From torch 2.14 on `apply` is all C++, so an `op = Function.apply` that exists already never comes to the hook.
    torch.autograd.Function.apply = classmethod(apply)  # type: ignore[assignment]
    functions = torch.autograd.Function.__subclasses__()
    for function in functions:
        functions += function.__subclasses__()
        if "forward" in vars(function) and function.__module__.partition(".")[0] not in ("torch", "shardmesh"):
            _refuse_in_forward(function, lambda x: type(x) is cls and x.requires_grad and takes(x))


def _refuse_in_forward(function: Any, refuses: Callable[[Any], bool]) -> None:
    own, name = function.forward, function.__name__

    @functools.wraps(own)
    def forward(*args: Any, **kwargs: Any) -> Any:
        for x in args:
            if refuses(x):
                raise RuntimeError(
                    f"{name} got a DTensor through an alias of {name}.apply, where this version of PyTorch would lose "
                    f"its gradient. Call {name}.apply(...) itself, pass x.full_tensor(), or use sm.local_map."
                )
        return own(*args, **kwargs)

    function.forward = staticmethod(forward)


def teach_pytorch(cls: type[Tensor]) -> None:
    """Lets optimizers, gradient clipping and `.data` handle this subclass."""
    _optimizer_foreach_types.append(cls)
    _clipping_foreach_types.append(cls)
    _intercept_orthogonalisation(cls)
    _intercept_data_assignment(cls)


def _intercept_orthogonalisation(cls: type[Tensor]) -> None:
    """Makes Muon's Newton-Schulz iteration one function to this subclass, and not fifteen matrix products."""
    module = sys.modules.get("torch.optim._muon")
    if (iterate := getattr(module, "_zeropower_via_newtonschulz", None)) is None:
        return

    @functools.wraps(iterate)
    def orthogonalise(matrix: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if type(matrix) is cls:
            return cls.__torch_function__(iterate, (cls,), (matrix, *args), kwargs)
        return iterate(matrix, *args, **kwargs)

    module._zeropower_via_newtonschulz = orthogonalise  # type: ignore[union-attr]


def _intercept_data_assignment(cls: type[Any]) -> None:
    """Guards `plain.data = x` for this subclass, whose null storage PyTorch would adopt, and then crash on.

    A parameter takes the values. Any other tensor raises, from the one operator that the assignment calls.
    """
    data: Any = torch.nn.Parameter.data  # which `empty_init` may have wrapped already

    def assign(parameter: Tensor, value: Any) -> None:
        data.__set__(parameter, value.detach().full_tensor() if type(value) is cls else value)

    def is_compatible(target: Tensor, source: Tensor) -> bool:
        if type(source) is cls and type(target) is not cls:
            raise TypeError("A plain tensor's .data cannot be a DTensor. Assign x.full_tensor() or x.to_local().")
        with torch._C.DisableTorchFunction():
            return torch.ops.aten._has_compatible_shallow_copy_type.default.decompose(target, source)

    # Only tensor subclasses and dispatch modes have this key, so calls on plain tensors never come here.
    _ATEN.impl("_has_compatible_shallow_copy_type", is_compatible, "PythonTLSSnapshot")
    torch.nn.Parameter.data = property(data.__get__, assign)  # type: ignore[assignment]
