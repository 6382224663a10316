"""Tensor parallelism inside FSDP."""

import copy

import pytest
import torch

import shardmesh as sm
from shardmesh._torch import linear as kernel
from tests import models
from tests.tp import zoo
from tests.tp.parity import close, close_gradients
from tests.tp.test_training import OPTIMIZERS, close_weights, train, with_lora

MESHES = {"2x2": {"dp": 2, "tp": 2}, "3x2": {"tp": 3, "dp": 2}, "2x2x2": {"replica": 2, "dp": 2, "tp": 2}}


def check(ranks, model, shape="2x2", config=None, plan=None, backend="simulated", adapt=lambda model: model):
    shape = MESHES[shape]
    size = torch.Size(shape.values()).numel()
    batches = size // shape["tp"]
    reference = adapt(copy.deepcopy(model))
    norms = train(reference, OPTIMIZERS["fused"](reference.parameters()), [range(batches), range(9, 9 + batches)])
    gradients = [parameter.grad for parameter in reference.parameters()]

    def run(world):
        for parameter, gradient in zip(reference.parameters(), gradients):
            parameter.grad = gradient  # pickling leaves them behind
        mesh = sm.DeviceMesh(shape)
        data = mesh[tuple(name for name in shape if name != "tp")]
        sharded = sm.FSDP(adapt(sm.parallelize(copy.deepcopy(model), mesh["tp"], plan)), config, data)
        index = data.group().rank
        close(train(sharded, OPTIMIZERS["fused"](sharded.parameters()), [[index], [9 + index]]), norms)
        close_gradients(sharded, reference)
        close_weights(sharded, reference)
        sharded.close()
        close(zoo.loss(sharded.module), zoo.loss(copy.deepcopy(reference)))

    ranks(run, size, backend=backend)


@pytest.mark.parametrize(
    ("name", "shape"), [("qwen3", "2x2"), ("gpt2", "3x2"), ("phi3", "2x2x2"), ("mixtral", "2x2"), ("bert", "2x2")]
)
def test_training_matches_one_process(ranks, name, shape):
    check(ranks, zoo.build(name, 2 if name == "qwen3" else 1), shape)


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_between_processes(ranks, backend):
    check(ranks, zoo.build("qwen3", 1), backend=backend)


@pytest.mark.parametrize(
    "options",
    [{"activation_checkpointing": True}, {"strategy": "layerwise"}, {"strategy": "replicate"}, {"always_gathered": ()}],
    ids=str,
)
def test_options(ranks, options):
    check(ranks, zoo.build("gpt2"), config=sm.FSDPConfig(**options))


def test_sequence_parallelism(ranks):
    model = zoo.build("llama", 1)
    check(ranks, model, plan={**sm.TensorParallelPlan(model, 2), "*norm": "sequence_parallel"})


def test_lora_before_and_after(ranks):
    check(ranks, with_lora(zoo.build("llama", 1).double()))
    check(ranks, zoo.build("llama", 1).double(), adapt=with_lora)


def test_new_weights_that_differ_and_are_sharded_already_are_an_error(ranks):
    model = zoo.build("llama", 1)

    def run(world):
        mesh = sm.DeviceMesh(MESHES["2x2"])
        adapted = sm.parallelize(copy.deepcopy(model), mesh["tp"])
        torch.manual_seed(world.rank)
        adapted.model.norm = torch.nn.Linear(24, 24)
        zoo.loss(sm.FSDP(adapted, mesh=mesh["dp"]))

    with pytest.raises(sm.RankMismatchError, match=r"norm.weight differs between tensor-parallel ranks"):
        ranks(run, 4)


def test_dropout_agrees_within_a_group_and_differs_between_groups(ranks):
    model = zoo.build("gpt2", resid_pdrop=0.3, attn_pdrop=0.3)

    def run(world, seed):
        mesh = sm.DeviceMesh(MESHES["2x2"])
        config = sm.FSDPConfig(activation_checkpointing=True)
        sharded = sm.FSDP(sm.parallelize(copy.deepcopy(model), mesh["tp"]), config, mesh["dp"])
        torch.manual_seed(seed * world.rank)
        loss = zoo.loss(sharded)
        loss.backward()
        return loss.item(), sharded.transformer.h[0].ln_1.weight.grad.full_tensor().tolist()

    for seed in (0, 1):
        a, b, c, d = ranks(run, 4, seed)
        assert a == b and c == d and a[0] != c[0] and a[1] == c[1]


def test_generate(ranks):
    model = zoo.build("qwen3").eval()
    expected = [model.generate(models.tokens(index), max_new_tokens=2 + index) for index in range(2)]

    def run(world):
        mesh = sm.DeviceMesh(MESHES["2x2"])
        sharded = sm.FSDP(sm.parallelize(copy.deepcopy(model), mesh["tp"]), mesh=mesh["dp"])
        index = mesh["dp"].coords[0]
        assert torch.equal(sharded.generate(models.tokens(index), max_new_tokens=2 + index), expected[index])

    ranks(run, 4)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("name", ["qwen3", "gpt2"])
def test_onednn_products_on_gathered_weights(ranks, monkeypatch, name):
    monkeypatch.setattr(kernel, "prefers_onednn", lambda: True)
    monkeypatch.setattr(kernel, "_WORTHWHILE", 1)
    check(ranks, zoo.build(name, 1))
