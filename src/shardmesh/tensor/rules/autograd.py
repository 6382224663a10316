"""Starting a backward pass. The engine sees only shards."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shardmesh.tensor.dtensor import DTensor, as_gradient, seed_for, shards_of
from shardmesh.tensor.registry import Role, handler, role

role([Tensor.backward, torch.autograd.backward, torch.autograd.grad], Role.BACKWARD)


def _listed(value: Any) -> list[Any]:
    return [value] if isinstance(value, Tensor | torch.autograd.graph.GradientEdge) else list(value)


def _shards(values: Any) -> list[Any]:
    return shards_of(_listed(values))


def _seeds(outputs: Any, gradients: Any) -> list[Tensor | None]:
    outputs = _listed(outputs)
    gradients = [None] * len(outputs) if gradients is None else _listed(gradients)
    if len(gradients) != len(outputs):
        raise RuntimeError(f"Got {len(gradients)} gradients for {len(outputs)} outputs. Give one for each, or None.")
    return list(map(_seed, outputs, gradients))


def _seed(output: Any, gradient: Tensor | None) -> Tensor | None:
    if type(output) is not DTensor:
        return gradient.full_tensor() if type(gradient) is DTensor else gradient
    if gradient is not None:
        return seed_for(gradient, output.sharding)
    if not output.requires_grad:
        return None
    if output.numel() != 1 or not output.dtype.is_floating_point:
        raise RuntimeError(f"grad can be implicitly created only for real scalar outputs, not for {output!r}")
    return torch.ones_like(output._local)


@handler("backward")
def tensor_backward(
    func: Any, x: Tensor, gradient: Any = None, retain_graph: Any = None, create_graph: bool = False, inputs: Any = None
) -> None:
    inputs = list(inputs) if isinstance(inputs, Iterator) else inputs
    options = {"retain_graph": retain_graph, "create_graph": create_graph}
    torch.autograd.backward(_shards(x), [_seed(x, gradient)], inputs=inputs, **options)


@handler([torch.autograd.backward])
def backward(func: Any, tensors: Any, grad_tensors: Any = None, *args: Any, inputs: Any = None, **kwargs: Any) -> None:
    if isinstance(inputs, Iterator):  # torch 2.11 passes it on after reading it to its end.
        raise TypeError("With this version of PyTorch, give backward() its inputs as a list, not as a generator.")
    inputs = None if inputs is None else _shards(inputs)
    func(_shards(tensors), _seeds(tensors, grad_tensors), *args, inputs=inputs, **kwargs)


@handler([torch.autograd.grad])
def grad(func: Any, outputs: Any, inputs: Any, grad_outputs: Any = None, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("is_grads_batched"):
        raise NotImplementedError("is_grads_batched cannot batch collectives. Call autograd.grad once for each row.")
    found = func(_shards(outputs), _shards(inputs), _seeds(outputs, grad_outputs), *args, **kwargs)
    pairs = zip(_listed(inputs), found)
    return tuple(as_gradient(g, x.sharding) if type(x) is DTensor and g is not None else g for x, g in pairs)
