"""The weights that travel together, and the two collectives that move them."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardmesh.comm import Handle
from shardmesh.parallel.fsdp.weights import Weight


class Reduction(NamedTuple):
    """This rank's parts of the mean gradients of some weights."""

    weights: list[Weight]
    parts: Sequence[Tensor]
    used: set[Weight]  # those of which some rank is known to have had a gradient
    over_replicas: Handle[Sequence[Tensor]] | None  # the average over replicas, which runs beside later collectives

    def wait(self) -> None:
        if self.over_replicas is not None:
            self.over_replicas.wait()


class Bucket:
    """Weights of neighbouring units that are gathered in one call, and whose gradients are reduced in one.

    They lie on the same axes, and their gradients have the same divisor.
    """

    is_stationary = False  # See stationary.py.

    def __init__(self, index: int, weights: list[Weight], reduce_dtype: torch.dtype | None) -> None:
        self.index = index
        self.weights = weights
        self.always_gathered = weights[0].plan.always_gathered
        self._groups = weights[0].groups.settled  # the rounds have shown that every rank makes these calls
        self._scale = self._groups.everyone.size / weights[0].plan.divisor  # from a mean over these ranks
        self._reduce_dtype = reduce_dtype
        first, last = (weight.plan.layer or "the model" for weight in (weights[0], weights[-1]))
        self.label = f"FSDP unit {first}" if first == last else f"FSDP units {first} to {last}"

    @property
    def is_remote(self) -> bool:
        """Whether gathering needs the other ranks' help. The same on every rank."""
        return any(weight.whole is None for weight in self.weights)

    @property
    def travels(self) -> bool:
        """Whether gathering moves data from other ranks or from host memory, and so is worth starting early."""
        return any(weight.travels for weight in self.weights)

    @property
    def takes_memory(self) -> bool:
        """Whether gathering makes copies, rather than views."""
        return not all(weight.reads_in_place for weight in self.weights)

    def mask(self, weights: Container[Weight]) -> int:
        """Some of the bucket's weights, as one bit for each."""
        return sum(1 << at for at, weight in enumerate(self.weights) if weight in weights)

    def chosen(self, mask: int) -> list[Weight]:
        return [weight for at, weight in enumerate(self.weights) if mask >> at & 1]

    def reserve(self) -> dict[Weight, Tensor] | None:
        """On a GPU, memory for a gather, from the stream that will compute on it.

        That stream can reuse it as soon as it is freed. Memory from the communication stream would come back only
        when the GPU caught up, so a host that ran ahead would allocate every unit at once.
        """
        if self.weights[0].device.type != "cuda":
            return None
        return {w: torch.empty(w.shape, dtype=w.compute_dtype, device=w.device) for w in self.weights if w.travels}

    def gather(self, out: Mapping[Weight, Tensor] | None = None) -> list[Tensor]:
        """The whole weights, in the dtype and on the device of the computation. `out` is from `reserve`."""
        return self.gather_some(self.weights, out)

    def gather_some(self, weights: list[Weight], out: Mapping[Weight, Tensor] | None = None) -> list[Tensor]:
        wholes: dict[Weight, Tensor] = {}
        if remote := [weight for weight in weights if weight.whole is None]:
            parts = [weight.for_compute(weight.local.detach()) for weight in remote]
            sizes = [weight.plan.rows for weight in remote]
            targets = [out[weight] for weight in remote] if out else None
            wholes.update(zip(remote, self._groups.shards.all_gather(parts, 0, targets, sizes=sizes, label=self.label)))
        for weight in weights:
            if weight not in wholes:
                wholes[weight] = out[weight].copy_(weight.read()) if out and weight in out else weight.read()
        return [wholes[weight] for weight in weights]

    def gather_master(self, weight: Weight) -> Tensor:
        part = weight.local.detach().to(weight.device)
        return self._groups.shards.all_gather(part, sizes=weight.plan.rows, label=self.label)

    def abort(self, cause: BaseException) -> None:
        """Leaves the groups over which it travels."""
        self._groups.abort(cause)

    def reduce_dtype(self, weight: Weight) -> torch.dtype:
        return weight.plan.dtype if weight.plan.dtype.is_complex else self._reduce_dtype or weight.plan.dtype

    def reduce(self, weights: list[Weight], gradients: Mapping[Weight, Tensor]) -> Reduction:
        """Averages the gradients of `weights`. Where this rank has none, it counts as zero."""

        def mine(weight: Weight) -> Tensor:
            if weight in gradients:
                return gradients[weight] if self._scale == 1 else gradients[weight] * self._scale
            return torch.zeros(weight.shape, dtype=self.reduce_dtype(weight), device=weight.device)

        groups, label = self._groups, self.label
        split = [weight for weight in weights if weight.plan.rows is not None]
        copied = [weight for weight in weights if weight.plan.rows is None]
        means: Sequence[Tensor] = []
        over_replicas = None
        if split:
            sizes = [weight.plan.rows for weight in split]
            means = groups.shards.reduce_scatter(list(map(mine, split)), "avg", sizes=sizes, label=label)
            if groups.replicas is not None:
                over_replicas = groups.replicas.all_reduce_(means, "avg", label=label, async_op=True)
        if copied:
            means = [*means, *groups.everyone.all_reduce(list(map(mine, copied)), "avg", label=label)]
        return Reduction(split + copied, means, set(), over_replicas)
