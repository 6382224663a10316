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

from shardmesh._torch.tensor import version, without_interception
from shardmesh.parallel.fsdp.buckets import Bucket
from shardmesh.parallel.fsdp.config import FSDPConfig
from shardmesh.parallel.fsdp.gathered import Gathered, gathered, written_in_forward
from shardmesh.parallel.fsdp.memory import same_bits
from shardmesh.parallel.fsdp.weights import Weight

Fetch = Callable[[], list[Tensor]]


@dataclass(eq=False)
class Resident:
    """A bucket that is gathered, or on its way."""

    fetch: Fetch | None  # while it is on its way
    wholes: dict[Weight, Gathered] = field(default_factory=dict)
    tracked: dict[Weight, Tensor] = field(default_factory=dict)  # the same as outputs of `Gather`
    plain: dict[Weight, Tensor] = field(default_factory=dict)  # and as plain tensors
    addresses: list[int] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)

    def note_versions(self) -> None:
        self.versions = list(map(version, self.plain.values()))

    def check_unwritten(self) -> None:
        for (weight, whole), before in zip(self.plain.items(), self.versions):
            if version(whole) != before:
                raise written_in_forward(weight.plan.name)


class _SavedWeight(NamedTuple):
    """What autograd keeps in place of a gathered weight, or of a view of one."""

    weight: Weight
    version: int
    size: torch.Size
    stride: tuple[int, ...]
    offset: int


class Residency:
    """The gathered buckets of one model."""

    def __init__(self, buckets: Sequence[Bucket], config: FSDPConfig, start: Callable[[Bucket], Fetch]) -> None:
        self._buckets = buckets
        self._config = config
        self._start = start
        self._resident: dict[Bucket, Resident] = {}
        self._copies: dict[int, Weight] = {}  # by address, the gathered weights that take memory of their own
        self.in_use: Counter[Bucket] = Counter()
        # Prefetching expects the order of the last forward, and for backward its reverse.
        self._sequence = [bucket for bucket in buckets if not bucket.is_stationary]
        self._order = {bucket: at for at, bucket in enumerate(self._sequence)}
        self._seen: dict[Bucket, int] = {}
        self.keeps = False  # under `accumulate`, buckets that are not resharded stay from one pass to the next

    def context(self) -> int:
        """Stands for what decides the next gathers: the order that prefetching expects, and what is gathered now."""
        return hash(tuple(tuple(bucket.index for bucket in buckets) for buckets in (self._sequence, self._resident)))

    def acquire(self, bucket: Bucket, backward: bool) -> Resident:
        resident = self._resident.get(bucket)
        if not backward:
            self._seen.setdefault(bucket, len(self._seen))
        if resident is not None and resident.fetch is None:
            return resident
        ahead = self._ahead(bucket, backward)
        for other in list(self._resident) if self._config.reshard_after_forward else ():
            if other is not bucket and other not in ahead and self.reshards(other):
                if not backward:
                    self._resident[other].check_unwritten()
                self.free(other)
        for wanted in (bucket, *ahead):
            if wanted not in self._resident:
                self._resident[wanted] = Resident(self._start(wanted))
        resident = self._resident[bucket]
        assert resident.fetch is not None
        for weight, whole in zip(bucket.weights, resident.fetch()):
            resident.plain[weight], resident.wholes[weight] = whole, gathered(whole, weight)
            if not weight.reads_in_place and whole.numel() and whole.storage_offset() == 0:
                resident.addresses.append(whole.data_ptr())
                self._copies[whole.data_ptr()] = weight
        resident.fetch = None
        resident.note_versions()
        return resident

    def free(self, bucket: Bucket) -> None:
        if bucket in self._resident and not self.in_use[bucket] and not self._is_kept(bucket):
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
            if not backward_follows or resident.fetch is not None or (self.reshards(bucket) and not last):
                self.free(bucket)

    def release(self) -> None:
        """Frees what is not to outlast a pass."""
        if not self.keeps:
            return self.clear()
        for bucket, resident in list(self._resident.items()):
            resident.tracked = {}
            resident.note_versions()
            self.free(bucket)

    def is_stale(self) -> bool:
        """Whether this rank may have written a shard through `to_local()` since some rank gathered a kept copy."""
        if not self.keeps:
            return False
        kept = [bucket for bucket in self._buckets if not self.reshards(bucket)]
        exposed = [(b, weight) for b in kept for weight in b.weights if weight.is_exposed and not weight.is_shared]
        return not all(self._matches_shard(bucket, weight) for bucket, weight in exposed)

    def clear(self) -> None:
        self._resident.clear()
        self._copies.clear()

    def pack(self, tensor: Tensor) -> _SavedWeight | tuple[Tensor, int]:
        if isinstance(tensor, Gathered):
            with without_interception():
                tensor = Tensor.detach(tensor)
        else:
            tensor = tensor.detach()  # a custom Function may save the parameter itself, which this gathers
        plain = (type(tensor) is Tensor or isinstance(tensor, Gathered)) and tensor.layout is torch.strided
        plain = plain and not tensor.is_nested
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

    def reshards(self, bucket: Bucket) -> bool:
        """Whether the bucket is freed between forward and backward."""
        return self._config.reshard_after_forward and not bucket.always_gathered

    def _is_kept(self, bucket: Bucket) -> bool:
        return self.keeps and not self.reshards(bucket) and self._resident[bucket].fetch is None

    def _matches_shard(self, bucket: Bucket, weight: Weight) -> bool:
        whole = self._resident[bucket].plain.get(weight) if bucket in self._resident else None
        return whole is not None and same_bits(weight.own_rows(whole), weight.for_compute(weight.local.detach()))

    def _ahead(self, bucket: Bucket, backward: bool) -> list[Bucket]:
        at = self._order.get(bucket)
        if at is None or not bucket.travels:
            return []
        ahead: list[Bucket] = []
        for position in range(at - 1, -1, -1) if backward else range(at + 1, len(self._sequence)):
            if len(ahead) == self._config.prefetch:
                break
            if self._sequence[position].travels:
                ahead.append(self._sequence[position])
        return ahead


def _modified(what: str) -> RuntimeError:
    return RuntimeError(
        f"one of the variables needed for gradient computation has been modified by an inplace operation: {what}. "
        "Change it after backward, or change a copy."
    )
