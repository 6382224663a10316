"""Keeps the readers and the writers of weights in shared memory apart.

Note [Shared weights]
Where the transport offers shared memory, each split weight lies there whole: a rank's shard is its rows, and a gather
is a view. So no rank may write while another can read.
  - Every write that DTensor sees is made by all ranks between two barriers. It starts after all have stopped reading,
    and no rank reads again until all have finished. The writes of one optimizer step share the two.
  - A write through `to_local()` is not seen, and may come at any time. So the first `to_local()` of a weight moves this
    rank's shard to private memory, and its rows in shared memory become a copy. That is *published* between barriers:
    at the end of a seen write, and before a forward if the shard has changed.
  - Inference communicates only if it finds such a change, so one rank may run it alone.
  - A forked child has no part in the barriers. It compares the count of writes in shared memory with its own.
"""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from shardmesh._torch.optim import after_step
from shardmesh._torch.tensor import version
from shardmesh.comm import Group
from shardmesh.parallel.fsdp.memory import same_bits
from shardmesh.parallel.fsdp.weights import Weight


@dataclass
class _Private:
    """A shard that has left shared memory."""

    rows: Tensor  # where it is published
    handed_out: Tensor  # the last alias that `to_local()` gave; one from `.data` has a version counter of its own
    versions: tuple[int, int] | None  # of the shard and of that alias, when it was published; None if written since


class SharedWeights:
    """The weights of one model that lie in memory which the ranks of `group` share. There may be none.

    `meet` is a barrier in which the ranks also compare what they have written.
    """

    def __init__(self, group: Group, meet: Callable[[], None]) -> None:
        self._meet = meet
        self._group = group
        self._conversions: dict[Weight, Tensor] = {}  # shared memory for their copies in `compute_dtype`
        self._private: dict[Weight, _Private] = {}
        self._touched: set[Weight] = set()  # private shards that the current write may change
        self._writing = self._joining = False
        self._shared_count: memoryview | None = None
        self._count = 0
        self._pid = os.getpid()

    def add(self, conversions: dict[Weight, Tensor], count: Tensor) -> None:
        """Takes in a new block of shared memory. `count` is an int64 in it."""
        self._conversions.update(conversions)
        if self._shared_count is None:
            self._shared_count = count.numpy().data

    def clear(self) -> None:
        self._conversions, self._private, self._shared_count, self._writing = {}, {}, None, False

    # Writes that all ranks make

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        if self._writing:
            after_step(self.end_writing)  # The step that began the write may have raised.
        if self._writing or self._shared_count is None:
            yield
            return
        self._group.barrier(label="a write to FSDP parameters, which every rank must make")
        self._outdate()
        self._writing = True
        lasts = self._joining or after_step(self.end_writing)
        try:
            yield
        finally:
            if not lasts:
                self.end_writing()

    @contextlib.contextmanager
    def one_write(self) -> Iterator[None]:
        """The writes in here, if there are any, share their barriers."""
        self._joining = True
        try:
            yield
        finally:
            self._joining = False
            self.end_writing()

    def end_writing(self) -> None:
        """Whatever reads calls this too: a step may run a closure after a write, or raise."""
        if self._writing:
            self._writing = False
            self._publish(
                [weight for weight in self._private if weight in self._touched or self._has_new_version(weight)]
            )
            self._meet()

    def count_write(self) -> None:
        """Runs on every rank before any changes shared memory."""
        if self._shared_count is not None:
            self._count += 1
            self._shared_count[0] = self._count

    def note_published(self, weight: Weight) -> None:
        """For a weight to which every rank has just given one value, in its shard and in each copy."""
        if weight in self._private:
            self._publish([weight])

    # Writes through `to_local()`

    @property
    def has_private(self) -> bool:
        return bool(self._private)

    def touch(self, weights: Iterable[Weight]) -> None:
        """Notes the operands of a call that may be a write."""
        self._touched.update(weights)

    def hand_out(self, weight: Weight, alias: Tensor) -> None:
        """Runs before `alias`, which views this rank's shard of `weight`, is given to the user."""
        if (private := self._private.get(weight)) is None:
            assert weight.whole is not None
            private = self._private[weight] = _Private(weight.own_rows(weight.whole).data, alias, None)
            weight.move_to_private_memory()
        elif self._has_new_version(weight):
            private.handed_out, private.versions = alias, None
            return
        private.handed_out, private.versions = alias, (version(weight.local), version(alias))

    def is_stale(self) -> bool:
        """Whether a shard of this rank has been written since it was published."""
        return any(map(self._has_new_version, self._private)) or not all(
            same_bits(private.rows, weight.local) for weight, private in self._private.items()
        )

    def refresh(self, met: bool) -> None:
        """Publishes all private shards. `met` says that the ranks have just met, so that none is reading."""
        if self._shared_count is not None:
            label = "FSDP forward after a write through to_local(), which every rank must make"
            if not met:
                self._group.barrier(label=label)
            self._outdate()
            self._publish(list(self._private))
            self._group.barrier(label=label)

    # Reads

    def convert(self) -> None:
        """Brings the copies in `compute_dtype` up to date. All ranks call this, just after they have met."""
        outdated = [weight for weight in self._conversions if weight.converted is None]
        for weight in outdated:
            weight.converted = self._conversions[weight]
            torch.autograd.graph.increment_version(weight.converted)
            weight.own_rows(weight.converted.data).copy_(weight.local.detach())
        if outdated:
            self._group.barrier(label="FSDP mixed precision")

    def check_not_overtaken(self) -> None:
        """Raises in a forked child, if the ranks have written the weights since the fork."""
        if self._shared_count is not None and self._shared_count[0] != self._count and os.getpid() != self._pid:
            raise RuntimeError(
                "This process was forked from a rank, and the ranks have since written the FSDP weights, which it "
                "shares with them. Give it a copy instead: gather one with full_tensor() before the fork."
            )

    def _outdate(self) -> None:
        self.count_write()
        for weight in self._conversions:
            weight.converted = None

    def _has_new_version(self, weight: Weight) -> bool:
        private = self._private[weight]
        return private.versions != (version(weight.local), version(private.handed_out))

    def _publish(self, weights: list[Weight]) -> None:
        for weight in weights:
            private = self._private[weight]
            private.rows.copy_(weight.local.detach())
            private.versions = version(weight.local), version(private.handed_out)
        self._touched.clear()
