"""Opens a forward pass around the outermost call into the model, and makes sure that its backward is noticed."""

from typing import Any

import torch
from torch import Tensor, nn

from shardmesh._nested import map_tensors
from shardmesh._torch.autograd import accumulates_everywhere, in_transform, next_node_number, node_number
from shardmesh._torch.tensor import hide_from_compiler
from shardmesh.parallel.fsdp.guard import Guard
from shardmesh.parallel.fsdp.masks import Masks
from shardmesh.parallel.fsdp.rounds import Phase
from shardmesh.parallel.fsdp.schedule import Schedule
from shardmesh.parallel.fsdp.scope import Scope


class Passes:
    def __init__(self, schedule: Schedule, guard: Guard, coordinate: int | None, dtype: torch.dtype | None) -> None:
        """`coordinate` is this rank among the data-parallel ones, or None if it is alone."""
        self.schedule = schedule
        self.guard = guard
        self.masks = Masks(coordinate, schedule.rounds)
        self._alone = coordinate is None
        self._dtype = dtype
        self._depth = 0
        self._first_node = 0

    @hide_from_compiler
    def enter(self, module: nn.Module, whole_model: bool, generating: bool = False) -> Scope:
        with Scope() as stack:
            self.schedule.notice_failure()
            if not self.schedule.is_computing:
                self._check(module)
                self.masks.note_entry(module)
                self._first_node = next_node_number()
                stack.enter_context(self.schedule.forward(module.training and not generating))
            if not generating:
                stack.enter_context(self.masks.own(module, whole_model and not self._depth))
            self._depth += 1
            stack.callback(self._leave)
            return stack.pop_all()

    def cast(self, arguments: Any) -> Any:
        if self._dtype is None:
            return arguments
        return map_tensors(lambda x: x.to(self._dtype) if x.is_floating_point() else x, arguments)

    @hide_from_compiler
    def tied(self, output: Any, module: nn.Module) -> Any:
        """The outermost call's output, whose backward joins the other ranks' even if it reaches no parameter.

        Gradients never depend on this. It is for the rank that used nothing, and owns part of what the others used.
        """
        if self._depth != 1 or self.schedule.phase is not Phase.FORWARD or self._alone or in_transform():
            return output
        if not any(parameter.requires_grad for parameter in module.parameters()):
            return output
        found: list[Tensor] = []

        def watch(x: Tensor) -> Tensor:
            if type(x) is Tensor and x.grad_fn is not None and node_number(x.grad_fn) >= self._first_node:
                x.grad_fn.register_prehook(self._join)
                found.append(x)
            return x

        def attach(x: Tensor) -> Tensor:
            if type(x) is not Tensor or not x.is_floating_point() or x.layout is not torch.strided or x.is_nested:
                return x
            return watch(x + x.new_full((), -0.0).requires_grad_())  # -0.0 changes no bit

        map_tensors(watch, output)
        # Weights that ran with gradients off mean a graph that was cut, and backward should fail as it does elsewhere.
        return output if found or self.schedule.ran_untracked else map_tensors(attach, output)

    def _join(self, _: Any) -> None:
        if accumulates_everywhere() and not self.schedule.closed:
            self.schedule.join()

    def _leave(self) -> None:
        self._depth -= 1

    def require_memory(self) -> None:
        if self.schedule.rounds.device.type == "meta":
            raise RuntimeError(
                "This model was built without parameter memory, and still has none. "
                "Call sm.materialize(model) or sm.load(path, model) before using it."
            )

    def _check(self, module: nn.Module) -> None:
        self.require_memory()
        for name, parameter in module.named_parameters() if torch.is_grad_enabled() else ():
            if id(parameter) not in self.guard.weight_of and parameter.requires_grad:
                raise RuntimeError(
                    f"The parameter {name!r} was added or replaced after FSDP sharded the model, so its gradient would "
                    "not be averaged. Add it before sharding, or call close(), add it, and shard again."
                )
