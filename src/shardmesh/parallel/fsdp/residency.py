"""Which buckets are gathered right now: fetching, prefetching and freeing.

Note [Freeing]
Freeing is dropping a reference, so a weight that the model returns or stores stays valid. Autograd would keep every
weight that it saves for backward; it is handed a `_SavedWeight` instead, which gathers again when it is opened.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from shardmesh._torch.tensor import version
from shardmesh.parallel.fsdp.buckets import Bucket
from shardmesh.parallel.fsdp.config import FSDPConfig
from shardmesh.parallel.fsdp.gathered import Gathered, GatheredMatrix, gathered, written_in_forward
from shardmesh.parallel.fsdp.weights import Weight

Fetch = Callable[[], list[Tensor]]


@dataclass(eq=False)
class Resident:
    """A bucket that is gathered, or on its way."""

    fetch: Fetch | None
    wholes: dict[Weight, Tensor] = field(default_factory=dict)
    tracked: dict[Weight, Tensor] = field(default_factory=dict)  # the same as outputs of `Gather`
    addresses: list[int] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)

    def check_unwritten(self) -> None:
        for (weight, whole), before in zip(self.wholes.items(), self.versions):
            if version(whole) != before:
                raise written_in_forward(weight.plan.name)


class _SavedWeight(NamedTuple):
    weight: Weight
    version: int
    size: torch.Size
    stride: tuple[int, ...]
    offset: int


class Residency:
    def __init__(self, buckets: Sequence[Bucket], config: FSDPConfig, start: Callable[[Bucket], Fetch]) -> None:
        self._buckets = buckets
        self._config = config
        self._start = start
        self._resident: dict[Bucket, Resident] = {}
        self._copies: dict[int, Weight] = {}  # by address, the gathered weights that take memory of their own
        self.in_use: Counter[Bucket] = Counter()
        # Prefetching expects the order of the last forward, and for backward its reverse.
        self._order = {bucket: at for at, bucket in enumerate(buckets)}
        self._sequence = list(buckets)
        self._seen: dict[Bucket, int] = {}

    def acquire(self, bucket: Bucket, backward: bool) -> Resident:
        resident = self._resident.get(bucket)
        if not backward:
            self._seen.setdefault(bucket, len(self._seen))
        if resident is not None and resident.fetch is None:
            return resident
        ahead = self._ahead(bucket, backward)
        for other in list(self._resident) if self._config.reshard_after_forward else ():
            if other is not bucket and other not in ahead and self._may_free(other):
                if not backward:
                    self._resident[other].check_unwritten()
                self.free(other)
        for wanted in (bucket, *ahead):
            if wanted not in self._resident:
                self._resident[wanted] = Resident(self._start(wanted))
        resident = self._resident[bucket]
        assert resident.fetch is not None
        for weight, whole in zip(bucket.weights, resident.fetch()):
            resident.wholes[weight] = gathered(whole, weight.plan.name)
            resident.versions.append(version(whole))
            if not weight.reads_in_place and whole.numel() and whole.storage_offset() == 0:
                resident.addresses.append(whole.data_ptr())
                self._copies[whole.data_ptr()] = weight
        resident.fetch = None
        return resident

    def free(self, bucket: Bucket) -> None:
        if bucket in self._resident and not self.in_use[bucket]:
            for address in self._resident.pop(bucket).addresses:
                del self._copies[address]

    def check_unwritten(self) -> None:
        for resident in self._resident.values():
            resident.check_unwritten()

    def end_forward(self, backward_follows: bool) -> None:
        if self._seen:
            self._order, self._sequence, self._seen = self._seen, list(self._seen), {}
        for bucket, resident in list(self._resident.items()):
            resident.tracked = {}
            last = bucket is self._sequence[-1]  # backward would begin by gathering it again
            if not backward_follows or resident.fetch is not None or (self._may_free(bucket) and not last):
                self.free(bucket)

    def clear(self) -> None:
        self._resident.clear()
        self._copies.clear()

    def pack(self, tensor: Tensor) -> _SavedWeight | tuple[Tensor, int]:
        tensor = tensor.detach()  # a custom Function may save the parameter itself, which this gathers
        plain = (
            type(tensor) in (Tensor, Gathered, GatheredMatrix)
            and tensor.layout is torch.strided
            and not tensor.is_nested
        )
        weight = self._copies.get(tensor.untyped_storage().data_ptr()) if plain else None
        if weight is None or tensor.dtype != weight.compute_dtype or tensor.is_conj():
            return tensor, version(tensor)
        return _SavedWeight(weight, version(weight.local), tensor.size(), tensor.stride(), int(tensor.storage_offset()))

    def unpack(self, saved: _SavedWeight | tuple[Tensor, int], gather: Callable[[Weight], Tensor]) -> Tensor:
        """Autograd leaves the check for later writes to whoever installs hooks."""
        if isinstance(saved, _SavedWeight):
            if version(saved.weight.local) != saved.version:
                raise _modified(f"the parameter {saved.weight.plan.name!r}")
            return gather(saved.weight).as_strided(saved.size, saved.stride, saved.offset)
        tensor, expected = saved
        if version(tensor) != expected:
            raise _modified(f"a {tensor.dtype} tensor of shape {list(tensor.shape)}")
        return tensor

    def _may_free(self, bucket: Bucket) -> bool:
        return self._config.reshard_after_forward and not bucket.always_gathered

    def _ahead(self, bucket: Bucket, backward: bool) -> list[Bucket]:
        at = self._order.get(bucket)
        if at is None or not bucket.is_remote:
            return []
        ahead: list[Bucket] = []
        for position in range(at - 1, -1, -1) if backward else range(at + 1, len(self._sequence)):
            if len(ahead) == self._config.prefetch:
                break
            if self._sequence[position].is_remote:
                ahead.append(self._sequence[position])
        return ahead


def _modified(what: str) -> RuntimeError:
    return RuntimeError(
        f"one of the variables needed for gradient computation has been modified by an inplace operation: {what}. "
        "Change it after backward, or change a copy."
    )
