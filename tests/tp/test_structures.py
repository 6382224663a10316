"""Mixtures of experts and recurrent layers, which are recognised by their structure."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardmesh as sm
from shardmesh.parallel.experts_finding import Form, find_mixtures
from tests import models
from tests.tp.parity import check_parity, counts, randomised
from tests.zoo.columns import Column, Verdict, judge, loss_of, reference_for, train
from tests.zoo.shrinking import build

WIDTH, HIDDEN, EXPERTS = 8, 14, 5


def split_share(model, plan):
    sizes = {name: p.numel() for name, p in model.named_parameters()}
    return sum(sizes[name] for name in sizes if name in plan.placements) / sum(sizes.values())


@pytest.mark.parametrize(
    "name", ["llama4_text", "jetmoe", "dbrx", "ergo", "mamba", "mamba2", "zamba", "jamba", "rwkv", "youtu"]
)
def test_most_bytes_are_split_and_collectives_do_not_grow_with_the_sequence(ranks, name):
    model = build(name)
    plan = sm.TensorParallelPlan(model, 3)
    assert split_share(model, plan) > 0.75
    assert sm.TensorParallelPlan(model, 3, plan).placements == plan.placements
    short, long = (check_parity(ranks, 3, model, lambda model, n=n: loss_of(model, 0, n))[1:] for n in (4, 11))
    assert list(map(counts, short)) == list(map(counts, long))


def test_experts_with_a_layer_inside_them_under_fsdp():
    with reference_for(build("ergo")) as reference:
        assert judge(reference, Column(train, {"dp": 2, "tp": 2})) == (Verdict.RIGHT, "")


def test_llama_4s_own_plan_can_be_passed(ranks):
    model = build("llama4_text", moe_layers=[0])
    plan, _, _ = check_parity(ranks, 2, model, lambda model: loss_of(model, 0), model.tp_plan)
    assert plan["model.layers.0.feed_forward.experts"] == "moe_tp_experts"


class Stacked(nn.Module):
    """The stacks lie beside the router, as [in, out], and have biases."""

    def __init__(self):
        super().__init__()
        self.scorer = nn.Linear(WIDTH, EXPERTS)
        shapes = {"a": (WIDTH, 2 * HIDDEN), "a_bias": (2 * HIDDEN,), "b": (HIDDEN, WIDTH), "b_bias": (WIDTH,)}
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.zeros(EXPERTS, *shape)))

    def forward(self, x):
        scores, chosen = self.scorer(x).softmax(-1).topk(2)
        y = torch.zeros_like(x)
        for expert in chosen.unique():
            rows, slots = torch.where(chosen == expert)
            y = y.index_add(0, rows, self.expert(expert, x[rows]) * scores[rows, slots, None])
        return y

    def expert(self, index, x):
        return F.glu(x @ self.a[index] + self.a_bias[index]) @ self.b[index] + self.b_bias[index]


class Separate(Stacked):
    def __init__(self):
        nn.Module.__init__(self)
        self.scorer = nn.Linear(WIDTH, EXPERTS)
        mlp = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH))
        self.experts = nn.ModuleList(copy.deepcopy(mlp) for _ in range(EXPERTS))

    def expert(self, index, x):
        return self.experts[index](x)


@pytest.mark.parametrize(("block", "form"), [(Stacked, Form.STACKED), (Separate, Form.SEPARATE)])
def test_a_mixture_of_ones_own(ranks, block, form):
    torch.manual_seed(0)
    model, x = randomised(nn.Sequential(block(), nn.LayerNorm(WIDTH))), torch.randn(6, WIDTH)
    (mixture,) = find_mixtures(model)
    assert (mixture.form, mixture.block, mixture.router) == (form, "0", "0.scorer")
    assert (mixture.count, mixture.width) == (EXPERTS, WIDTH)
    assert split_share(model, sm.TensorParallelPlan(model, 3)) > 0.9

    def loss(model):
        y = model(x)
        assert type(y) is torch.Tensor
        return (y * x).sum()

    _, forward, backward = check_parity(ranks, 3, model, loss)
    assert not [call for call in forward + backward if "fallback" in call.label]


def test_layers_beside_a_classifier_are_no_mixture():
    layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
    model = nn.ModuleDict({"layers": layers, "head": nn.Linear(WIDTH, 2), "stem": nn.Conv1d(WIDTH, 2, 3)})
    assert find_mixtures(model) == []


def test_a_plan_that_leaves_much_whole_says_so(ranks):
    model, plan = models.llama(), {"up_proj": "colwise", "down_proj": "rowwise"}
    notice = sm.TensorParallelPlan(model, 2, plan).notice
    assert "leaves 70% of this LlamaForCausalLM's bytes whole" in notice
    assert "ranks: model.layers.*.mlp.gate_proj.weight (15%), lm_head.weight (13%)" in notice
    assert "leaves 70%" in repr(sm.TensorParallelPlan(model, 2, plan))
    assert sm.TensorParallelPlan(model, 2).notice == sm.TensorParallelPlan(model, 1, plan).notice == ""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ranks(lambda world: sm.parallelize(copy.deepcopy(model), world, plan) and None, 2)
    assert [str(warning.message) for warning in caught] == [notice]
