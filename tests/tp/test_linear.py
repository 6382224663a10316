"""The matrix product that split layers use on AMD processors, here on any processor."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shardmesh._torch import linear as kernel
from tests.tp.parity import check_parity, close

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
