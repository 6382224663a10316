"""The one way into a sharded model. Each kind of sharding adds steps to it, and `Stage` fixes their order.

Note [Calls]
A call from outside, of the model or of any part of it, runs every step. What it calls in turn runs none, except
that `generate` makes a call of each forward. A recomputation in backward cannot tell whether its first run came from
outside, so it is a call if its module has ever been called from outside.

Calls from several threads take turns. A thread that calls a part of what another is running is helping it.
"""

import contextlib
import copy
import enum
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from shardmesh._forward import StandIn
from shardmesh._torch.autograd import in_backward
from shardmesh._torch.tensor import hide_from_compiler
from shardmesh.parallel.replicas import Replicas
from shardmesh.parallel.saving import give_back_saving, take_over_saving

_ATTRIBUTE = "_shardmesh_entry"


class Stage(enum.IntEnum):
    """The order in which steps enter a call. They leave it in the reverse."""

    WEIGHTS = enum.auto()  # makes stored weights available
    CHECK = enum.auto()  # compares the ranks, and gives those that take one batch one random state
    DROPOUT = enum.auto()  # makes the random state differ between batches
    INPUTS = enum.auto()  # changes the arguments


class Scope(contextlib.ExitStack):
    """Keeps torch.compile out of what is done on leaving a block. Fill it in a function that is hidden too."""

    @hide_from_compiler
    def __exit__(self, *exception: Any) -> Any:
        return super().__exit__(*exception)


class Call(Scope):
    """One call from outside. Steps may replace its arguments, and push onto it what must be undone at its end.

    Attributes:
        outer: The call of `generate` that this forward belongs to.
        device: Where the model computes, if that may not be where its weights are stored.
        label: What errors call it.
        meets_data_ranks: Whether the ranks with other batches all make this call too.
        summaries_agree: Whether they have met already, and compared `Replicas.summary` as they did.
    """

    def __init__(self, point: "EntryPoint", args: tuple[Any, ...], kwargs: dict[str, Any], outer: "Call | None"):
        super().__init__()
        self.module, self.is_model, self.is_generate = point.module, point.is_model, point.is_generate
        self.args, self.kwargs, self.outer = args, kwargs, outer
        self.thread = threading.get_ident()
        self.device: torch.device | None = None
        self.label = "a call of the model"
        self.meets_data_ranks = self.summaries_agree = False
        self.holds_every_part = self.is_model and not self.is_generate


class Step:
    """Something that happens around every call."""

    stage: Stage

    def enter(self, call: Call) -> None:
        """Runs before the module does."""

    def leave(self, call: Call, result: Any) -> Any:
        """Runs if the module returned, and gives the result to hand on."""
        return result

    def no_sync(self) -> contextlib.AbstractContextManager[object]:
        """Encloses backward passes whose gradients need not be reduced yet."""
        return contextlib.nullcontext()

    def accumulating(self) -> contextlib.AbstractContextManager[object]:
        """Encloses the batches of `sm.accumulate`."""
        return contextlib.nullcontext()

    def last_batch(self) -> None:
        """Runs before the last of those batches, if it is known to be the last."""


