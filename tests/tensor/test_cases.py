"""Kinds of fault that other sharding systems have had."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import shardmesh as sm
from tests.tensor.parity import P, R, S, compare, spread, values, whole


def partial(mesh, *parts, op="sum"):
    return sm.DTensor.from_local(torch.tensor([parts[mesh.coords[0]]]), mesh, [sm.Partial(op)])


@pytest.mark.parametrize(("size", "backend"), [(1, "simulated"), (3, "simulated"), (3, "shm"), (2, "gloo")])
def test_a_scalar_is_added_to_a_sum_once(ranks, size, backend):
    def run(world):
        return (sm.distribute(torch.arange(10), sm.DeviceMesh(), [S(0)]).sum() + 10).item()

    assert ranks(run, size, backend=backend) == [55] * size


def test_a_partial_is_reduced_before_a_cast_or_a_clamp(ranks):
    def run(world):
        mesh = sm.DeviceMesh()
        assert partial(mesh, 0.6, 0.6).long().item() == 1
        assert torch.zeros(1, dtype=torch.int64).copy_(partial(mesh, 0.6, 0.6)).item() == 1
        assert partial(mesh, 0.6, 0.6).sum(dtype=torch.int64).item() == 1
        assert partial(mesh, 1, -1).bool().item() is False and not partial(mesh, 1, -1)
        x = partial(mesh, 3.0, -1.0)
        alias = x.view(1, 1)
        x.clamp_(max=1.5)
        assert x.item() == alias.item() == 1.5
        assert (-partial(mesh, 3.0, -1.0, op="max")).item() == -3

    ranks(run, 2)


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("shape", [(3, 4), (1, 4)])
def test_statistics_of_uneven_and_empty_shards(ranks, size, shape):
    def statistics(x):
        functions = (torch.mean, torch.linalg.vector_norm, torch.argmax, torch.amin)
        spreads = [f(x, dim, correction=0) for f in (torch.var, torch.std_mean) for dim in (None, 0, 1)]
        return x.var(), spreads, [f(x, dim=dim) for f in functions for dim in (None, 0, 1)]

    def run(world):
        mesh = sm.DeviceMesh()
        for placement in (S(0), S(1), P):
            compare(statistics, mesh, (values(*shape), placement))

    ranks(run, size)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_reshapes_across_the_sharded_dimension(ranks, size):
    def run(world):
        mesh = sm.DeviceMesh()
        compare(lambda x: x.reshape(8, 8), mesh, (values(4, 4, 4), S(1)))
        for placement in (S(0), S(1)):
            assert compare(torch.flatten, mesh, (values(6, 4), placement))[1] == []

    ranks(run, size)


WRITES = [
    "x[1:3] = 0",
    "x[0].zero_()",
    "x[2:6].mul_(2)",
    "x[-1, 1] = 5",
    "x[1::2, None, 1:] = y[:3, None, 1:]",
    "x[2] = y[5]",
    "x[:, 1] += y[:, 0]",
    "x[y > 0] = 7",
    "x[y > 0] = y[y > 0]",
    "x[[4, 0], [1, 2]] = y[0, :2]",
    "x.diagonal().fill_(3)",
    "x.view(-1)[5:19].neg_()",
    "x.view(4, 7).T[3].add_(1)",
    "x.t().reshape(-1).zero_()",
    "x.t().contiguous().zero_()",
    "z = x[:3].t().sin() * 1; z.t().view(-1)[:5].zero_(); z.reshape(-1).zero_(); y[:3] = z.t()",
    "z = x.t() + y.t(); z.t().contiguous().add_(1); z.t().flatten().mul_(2); y.copy_(z.t())",
    "x.contiguous().to(x.dtype).add_(1)",
    "x.narrow(0, 1, 5).unfold(0, 2, 3).mul_(3)",
    "row = x[4]; x.mul_(2); y.add_(row)",
    "a, b = x[1], x[:, 2]; a.add_(1); b.mul_(2); y.add_(a)",
    "row = x[4]; torch._foreach_add_([x], 1); y.add_(row)",
    "torch._foreach_add_([x.diagonal(), x.diagonal(1), x[5:], x[6]], 1)",
    "torch.einsum('ii->i', x[2:6]).mul_(2)",
    "z = torch.einsum('ij->ji', x[:3]); z.reshape(-1).zero_(); z[1].neg_()",
    "z = torch.ones_like(x[:3].t()); z.reshape(-1).zero_(); y[:3] += z.t()",
    "torch.add(x, y, out=x)",
    "torch.sum(y, 0, out=x[2])",
    "F.relu(x[1:], inplace=True)",
    "x.index_add_(0, torch.tensor([6, 0, 6]), y[:3])",
    "x.unsqueeze_(0).transpose_(1, 2).add_(1)",
]


@pytest.mark.parametrize("statement", WRITES)
def test_a_write_is_never_lost(ranks, statement):
    def write(x, y):
        x, y = x.clone(), y.clone()
        exec(statement, {"x": x, "y": y, "torch": torch, "F": F})
        return x, y

    def run(world):
        mesh = sm.DeviceMesh()
        for first, second in [(S(0), S(0)), (S(1), None), (P, S(0)), (S(0, segments=(3, 4)), P), (None, S(1))]:
            operands = (values(7, 4), first), (values(7, 4, seed=1), second)
            compare(write, mesh, *operands, grad="out=" not in statement)
            with torch.inference_mode():
                compare(write, mesh, *operands, grad=False)

    ranks(run, 3)


@pytest.mark.parametrize("op", ["sum", "avg", "max", "min", "product"])
def test_a_partial_taken_to_local_and_wrapped_again(ranks, op):
    reduce = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin, "product": torch.prod}[op]

    def run(world):
        mesh, parts = sm.DeviceMesh(), values(3, 4).requires_grad_()
        mine = parts[world.rank].detach().requires_grad_()
        x = sm.DTensor.from_local(mine, mesh, [sm.Partial(op)])
        again = sm.DTensor.from_local(x.to_local(), mesh, x.placements)
        for y in (again, reduce(parts, 0)):
            y.sin().sum().backward()
        assert_close((again.full_tensor(), mine.grad), (reduce(parts, 0), parts.grad[world.rank]))

    ranks(run, 3)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_random_values_are_those_of_one_process(ranks, size):
    def draws(x):
        filled = x.clone().normal_(), x.clone().t().uniform_(), nn.init.kaiming_uniform_(x.clone())
        started = nn.init.trunc_normal_(x.clone()), nn.init.orthogonal_(x.clone()), nn.init.xavier_normal_(x.clone())
        dropped = F.dropout(x, 0.4), F.dropout(x[:3].t().cos(), 0.4), F.dropout1d(x), F.dropout(x.clone(), inplace=True)
        chosen = torch.bernoulli(x.sigmoid()), torch.multinomial(x.abs(), 2), torch.randint_like(x, 9)
        own = x.clone().exponential_(generator=torch.Generator().manual_seed(3))
        return [whole(y) for y in (*filled, *started, *dropped, *chosen, own, torch.randn_like(x), torch.rand(3))]

    def run(world):
        mesh = sm.DeviceMesh()
        torch.manual_seed(0)
        expected = draws(values(6, 10))
        for placement in (R, S(0), S(1), P):
            torch.manual_seed(world.rank)
            assert_close(draws(spread(values(6, 10), mesh, placement)), expected)

    ranks(run, size)


def test_data_parallel_ranks_keep_their_own_seeds(ranks):
    def run(world):
        weight = sm.shard(torch.nn.Linear(1, 5)).weight
        torch.manual_seed(world.rank)
        return weight.detach().normal_().tolist(), torch.rand(()).item()

    (first, own), (second, other) = ranks(run, 2)
    assert first == second and own != other


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_attention_dropout_differs_between_shards_but_not_between_replicas(ranks, device):
    def run(world):
        torch.manual_seed(world.rank // 2)
        x = sm.distribute(values(1, 1, 6, 4, device=device).expand(1, 2, 6, 4), sm.DeviceMesh((2, 2)), [R, S(1)])
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5).to_local().tolist(), torch.rand(()).item()

    results, after = zip(*ranks(run, 4))
    assert results[0] == results[2] != results[1] == results[3] and len(set(after)) == 1


@pytest.mark.parametrize("placement", [S(0), S(1), S(1, sizes=(1, 1, 0)), S(2)], ids=str)
def test_attention_dropout_on_a_cpu_is_that_of_one_process(ranks, placement):
    def attend(q, k, v):
        torch.manual_seed(0)
        masks = {"is_causal": True}, {"attn_mask": torch.ones(5, 5).tril(-1).bool()}, {"attn_mask": values(4, 1, 5)}
        return [F.scaled_dot_product_attention(q, k, v, dropout_p=0.3, enable_gqa=True, **mask) for mask in masks]

    def run(world):
        keys = [(values(2, 2, 5, 3, seed=seed), R) for seed in (1, 2)]
        compare(attend, sm.DeviceMesh(), (values(2, 4, 5, 3), placement), *keys)

    ranks(run, 3)


def test_softmax_and_cross_entropy_of_masked_and_huge_scores(ranks):
    def run(world):
        mesh, scores = sm.DeviceMesh(), values(3, 6) * 300
        scores[0, :2], scores[1] = -torch.inf, torch.finfo(torch.float64).min
        compare(lambda x: x.softmax(1), mesh, (scores, S(1)))
        compare(lambda x: F.cross_entropy(x, torch.tensor([3, -100, 0])), mesh, (scores, S(1)))

    ranks(run, 3)
