"""Random meshes, shapes and layouts, through redistribution and through chains of functions."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import shardmesh as sm
from tests.layout.strategies import meshes, placements, seeded, shapes
from tests.tensor.parity import P, R, S, compare, spread, values, whole

REDUCTIONS = ("sum", "sum", "avg", "max", "min", "product")


@seeded(150)
@given(st.data(), meshes, shapes())
def test_redistribution_keeps_values_and_two_derivatives(ranks, data, grid, shape):
    source, target = (data.draw(placements(grid, len(shape), REDUCTIONS)) for _ in range(2))

    def derivatives(x, move):
        y = move(x.sin() if P not in source else x)
        (slope,) = torch.autograd.grad((y**3 * values(*shape, seed=1)).sum(), x, create_graph=True)
        return [whole(z) for z in (y, slope, *torch.autograd.grad(slope.square().sum(), x))]

    def run(world):
        mesh, full = sm.DeviceMesh(grid), values(*shape).requires_grad_()
        x = spread(full, mesh, source if all(p == P or not p.is_partial() for p in source) else [R] * len(grid))
        moved = x.redistribute(source).redistribute(target)
        assert moved.sharding is sm.Layout(mesh, target, shape)
        assert moved.to_local().shape == moved.sharding.local_shape
        for box, local in moved.sharding.pieces() if moved.sharding.gradient is moved.sharding else ():
            assert_close(moved.to_local()[local], full[box])
        assert_close(derivatives(x, lambda y: y.redistribute(source).redistribute(target)), derivatives(full, whole))

    ranks(run, math.prod(grid))


@pytest.mark.parametrize(
    ("source", "target", "forward", "backward"),
    [
        ([R], [S(0)], [], ["all_gather"]),
        ([S(0)], [R], ["all_gather"], []),
        ([P], [R], ["all_reduce"], []),
        ([P], [S(1)], ["reduce_scatter"], ["all_gather"]),
        ([S(0)], [S(1)], ["all_to_all"], ["all_to_all"]),
        ([S(0)], [S(0, sizes=(1, 0, 3, 1))], ["all_to_all"], ["all_to_all"]),
        ([R], [P], [], []),
        ([P, P], [R, R], ["all_reduce"], []),
        ([S(0), P], [S(0), S(0)], ["reduce_scatter"], ["all_gather"]),
    ],
)
@pytest.mark.parametrize("backend", ["simulated", "shm"])
def test_each_step_is_the_cheapest_collective(ranks, source, target, forward, backward, backend):
    def run(world):
        mesh = sm.DeviceMesh((2, 2) if len(source) == 2 else 4)
        return compare(
            lambda x: x.redistribute(target) if type(x) is sm.DTensor else x * 1, mesh, (values(5, 7), source)
        )[1:]

    assert ranks(run, 4, backend=backend)[0] == (forward, backward)


def refold(x, k):
    rows = [n for n in range(1, x.numel() + 1) if x.numel() % n == 0]
    return x.reshape(rows[k % len(rows)], -1)


def assign(x, y, d, k):
    x = x.clone()
    x[k % len(x) :: 2] = y.mean()
    x.select(d, k % x.shape[d]).mul_(2)
    return x


def picks(x, d, k, *shape):
    return torch.randint(x.shape[d], shape, generator=torch.Generator().manual_seed(k))


def attention(x, y, d, k):
    q = x.reshape(1, -1, *x.shape[-2:]) if x.ndim > 1 else x.view(1, -1, 1, 1)
    return F.scaled_dot_product_attention(q.repeat_interleave(2, 1), q.cos(), q, is_causal=k > 4, enable_gqa=True)


# Each takes the running value, a second operand, a dimension and a number, and returns at least one dimension.
STEPS = {
    "scale": lambda x, y, d, k: x * 0.5 - x,
    "mix": lambda x, y, d, k: x * y if x.shape == y.shape else x.tanh() + y.sum(),
    "sum": lambda x, y, d, k: x.sum(d, keepdim=x.ndim == 1),
    "centre": lambda x, y, d, k: x - x.mean(d, True),
    "variance": lambda x, y, d, k: x.var(d, correction=0, keepdim=True) + x,
    "norm": lambda x, y, d, k: (x + 1).norm(dim=d, keepdim=True),
    "max": lambda x, y, d, k: x.max(d, True).values + x.amin(),
    "softmax": lambda x, y, d, k: x.softmax(d) + x.logsumexp(d, True),
    "transpose": lambda x, y, d, k: x.transpose(d, k % x.ndim),
    "refold": lambda x, y, d, k: refold(x, k),
    "flatten": lambda x, y, d, k: x.flatten(d),
    "squeeze": lambda x, y, d, k: x.squeeze().unsqueeze(0),
    "expand": lambda x, y, d, k: x.unsqueeze(d).expand(*x.shape[:d], 2, *x.shape[d:]),
    "slice": lambda x, y, d, k: x[(slice(None),) * d + (slice(k % x.shape[d], None, 1 + k % 3),)],
    "select": lambda x, y, d, k: x.select(d, k % x.shape[d])[None],
    "chunk": lambda x, y, d, k: torch.cat(x.chunk(2 + k % 2, d)[::-1], d),
    "cat": lambda x, y, d, k: torch.cat([x, y if x.shape == y.shape else x.cos()], d),
    "stack": lambda x, y, d, k: torch.stack([x, y if x.shape == y.shape else -x], d),
    "gram": lambda x, y, d, k: (x @ x.transpose(-1, max(-2, -x.ndim)))[None] / 4,
    "linear": lambda x, y, d, k: F.linear(x, w := y.reshape(-1, y.shape[-1]), w[:, 0]) if x.shape == y.shape else x,
    "layer norm": lambda x, y, d, k: F.layer_norm(x, x.shape[d:], eps=0.1),
    "index": lambda x, y, d, k: x.index_select(d, picks(x, d, k, 3)),
    "gather": lambda x, y, d, k: x.gather(d, picks(x, d, k, *x.shape)),
    "embedding": lambda x, y, d, k: F.embedding(picks(x, 0, k, 2, 2), x.reshape(len(x), -1), 0),
    "entropy": lambda x, y, d, k: F.cross_entropy(z := refold(x, k), picks(z, 1, k, len(z)))[None],
    "attention": attention,
    "cumsum": lambda x, y, d, k: x.cumsum(d),
    "assign": assign,
}
steps = st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 5), st.integers(0, 9))


@seeded(300)
@given(st.data(), meshes, shapes(1, (1, 3)), st.lists(steps, min_size=1, max_size=4))
def test_chains_of_functions(ranks, data, grid, shape, chain):
    first = data.draw(placements(grid, len(shape)))
    second = data.draw(placements(grid, len(shape)) | st.none())

    def fn(x, y):
        for name, dim, number in chain:
            x = STEPS[name](x, y, dim % x.ndim, number)
        return x

    def run(world):
        result, *_ = compare(fn, sm.DeviceMesh(grid), (values(*shape), first), (values(*shape, seed=1), second))
        assert result.to_local().shape == result.sharding.local_shape

    ranks(run, math.prod(grid))