class Entry:
    """The steps of one model, and the call that is running.

    Attributes:
        undoers: For each kind of sharding that was applied, a function that takes it off the model again.
    """

    def __init__(self, replicas: Replicas) -> None:
        self.replicas = replicas
        self.steps: list[Step] = []
        self.undoers: list[Callable[[nn.Module], None]] = []
        self.current: Call | None = None
        self._turn = threading.RLock()

    @staticmethod
    def of(model: nn.Module) -> "Entry | None":
        return vars(model).get(_ATTRIBUTE)

    def attach(self, model: nn.Module) -> None:
        vars(model)[_ATTRIBUTE] = self
        self.replicas.watch(model)
        take_over_saving(model)
        self._state_dict_hook = model.register_state_dict_pre_hook(self._before_state_dict)

    def _before_state_dict(self, module: nn.Module, prefix: str, keep_vars: bool) -> None:
        if not keep_vars:  # Whoever asks for the parameters themselves may be about to load them anew.
            self.replicas.raise_known_error()

    def undo(self, model: nn.Module, undoer: Callable[[nn.Module], None]) -> None:
        """Takes one kind of sharding off the model, and with the last the entry."""
        undoer(model)
        self.undoers.remove(undoer)
        if not self.undoers:
            self._state_dict_hook.remove()
            give_back_saving(model)
            del vars(model)[_ATTRIBUTE]

    def undo_all(self, model: nn.Module) -> None:
        while self.undoers:
            self.undo(model, self.undoers[-1])

    def __deepcopy__(self, memo: dict[int, Any]) -> "Entry":
        twin = memo[id(self)] = Entry(copy.deepcopy(self.replicas, memo))
        for name in ("steps", "undoers", "_state_dict_hook"):
            setattr(twin, name, copy.deepcopy(getattr(self, name), memo))
        return twin

    def add(self, *steps: Step) -> None:
        self.steps = sorted([*self.steps, *steps], key=lambda step: step.stage)

    def remove(self, *steps: Step) -> None:
        self.steps = [step for step in self.steps if step not in steps]

    @contextlib.contextmanager
    def without(self, steps: list[Step], undoer: Callable[[nn.Module], None]) -> Iterator[None]:
        """Hides one kind of sharding from `copy.deepcopy`, for a kind that shards the copy anew."""
        before = self.steps, self.undoers
        self.remove(*steps)
        self.undoers = [other for other in self.undoers if other != undoer]
        try:
            yield
        finally:
            self.steps, self.undoers = before

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in here keep whole gradients on each rank, to be averaged with the next one outside.

        It trades memory for traffic and never changes the result: reading a `.grad` averages what is held.
        """
        with contextlib.ExitStack() as stack:
            for step in self.steps:
                stack.enter_context(step.no_sync())
            yield

    @hide_from_compiler
    def begins_call(self, point: "EntryPoint") -> bool:
        """See Note [Calls]."""
        running = self.current
        if running is None:
            return point.was_called_from_outside or not in_backward()
        if running.thread == threading.get_ident():
            return running.is_generate and not point.is_generate
        is_part = point.module is not running.module and point.module in running.module.modules()
        return not (in_backward() or (is_part and not point.is_generate))

    @hide_from_compiler
    def enter(self, point: "EntryPoint", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        with contextlib.ExitStack() as on_error:
            on_error.enter_context(self._turn)
            call = Call(point, args, kwargs, self.current)
            call.push(on_error.pop_all())
            on_error.push(call)
            call.callback(setattr, self, "current", call.outer)
            self.current, point.was_called_from_outside = call, True
            for step in self.steps:
                step.enter(call)
            on_error.pop_all()
            return call

    @hide_from_compiler
    def leave(self, call: Call, result: Any) -> Any:
        for step in reversed(self.steps):
            result = step.leave(call, result)
        return result


class EntryPoint(StandIn):
    """Stands in for a method of a module, and sends calls from outside through the entry."""

    def __init__(self, module: nn.Module, method: str, entry: Entry) -> None:
        super().__init__(module, method)
        self.entry: Entry | None = entry
        self.is_model, self.is_generate = Entry.of(module) is entry, method == "generate"
        self.is_part = not (self.is_model or self.is_generate)
        self.was_called_from_outside = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        entry = self.entry
        if entry is None:  # It was removed, but someone who had wrapped it still calls it.
            return self.own(*args, **kwargs)
        running = entry.current
        if (running is not None and running.holds_every_part and self.is_part) or not entry.begins_call(self):
            return self.run(*args, **kwargs)
        with entry.enter(self, args, kwargs) as call:
            return entry.leave(call, self.run(*call.args, **call.kwargs))

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Does the method's work, in a call from outside or within one."""
        return self.own(*args, **kwargs)

    def remove(self) -> None:
        super().remove()
        self.entry = None


def generating_modules(model: nn.Module) -> list[nn.Module]:
    """A wrapper such as PEFT's generates by calling the model inside it."""
    return [module for module in model.modules() if callable(getattr(type(module), "generate", None))]
