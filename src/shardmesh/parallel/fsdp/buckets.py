"""The weights that travel together, and the two collectives that move them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from shardmesh.parallel.fsdp.groups import Groups
from shardmesh.parallel.fsdp.weights import Weight


class Bucket:
    def __init__(self, index: int, weights: list[Weight], groups: Groups, reduce_dtype: torch.dtype | None) -> None:
        self.index = index
        self.weights = weights
        self.always_gathered = weights[0].plan.always_gathered
        self._groups = groups
        self._reduce_dtype = reduce_dtype
        first, last = (weight.plan.layer or "the model" for weight in (weights[0], weights[-1]))
        self.label = f"FSDP unit {first}" if first == last else f"FSDP units {first} to {last}"

    @property
    def is_remote(self) -> bool:
        """Whether gathering needs the other ranks' help. The same on every rank."""
        return any(weight.whole is None for weight in self.weights)

    @property
    def takes_memory(self) -> bool:
        """Whether gathering makes copies, rather than views."""
        return not all(weight.reads_in_place for weight in self.weights)

    def reserve(self) -> list[Tensor] | None:
        """On a GPU, memory for a gather, from the stream that will compute on it.

        That stream can reuse it as soon as it is freed. Memory from the communication stream would come back only
        when the GPU caught up, so a host that ran ahead would allocate every unit at once.
        """
        if self.weights[0].device.type != "cuda":
            return None
        return [torch.empty(w.shape, dtype=w.compute_dtype, device=w.device) for w in self.weights if w.whole is None]

    def gather(self, out: list[Tensor] | None = None) -> list[Tensor]:
        """The whole weights, in the dtype and on the device of the computation."""
        remote = [weight for weight in self.weights if weight.whole is None]
        fetched: dict[Weight, Tensor] = {}
        if remote:
            parts = [weight.for_compute(weight.local.detach()) for weight in remote]
            sizes = [weight.plan.rows for weight in remote]
            fetched.update(zip(remote, self._groups.shards.all_gather(parts, out=out, sizes=sizes, label=self.label)))
        return [fetched[weight] if weight.whole is None else weight.read() for weight in self.weights]

    def reduce(self, used: list[Weight], gradients: Mapping[Weight, Tensor]) -> list[tuple[Weight, Tensor]]:
        """This rank's part of the mean gradient of each weight that some rank used. No use here counts as zero."""

        def mine(weight: Weight) -> Tensor:
            dtype = weight.plan.dtype if weight.plan.dtype.is_complex else self._reduce_dtype or weight.plan.dtype
            if weight in gradients:
                return gradients[weight] if gradients[weight].dtype is dtype else gradients[weight].to(dtype)
            return torch.zeros(weight.shape, dtype=dtype, device=weight.device)

        groups, label = self._groups, self.label
        split = [weight for weight in used if weight.plan.rows is not None]
        copied = [weight for weight in used if weight.plan.rows is None]
        means: list[Tensor] = []
        if split:
            sizes = [weight.plan.rows for weight in split]
            wholes = list(map(mine, split))
            means = groups.shards.reduce_scatter(wholes, "avg", sizes=sizes, label=label)
            if groups.replicas is not None:
                groups.replicas.all_reduce_(means, "avg", label=label)
        if copied:
            means = [*means, *groups.everyone.all_reduce(list(map(mine, copied)), "avg", label=label)]
        return list(zip(split + copied, means))
