"""The bucket of a module whose weights stay on their ranks along one axis. See parallel/stationary.py.

That axis cuts the rows first, and the other axes that shard cut each rank's *share* further. So a share is gathered,
and its gradient reduced, over those alone.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from shardmesh._torch.tensor import storage_id
from shardmesh.comm import Group
from shardmesh.layout import DeviceMesh
from shardmesh.parallel.fsdp.buckets import Bucket, Reduction
from shardmesh.parallel.fsdp.weights import Weight
from shardmesh.parallel.stationary import Service


@dataclass(frozen=True)
class ShareGroups:
    """The ranks of `axis` have different shares, and `holders` each store a part of the same one."""

    axis: Group
    holders: Group | None

    @classmethod
    def over(cls, mesh: DeviceMesh, shard_axes: tuple[str, ...]) -> Self:
        first, *rest = shard_axes
        others = [axis for axis in rest if mesh[axis].size > 1]
        return cls(mesh.group(first).duplicate(first), mesh.group(*others).duplicate("fsdp share") if others else None)

    def close(self) -> None:
        for group in filter(None, (self.axis, self.holders)):
            group.close()


class StationaryBucket(Bucket):
    """All the weights of one such module. `compute` and `differentiate` run in a round, on every rank."""

    is_stationary = True
    service: Service[Any]

    def __init__(self, index: int, weights: list[Weight], reduce_dtype: torch.dtype | None, groups: ShareGroups):
        super().__init__(index, weights, reduce_dtype)
        self.axis = groups.axis
        self.name_of = {weight: weight.plan.name.removeprefix(f"{weight.plan.layer}.") for weight in weights}
        self._holders = groups.holders and groups.holders.settled()

    def compute(self, job: object) -> list[Tensor]:
        return self.service.forward(job, self._gather_shares())

    def differentiate(self, job: object, wanted: list[Weight]) -> tuple[list[Tensor], Reduction]:
        answer, found = self.service.backward(job, self._gather_shares(), [self.name_of[weight] for weight in wanted])
        gradients: dict[Weight, Tensor] = {}
        for weight in wanted:
            if (gradient := found.get(self.name_of[weight])) is not None:
                is_taken = any(storage_id(gradient) == storage_id(other) for other in gradients.values())
                gradients[weight] = gradient.to(self.reduce_dtype(weight), copy=is_taken).contiguous()
        whole = self.reduce([weight for weight in wanted if not weight.plan.stays], gradients)
        whole.wait()
        staying = [weight for weight in wanted if weight.plan.stays]
        parts = self._reduce_shares(staying, gradients) if staying else []
        return answer, Reduction([*whole.weights, *staying], [*whole.parts, *parts], set(), None)

    def abort(self, cause: BaseException) -> None:
        super().abort(cause)
        for group in filter(None, (self.axis, self._holders)):
            group.abort(cause)

    @functools.cached_property
    def _shares(self) -> dict[Weight, tuple[int, tuple[int, ...]]]:
        """For each weight that stays, the first row of this rank's share, and how many rows each holder has."""
        holders = self._holders.size if self._holders else 1
        start = self.axis.rank * holders
        rows = {weight: weight.plan.rows or () for weight in self.weights if weight.plan.stays}
        return {weight: (sum(each[:start]), each[start : start + holders]) for weight, each in rows.items()}

    def _gather_shares(self) -> dict[str, Tensor]:
        found: dict[Weight, Tensor] = {}
        for weight, (first, rows) in self._shares.items():
            if weight.whole is not None:
                whole = weight.whole if weight.converted is None else weight.converted
                found[weight] = weight.for_compute(whole.narrow(0, first, sum(rows)))
            else:
                found[weight] = weight.for_compute(weight.local.detach())
        if self._holders and (remote := [weight for weight in self._shares if weight.whole is None]):
            parts, sizes = [found[weight] for weight in remote], [self._shares[weight][1] for weight in remote]
            found.update(zip(remote, self._holders.all_gather(parts, sizes=sizes, label=self.label)))
        others = list(itertools.filterfalse(found.__contains__, self.weights))
        found.update(zip(others, self.gather_some(others)))
        return {self.name_of[weight]: tensor for weight, tensor in found.items()}

    def _reduce_shares(self, weights: list[Weight], gradients: dict[Weight, Tensor]) -> list[Tensor]:
        """A share's gradient has been summed over the axis already, as it was computed."""
        parts = []
        for weight in weights:
            if weight in gradients:
                parts.append(gradients[weight].mul_(self._scale / self.axis.size))
            else:
                shape = (sum(self._shares[weight][1]), *weight.shape[1:])
                parts.append(torch.zeros(shape, dtype=self.reduce_dtype(weight), device=weight.device))
        if self._holders:
            sizes = [self._shares[weight][1] for weight in weights]
            parts = list(self._holders.reduce_scatter(parts, "avg", sizes=sizes, label=self.label))
        if self._groups.replicas is not None:
            self._groups.replicas.all_reduce_(parts, "avg", label=self.label)
        return parts
