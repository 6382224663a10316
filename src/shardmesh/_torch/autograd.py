"""What FSDP needs to know of the autograd engine and of modules."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import Context
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd.graph import GradientEdge, Node
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

T = TypeVar("T", bound=Tensor)

_RAW_GRAD: Any = torch._C.TensorBase.grad

# The method of a module that runs its hooks and its `forward`.
CALL = "_call_impl"
# The one through which `to`, `to_empty` and their kind convert its tensors.
APPLY = "_apply"

BatchNorm = nn.modules.batchnorm._BatchNorm

# As a subclass's `__torch_function__`, this makes it cost nothing and return plain tensors, like nn.Parameter.
no_torch_function = torch._C._disabled_torch_function_impl


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def context_of_backward() -> Context | None:
    """The context variables of the thread that started the running backward, which a GPU runs on another thread."""
    return torch._C._get_obj_in_tls("context") if in_backward() and torch._C._is_key_in_tls("context") else None


def next_node_number() -> int:
    """Autograd numbers a thread's nodes in the order in which it records them."""
    return torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]


def running_node_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node_number(node)


def node_number(node: Node) -> int:
    return node._sequence_nr()  # type: ignore[attr-defined]


def backdate(result: Tensor, earlier: Tensor) -> None:
    """Makes backward reach `result`'s node as if it had been recorded together with that of `earlier`."""
    result.grad_fn._set_sequence_nr(earlier.grad_fn._sequence_nr())  # type: ignore[union-attr]


def is_view_of_leaf(x: Tensor) -> bool:
    return x._base is not None and x._base.is_leaf


def in_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def is_batched(gradient: Tensor) -> bool:
    """Whether it stands for many, as under `is_grads_batched`."""
    return in_transform() or torch._C._functorch.is_legacy_batchedtensor(gradient)


def in_dispatch_mode() -> bool:
    return is_in_torch_dispatch_mode()


def outside_transforms() -> AbstractContextManager[Any]:
    """Steps out of `torch.func`'s transforms, to which what is made in here is a constant."""
    return temporarily_clear_interpreter_stack() if in_transform() else nullcontext()


def after_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` when the current backward pass succeeds. If it fails, the engine drops the callback."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def accumulates_everywhere() -> bool:
    """Whether the current backward pass is a plain one, with no `inputs` that narrow it."""
    return torch.autograd._is_checkpoint_valid()


def will_accumulate(accumulator: Node) -> bool:
    """Whether the current backward pass wants this leaf's gradient, which `inputs=` may rule out."""
    return accumulates_everywhere() or torch._C._will_engine_execute_node(accumulator)


def is_captured() -> bool:
    """In a leaf's hook: whether its gradient goes to `autograd.grad`, which `accumulates_everywhere` misses there."""
    try:
        return not torch._C._will_engine_execute_node(torch._C._current_autograd_node())
    except RuntimeError:  # which it raises for just that case
        return True


def edge_to(wrapper: Tensor) -> GradientEdge:
    """The edge into a wrapper subclass itself, rather than into the tensor that it wraps."""
    with torch._C.DisableTorchFunctionSubclass(), torch.enable_grad():
        probe = _Probe.apply(wrapper)  # in torch 2.11 its node lives no longer than it does
        return GradientEdge(probe.grad_fn.next_functions[0][0], 0)


class _Probe(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return torch.empty(())


def divert_gradients(wrapper: Tensor, take: Callable[[Tensor, Tensor], None] | None) -> None:
    """Hands `take(wrapper, gradient)` what reaches a wrapper subclass itself, rather than the tensor that it wraps."""

    def hook(wrapper: Tensor) -> None:
        with torch._C.DisableTorchFunctionSubclass():
            gradient = _RAW_GRAD.__get__(wrapper)
            _RAW_GRAD.__set__(wrapper, None)
        if gradient is not None and take is not None:
            take(wrapper, gradient)

    with torch._C.DisableTorchFunctionSubclass():
        wrapper._post_accumulate_grad_hooks = take and {0: hook}  # type: ignore[assignment]


def has_gradient_hooks(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def count_gradient_hooks(leaf: Tensor) -> int:
    return len(leaf._backward_hooks or ()) + len(leaf._post_accumulate_grad_hooks or ())


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_plain_inference() -> bool:
    """Whether gradients are off by the user's own wish. Checkpointed code gets one answer in both of its runs."""
    if torch.is_inference_mode_enabled():
        return True
    in_function = not torch._C._is_fwd_grad_enabled()  # as is the first run of a reentrant checkpoint
    return not (torch.is_grad_enabled() or in_function or in_backward() or has_saved_tensor_hooks())


def alias_as(cls: type[T], tensor: Tensor) -> T:
    """A detached alias of class `cls` that shares `tensor`'s version counter."""
    return Tensor._make_subclass(cls, tensor)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's live table of parameters. A plain tensor put here stands in for the parameter."""
    return module._parameters


def own_children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def share_contents(wrapper: nn.Module, module: nn.Module) -> None:
    """Gives `wrapper` the very parameters, buffers and children of `module`, so that no name gains a prefix."""
    for table in ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"):
        vars(wrapper)[table] = vars(module)[table]
    vars(wrapper)["_load_from_state_dict"] = module._load_from_state_dict

    def convert(*args: Any, **kwargs: Any) -> nn.Module:
        module._apply(*args, **kwargs)
        return wrapper  # which `to` and its kind hand back

    vars(wrapper)[APPLY] = convert
