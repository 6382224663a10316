"""Where shards live: puts each parameter's shard in place, and gives the parameter back whole."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardmesh._torch.tensor import without_interception
from shardmesh.comm import Group
from shardmesh.comm.agreement import extremes
from shardmesh.comm.pages import use_huge_pages
from shardmesh.parallel.fsdp.config import FSDPConfig
from shardmesh.parallel.fsdp.memory import carve
from shardmesh.parallel.fsdp.shared import SharedWeights
from shardmesh.parallel.fsdp.weights import Weight
from shardmesh.tensor import MemoryOwner, become

_WRITE_COUNT = (torch.Size([1]), torch.int64)


class Storage:
    """The memory of one model's shards: shared between the ranks where they can, and in the host's under `offload`."""

    def __init__(self, everyone: Group, config: FSDPConfig, shared: SharedWeights) -> None:
        self._everyone = everyone
        self._config = config
        self._shared = shared

    def place(self, weights: Sequence[Weight], device: torch.device, owner: MemoryOwner) -> None:
        """Shards these parameters in place, from the first rank's values. One without memory starts as zeros."""
        home = torch.device("cpu") if self._config.offload and device.type != "meta" else device
        pinned = home.type == "cpu" and device.type == "cuda" and self._everyone.config.pinned_memory
        wholes: dict[Weight, Tensor] = {}
        if device.type == "cpu":
            split = [weight for weight in weights if weight.plan.rows is not None]
            for shards in dict.fromkeys(weight.groups.shards for weight in split):
                wholes |= self._share([weight for weight in split if weight.groups.shards is shards], shards)
        for weight in weights:
            weight.device, weight.whole, weight.is_shared = device, wholes.get(weight), weight in wholes
            if weight.whole is not None:
                _fill(weight, weight.whole)
                local = weight.own_rows(weight.whole).detach()
                if weight.local.is_meta:
                    use_huge_pages(local)
            else:
                local = torch.zeros(weight.layout.local_shape, dtype=weight.plan.dtype, device=home, pin_memory=pinned)
                if weight.plan.rows is None or weight.groups.shards.size == 1:
                    weight.whole = local.detach()
                if not weight.local.is_meta:
                    local.copy_(_first_ranks_part(weight))
            become(weight.parameter, local, weight.layout)
            weight.parameter._owner = owner  # type: ignore[attr-defined]
        self._everyone.barrier(label="FSDP sharding")

    def restore(self, weights: Sequence[Weight]) -> None:
        """Gives each parameter back its whole value and gradient, one at a time."""
        self._everyone.barrier(label="FSDP.close")
        for weight in weights:
            value = _whole(weight, weight.local)
            gradient = None if weight.local.grad is None else _whole(weight, weight.local.grad)
            weight.unshard(weight.parameter, value)
            weight.local.grad = gradient
            weight.whole = weight.converted = weight.rewrite = None
        self._shared.clear()

    def _share(self, weights: list[Weight], shards: Group) -> dict[Weight, Tensor]:
        """A place for each whole weight in memory that `shards` share, if they can."""

        def allocate(nbytes: int) -> Tensor | None:
            arena = shards.shared_buffer(nbytes)
            # The first rank is about to write all of it. Without values, each will touch only its own rows.
            if arena is not None and not any(weight.local.is_meta for weight in weights):
                use_huge_pages(arena.tensor_split(shards.size)[shards.rank])
            # All replicas must gather in the same way, since they take part in the same rounds.
            (everywhere,), _ = extremes(self._everyone, "FSDP sharding", [arena is not None])
            return arena if everywhere else None

        converted = [weight for weight in weights if weight.compute_dtype != weight.plan.dtype]
        slots = [(w.shape, w.plan.dtype) for w in weights] + [(w.shape, w.compute_dtype) for w in converted]
        if shards.size == 1 or (views := carve([*slots, _WRITE_COUNT], allocate)) is None:
            return {}
        self._shared.add(dict(zip(converted, views[len(weights) :])), views[-1])
        return dict(zip(weights, views))


def _fill(weight: Weight, whole: Tensor) -> None:
    """In shared memory the first rank writes every row itself. The others read only after `place`'s barrier."""
    if weight.groups.shards.rank == 0 and not weight.local.is_meta:
        value, replicas = _values(weight), weight.groups.replicas
        whole.copy_(value if replicas is None else replicas.broadcast(value, label=f"FSDP {weight.plan.name}"))


def _first_ranks_part(weight: Weight) -> Tensor:
    groups, label, value = weight.groups, f"FSDP sharding {weight.plan.name}", _values(weight)
    if weight.plan.rows is None:
        return groups.everyone.broadcast(value, label=label)
    part = groups.shards.scatter(value, sizes=weight.plan.rows, label=label)
    return part if groups.replicas is None else groups.replicas.broadcast(part, label=label)


def _values(weight: Weight) -> Tensor:
    """Those of a parameter that has yet to be sharded, as a plain tensor whatever its class."""
    with without_interception():
        return Tensor.detach(weight.local)


def _whole(weight: Weight, part: Tensor) -> Tensor:
    if part.is_meta:
        return part.new_empty(weight.shape)
    part = part.detach().to(weight.device)
    if weight.plan.rows is None:
        return part.clone()
    return weight.groups.shards.all_gather(part, sizes=weight.plan.rows, label=f"FSDP.close {weight.plan.name}")
