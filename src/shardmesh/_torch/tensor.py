"""The private parts of PyTorch that a wrapper tensor needs."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T", bound=Tensor)

APPLY = vars(torch._C._FunctionBase)["apply"]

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
MODULE_CONVERSION = "_apply"  # The method of a module behind `to`, `float` and the like.
SKIPPING_INITIALISERS = (
    "_no_grad_trunc_normal_",
    "dirac_",
    "orthogonal_",
    "sparse_",
)  # Of `nn.init`, for meta tensors.
VERSION = Tensor._version.__get__  # type: ignore[attr-defined]


def wrapping(cls: type[T]) -> Callable[..., T]:
    """Makes the function that wraps a shard. It runs for every result, so it is one frame and uses no keywords."""
    strided, make = torch.strided, Tensor._make_wrapper_subclass  # type: ignore[attr-defined]

    @hide_from_compiler
    def wrap(local: Tensor, layout: Any, strides: tuple[int, ...] | None = None) -> T:
        """The DTensor with this shard. Nothing is checked, sent or recorded by autograd."""
        x = make(cls, layout.shape, None, None, None, local.dtype, strided, local.device, False, local.requires_grad)
        x.__dict__ = {"_local": local, "sharding": layout, "_strides": strides}
        return x

    return wrap


def without_memory(cls: type[T], like: Tensor, device: torch.device, requires_grad: bool) -> T:
    """A wrapper with the shape, strides and dtype of `like`."""
    options: dict[str, Any] = {"dtype": like.dtype, "device": device, "requires_grad": requires_grad}
    return Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), **options)  # type: ignore[attr-defined]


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
    return APPLY.__get__(None, function)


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


def inner_tensors(tensor: Tensor) -> list[Tensor] | None:
    """The tensors that a wrapper subclass says it is made of, or None for a tensor with memory of its own."""
    if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return None
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else []
    return [getattr(tensor, name) for name in names]


def declared_writes(func: object) -> list[tuple[int | None, str]]:
    """The (position, name) of each argument that an operator from `torch.ops` declares as `Tensor(a!)`."""
    if isinstance(func, torch._ops.OpOverloadPacket):
        return list(dict.fromkeys(found for name in func.overloads() for found in declared_writes(getattr(func, name))))
    if not isinstance(func, torch._ops.OpOverload):
        return []
    formals = enumerate(func._schema.arguments)
    return [(None if x.kwarg_only else at, x.name) for at, x in formals if x.alias_info and x.alias_info.is_write]
