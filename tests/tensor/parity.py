"""Runs a function on DTensors and on whole tensors, and compares values and gradients."""

import torch
from torch.testing import assert_close

import shardmesh as sm
from shardmesh._nested import tensors_in

R, P, S = sm.Replicate(), sm.Partial(), sm.Shard


def values(*shape, seed=0, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, dtype=torch.float64, generator=generator).to(device)


def whole(x):
    return x.full_tensor() if isinstance(x, sm.DTensor) else x


def spread(full, mesh, placements):
    """A leaf with the value `full`, plain if `placements` is None. Partial sums get distinct parts of both signs."""
    if placements is None:
        return full.detach().clone().requires_grad_(full.requires_grad)
    placements = placements if isinstance(placements, list | tuple) else [placements]
    x = sm.distribute(full, mesh, placements)
    with torch.no_grad():
        for axis, p in enumerate(placements):
            if p == P and full.is_floating_point():
                noise = values(*x.to_local().shape, seed=axis).to(full)
                x.to_local().add_(noise * (2 * mesh.coords[axis] - mesh.shape[axis] + 1))
    return x


def compare(fn, mesh, *operands, grad=True):
    """Checks `fn` of (tensor, placements) pairs. Returns its result, and the collectives of forward and backward."""
    plain = [x.clone().requires_grad_(grad and x.is_floating_point()) for x, _ in operands]
    sharded = [spread(x, mesh, placements) for x, (_, placements) in zip(plain, operands)]
    expected = fn(*plain)
    with sm.comm.record() as forward:
        actual = fn(*sharded)
    pairs = list(zip(tensors_in([actual], {}), tensors_in([expected], {}), strict=True))
    for ours, theirs in pairs:
        assert_close(whole(ours), theirs, equal_nan=True)
        assert ours.requires_grad == theirs.requires_grad
    backward = []
    if pairs := [pair for pair in pairs if pair[1].requires_grad]:
        ours, theirs = zip(*pairs)
        seeds = [values(*y.shape, seed=9).to(y) for y in theirs]
        torch.autograd.backward(theirs, seeds)
        with sm.comm.record() as backward:
            torch.autograd.backward(ours, seeds)
        for x, reference in zip(sharded, plain):
            assert_close(whole(x.grad), reference.grad, equal_nan=True)
    return actual, [call.name for call in forward], [call.name for call in backward]
