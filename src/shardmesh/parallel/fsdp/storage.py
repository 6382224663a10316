"""Where shards live, and who may touch them when.

Note [Shared weights]
Where the transport offers shared memory, each split weight lies there whole: a rank's shard is its rows, and a gather
is a view. Three rules keep readers and writers apart.
  - Every write that DTensor sees is made by all ranks between two barriers. So it starts after all have stopped
    reading, and no rank reads again until all have finished. The writes of one optimizer step share the two.
  - A write through `to_local()` is not seen. It is safe after backward, which ranks leave together, and they begin
    a training forward together.
  - Inference communicates only if it finds that such a write happened, so one rank may run it alone.
"""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from shardmesh._torch.optim import after_step
from shardmesh._torch.tensor import version
from shardmesh.comm.pages import use_huge_pages
from shardmesh.parallel.fsdp.config import FSDPConfig
from shardmesh.parallel.fsdp.groups import Groups
from shardmesh.parallel.fsdp.memory import carve
from shardmesh.parallel.fsdp.rounds import Phase
from shardmesh.parallel.fsdp.weights import Weight
from shardmesh.tensor import MemoryOwner, become


class Storage:
    def __init__(self, groups: Groups, config: FSDPConfig) -> None:
        self._groups = groups
        self._config = config
        self._shared: list[Weight] = []
        self._conversions: dict[Weight, Tensor] = {}
        self._writing = self._joining = False
        self._versions: int | None = None  # their sum when all ranks last met; None right after a seen write

    def place(self, weights: Sequence[Weight], device: torch.device, owner: MemoryOwner) -> None:
        """Shards these parameters in place, from the first rank's values. One without memory starts as zeros."""
        home = torch.device("cpu") if self._config.offload and device.type != "meta" else device
        split = [weight for weight in weights if weight.plan.rows is not None]
        converted = [weight for weight in split if weight.compute_dtype != weight.plan.dtype]
        slots = [(w.shape, w.plan.dtype) for w in split] + [(w.shape, w.compute_dtype) for w in converted]
        share = partial(self._share, filled=not any(weight.local.is_meta for weight in split))
        views = carve(slots, share) if device.type == "cpu" and split else None
        wholes = dict(zip(split, views or ()))
        if views:
            self._shared += split
            self._conversions.update(zip(converted, views[len(split) :]))
        for weight in weights:
            weight.device, weight.whole = device, wholes.get(weight)
            if weight.whole is not None:
                self._fill(weight, weight.whole)
                local = self._own_rows(weight, weight.whole).detach()
                if weight.local.is_meta:
                    use_huge_pages(local)
            else:
                pinned = home.type == "cpu" and device.type == "cuda"
                local = torch.zeros(weight.layout.local_shape, dtype=weight.plan.dtype, device=home, pin_memory=pinned)
                if weight.plan.rows is None or self._groups.shards.size == 1:
                    weight.whole = local.detach()
                if not weight.local.is_meta:
                    local.copy_(self._first_ranks_part(weight))
            become(weight.parameter, local, weight.layout)
            weight.parameter._owner = owner  # type: ignore[attr-defined]
        self._groups.everyone.barrier(label="FSDP sharding")

    def restore(self, weights: Sequence[Weight]) -> None:
        """Gives each parameter back its whole value and gradient, one at a time."""
        self._writing = False
        self._groups.everyone.barrier(label="FSDP.close")
        for weight in weights:
            value = self._whole(weight, weight.local)
            gradient = None if weight.local.grad is None else self._whole(weight, weight.local.grad)
            weight.unshard(weight.parameter, value)
            weight.local.grad = gradient
            weight.whole = weight.converted = None
        self._shared, self._conversions = [], {}

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        if self._writing or not self._shared:
            yield
            return
        self._groups.shards.barrier(label="a write to FSDP parameters, which every rank must make")
        self._outdate()
        self._versions, self._writing = None, True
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
            self._groups.shards.barrier(label="the end of a write to FSDP parameters")

    def begin_reading(self, phase: Phase) -> None:
        if not self._shared:
            return
        versions = sum(version(weight.local) for weight in self._shared)
        unseen_write = self._versions not in (None, versions)
        self._versions = versions
        if unseen_write:
            self._outdate()
            if phase is not Phase.FORWARD:
                self._groups.shards.barrier(label="FSDP inference after a write through to_local()")
        if phase is Phase.FORWARD and self._conversions:
            for weight, converted in self._conversions.items():
                if weight.converted is None:
                    torch.autograd.graph.increment_version(converted)
                self._own_rows(weight, converted.data).copy_(weight.local.detach())
                weight.converted = converted
            self._groups.shards.barrier(label="FSDP mixed precision")

    def _outdate(self) -> None:
        if self._versions is not None:
            for weight in self._conversions:
                weight.converted = None

    def _share(self, nbytes: int, filled: bool) -> Tensor | None:
        """If it is `filled` at once, the first rank writes all of it. Otherwise each will touch only its own rows."""
        if self._groups.shards.size == 1:
            return None
        arena = self._groups.shards.shared_buffer(nbytes)
        if arena is not None and filled:
            use_huge_pages(arena.tensor_split(self._groups.shards.size)[self._groups.shards.rank])
        # All replicas must gather in the same way, since they take part in the same rounds.
        return arena if all(self._groups.everyone.all_gather_object(arena is not None)) else None

    def _own_rows(self, weight: Weight, whole: Tensor) -> Tensor:
        rows, rank = weight.plan.rows, self._groups.shards.rank
        assert rows is not None
        return whole.narrow(0, sum(rows[:rank]), rows[rank])

    def _fill(self, weight: Weight, whole: Tensor) -> None:
        """In shared memory the first rank writes every row itself. The others read only after `place`'s barrier."""
        if self._groups.shards.rank == 0 and not weight.local.is_meta:
            value, replicas = weight.local.detach(), self._groups.replicas
            whole.copy_(value if replicas is None else replicas.broadcast(value, label=f"FSDP {weight.plan.name}"))

    def _first_ranks_part(self, weight: Weight) -> Tensor:
        groups, label, value = self._groups, f"FSDP sharding {weight.plan.name}", weight.local.detach()
        if weight.plan.rows is None:
            return groups.everyone.broadcast(value, label=label)
        part = groups.shards.scatter(value, sizes=weight.plan.rows, label=label)
        return part if groups.replicas is None else groups.replicas.broadcast(part, label=label)

    def _whole(self, weight: Weight, part: Tensor) -> Tensor:
        if part.is_meta:
            return part.new_empty(weight.shape)
        part = part.detach().to(weight.device)
        if weight.plan.rows is None:
            return part.clone()
        return self._groups.shards.all_gather(part, sizes=weight.plan.rows, label=f"FSDP.close {weight.plan.name}")
