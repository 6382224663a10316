"""A small model, its batches, and one process that trains on all of them."""

import copy

import torch
from torch import nn

import shardmesh as sm
from tests.fsdp.parity import block, whole

MESHES = {
    "dp": {"dp": 2},
    "tp": {"tp": 2},
    "dp-tp": {"dp": 2, "tp": 2},
    "replica-dp-tp": {"replica": 2, "dp": 2, "tp": 2},
}


def size_of(mesh):
    return torch.Size(mesh.values()).numel()


def build():
    return nn.Sequential(block(), nn.LayerNorm(5), block())


def pair(mesh, build=build, config=None, dtype=torch.float64, device="cpu"):
    """A sharded model and its reference."""
    torch.manual_seed(0)
    model = build().to(device, dtype)
    reference = copy.deepcopy(model)
    return sm.shard(model, mesh, config), reference


def batch(index, step=0, dtype=torch.float64):
    return torch.randn(3 + index, 5, dtype=dtype, generator=torch.Generator().manual_seed(1000 * step + index))


def plain_loss(model, index, step=0):
    return model(batch(index, step)).sin().mean()


def backward(model, step=0, loss=plain_loss):
    loss(model, model.sharding_mesh.data_rank, step).backward()


def backward_both(model, reference, step=0, loss=plain_loss):
    backward(model, step, loss)
    count = model.sharding_mesh.data_size
    for index in range(count):
        (loss(reference, index, step) / count).backward()


def assert_gradients(model, reference):
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(whole(ours.grad), theirs.grad, msg=lambda text, name=name: f"{name}: {text}")
