"""The private parts of PyTorch that a wrapper tensor needs."""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim.optimizer import _foreach_supported_types as _optimizer_foreach_types
from torch.utils._foreach_utils import _foreach_supported_types as _clipping_foreach_types

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T", bound=Tensor)

_ATEN = torch.library.Library("aten", "IMPL")
_APPLY = vars(torch._C._FunctionBase)["apply"]

is_alias: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
# Some derivatives are zeros with no memory, which cannot be sent.
is_symbolic_zero: Callable[[Tensor], bool] = Tensor._is_zerotensor
without_interception = torch._C.DisableTorchFunctionSubclass

# What reaches `__torch_dispatch__` when C++ copies a wrapper's handle, or asks for its value as a number.
DETACHES = torch.ops.aten.detach.default
ASKS_NUMBER = torch.ops.aten._local_scalar_dense.default

FOREACH: dict[str, Any] = {
    name.removeprefix("_foreach_"): getattr(torch, name) for name in dir(torch) if name.startswith("_foreach_")
}
FUSED_OPTIMIZERS = [getattr(torch, f"_fused_{name}_") for name in ("adam", "adamw", "adagrad", "sgd")]
UNSCALE_GRADIENTS = torch._amp_foreach_non_finite_check_and_unscale_
SAMPLERS = [torch._standard_gamma, torch._sample_dirichlet]
BATCH_NORMS = [torch._native_batch_norm_legit, torch.ops.aten._batch_norm_with_update, torch._batch_norm_impl_index]
HAS_COMPATIBLE_TYPE = torch._has_compatible_shallow_copy_type
VERSION = Tensor._version.__get__  # type: ignore[attr-defined]


def wrapping(cls: type[T], on_first_use: list[Callable[[], None]]) -> Callable[..., T]:
    """Makes the function that wraps a shard. It runs for every result, so it is one frame and uses no keywords."""
    strided, lock = torch.strided, threading.Lock()
    make: Callable[..., Any]

    def first(*args: Any) -> Any:
        nonlocal make
        with lock:
            while on_first_use:
                on_first_use.pop(0)()
        make = Tensor._make_wrapper_subclass  # type: ignore[attr-defined]
        return make(*args)

    make = first

    @hide_from_compiler
    def wrap(local: Tensor, layout: Any, strides: tuple[int, ...] | None = None) -> T:
        """The DTensor with this shard. Nothing is checked, sent or recorded by autograd."""
        x = make(cls, layout.shape, None, None, None, local.dtype, strided, local.device, False, local.requires_grad)
        x.__dict__ = {"_local": local, "sharding": layout, "_strides": strides}
        return x

    return wrap


def hide_from_compiler(fn: F) -> F:
    """Makes torch.compile break its graph at `fn`, and run it and all that it calls as they are.

    This marks the function and does not wrap it, so it costs nothing and does not import the compiler.
    """
    frames = torch._C._dynamo.eval_frame
    frames.set_code_exec_strategy(fn.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))
    fn._torchdynamo_disable = True  # type: ignore[attr-defined]
    return fn


def apply_directly(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """A Function's `apply`, without the layers of Python around it."""
    return _APPLY.__get__(None, function)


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
        result = _APPLY(function, *args, **kwargs)
        if type(result) is tuple:
            return tuple(map(after, result)) if cls in map(type, result) else result
        return after(result) if type(result) is cls else result

    frames = torch._C._dynamo.eval_frame
    for fn in (apply, takes, instead, after):  # The compiler skips these, but not the Function that they call.
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(fn.__code__, strategy)
    if vars(torch.autograd.Function)["apply"] is not _APPLY:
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


def on_wrapper(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Asks the wrapper itself, which knows the global shape, the dtype and the device."""
    with without_interception():
        return func(*args, **kwargs)


def swap(first: Tensor, second: Tensor) -> None:
    """Exchanges the classes and contents of two tensors, which keep their identities and attributes.

    Unlike `torch.utils.swap_tensors`, this allows weak references to them, and graphs that were built on them.
    """
    with without_interception():
        # These belong to the Python object, and would stop new hooks from reaching its new contents.
        first._backward_hooks = first._post_accumulate_grad_hooks = None  # type: ignore[assignment]
    torch._C._swap_tensor_impl(first, second)  # type: ignore[attr-defined]
    first.__class__, second.__class__ = second.__class__, first.__class__


def gradient_hooks(leaf: Tensor) -> list[dict[int, Any]]:
    """The tables of `register_hook` and `register_post_accumulate_grad_hook`, from which handles remove entries."""
    return [leaf._backward_hooks or {}, leaf._post_accumulate_grad_hooks or {}]


def mark_parameter(tensor: Tensor) -> None:
    """Makes `isinstance(tensor, nn.Parameter)` true for a subclass."""
    tensor._is_param = True  # type: ignore[attr-defined]


def version(tensor: Tensor) -> int:
    """A count of writes; always 0 for an inference tensor, which keeps none."""
    return 0 if tensor.is_inference() else tensor._version


def storage_id(tensor: Tensor) -> int:
    """Identifies a tensor's storage, even an empty one."""
    return tensor.untyped_storage()._cdata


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
