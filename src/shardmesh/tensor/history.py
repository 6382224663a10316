"""The running digest of the writes that a rank has made to one model.

Note [Provenance]
Every rank of a model must make the same writes to it, from the same inputs. So each of its parameters, and each
DTensor that is computed from one, carries a `Provenance`: a hash of the calls and numbers that made it. A write adds
the hash of everything that entered it to the model's `digest`, and ranks compare their digests. `p -= lr * p.grad`
with two learning rates thus differs, though the write itself holds no number.

The digest is a sum, so the order of writes to different tensors does not matter. A call that writes nothing changes
no digest, so one rank may look at a weight alone. Nor does a write to a computed number, such as a sum of norms.
"""

import abc
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from shardmesh.comm import Group
from shardmesh.layout import DeviceMesh

_DIGESTS = 2**61 - 1
# Temporaries that are written in place leave entries behind, in a program that never steps or trains.
_MOST_RECENT = 2**16


class History(abc.ABC):
    """What DTensor records of one model. A subclass knows the model's ranks, and compares their records."""

    def __init__(self) -> None:
        self.digest = 0
        self.data_mesh: DeviceMesh | None = None
        """The ranks that hold batches of their own, if there are several."""
        self.of_outputs = Provenance(self, 0, None)
        """The provenance of the model's outputs, which are no part of its state."""
        self.clock = 0
        """Advances on all ranks together, and so tells copies of a weight from different steps apart."""
        self.recent: dict[int | None, int] = {}
        """For each memory, the last write to it since the clock advanced."""

    def record(self, write: int, targets: Sequence["Provenance"] = ()) -> None:
        """Adds the hash of a write to the digest. Whatever is later computed from its targets depends on it."""
        self.digest = (self.digest + write) % _DIGESTS
        if len(self.recent) > _MOST_RECENT:
            self.recent.clear()
        for target in targets:
            self.recent[target.memory] = write

    def advance(self) -> None:
        self.clock += 1
        self.recent.clear()

    @abc.abstractmethod
    def writing(self) -> AbstractContextManager[object]:
        """Encloses each write."""

    @abc.abstractmethod
    def hash_operands(self, name: str, tensors: list[Tensor], is_write: bool) -> int:
        """Stands for the plain tensors that enter a call on the model's state. Some may be compared later instead."""

    @abc.abstractmethod
    def note_call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Hears of a call on sharded activations. Ranks that share those must have the same other arguments."""

    @abc.abstractmethod
    def watch_gradient(self, whole: Tensor) -> None:
        """Hears of a gathered value that goes on into a loss."""

    @abc.abstractmethod
    def compare(self, label: str) -> None:
        """Raises on every rank of the model unless its state may leave the job. Every rank calls this."""

    @abc.abstractmethod
    def compare_inputs(self, label: str) -> object:
        """Raises unless the ranks that take one batch agree on what has been noted of it."""

    @abc.abstractmethod
    def compare_digests(self, group: Group, label: str, provenance: "Provenance") -> None:
        """Raises unless the shards that these ranks are about to put together belong together."""

    @abc.abstractmethod
    def restart(self) -> None:
        """Forgets all writes, once every rank has loaded the model's state anew."""


class Provenance:
    """Where one DTensor's values came from. See Note [Provenance].

    Attributes:
        value: The hash of the calls that made it.
        memory: The `value` of the tensor whose memory it lies in: its own, unless it is a view. None for an output.
        is_computed: Whether it is a new result, and so no parameter or gradient, nor a view of one.
        cleared: For a parameter, the clock when its gradient was last known to be None.
        recipe: For a result of parameters alone, how to make it again. See recipes.py.
    """

    __slots__ = ("cleared", "history", "is_computed", "memory", "recipe", "value")

    def __init__(self, history: History, value: int, memory: int | None, is_computed: bool = False) -> None:
        self.history, self.value, self.memory, self.is_computed = history, value, memory, is_computed
        self.cleared = 0
        self.recipe: object = None

    @classmethod
    def new(cls, history: History, value: int) -> "Provenance":
        """For a tensor with memory of its own."""
        return cls(history, value, value)

    def read(self) -> int:
        """Stands for the values that the tensor has now."""
        history = self.history
        return self.value + history.recent.get(self.memory, 0) + history.clock

    def of_gradient(self) -> "Provenance":
        return self if self.memory is None else Provenance.new(self.history, hash((self.value, self.cleared)))


def histories_of(tensors: Iterable[Tensor]) -> list[History]:
    """Those of the models that these tensors belong to, in order."""
    found = (getattr(tensor, "_provenance", None) for tensor in tensors)
    return list(dict.fromkeys(provenance.history for provenance in found if provenance is not None))


class _Thread(threading.local):
    listener: Callable[[Any, Sequence[Any], dict[str, Any]], None] | None = None
    """While a model runs, its `History.note_call`. It hears of every call, so activations need no provenance."""


this_thread = _Thread()
