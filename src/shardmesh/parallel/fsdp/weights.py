"""One parameter, for life: its shard, and what it takes to see it whole."""

from typing import Any

import torch
from torch import Tensor, nn

from shardmesh.layout import DeviceMesh, Layout, Placement, Replicate, Shard
from shardmesh.parallel.fsdp.config import ShardingStrategy
from shardmesh.parallel.fsdp.plan import ParameterPlan
from shardmesh.tensor import DTensor, become, local_of, unbecome, wrap


class Weight:
    """To FSDP, "whole" is all that its own axes have split: under tensor parallelism, this rank's shard of that."""

    def __init__(
        self, index: int, parameter: nn.Parameter, plan: ParameterPlan, mesh: DeviceMesh, compute_dtype: torch.dtype
    ) -> None:
        self.index = index
        self.parameter = parameter
        self.plan = plan
        self.compute_dtype = compute_dtype
        self.device = parameter.device  # where it computes, which is not where an offloaded shard lives
        self.inner = parameter.sharding if isinstance(parameter, DTensor) else None
        self.shape = self.local.shape
        # Set where the whole weight can be read with no collective: shared memory, a replica, or a lone rank.
        self.whole: Tensor | None = None
        # In shared memory under mixed precision, the copy in `compute_dtype`, while it is up to date.
        self.converted: Tensor | None = None

        split: Placement = Shard(0) if plan.rows is not None else Replicate()
        if plan.strategy is ShardingStrategy.LAYERWISE:
            split = Shard(0, [int(rank in plan.owners) for rank in range(mesh.shape[-1])])
        placements = [*[Replicate()] * (mesh.ndim - 1), split]
        self.layout = self.inner.nest(mesh, placements) if self.inner else Layout(mesh, placements, plan.shape)

    @property
    def local(self) -> Tensor:
        """What this rank holds: the autograd leaf with the gradient and the hooks."""
        return local_of(self.parameter)

    def read(self) -> Tensor:
        assert self.whole is not None
        return self.for_compute(self.whole) if self.converted is None else self.converted

    @property
    def reads_in_place(self) -> bool:
        if self.whole is None or self.converted is not None:
            return self.converted is not None
        return self.whole.dtype == self.compute_dtype and self.whole.device == self.device

    def for_compute(self, tensor: Tensor) -> Tensor:
        if tensor.dtype is self.compute_dtype and tensor.device == self.device:
            return tensor
        return tensor.to(self.device, non_blocking=True).to(self.compute_dtype)

    def offloaded(self, part: Tensor) -> Tensor:
        """Starts to copy a part of the gradient to pinned memory, where it must not be read until the GPU is done."""
        pinned = torch.empty(part.shape, dtype=self.local.dtype, device="cpu", pin_memory=True)
        return pinned.copy_(part.to(pinned.dtype), non_blocking=True)

    def unshard(self, parameter: Any, whole: Tensor) -> None:
        """Makes the parameter, or a copy of it, what it was before FSDP, with this value."""
        parameter._owner = None
        if self.inner is None:
            unbecome(parameter, whole)
        else:
            become(parameter, whole, self.inner)

    def for_module(self, whole: Tensor) -> Tensor:
        return whole if self.inner is None else wrap(whole, self.inner)
