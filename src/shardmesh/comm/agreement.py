"""How ranks share small facts as JSON, and how an exception on one rank is raised on all.

Nothing here is pickled, so a message from another host can only ever be data. Values come back as JSON gives them:
a tuple as a list, and a dict's keys as strings. Messages travel on the CPU.
"""

import contextlib
import json
import sys
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from shardmesh.comm.group import Group
from shardmesh.errors import CommunicationError

T = TypeVar("T")

_INLINE = 120
"""A message of up to this many bytes travels with its length, in one collective."""
_FEW_RANKS = 16
"""Up to this many ranks, gathering a few numbers is as quick as reducing them."""


def extremes(group: Group, label: str, values: Sequence[int]) -> tuple[list[int], list[int]]:
    """The least and the greatest of each of `values` over the ranks. They must lie in 0 <= value < 2**31."""
    if group.size < 2:
        return list(values), list(values)
    if group.size <= _FEW_RANKS:
        gathered = group.all_gather(torch.frombuffer(array("i", values), dtype=torch.int32), label=label).tolist()
        columns = [gathered[at :: len(values)] for at in range(len(values))]
        return list(map(min, columns)), list(map(max, columns))
    both_signs = array("i", [*values, *(-value for value in values)])
    greatest = group.all_reduce(torch.frombuffer(both_signs, dtype=torch.int32), "max", label=label).tolist()
    return [-value for value in greatest[len(values) :]], greatest[: len(values)]


def all_gather_json(group: Group, label: str, value: T) -> list[T]:
    """Every rank's `value`."""
    return [json.loads(text) for text in _all_gather_bytes(group, label, _encode(value))]


def broadcast_json(group: Group, label: str, value: T, root: int = 0) -> T:
    """The root's `value`. What other ranks pass is ignored."""
    texts = _all_gather_bytes(group, label, _encode(value) if group.rank == root or group.size < 2 else b"")
    return json.loads(texts[root])


def gather_json(group: Group, label: str, value: T) -> list[T]:
    """Every rank's `value` on the first rank, and an empty list on the others."""
    text = _encode(value)
    if group.size < 2:
        return [json.loads(text)]
    lengths = all_gather_json(group, label, len(text))
    joined = group.gather(_as_tensor(text), sizes=lengths, label=label)
    return [json.loads(part) for part in _split(joined, lengths)] if joined is not None else []


@contextlib.contextmanager
def raising_together(group: Group, label: str) -> Iterator[None]:
    """Every rank leaves this block with an exception, or none does. The group stays open.

    A rank that failed raises its own exception. The others raise a copy of the first, with a note of its rank.
    """
    try:
        yield
    except Exception as error:
        report_failure(group, label, error)
        raise
    _share_outcomes(group, label, None)


def together(group: Group, label: str, step: Callable[[], T]) -> list[T]:
    """Every rank's `step()`, which returns JSON values. It raises as `raising_together` does, in the same exchange."""
    try:
        result = step()
    except Exception as error:
        report_failure(group, label, error)
        raise
    return _share_outcomes(group, label, result)


def on_first(group: Group, label: str, step: Callable[[], T]) -> T:
    """As `together`, but only the first rank runs `step`, and all get its result."""
    results: list[Any] = together(group, label, step if group.rank == 0 else lambda: None)
    return results[0]


def report_failure(group: Group, label: str, error: Exception) -> None:
    """Tells the ranks that are in one of the three calls above to raise `error`."""
    with contextlib.suppress(CommunicationError):  # A broken group must not hide the cause.
        all_gather_json(group, label, [None, describe_error(error)])


def _share_outcomes(group: Group, label: str, result: T) -> list[T]:
    outcomes: list[Any] = all_gather_json(group, label, [result, None])
    for rank, (_, failure) in zip(group.ranks, outcomes):
        if failure is not None:
            error = rebuild_error(failure)
            error.add_note(f"Raised on rank {rank}, in {label}.")
            raise error
    return [result for result, _ in outcomes]


def describe_error(error: Exception) -> dict[str, Any]:
    """An exception as JSON values: its classes, its text, and those arguments and attributes that JSON can hold."""
    arguments = list(error.args)
    if isinstance(error, OSError) and error.filename is not None:
        arguments.append(str(error.filename))
    return {
        "classes": [[kind.__module__, kind.__qualname__] for kind in type(error).__mro__],
        "text": str(error),
        "arguments": arguments if _is_json(arguments) else [str(error)],
        "attributes": {name: value for name, value in vars(error).items() if _is_json(value)},
    }


def rebuild_error(description: dict[str, Any]) -> Exception:
    """The exception, as the nearest of its classes that this process has already imported and that keeps its text."""
    for module, qualified_name in description["classes"]:
        kind: Any = sys.modules.get(module)
        for name in qualified_name.split("."):
            kind = getattr(kind, "__dict__", {}).get(name)
        if isinstance(kind, type) and issubclass(kind, Exception) and kind is not Exception:
            with contextlib.suppress(Exception):  # Its constructor may take other arguments than it keeps.
                error = kind(*description["arguments"])
                vars(error).update(description["attributes"])
                if description["text"] in str(error):
                    return error
    return RuntimeError(f"{description['classes'][0][1]}: {description['text']}")


def _is_json(value: object) -> bool:
    try:
        return json.loads(_encode(value)) == value
    except (TypeError, ValueError):
        return False


def _encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _all_gather_bytes(group: Group, label: str, data: bytes) -> list[bytes]:
    if group.size < 2:
        return [data]
    slot = len(data).to_bytes(8) + data[:_INLINE].ljust(_INLINE)
    slots = _split(group.all_gather(_as_tensor(slot), label=label), [len(slot)] * group.size)
    lengths = [int.from_bytes(slot[:8]) for slot in slots]
    if max(lengths) <= _INLINE:
        return [slot[8 : 8 + length] for slot, length in zip(slots, lengths)]
    return _split(group.all_gather(_as_tensor(data), sizes=lengths, label=label), lengths)


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data or b" "), dtype=torch.uint8)[: len(data)]  # frombuffer refuses no bytes.


def _split(joined: Tensor, lengths: list[int]) -> list[bytes]:
    data, parts, start = joined.numpy().tobytes(), [], 0
    for length in lengths:
        parts.append(data[start : start + length])
        start += length
    return parts
