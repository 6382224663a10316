"""The owner of FSDP's parameters: what happens when one is used by name, outside the unit that gathers it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from shardmesh._nested import map_tensors, tensors_in
from shardmesh._torch.autograd import edge_to
from shardmesh._torch.tensor import storage_id
from shardmesh.parallel.fsdp.gathered import call
from shardmesh.parallel.fsdp.rounds import Phase
from shardmesh.parallel.fsdp.schedule import Schedule
from shardmesh.parallel.fsdp.weights import Weight
from shardmesh.tensor import DTensor, shard_as, wrap


class ParameterOwner:
    """The `MemoryOwner` of one model's parameters, and of the views that are taken of them."""

    def __init__(self, weights: Sequence[Weight], schedule: Schedule, allocate: Callable[[torch.device], None]) -> None:
        self.weight_of = {id(weight.parameter): weight for weight in weights}
        self.allocate = allocate
        self.settle = schedule.settle
        self._schedule = schedule
        self._shared = schedule.shared
        self._by_storage: dict[int, Weight] = {}
        self._differentiating = False

    def __deepcopy__(self, memo: dict) -> None:
        return None  # the copy of a parameter is an ordinary DTensor

    def intercept(self, func: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        if func is torch.autograd.grad or func is torch.autograd.backward:
            return NotImplemented if self._differentiating else self._differentiate(func, args, kwargs)
        if not self._schedule.is_computing:
            self._shared.check_not_overtaken()
            if self._shared.has_private:
                self._shared.touch(self._weights_under(tensors_in(args, kwargs)))
            return NotImplemented

        def gathered(tensor: Tensor) -> Tensor:
            weight = self.weight_of.get(id(tensor))
            return tensor if weight is None else self._schedule.wholes([weight])[0]

        operands = (args, kwargs)
        if (changed := map_tensors(gathered, operands)) is operands:
            return NotImplemented
        return call(func, *changed)

    def hand_out(self, x: DTensor) -> None:
        for weight in self._weights_under([x]):
            weight.is_exposed = True
            if weight.is_shared:
                self._shared.hand_out(weight, x._local)
                self._by_storage[storage_id(weight.local)] = weight
        self._shared.check_not_overtaken()

    def _weights_under(self, tensors: list[Tensor]) -> list[Weight]:
        """Those whose shards these tensors view."""
        ids = [storage_id(x._local) for x in tensors if type(x) is DTensor and x._owner is self]
        if not self._by_storage.keys() >= set(ids):
            self._by_storage = {storage_id(weight.local): weight for weight in self.weight_of.values()}
        return [self._by_storage[key] for key in ids if key in self._by_storage]

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        self._schedule.prepare_write()
        with self._shared.writing():
            yield

    def take_gradient(self, weight: Weight, gradient: Tensor) -> None:
        if isinstance(gradient, DTensor) and gradient.mesh is weight.layout.mesh:
            raise RuntimeError(
                f"A custom autograd.Function took the FSDP parameter {weight.plan.name!r} outside the model's forward. "
                "Call it inside forward, or pass it parameter.full_tensor()."
            )
        if weight.inner is not None:
            gradient = shard_as(gradient, weight.inner, weight.plan.name)
        self._schedule.reduce({weight: gradient})

    def _differentiate(self, func: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        """`grad`, or `backward(inputs=...)`: the engine must also run what leads to the parameters' gathers."""
        inputs: Any = args[1] if func is torch.autograd.grad else kwargs.get("inputs")
        inputs = (inputs,) if isinstance(inputs, Tensor | GradientEdge) else inputs or ()  # torch 2.11 leaves one bare
        weights = {at: self.weight_of[id(tensor)] for at, tensor in enumerate(inputs) if id(tensor) in self.weight_of}
        if not weights:
            return NotImplemented
        schedule = self._schedule
        schedule.notice_failure()
        if schedule.phase is not None:
            raise RuntimeError("Gradients of FSDP parameters cannot be taken inside forward. Take them after it.")
        extended = (*inputs, *[edge_to(weight.parameter) for weight in weights.values()])
        self._differentiating = True
        try:
            if func is torch.autograd.backward:
                with schedule.run(Phase.BACKWARD):
                    return func(*args, **{**kwargs, "inputs": extended})
            with schedule.capturing(set(weights.values())) as parts:
                found = func(
                    args[0], extended, *args[2:], **{**kwargs, "allow_unused": True, "materialize_grads": False}
                )
                for weight, gradient in zip(weights.values(), found[len(inputs) :]):
                    if gradient is not None:
                        with torch.no_grad():
                            self.take_gradient(weight, gradient)
        finally:
            self._differentiating = False
        results = list(found[: len(inputs)])
        for at, weight in weights.items():
            if weight in parts:
                gradient = wrap(parts[weight], weight.layout)
                results[at] = gradient if results[at] is None else results[at] + gradient
        for at, result in enumerate(results):
            if result is None and kwargs.get("materialize_grads"):
                results[at] = torch.zeros_like(inputs[at])
            elif result is None and not kwargs.get("allow_unused"):
                raise RuntimeError(f"No rank used input {at} of autograd.grad. Pass allow_unused=True to get None.")
        return tuple(results)


def take_stray_gradient(parameter: Any, gradient: Tensor) -> None:
    """A custom autograd.Function that is given the parameter itself sends the whole gradient there.

    This finds the owner through the parameter: a hook that held it would keep the model from ever being freed.
    """
    owner = parameter._owner
    owner.take_gradient(owner.weight_of[id(parameter)], gradient)
