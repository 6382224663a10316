"""The matrix product that split layers use on AMD processors, here on any processor."""

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import shardmesh as sm
from shardmesh._torch import linear as kernel
from tests.tp.parity import check_parity, close, close_gradients

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def onednn(monkeypatch):
    monkeypatch.setattr(kernel, "prefers_onednn", lambda: True)
    monkeypatch.setattr(kernel, "_WORTHWHILE", 1)


@pytest.mark.parametrize("rows", [(), (1,), (5,), (2, 3), (2, 1, 3), (0,)])
@pytest.mark.parametrize("outputs", [0, 1, 9])
@pytest.mark.parametrize("layout", ["plain", "transposed", "strided"])
def test_values_and_two_derivatives(rows, outputs, layout):
    def run(linear):
        torch.manual_seed(0)
        stored = {"plain": (outputs, 7), "transposed": (7, outputs), "strided": (outputs + 1, 14)}[layout]
        leaves = [torch.randn(shape, requires_grad=True) for shape in ((*rows, 8), stored, (outputs,))]
        x, weight, bias = leaves
        weight = {"plain": weight, "transposed": weight.t(), "strided": weight[1:, ::2]}[layout]
        y = linear(x[..., 1:], weight, bias).mul_(2)
        first = torch.autograd.grad(y.sin().sum(), leaves, create_graph=True)
        return y, *first, *torch.autograd.grad(sum(g.square().sum() for g in first) + y.sum(), leaves)

    for actual, expected in zip(run(kernel.linear), run(F.linear), strict=True):
        close(actual, expected)


def test_other_dtypes_and_autocast_are_left_to_pytorch():
    x, weight = torch.randn(3, 7), torch.randn(9, 7)
    assert torch.equal(kernel.linear(x.double(), weight.double()), F.linear(x.double(), weight.double()))
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(kernel.linear(x, weight), F.linear(x, weight))


def test_in_split_layers(ranks):
    model = nn.Sequential(nn.Linear(5, 7).requires_grad_(False), nn.Tanh(), nn.Linear(7, 5), nn.Linear(5, 9))
    check_parity(ranks, 2, model.append(nn.Linear(9, 2)), lambda model: model(torch.eye(5)).square().sum())


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(96, 128), nn.Tanh(), nn.Linear(128, 96))


def flops(model):
    with FlopCounterMode(display=False) as forward:
        loss = model(torch.ones(2, 3, 96)).sum()
    with FlopCounterMode(display=False) as backward:
        loss.backward()
    return forward.get_total_flops(), backward.get_total_flops()


def test_a_dispatch_mode_sees_the_products_of_the_plain_model(ranks):
    forward, backward = flops(mlp())
    assert ranks(lambda world: flops(sm.FSDP(mlp())), 2) == [(forward, backward)] * 2
    assert ranks(lambda world: flops(sm.parallelize(mlp(), world)), 2) == [(forward // 2, backward // 2)] * 2


def test_a_recomputation_outside_the_mode_of_its_forward():
    x, weight = torch.randn(2, 3, 7, requires_grad=True), torch.randn(9, 7, requires_grad=True)
    with FlopCounterMode(display=False):
        y = checkpoint(kernel.linear, x, weight, use_reentrant=False)
    close(torch.autograd.grad(y.sum(), x)[0], weight.sum(0).expand(2, 3, 7))


@pytest.mark.parametrize("shape", [(7,), (2, 3, 7)])
def test_the_operator_is_registered_rightly(shape):
    x, weight, bias = (torch.randn(size, requires_grad=True) for size in (shape, (7, 9), (9,)))
    torch.library.opcheck(torch.ops.shardmesh.linear.default, (x, weight.t().detach().requires_grad_(), bias))


def test_compiling_keeps_the_product(ranks):
    def run(world):
        graphs, model, reference, x = [], mlp(), mlp(), torch.randn(2, 3, 96)

        def record(graph, inputs):
            graphs.append([str(node.target) for node in graph.graph.nodes])
            return make_boxed_func(graph)

        sharded = sm.FSDP(nn.Sequential(torch.compile(model, backend=aot_autograd(fw_compiler=record))))
        for each in (sharded, reference):
            each(x).square().sum().backward()
        close_gradients(model, reference)
        return sum(graph.count("shardmesh.linear.default") for graph in graphs)

    assert ranks(run, 1) == [2 + 3]
