"""The table from PyTorch's functions to their rules."""

from __future__ import annotations

import enum
import functools
import types
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from shardmesh._torch.tensor import declared_writes, on_wrapper

F = TypeVar("F", bound=Callable[..., Any])
Written = Callable[[Sequence[Any], dict[str, Any]], Sequence[Any]]

_NAMESPACES = {"F": torch.nn.functional, "init": torch.nn.init, "torch": torch, "Tensor": Tensor}
_AUGMENTABLE = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_WRITING_OPERATORS = {"__setitem__", *(f"__i{name}__" for name in _AUGMENTABLE.split())}


class Role(enum.Enum):
    """What a function means for the record of a model's writes."""

    ELEMENTWISE = enum.auto()
    LIKE = enum.auto()  # takes only a dtype, device or shape from its second tensor
    FOREACH = enum.auto()  # works on lists, entry by entry
    LOSS = enum.auto()  # compares its first operand with a target
    BACKWARD = enum.auto()  # starts a backward pass


@dataclass(eq=False, slots=True)
class Op:
    """How one function is run. With neither a rule nor a handler it takes the fallback.

    Attributes:
        rule: Takes the function and its arguments, with an `Operand` for each tensor. Its answer is cached.
            It is asked only about calls that fit its parameters and their annotations.
        handler: Takes the function and its real arguments, on every call.
        exact: Whether the rule looks at numbers and dtypes, which then belong in the cache key.
            The dtype of a partial operand always does.
        is_fact: Whether the handler reads no values itself, so that no owner need hear of the call.
        writes: Picks the arguments that a call changes, where its name does not tell.
        code: A hash of its name that is the same in every process.
    """

    func: Callable[..., Any]
    name: str
    in_place: bool
    rule: Callable[..., Any] | None = None
    handler: Callable[..., Any] | None = None
    exact: bool = False
    is_fact: bool = False
    writes: Written | None = None
    role: Role | None = None
    code: int = field(init=False)

    def __post_init__(self) -> None:
        self.code = zlib.crc32(self.name.encode())

    def written(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
        if kwargs.get("out") is not None:
            return [kwargs["out"]]
        if self.writes:
            return self.writes(args, kwargs)
        if self.in_place or kwargs.get("inplace"):
            return args[:1] or [kwargs.get("input", kwargs.get("tensor"))]
        return ()


OPS: dict[Any, Op] = {}


@functools.lru_cache(4096)
def new_op(func: Callable[..., Any]) -> Op:
    name = getattr(func, "__name__", "function")
    if name in ("__get__", "__set__", "__delete__"):  # A property. Those that show values have rules.
        return Op(func, getattr(func.__self__, "__name__", name), False, handler=on_wrapper, is_fact=True)  # type: ignore[attr-defined]
    # An overload from `torch.ops` is called "add_.Tensor".
    stem = name.partition(".")[0]
    in_place = stem in _WRITING_OPERATORS or (stem[-1:] == "_" and stem[-2:] != "__")
    declared = declared_writes(func)
    return Op(func, name, in_place, writes=functools.partial(_pick, declared) if declared else None)


def _pick(places: list[tuple[int | None, str]], args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return [args[at] if at is not None and at < len(args) else kwargs.get(name) for at, name in places]


def functions(names: Any, in_place: bool = False) -> Iterator[Callable[..., Any]]:
    """Every spelling of the names in a string: "add" is `torch.add` and `Tensor.add`, and "F.relu" only that."""
    if not isinstance(names, str):
        yield from names
        return
    for name in names.split():
        prefix, _, stem = name.rpartition(".")
        spaces = [_NAMESPACES.get(prefix) or getattr(torch, prefix)] if prefix else [torch, Tensor]
        spellings = [stem, f"{stem}_"] if in_place else [stem]
        found = [getattr(space, spelling) for space in spaces for spelling in spellings if hasattr(space, spelling)]
        if not found:
            raise AttributeError(f"PyTorch has no function {name}")
        for func in found:
            if isinstance(func, types.ModuleType):  # `torch.cpu` is no spelling of `Tensor.cpu`.
                continue
            if callable(func):
                yield func
            elif hasattr(func, "__set__"):  # A property such as `T`.
                yield func.__get__


def _registering(role: str, names: Any, in_place: bool = False, **fields: Any) -> Callable[[F], F]:
    def register(fn: F) -> F:
        for func in functions(names, in_place):
            op = OPS.setdefault(func, new_op(func))
            for name, value in {role: fn, **fields}.items():
                setattr(op, name, value)
        return fn

    return register


def rule(names: Any, *, exact: bool = True, in_place: bool = False) -> Callable[[F], F]:
    """Registers a rule. With `in_place`, also for the spellings that end in an underscore."""
    return _registering("rule", names, in_place, exact=exact, handler=None, is_fact=False)


def handler(names: Any, writes: Written | None = None) -> Callable[[F], F]:
    """Registers a function that runs on every call. It may go on to a rule, with `dispatch.planned`."""
    return _registering("handler", names, writes=writes)


def fact(names: Any) -> Callable[[F], F]:
    """Registers a handler that owners do not hear of."""
    return _registering("handler", names, is_fact=True)


def writes(names: Any, written: Written) -> None:
    """Says which arguments these functions change."""
    _registering("writes", names)(written)


def role(names: Any, meaning: Role) -> None:
    """Gives these functions a role."""
    for func in functions(names):
        OPS.setdefault(func, new_op(func)).role = meaning
