"""Opens a forward pass around the outermost call into the model, and makes sure that its backward is noticed."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh._nested import map_tensors
from shardmesh._torch.autograd import accumulates_everywhere, in_transform, next_node_number, node_number
from shardmesh.parallel.entry import Call, Stage, Step
from shardmesh.parallel.fsdp.rounds import Phase
from shardmesh.parallel.fsdp.schedule import Schedule


class Passes(Step):
    """FSDP's step in the model's entry. `alone` says that no other rank has a batch of its own."""

    stage = Stage.WEIGHTS

    def __init__(self, model: nn.Module, schedule: Schedule, parameters: Iterable[Tensor], alone: bool) -> None:
        self.schedule = schedule
        self._known = {id(parameter): parameter for parameter in parameters}
        self._numbers = {module: number for number, module in enumerate(model.modules())}
        self._alone = alone
        self._first_node = 0

    def enter(self, call: Call) -> None:
        schedule, module = self.schedule, call.module
        schedule.notice_failure()
        if not schedule.is_computing:
            self._check(module)
            self._first_node = next_node_number()
            # One pass makes all of `generate`'s tokens, so that ranks which stop early go on serving the others.
            training, part = module.training and not call.is_generate, self._numbers.get(module, 0)
            call.summaries_agree = call.enter_context(schedule.forward(training, part))
            call.meets_data_ranks = schedule.phase is Phase.FORWARD or schedule.is_remote
            call.label = "FSDP training" if schedule.phase is Phase.FORWARD else "FSDP inference"
        call.device = schedule.device

    def no_sync(self) -> contextlib.AbstractContextManager[object]:
        return self.schedule.no_sync()

    def accumulating(self) -> contextlib.AbstractContextManager[object]:
        return self.schedule.accumulating()

    def last_batch(self) -> None:
        self.schedule.last_batch()

    def leave(self, call: Call, output: Any) -> Any:
        """Makes the output's backward join the other ranks' even if it reaches no parameter.

        Gradients never depend on this. It is for the rank that used nothing, and owns part of what the others used.
        """
        if self.schedule.phase is not Phase.FORWARD or self._alone or in_transform():
            return output
        if not any(parameter.requires_grad for parameter in call.module.parameters()):
            return output
        found: list[Tensor] = []

        def watch(x: Tensor) -> Tensor:
            if type(x) is Tensor and x.grad_fn is not None and node_number(x.grad_fn) >= self._first_node:
                x.grad_fn.register_prehook(self.join_backward)
                found.append(x)
            return x

        def attach(x: Tensor) -> Tensor:
            if type(x) is not Tensor or not x.is_floating_point() or x.layout is not torch.strided or x.is_nested:
                return x
            return watch(x + x.new_full((), -0.0).requires_grad_())  # -0.0 changes no bit

        map_tensors(watch, output)
        # Weights that ran with gradients off mean a graph that was cut, and backward should fail as it does elsewhere.
        return output if found or self.schedule.ran_untracked else map_tensors(attach, output)

    def join_backward(self, _: object) -> None:
        """A hook, by which this rank takes part in a backward pass that may reach no sharded weight."""
        if accumulates_everywhere() and not self.schedule.closed:
            self.schedule.join()

    def require_memory(self) -> None:
        if self.schedule.device.type == "meta":
            raise RuntimeError(
                "This model was built without parameter memory, and still has none. "
                "Call sm.materialize(model) or sm.load(path, model) before using it."
            )

    def _check(self, module: nn.Module) -> None:
        self.require_memory()
        for name, parameter in module.named_parameters() if torch.is_grad_enabled() else ():
            if id(parameter) not in self._known and parameter.requires_grad:
                raise RuntimeError(
                    f"The parameter {name!r} was added or replaced after FSDP sharded the model, so its gradient would "
                    "not be averaged. Add it before sharding, or call sm.unshard, add it, and shard again."
                )
