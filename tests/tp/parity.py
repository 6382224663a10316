"""Compares a split model with the same model in one process."""

import copy
from collections import Counter

import torch

import shardmesh as sm


def whole(x):
    return x.full_tensor() if isinstance(x, sm.DTensor) else x


def close(actual, expected, name=""):
    """Equal but for rounding, which is relative to the tensor's largest value."""
    if expected is None:
        assert actual is None, name
        return
    atol = 2e-5 * float(expected.detach().abs().max()) + 2e-6 if expected.numel() else 0
    torch.testing.assert_close(whole(actual), expected, rtol=1e-4, atol=atol, msg=lambda text: f"{name}: {text}")


def close_gradients(model, reference):
    expected = dict(reference.named_parameters())
    assert list(expected) == [name for name, _ in model.named_parameters()]
    for name, parameter in model.named_parameters():
        close(parameter.grad, expected[name].grad, name)


def randomised(model, seed=0):
    """Biases start at zero and norms at one, which would hide a bias that is added twice."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn(parameter.shape, generator=generator)
    return model


def counts(calls):
    return Counter(call.name for call in calls)


def replicas_agree(world, model):
    for name, parameter in model.named_parameters():
        if not isinstance(parameter, sm.DTensor):
            assert all(torch.equal(theirs, parameter) for theirs in world.all_gather_list(parameter.detach())), name


def check_parity(ranks, size, model, loss_of, plan=None, backend="simulated"):
    """Checks the loss and raw gradients, and returns the plan and the collectives of forward and of backward."""
    reference = copy.deepcopy(model)
    torch.manual_seed(1)
    expected = loss_of(reference)
    expected.backward()
    expected, gradients = expected.detach(), {name: p.grad for name, p in reference.named_parameters()}

    def run(world):
        split = sm.parallelize(copy.deepcopy(model), world, plan)
        with torch.no_grad():
            loss_of(split)  # the first call also compares the replicated weights
        torch.manual_seed(1)
        with sm.comm.record() as forward:
            loss = loss_of(split)
        with sm.comm.record() as backward:
            loss.backward()
        close(loss, expected, "loss")
        for name, parameter in split.named_parameters():
            close(parameter.grad, gradients[name], name)
        return dict(split.tensor_parallel_plan), forward, backward

    return ranks(run, size, backend=backend)[0]
