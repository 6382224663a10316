"""Where shards live: puts each parameter's shard in place, and gives the parameter back whole."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from shardmesh.comm.agreement import extremes
from shardmesh.comm.pages import use_huge_pages
from shardmesh.parallel.fsdp.config import FSDPConfig
from shardmesh.parallel.fsdp.groups import Groups
from shardmesh.parallel.fsdp.memory import carve
from shardmesh.parallel.fsdp.shared import SharedWeights
from shardmesh.parallel.fsdp.weights import Weight
from shardmesh.tensor import MemoryOwner, become

_WRITE_COUNT = (torch.Size([1]), torch.int64)


class Storage:
    """The memory of one model's shards: shared between the ranks where they can, and in the host's under `offload`."""

    def __init__(self, groups: Groups, config: FSDPConfig, shared: SharedWeights) -> None:
        self._groups = groups
        self._config = config
        self._shared = shared

    def place(self, weights: Sequence[Weight], device: torch.device, owner: MemoryOwner) -> None:
        """Shards these parameters in place, from the first rank's values. One without memory starts as zeros."""
        home = torch.device("cpu") if self._config.offload and device.type != "meta" else device
        split = [weight for weight in weights if weight.plan.rows is not None]
        converted = [weight for weight in split if weight.compute_dtype != weight.plan.dtype]
        slots = [(w.shape, w.plan.dtype) for w in split] + [(w.shape, w.compute_dtype) for w in converted]
        share = partial(self._share, filled=not any(weight.local.is_meta for weight in split))
        views = carve([*slots, _WRITE_COUNT], share) if device.type == "cpu" and split else None
        wholes = dict(zip(split, views or ()))
        if views:
            self._shared.add(dict(zip(converted, views[len(split) :])), views[-1])
        for weight in weights:
            weight.device, weight.whole = device, wholes.get(weight)
            weight.is_shared = weight in wholes
            weight.first_row = sum((weight.plan.rows or ())[: self._groups.shards.rank])
            if weight.whole is not None:
                self._fill(weight, weight.whole)
                local = weight.own_rows(weight.whole).detach()
                if weight.local.is_meta:
                    use_huge_pages(local)
            else:
                pinned = home.type == "cpu" and device.type == "cuda" and self._groups.everyone.config.pinned_memory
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
        self._groups.everyone.barrier(label="FSDP.close")
        for weight in weights:
            value = self._whole(weight, weight.local)
            gradient = None if weight.local.grad is None else self._whole(weight, weight.local.grad)
            weight.unshard(weight.parameter, value)
            weight.local.grad = gradient
            weight.whole = weight.converted = weight.rewrite = None
        self._shared.clear()

    def _share(self, nbytes: int, filled: bool) -> Tensor | None:
        """If it is `filled` at once, the first rank writes all of it. Otherwise each will touch only its own rows."""
        if self._groups.shards.size == 1:
            return None
        arena = self._groups.shards.shared_buffer(nbytes)
        if arena is not None and filled:
            use_huge_pages(arena.tensor_split(self._groups.shards.size)[self._groups.shards.rank])
        # All replicas must gather in the same way, since they take part in the same rounds.
        (everywhere,), _ = extremes(self._groups.everyone, "FSDP sharding", [arena is not None])
        return arena if everywhere else None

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
