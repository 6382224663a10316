"""What a parameter without memory knows of its initial value, and how that follows it once recording has ended.

After the recording a parameter is an ordinary meta tensor, and a write to it is lost. So casts and copies are followed,
and any other write is counted, to be refused by `materialize`. PyTorch counts most writes itself. The patch at the end
of this file counts the rest, for as long as such parameters exist.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh._torch.patches import Patch, replaced
from shardmesh._torch.tensor import MODULE_CONVERSION, SKIPPING_INITIALISERS, storage_id, version
from shardmesh.deferred.graph import Value, View
from shardmesh.deferred.models import INITIAL_VALUE
from shardmesh.deferred.recording import Recording, current_recording
from shardmesh.tensor import DTensor, local_of

_CASTS = ("to", "type", "type_as", "double", "float", "half", "bfloat16", "contiguous", "clone", "detach")
_CAST_FROM = "_shardmesh_cast_from"
_is_converting = ContextVar("is_converting", default=False)
"""Whether this thread is inside `Module.to`, `Module.float` or the like."""
emptied_modules: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
"""Those that lost their values by a move to the meta device, as an adapter does that PEFT moves to an empty base."""


@dataclass(frozen=True)
class InitialValue:
    """A meta parameter's place in a recording."""

    recording: Recording
    view: View
    writes: tuple[Tensor, int] | None = None
    """A tensor that shares the parameter's count of writes, and that count when the recording ended."""
    casts: tuple[torch.dtype, ...] = ()
    """The dtypes that the parameter has had since, each of which has rounded it."""

    def __deepcopy__(self, memo: object) -> "InitialValue":
        return self

    def watching(self, tensor: Tensor) -> "InitialValue":
        return replace(self, writes=(tensor.detach(), version(tensor)))

    def misses_a_write(self, tensor: Tensor) -> bool:
        """Whether the tensor was written after the recording, or as a DTensor, which no recording follows."""
        if isinstance(tensor, DTensor) and version(tensor._local):
            return True
        return self.writes is not None and version(self.writes[0]) != self.writes[1]

    def value(self) -> Value:
        recording, view = self.recording, self.view
        for dtype in self.casts:
            if dtype != view.dtype:
                x = torch.empty(0, dtype=view.dtype, device="meta").set_(
                    view.storage.meta, view.offset, view.shape, view.strides
                )
                view = recording.adopt(recording.run(torch.ops.aten._to_copy.default, (x,), {"dtype": dtype}, [])[0])
        return recording.value(view)


def _recorded_view(x: Tensor) -> View | None:
    """The view of a parameter whose recording is still running."""
    initial = vars(x)[INITIAL_VALUE]
    return initial.recording.view(x) if initial.writes is None else None


def _count_write(x: Tensor) -> None:
    torch.autograd.graph.increment_version(local_of(x))


def _following_casts(x: Tensor, storage: int, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    """Marks `x` as the values in `storage` after casts to `dtypes`. Its own casts are marked in turn."""

    def cast(name: str, *args: Any, **kwargs: Any) -> Any:
        result = getattr(type(x), name)(x, *args, **kwargs)
        if result is x or not isinstance(result, Tensor) or version(local_of(x)) != writes:
            return result
        return _following_casts(result, storage, (*dtypes, result.dtype))

    writes = version(local_of(x))
    vars(x).update({name: functools.partial(cast, name) for name in _CASTS}, **{_CAST_FROM: (storage, dtypes, writes)})
    return x


def _casts_between(x: Tensor, value: Tensor) -> tuple[torch.dtype, ...] | None:
    """The dtypes that `x` has passed through to become `value`, or None if that may hold other values."""
    old, new = local_of(x), local_of(value)
    storage, dtypes, writes = vars(value).get(_CAST_FROM, (None, (), 0))
    if storage == storage_id(old) and writes == version(new):
        return dtypes
    same = (storage_id(old), old.dtype, old.stride()) == (storage_id(new), new.dtype, new.stride())
    return (x.dtype,) if same or _is_converting.get() else None


def _data(plain: Any) -> property:
    """PyTorch counts no write through `.data`, and no assignment to it."""

    def read(x: Tensor) -> Tensor:
        if INITIAL_VALUE not in vars(x):
            return plain.__get__(x)
        return x.detach() if _recorded_view(x) else _following_casts(x.detach(), storage_id(local_of(x)), (x.dtype,))

    def assign(x: Tensor, value: Tensor) -> None:
        if (initial := vars(x).get(INITIAL_VALUE)) is None:
            return plain.__set__(x, value)
        casts = _casts_between(x, value)
        plain.__set__(x, value)
        if view := _recorded_view(x):
            vars(x)[INITIAL_VALUE] = InitialValue(initial.recording, view)
        elif casts is None:
            _count_write(x)
        elif set(casts) != {x.dtype}:
            vars(x)[INITIAL_VALUE] = replace(initial, casts=(*initial.casts, *casts))

    return property(read, assign)


def _deepcopy(plain: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def deepcopy(x: Tensor, memo: dict[int, Any]) -> Tensor:
        twin = plain(x, memo)
        if (initial := vars(x).get(INITIAL_VALUE)) is not None:
            if view := initial.recording.view(twin):
                initial = InitialValue(initial.recording, view)
            elif not initial.misses_a_write(x):
                initial = initial.watching(twin)
            vars(twin)[INITIAL_VALUE] = initial
        return twin

    return deepcopy


def _conversion(plain: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
    def convert(module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        had_values = any(p.is_cpu for p in module.parameters(recurse=False))
        token = _is_converting.set(True)
        try:
            result = plain(module, *args, **kwargs)
        finally:
            _is_converting.reset(token)
        if had_values and any(p.is_meta for p in module.parameters(recurse=False)):
            emptied_modules.add(module)
        return result

    return convert


def _initialiser(plain: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """These return at once for a meta tensor. In a recording each is one step, though some loop over their values."""

    @functools.wraps(plain)
    def initialise(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if (recording := current_recording.get()) and recording.view(tensor):
            recording.add_fill(plain, plain.__name__, (tensor, *args), kwargs, is_random=True)
            return tensor
        if tensor.is_meta:
            _count_write(tensor)
        return plain(tensor, *args, **kwargs)

    return initialise


@Patch.EMPTY_PARAMETERS.define
@contextlib.contextmanager
def _follow_parameters() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(nn.Parameter, "data", _data))
        stack.enter_context(replaced(DTensor, "data", _data))
        stack.enter_context(replaced(nn.Parameter, "__deepcopy__", _deepcopy))
        stack.enter_context(replaced(nn.Module, MODULE_CONVERSION, _conversion))
        for name in SKIPPING_INITIALISERS:
            stack.enter_context(replaced(nn.init, name, _initialiser))
        yield
