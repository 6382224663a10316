"""The mean loss over the counted tokens of all ranks: its gradient for a step, and its value on held-out rows."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

import shardmesh as sm
from shardmesh.cli.train.batches import Batch
from shardmesh.cli.train.sources import Source


def own_batches(source: Source, indices: Sequence[int], mesh: sm.DeviceMesh, accumulate: int) -> list[Batch]:
    """This rank's share of a step. All ranks get equally many batches, of which some may count nothing."""
    shares = np.array_split(np.array(indices), accumulate * mesh.data_size)[mesh.data_rank :: mesh.data_size]
    batches = [batch for share in shares if len(share) for batch in source.batches(share.tolist())]
    most = int(sm.world().all_reduce(torch.tensor(len(batches)), "max"))
    while len(batches) < most:
        batches += source.batches([])
    return batches


def backward(
    model: nn.Module, batches: list[Batch], mesh: sm.DeviceMesh, scaler: torch.amp.GradScaler
) -> tuple[float, int]:
    """Adds the gradient of the mean loss. Returns that loss, and how many tokens it counts."""
    tokens = round(_sum_over_data(sum(batch.counted for batch in batches), mesh))

    def scaled_loss(batch: Batch) -> Tensor:
        # Gradients are averaged over the ranks, and this should be their sum.
        return scaler.scale(batch.summed_loss(model) / tokens * mesh.data_size)

    losses = sm.accumulate(model, scaled_loss, batches)
    own = sum(loss.item() for loss in losses) / scaler.get_scale() / mesh.data_size
    return _sum_over_data(own, mesh), tokens


@torch.no_grad()
def evaluate(model: nn.Module, source: Source, mesh: sm.DeviceMesh, batch_size: int) -> float:
    model.eval()
    loss, tokens, at_once = 0.0, 0, batch_size * mesh.data_size
    with source.feeding(model):
        for start in range(0, len(source), at_once):
            for batch in own_batches(source, range(len(source))[start : start + at_once], mesh, accumulate=1):
                loss += batch.summed_loss(model).item()
                tokens += batch.counted
    return _sum_over_data(loss, mesh) / _sum_over_data(tokens, mesh)


def _sum_over_data(value: float, mesh: sm.DeviceMesh) -> float:
    """Ranks that take the same batch hold the same value, which counts once."""
    world = sm.world()
    return world.all_reduce(torch.tensor(value, dtype=torch.float64)).item() * mesh.data_size / world.size
