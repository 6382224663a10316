"""Runs constructors on the meta device, and records what they do.

To a constructor, a recorded tensor seems to be on the CPU. Code that skips its work for meta tensors, as PEFT and
`torch.nn.init` do, so does what it ordinarily would. Our own code that shards needs the truth, and memory for its
messages: it runs under `without_modes`.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardmesh._nested import map_tensors, tensors_in
from shardmesh._torch.dispatch import OperatorMode, operator_name, without_modes, written_arguments
from shardmesh.deferred.draws import Draws
from shardmesh.deferred.graph import FILLS, Evaluation, Graph, NeedsValues, View

SEEMS_ON_CPU = {"device": torch.device("cpu"), "is_meta": False}
_FACTORIES = {"empty", "empty_strided", "empty_permuted", "zeros", "ones", "full", "eye"}
_READS = {"tolist", "numpy", "__array__"}
_WATCHED = {*SEEMS_ON_CPU, *_READS, "data", "to", "cpu", "tensor", "as_tensor"}

current_recording: "ContextVar[Recording | None]" = ContextVar("recording", default=None)


class Recording(Graph):
    """The graph of some constructors, with their random draws."""

    def __init__(self) -> None:
        super().__init__()
        self.draws = Draws()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        token, self.draws.is_recording = current_recording.set(self), True
        try:
            with _Operators(self) as operators, _Functions(self, operators):
                yield
        finally:
            self.draws.unmark()
            self.draws.is_recording = False
            current_recording.reset(token)

    def compute(self, views: list[View]) -> list[Tensor]:
        """Real tensors on the CPU, which alias each other as the views do."""
        values = list(map(self.value, views))
        if any(step.generator and step.random_state is None for value in values for step in value.history()):
            self.draws.resolve()
        return Evaluation().compute(*values)

    def add_fill(self, function: Callable[..., Any], name: str, args: Any, kwargs: Any, is_random: bool) -> None:
        """Records, without running it, a call that writes its first argument."""
        with without_modes():
            if (step := self.add_step(function, name, args, kwargs, [args[0]], [])) and is_random:
                self.draws.add(step)


class _Operators(OperatorMode):
    """Records each operator that makes a tensor from nothing, or uses a recorded one."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recording, kwargs, name = self._recording, kwargs or {}, operator_name(operator)
        tensors = tensors_in(args, kwargs)
        if any(x.is_meta and not recording.view(x) for x in tensors):
            return operator(*args, **kwargs)
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        if name in FILLS and len(tensors) == 1 and tensors[0].is_meta:
            # Their meta kernels would change nothing, and some are slow Python that imports the compiler.
            recording.add_fill(operator, name, args, kwargs, is_random)
            return tensors[0]
        written = written_arguments(operator, args, kwargs) if tensors else []
        creates = kwargs.get("device") == torch.device("meta") or (
            not tensors and _is_deferred(name, args, kwargs, is_random)
        )
        is_dense = kwargs.get("layout") in (None, torch.strided)
        if is_dense and (creates or any(x.is_meta for x in tensors)) and all(x.is_meta for x in written):
            try:
                result, step = recording.run(operator, args, kwargs, written)
            except NeedsValues as error:
                if written:
                    raise error.__cause__ or error from None
            else:
                if step and is_random:
                    recording.draws.add(step)
                return result
        args, kwargs = map_tensors(
            lambda x: recording.compute([v])[0] if (v := recording.view(x)) else x, (args, kwargs)
        )
        if is_random:
            recording.draws.resolve()
        return operator(*args, **kwargs)


def _is_deferred(factory: str, args: Any, kwargs: dict[str, Any], is_random: bool) -> bool:
    """Lazy modules need a real `empty(0)`, and transports real bytes."""
    return args[:1] != ([0],) and (is_random or (factory in _FACTORIES and kwargs.get("dtype") != torch.uint8))


class _Functions(TorchFunctionMode):
    """Handles the few calls that reach no operator."""

    def __init__(self, recording: Recording, operators: OperatorMode) -> None:
        super().__init__()
        self._recording, self._operators = recording, operators

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recording, kwargs, name = self._recording, kwargs or {}, name_of(function)
        if name not in _WATCHED or not self._operators.is_active():
            return function(*args, **kwargs)
        view = recording.view(args[0]) if args and isinstance(args[0], Tensor) else None
        if name in ("tensor", "as_tensor") and str(kwargs.get("device")) == "meta":
            kwargs = {**kwargs, "device": "cpu"}
        elif view and name in SEEMS_ON_CPU:
            return SEEMS_ON_CPU[name]
        elif view and name in ("to", "cpu", "as_tensor") and changes_nothing(function, args, kwargs):
            return args[0]
        elif view and name in _READS:
            args = (recording.compute([view])[0], *args[1:])
        elif name == "data" and len(args) > 1 and bool(view) != bool(source := recording.view(args[1])):
            args = (args[0], recording.compute([source])[0] if source else args[1].to("meta"))
        return function(*args, **kwargs)


def name_of(function: Any) -> str:
    """The name of a function, or that of the property which it gets or sets."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name in ("__get__", "__set__") else name


def changes_nothing(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call such as `to` would return its first argument itself, if that were on the CPU."""
    with without_modes():
        like, *rest = (torch.empty(0, dtype=x.dtype, device="cpu") if isinstance(x, Tensor) else x for x in args)
        is_plain = "memory_format" not in kwargs and not any(isinstance(x, torch.memory_format) for x in rest)
        return is_plain and function(like, *rest, **kwargs) is like and all(_seems_on_cpu(x) for x in args[1:])


def _seems_on_cpu(x: object) -> bool:
    return not isinstance(x, Tensor) or x.device.type in ("cpu", "meta")
