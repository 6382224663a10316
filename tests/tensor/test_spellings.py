"""Less usual ways to make a call, second derivatives of the rules' own kernels, and writes that no name announces."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import shardmesh as sm
from shardmesh.tensor.registry import OPS
from shardmesh.tensor.solver import Operand
from tests.tensor.parity import P, R, S, compare, spread, values, whole


def test_numpy_keywords(ranks):
    def run(world):
        mesh = sm.DeviceMesh()

        def scans(x):
            return x.cumsum(axis=0), torch.sort(x, axis=0), x.argsort(axis=0), x.topk(2, axis=0), x.chunk(2, axis=1)

        for placement in (S(0), S(1)):
            compare(scans, mesh, (values(7, 4), placement))
        assert compare(lambda x: x.sum(axis=1, keepdims=True), mesh, (values(7, 4), S(0)))[1] == []

    ranks(run, 3)


def test_a_tensor_that_gives_a_length_is_read_on_every_call(ranks):
    def shaped(x, n):
        return x.topk(n), F.interpolate(x, size=(n,)), F.adaptive_avg_pool1d(x, n)

    def run(world):
        mesh = sm.DeviceMesh()
        for n in (2, 3, 4):
            results = compare(shaped, mesh, (values(4, 2, 6), S(0)), (torch.tensor(n), None))[0]
            assert {y.shape for y in (*results[0], *results[1:])} == {(4, 2, n)}

    ranks(run, 3)


def test_a_tensor_in_place_of_a_number(ranks):
    def calls(x):
        tenth, targets = torch.tensor(0.1), torch.tensor([0, 1, 2, 3, 1])
        loss = F.cross_entropy(x, targets, ignore_index=targets[1])
        return F.normalize(x, eps=tenth), F.layer_norm(x, [4], eps=tenth), loss

    ranks(lambda world: compare(calls, sm.DeviceMesh(), (values(5, 4), S(1))) and None, 3)


def test_a_fault_in_a_rule_is_not_taken_for_a_call_that_it_does_not_cover(ranks, monkeypatch):
    def broken(func, x: Operand, diagonal: int = 0):
        return len(diagonal)

    monkeypatch.setattr(OPS[torch.tril], "rule", broken)

    def run(world):
        mesh = sm.DeviceMesh()
        for uncovered in (lambda x: torch.tril(input=x), lambda x: torch.tril(x, torch.tensor(1))):
            assert compare(uncovered, mesh, (values(4, 4), S(0)))[1] == ["all_gather"]
        with pytest.raises(TypeError, match="has no len"):
            torch.tril(spread(values(4, 4), mesh, S(0)))

    ranks(run, 2)


def test_the_norm_of_zeros_has_a_zero_gradient(ranks):
    zeros = values(5, 4) * torch.tensor([0, 1, 0, 1])
    ranks(lambda world: compare(lambda x: x.norm(dim=0), sm.DeviceMesh(), (zeros, S(0))) and None, 3)


def test_narrow_integers_wrap_around_before_they_widen(ranks):
    def run(world):
        mesh = sm.DeviceMesh()
        for dtype in (torch.float32, torch.uint8):
            pixels = torch.tensor([200, 100, 7], dtype=dtype)
            compare(lambda x: x.sum(0, dtype=x.dtype) / 2, mesh, (pixels, S(0)))

    ranks(run, 3)


SECOND = [
    "x.amax(0)",
    "x.min()",
    "x.max(0).values",
    "x.norm(torch.inf, 1)",
    "x.norm(3, 0)",
    "(x - x.detach() * (torch.arange(5) < 2)[:, None]).norm(dim=0)",
    "torch.complex(x, x.cos()).norm(dim=0)",
    "x.prod(0)",
    "x.std(1)",
    "x.logsumexp(0)",
    "x.softmax(0)",
    "F.layer_norm(x, [4], x[0], x[1])",
    "F.cross_entropy(x, torch.tensor([0, 3, -100, 1, 1]), label_smoothing=0.1)",
    "F.linear(x, x, x[:, 0]) * 2",
    "F.embedding(torch.tensor([4, 0, 4]), x)",
    "torch.cat([x, x.sum(0, True)]).reshape(3, 8)",
    "x.sum(0).clamp_(min=0)",
]


@pytest.mark.parametrize("expression", SECOND)
def test_second_derivatives(ranks, expression):
    def slope(x):
        y = eval(expression, {"x": x, "torch": torch, "F": F})
        return torch.autograd.grad((y * values(*y.shape, seed=2)).sum().sin(), x, create_graph=True)

    def run(world):
        mesh = sm.DeviceMesh()
        for placement in (S(0), S(1), P):
            compare(slope, mesh, (values(5, 4), placement))

    ranks(run, 3)


def test_a_write_that_only_the_kernel_knows_of_under_inference_mode(ranks):
    def renormalise(table):
        table = table.clone()
        return F.embedding_bag(torch.tensor([[0, 4]]), table, max_norm=0.5), table

    def run(world):
        with torch.inference_mode():
            compare(renormalise, sm.DeviceMesh(), (values(5, 4), S(0)), grad=False)

    ranks(run, 3)


def test_draws_into_a_tensor_are_those_of_one_process(ranks):
    def draws(x):
        given = torch.randn(6, 4, out=x.clone()), torch.rand(6, 4, out=x.clone()), torch.randperm(6, out=x[:, 0].long())
        changed = [f(x.clone(), 0.5, True) for f in (torch.alpha_dropout_, torch.feature_dropout_)]
        return [whole(y) for y in (*given, *changed, torch.randint(9, (6, 4), out=x.long()))]

    def run(world):
        mesh = sm.DeviceMesh()
        torch.manual_seed(0)
        expected = draws(values(6, 4))
        for placement in (R, S(0)):
            torch.manual_seed(world.rank)
            assert_close(draws(spread(values(6, 4), mesh, placement)), expected)

    ranks(run, 2)


def test_backward_of_a_plain_loss_into_chosen_inputs(ranks):
    def run(world):
        mesh = sm.DeviceMesh()
        x, y = (spread(values(5).requires_grad_(), mesh, S(0)) for _ in range(2))
        (x * y).sum().full_tensor().backward(inputs=[x])
        assert_close(x.grad.full_tensor(), values(5))
        assert y.grad is None

    ranks(run, 2)


def test_a_dtensor_as_the_data_of_a_plain_tensor_is_refused(ranks):
    def run(world):
        plain, x = torch.ones(4), sm.distribute(torch.arange(4.0), sm.DeviceMesh(), [sm.Shard(0)])
        with pytest.raises(TypeError, match="full_tensor"):
            plain.data = x
        assert plain.tolist() == [1, 1, 1, 1]

    ranks(run, 2)


def test_a_gathered_view_of_a_gradient_sees_it_accumulate(ranks):
    def run(world):
        x = sm.distribute(torch.ones(2, 4, requires_grad=True), sm.DeviceMesh(), [sm.Shard(0)])
        x.sum().backward()
        row = x.grad[0]
        (2 * x).sum().backward()
        assert row.tolist() == [3, 3, 3, 3]

    ranks(run, 3)


def test_as_strided_reads_the_storage_of_one_process_or_refuses(ranks):
    def run(world):
        for placement in (sm.Shard(0), sm.Shard(1), sm.Replicate()):
            full = torch.arange(30.0).view(5, 6)
            x = sm.distribute(full, sm.DeviceMesh(), [placement])
            for view in (lambda x: x, torch.t, lambda x: x[1:], lambda x: x.t() * 2):
                ours, theirs = (view(y).as_strided((3, 4), (2, 5)) for y in (x, full))
                assert torch.equal(ours.full_tensor(), theirs)
            for y in (x, full):
                y.t().as_strided((4,), (7,)).zero_()
            assert torch.equal(x.full_tensor(), full)
            for call in (lambda x: x[:, ::2].as_strided((4,), (1,)), lambda x: x[1:].as_strided((4,), (1,), 2)):
                with pytest.raises(RuntimeError, match="addresses the storage"):
                    call(x)

    ranks(run, 2)
