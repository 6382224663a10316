"""Trains a sharded model beside the reference: one process that runs every rank's batch and averages the losses."""

import copy
import functools

import pytest
import torch
from torch import nn

import shardmesh as sm

BACKENDS = ["shm", "gloo"]
# The `ranks` fixture of this folder runs these with the models and data on a GPU.
NCCL, SHARED_GPU = "nccl", "gloo on one GPU"
GPU_BACKENDS = [pytest.param(name, marks=pytest.mark.cuda) for name in (NCCL, SHARED_GPU)]
on_both = pytest.mark.parametrize("backend", BACKENDS)
everywhere = pytest.mark.parametrize("backend", BACKENDS + GPU_BACKENDS)

_device = torch.device("cpu")


def device():
    """Where this rank's models and data go."""
    return _device


def on_gpu(world, shared, fn, *args):
    global _device
    _device = torch.device("cuda", 0 if shared else world.rank)
    torch.cuda.set_device(_device)
    try:
        return fn(world, *args)
    finally:
        _device = torch.device("cpu")


def data(rank, step, *shape, dtype=torch.float64):
    generator = torch.Generator().manual_seed(1000 * step + rank)
    return torch.randn(shape or (3 + rank, 5), generator=generator, dtype=dtype).to(device())


def block(width=5, hidden=7):
    return nn.Sequential(nn.Linear(width, hidden), nn.Tanh(), nn.Linear(hidden, width))


def stack(depth=3):
    return nn.Sequential(*[block() for _ in range(depth)])


def plain_loss(model, rank, step):
    return model(data(rank, step)).sin().mean()


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, sm.DTensor) else tensor


def pair(build, mesh=None, dtype=torch.float64, **settings):
    """A sharded model, with a bucket for each unit unless told otherwise, and its reference."""
    torch.manual_seed(0)
    model = build().to(device(), dtype)
    reference = copy.deepcopy(model)
    return sm.FSDP(model, sm.FSDPConfig(**{"bucket_mb": 0} | settings), mesh), reference


def assert_same(model, reference, **tolerance):
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in reference.named_parameters()]
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters()):
        close = functools.partial(torch.testing.assert_close, check_device=False, **tolerance)
        close(whole(ours.detach()), theirs.detach(), msg=lambda text, name=name: f"weight {name}: {text}")
        assert (ours.grad is None) == (theirs.grad is None), f"gradient {name}: {ours.grad} against {theirs.grad}"
        if theirs.grad is not None:
            close(whole(ours.grad), theirs.grad.to_dense(), msg=lambda text, name=name: f"gradient {name}: {text}")


def backward_both(model, reference, loss, step, **tolerance):
    group = model.mesh.group()
    ours = loss(model, group.rank, step)
    ours.backward()
    for rank in range(group.size):
        theirs = loss(reference, rank, step)
        (theirs / group.size).backward()
        if rank == group.rank:
            torch.testing.assert_close(whole(ours.detach()), theirs.detach(), check_device=False, **tolerance)
    assert_same(model, reference, **tolerance)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.5, weight_decay=0.1)


def train(model, reference, loss=plain_loss, optimizer=sgd, steps=2, **tolerance):
    optimizers = optimizer(model.parameters()), optimizer(reference.parameters())
    for step in range(steps):
        backward_both(model, reference, loss, step, **tolerance)
        for each in optimizers:
            each.step()
            each.zero_grad()
    assert_same(model, reference, **tolerance)


def check(world, build, loss=plain_loss, settings=None, optimizer=sgd, steps=2):
    model, reference = pair(build, world, **settings or {})
    with model:
        train(model, reference, loss, optimizer, steps)
