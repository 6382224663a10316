"""Small mixtures of experts, and their answers in one process."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import shardmesh as sm
from tests.tp.parity import whole

WIDTH = 6


class Experts(nn.Module):
    """Routed experts with biases, as transformers declares them."""

    def __init__(self, count):
        super().__init__()
        self.num_experts, self.has_gate = count, False
        self.up_proj = nn.Parameter(torch.randn(count, 5, WIDTH) / 2)
        self.up_proj_bias = nn.Parameter(torch.randn(count, 5))
        self.down_proj = nn.Parameter(torch.randn(count, WIDTH, 5) / 2)

    def forward(self, hidden_states, top_k_index, top_k_weights):
        if hidden_states.isinf().any():
            raise OverflowError("a token is infinite")
        results = torch.zeros_like(hidden_states)
        for expert in range(self.num_experts):
            rows, slots = torch.where(top_k_index == expert)
            hidden = F.linear(hidden_states[rows], self.up_proj[expert], self.up_proj_bias[expert]).tanh()
            weighted = F.linear(hidden, self.down_proj[expert]) * top_k_weights[rows, slots, None]
            results = results.index_add(0, rows, weighted.to(results.dtype))
        return results


class Block(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.router, self.experts, self.shared = nn.Linear(WIDTH, count), Experts(count), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, only):
        probabilities = self.router(x).softmax(-1)
        scores, chosen = probabilities.topk(2)
        chosen = chosen if only is None else torch.full_like(chosen, only)
        return x + self.experts(x, chosen, scores) + self.shared(x), probabilities.sum(0).square().sum()


class Model(nn.Module):
    """Returns a loss, with a balancing term. It runs the blocks in `path`, and throws away the results of `unused`."""

    def __init__(self, count=5):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block(count) for _ in range(3))

    def forward(self, x, path=(0, 1, 2), unused=(), only=None, penalty=False):
        x, balance = self.first(x), 0
        for index in path:
            y, term = self.blocks[index](x, only)
            x, balance = (x, balance) if index in unused else (y, balance + term)
        loss = x.square().sum() / 50 + balance / 50
        return loss + self.blocks[1].experts.up_proj.square().sum() if penalty else loss


def seeded(build, *args, **kwargs):
    torch.manual_seed(0)
    return build(*args, **kwargs)


def batch(seed, tokens=7):
    return torch.randn(tokens, WIDTH, generator=torch.Generator().manual_seed(seed))


def assert_same_gradients(model, reference, tolerance=1e-4):
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), name
        if theirs.grad is not None:
            allowed = tolerance * max(float(theirs.grad.abs().max()), 1e-2)
            torch.testing.assert_close(whole(ours.grad), theirs.grad, rtol=0, atol=allowed, msg=name)


def train_alongside(reference, mesh, loss_of, config=None, steps=1, tolerance=1e-4):
    """Compares each step's loss and gradients. `loss_of(model, batch, step)` is one data rank's loss."""
    mesh = sm.DeviceMesh(mesh)
    model = sm.shard(copy.deepcopy(reference), mesh, config)
    optimizers = [torch.optim.SGD(each.parameters(), 0.01) for each in (model, reference)]
    for step in range(steps):
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        losses = [loss_of(reference, index, step) for index in range(mesh.data_size)]
        (sum(losses) / mesh.data_size).backward()
        loss = loss_of(model, mesh.data_rank, step)
        loss.backward()
        torch.testing.assert_close(loss.float(), losses[mesh.data_rank].float(), rtol=tolerance, atol=tolerance)
        assert_same_gradients(model, reference, tolerance)
    return model
