"""`nn.SyncBatchNorm` over the data-parallel ranks. PyTorch's own needs `torch.distributed`, and a GPU."""

import torch
from torch import Tensor, nn

from shardmesh.comm import Group
from shardmesh.tensor import DTensor


def sync_batch_norm(module: nn.SyncBatchNorm, group: Group, input: Tensor) -> Tensor:
    """BatchNorm of the ranks' batches, joined. The group's sums are differentiable, so backward follows from them."""
    if not module.training or input.ndim < 2:
        return nn.SyncBatchNorm.forward(module, input)
    x = input.full_tensor() if isinstance(input, DTensor) else input
    x = x.to(torch.promote_types(input.dtype, torch.float32))
    dims, by_channel = [0, *range(2, x.ndim)], [-1] + [1] * (x.ndim - 2)
    own_count = x.new_full((1,), x.numel() // x.shape[1])
    sums, count = group.all_reduce(torch.cat([x.sum(dims), own_count]), label="SyncBatchNorm").split([x.shape[1], 1])
    count = count.detach()
    mean = sums / count
    centred = x - mean.view(by_channel)
    variance = group.all_reduce(centred.square().sum(dims), label="SyncBatchNorm") / count
    if module.track_running_stats:
        _update_statistics(module, mean, variance * count / (count - 1).clamp(min=1))
    scale = torch.rsqrt(variance + module.eps)
    output = centred * (scale if module.weight is None else scale * module.weight).view(by_channel)
    return (output if module.bias is None else output + module.bias.view(by_channel)).to(input.dtype)


@torch.no_grad()
def _update_statistics(module: nn.SyncBatchNorm, mean: Tensor, variance: Tensor) -> None:
    assert module.num_batches_tracked is not None
    module.num_batches_tracked.add_(1)
    for running, value in ((module.running_mean, mean), (module.running_var, variance)):
        if running is not None:
            share = 1 / module.num_batches_tracked if module.momentum is None else module.momentum
            running.add_((value.to(running.dtype) - running) * share)
