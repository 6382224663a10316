"""The private parts of PyTorch that a wrapper tensor needs."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim.optimizer import _foreach_supported_types as _optimizer_foreach_types
from torch.utils._foreach_utils import _foreach_supported_types as _clipping_foreach_types

T = TypeVar("T", bound=Tensor)

_make_wrapper_subclass = Tensor._make_wrapper_subclass  # type: ignore[attr-defined]
_STRIDED = torch.strided

is_alias: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
without_interception = torch._C.DisableTorchFunctionSubclass

# What reaches `__torch_dispatch__` when C++ asks a wrapper for its memory layout, or for its value as a number.
ASKS_LAYOUT = torch.ops.prim.layout.default
ASKS_NUMBER = torch.ops.aten._local_scalar_dense.default

FOREACH: dict[str, Any] = {
    name.removeprefix("_foreach_"): getattr(torch, name) for name in dir(torch) if name.startswith("_foreach_")
}
FUSED_OPTIMIZERS = [getattr(torch, f"_fused_{name}_") for name in ("adam", "adamw", "adagrad", "sgd")]
UNSCALE_GRADIENTS = torch._amp_foreach_non_finite_check_and_unscale_
SAMPLERS = [torch._standard_gamma, torch._sample_dirichlet]
HAS_COMPATIBLE_TYPE = torch._has_compatible_shallow_copy_type
VERSION = Tensor._version.__get__  # type: ignore[attr-defined]


def make_wrapper(cls: type[T], shape: torch.Size, like: Tensor) -> T:
    """A tensor with no memory, and the dtype, device and `requires_grad` of `like`.

    The last argument is `dispatch_layout`. Autograd asks for the layout of every tensor that it puts in a graph,
    so the wrapper hears of that at no cost to other calls. Keywords would make this a quarter slower.
    """
    return _make_wrapper_subclass(
        cls, shape, None, None, None, like.dtype, _STRIDED, like.device, False, like.requires_grad, None, False, True
    )


def on_wrapper(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Asks the wrapper itself, which knows the global shape, the dtype and the device."""
    with without_interception():
        return func(*args, **kwargs)


def swap(first: Tensor, second: Tensor) -> None:
    """Exchanges the classes and contents of two tensors, which keep their identities and attributes.

    Unlike `torch.utils.swap_tensors`, this allows weak references to them, and graphs that were built on them.
    """
    torch._C._swap_tensor_impl(first, second)  # type: ignore[attr-defined]
    first.__class__, second.__class__ = second.__class__, first.__class__


def gradient_hooks(leaf: Tensor) -> tuple[list[Any], list[Any]]:
    """The functions given to `register_hook`, and to `register_post_accumulate_grad_hook`."""
    before, after = leaf._backward_hooks, leaf._post_accumulate_grad_hooks
    return list((before or {}).values()), list((after or {}).values())


def mark_parameter(tensor: Tensor) -> None:
    """Makes `isinstance(tensor, nn.Parameter)` true for a subclass."""
    tensor._is_param = True  # type: ignore[attr-defined]


def version(tensor: Tensor) -> int:
    """A count of writes; always 0 for an inference tensor, which keeps none."""
    return 0 if tensor.is_inference() else tensor._version


def storage_id(tensor: Tensor) -> int:
    """Identifies a tensor's storage, even an empty one."""
    return tensor.untyped_storage()._cdata


def intercept_orthogonalisation(cls: type[Tensor]) -> None:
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


def allow_foreach(cls: type[Tensor]) -> None:
    """Lets optimizers and gradient clipping choose their foreach path for this subclass."""
    _optimizer_foreach_types.append(cls)
    _clipping_foreach_types.append(cls)
