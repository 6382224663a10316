"""Deciding where weights lie, which needs no ranks."""

import pytest
import torch
import transformers
from torch import nn

import shardmesh as sm
from tests import models
from tests.tp import zoo
from tests.tp.parity import check_parity, counts


def test_a_plan_prints_and_changes_nothing():
    model = models.llama(hidden_size=36, num_attention_heads=9, num_key_value_heads=3)
    plan = sm.TensorParallelPlan(model, 2)
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in repr(plan).splitlines()}
    assert rows["model.layers.*.self_attn.q_proj.weight"] == "(2) [36, 36] colwise dim 0: 24 + 12 9 heads, 3 KV heads"
    assert rows["model.norm.weight"] == "[36] replicate whole"
    assert plan["lm_head"] == "colwise"
    assert all(type(parameter) is nn.Parameter for parameter in model.parameters())
    assert sm.TensorParallelPlan(model, 2, plan).placements == plan.placements


@pytest.mark.parametrize("name", zoo.ARCHITECTURES)
def test_every_projection_of_a_block_is_split(name):
    model = zoo.build(name)
    placements = sm.TensorParallelPlan(model, 2).placements
    left = {key.split(".")[-2] for key, p in model.named_parameters() if p.ndim > 1 and key not in placements}
    positions = {"wpe", "embed_positions", "position_embeddings", "token_type_embeddings", "relative_attention_bias"}
    others = {"bert": {"dense"}, "vit": {"embeddings", "projection", "classifier"}}
    assert left - positions - {"gate"} == others.get(name, set())


def test_the_models_own_plan_is_read():
    model = nn.ModuleDict({"first": nn.Linear(4, 6), "second": nn.Linear(5, 5)})
    model.tp_plan = {"second": "rowwise", "absent": "colwise", "first": "a style from the future"}
    assert dict(sm.TensorParallelPlan(model, 2)) == {"second": "rowwise"}


def test_an_explicit_plan_splits_only_what_it_names(ranks):
    plan = {f"layers.*.self_attn.{x}_proj": "colwise" for x in "qkv"} | {"o_proj": "rowwise"}
    chosen, forward, backward = check_parity(ranks, 2, zoo.build("qwen2"), zoo.loss, plan)
    assert len(chosen) == 8
    assert counts(forward) == {"all_reduce": 2, "all_gather": 1}
    assert counts(backward) == {"all_reduce": 2}


@pytest.mark.parametrize("name", ["qwen3", "phi3", "mixtral"])
def test_the_plans_of_transformers_can_be_passed(ranks, name):
    model = zoo.build(name)
    check_parity(ranks, 2, model, zoo.loss, model.tp_plan)


def test_an_embedding_split_by_width(ranks):
    check_parity(ranks, 3, zoo.build("gpt2"), zoo.loss, {"wte": "embedding_colwise", "wpe": "rowwise"})


@pytest.mark.parametrize(
    ("plan", "error", "message"),
    [
        ({"*.up_prj": "colwise"}, ValueError, "matches no module.*up_proj"),
        ({"up_proj": "columns"}, ValueError, "Use one of: colwise"),
        ({"model.norm": "colwise"}, ValueError, "does not fit 'model.norm', a LlamaRMSNorm"),
        ({}, ValueError, "nothing to split"),
        ({"lm_head": "replicate"}, ValueError, "nothing to split"),
        ({3: "colwise"}, TypeError, "name patterns"),
        (["up_proj"], TypeError, "name patterns"),
    ],
)
def test_bad_plans(plan, error, message):
    with pytest.raises(error, match=message):
        sm.TensorParallelPlan(models.llama(), 2, plan)


def test_mistakes_leave_the_model_as_it_was(ranks):
    def run(world):
        with pytest.raises(ValueError, match="nothing to split in this Conv2d"):
            sm.parallelize(nn.Conv2d(2, 2, 1), world)
        model = models.llama()
        with pytest.raises(sm.RankMismatchError, match="different models"):
            sm.parallelize(model, world, {("up_proj", "gate_proj")[world.rank]: "colwise"})
        with pytest.raises(ValueError, match="one axis"):
            sm.parallelize(model, sm.DeviceMesh((1, 2)))
        sm.parallelize(model, world)
        with pytest.raises(ValueError, match="sharded already"):
            sm.parallelize(model, world)

    ranks(run, 2)


def test_seventy_billion_parameters_on_the_meta_device(ranks):
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
    )

    def run(world):
        with torch.device("meta"):
            model = transformers.LlamaForCausalLM(config)
        with sm.comm.record() as calls:
            sm.parallelize(model, world)
        assert len(calls) < 10
        assert all(parameter.is_meta for parameter in model.parameters())
        return sum(p.to_local().numel() for p in model.parameters() if isinstance(p, sm.DTensor))

    assert ranks(run, 2) == [(70_553_706_496 - 161 * 8192) // 2] * 2


@pytest.mark.parametrize(("name", "size"), [("llama", 2), ("llama", 4), ("gpt2", 2), ("mixtral", 2)])
def test_the_predicted_traffic(ranks, name, size):
    options = {} if name == "gpt2" else {"num_key_value_heads": 2, "head_dim": 16}
    model = zoo.build(name, hidden_size=160, **options)
    _, forward, backward = check_parity(ranks, size, model, zoo.loss)
    predicted = sum(elements for _, elements in sm.TensorParallelPlan(model, size).collectives(14))
    assert 4 * predicted == pytest.approx(sum(call.bytes for call in forward + backward), rel=0.03)
