"""Replicas that stay equal, optimizers, LoRA, and FSDP on top."""

import copy
import dataclasses
import functools
import logging
import random
from collections import deque
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import shardmesh as sm
from tests import models
from tests.tp import zoo
from tests.tp.parity import check_parity, close, close_gradients, replicas_agree

OPTIMIZERS = {
    "foreach": lambda parameters: torch.optim.AdamW(parameters, 1e-2, eps=1e-3, foreach=True),
    "fused": lambda parameters: torch.optim.AdamW(parameters, 1e-2, eps=1e-3, fused=True),
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
}


def train(model, optimizer, batches=((0, 1), (2, 3))):
    """Steps of accumulated micro-batches. Returns the gradient norms; the last gradients stay."""
    norms = []
    for seeds in batches:
        optimizer.zero_grad()
        for seed in seeds:
            (zoo.loss(model, seed) / len(seeds)).backward()
        norms.append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)))
        optimizer.step()
    return torch.tensor(norms)


def close_weights(model, reference):
    for (name, actual), expected in zip(model.named_parameters(), reference.parameters(), strict=True):
        close(actual, expected, name)


def with_lora(model, seed=0, **options):
    torch.manual_seed(seed)
    options = {"target_modules": "all-linear", "fan_in_fan_out": model.config.model_type == "gpt2", **options}
    return peft.get_peft_model(model, peft.LoraConfig(r=3, **{"init_lora_weights": False, **options}))


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_clipping_and_optimizers_with_per_head_norms(ranks, kind):
    model = zoo.build("qwen3", 1)
    reference = copy.deepcopy(model)
    norms = train(reference, OPTIMIZERS[kind](reference.parameters()))

    def run(world):
        split = copy.deepcopy(model)
        optimizer = OPTIMIZERS[kind](split.parameters())
        close(train(sm.parallelize(split, world), optimizer), norms)
        close_gradients(split, reference)
        close_weights(split, reference)
        replicas_agree(world, split)

    ranks(run, 3)


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("mixtral", {"target_modules": ["v_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
        ("llama", {"use_dora": True, "target_modules": ["q_proj", "down_proj"], "modules_to_save": ["lm_head"]}),
        ("llama", {"init_lora_weights": "olora", "target_modules": ["q_proj", "down_proj"]}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"], "lora_dropout": 0.0}),
    ],
)
def test_lora(ranks, name, options, order):
    model, ids = zoo.build(name, 1), models.tokens(0)
    reference = with_lora(copy.deepcopy(model), **options)
    if order == "before":
        model = copy.deepcopy(reference)
    norms = train(reference, OPTIMIZERS["fused"](reference.parameters()))
    generated = reference.eval().generate(input_ids=ids, max_new_tokens=3)
    logits = reference(ids).logits

    def run(world):
        split = sm.parallelize(copy.deepcopy(model), world)
        if order == "after":
            split = with_lora(split, seed=world.rank, **options)
        close(train(split, OPTIMIZERS["fused"](split.parameters())), norms)
        close_gradients(split, reference)
        replicas_agree(world, split)
        assert torch.equal(split.eval().generate(input_ids=ids, max_new_tokens=3), generated)
        close(split.merge_and_unload()(ids).logits, logits)

    ranks(run, 2)


@pytest.mark.parametrize("order", ["before", "after"])
def test_a_second_adapter_is_merged_before_any_forward(ranks, order):
    model, ids = zoo.build("llama", 1), models.tokens(0)
    config = peft.LoraConfig(r=3, init_lora_weights=False, use_dora=True, target_modules=["q_proj", "down_proj"])

    def merged(split, seed):
        adapted = copy.deepcopy(model)
        adapted = split(with_lora(adapted)) if order == "before" else with_lora(split(adapted))
        torch.manual_seed(seed)
        adapted.add_adapter("second", copy.deepcopy(config))
        return adapted.merge_and_unload(adapter_names=["second"])(ids).logits

    expected = merged(lambda model: model, 0)
    ranks(lambda world: close(merged(lambda model: sm.parallelize(model, world), world.rank), expected), 2)


def test_ranks_start_from_the_first_ranks_weights(ranks):
    torch.manual_seed(0)
    reference = models.gpt2()

    def run(world):
        torch.manual_seed(world.rank)
        close_weights(sm.parallelize(models.gpt2(), world), reference)

    ranks(run, 3)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_dropout_after_ranks_were_seeded_differently(ranks, attention):
    model = zoo.build("gpt2", 1, resid_pdrop=0.3, embd_pdrop=0.3, attn_pdrop=0.3, attn_implementation=attention)

    def run(world):
        split = sm.parallelize(copy.deepcopy(model), world)
        torch.manual_seed(world.rank)
        random.seed(world.rank)
        norms = train(split, OPTIMIZERS["sgd"](split.parameters()))
        replicas_agree(world, split)
        return norms.tolist(), torch.rand(()).item(), random.random()

    first, *others = ranks(run, 3)
    assert others == [first, first]


@dataclasses.dataclass
class Batch:
    x: torch.Tensor


class Opaque:
    def __init__(self, x):
        self.x = x


class Unpacking(nn.Sequential):
    def forward(self, batch):
        return super().forward(batch.x)


def test_different_batches_are_an_error(ranks):
    def run(world):
        model, ids = sm.parallelize(models.llama(), world), models.tokens(0)
        other = ids.flip(0) if world.rank == 2 else ids
        own = sm.parallelize(Unpacking(nn.Linear(7, 5), nn.Linear(5, 7)), world)
        for call, message in [
            (lambda: model(other), r"rank 2  args\[0\]: int64\[2, 7\] with checksum"),
            (lambda: model(ids[:, world.rank :]), r"int64\[2, 5\]"),
            (lambda: model(ids, labels=other), "labels"),
            (lambda: model(ids, labels=ids if world.rank else None), "labels: missing"),
            (lambda: model.model(other), "embed_tokens"),
            (lambda: model.generate(ids, max_new_tokens=1 + world.rank), "max_new_tokens"),
            (lambda: own(Batch(other.float())), r"args\[0\].x"),
            (lambda: own(Opaque(other.float())), "input"),
        ]:
            with pytest.raises(sm.RankMismatchError, match=f"(?s)different inputs.*{message}"):
                call()
        assert model(ids, labels=ids).loss.isfinite()

    ranks(run, 3)


class Converting(nn.Sequential):
    def forward(self, batch, scale, args=None):
        x = torch.as_tensor(getattr(batch, "x", batch))
        return super().forward(torch.cat(x.unbind()) if x.is_nested else x.to_dense()) * scale


@pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage)")
def test_unusual_arguments_are_compared_too(ranks):
    def run(world):
        model, one = sm.parallelize(Converting(nn.Linear(3, 5), nn.Linear(5, 3)), world), torch.ones(())
        sparse = (torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr)
        for pack in (torch.clone, torch.Tensor.numpy, Opaque, lambda x: torch.nested.nested_tensor([x]), *sparse):
            close(model(pack(torch.eye(3)), one), model(torch.eye(3), one))
            with pytest.raises(sm.RankMismatchError, match="different inputs"):
                model(pack(torch.eye(3) * (1 + world.rank)), one, args=one)
        with pytest.raises(sm.RankMismatchError, match=r"args\[1\]"):
            model(torch.eye(3), np.float32(world.rank))

    ranks(run, 2)


class Scoring(nn.Sequential):
    """Takes its tokens as they are, and its labels from an object."""

    def forward(self, x, labels):
        return F.cross_entropy(super().forward(x), labels() if callable(labels) else labels.read())


class Holder:
    def __init__(self, held, read=lambda held: held):
        self.held, self.reader = held, read

    def read(self):
        return torch.as_tensor(self.reader(self.held))


HOLDERS = {
    "tensor": Holder,
    "floats": lambda y: Holder(F.one_hot(y, 4).float()),
    "list": lambda y: Holder(y.tolist()),
    "private": lambda y: Holder(SimpleNamespace(_y=y.tolist()), lambda held: held._y),
    "array": lambda y: Holder(y.numpy()),
    "nested": lambda y: Holder([SimpleNamespace(y={"y": y})], lambda held: held[0].y["y"]),
    "slots": lambda y: Holder(Opaque(y), lambda held: held.x),
    "deque": lambda y: Holder(deque([y]), lambda held: held[0]),
    "closure": lambda y: lambda: y,
    "partial": lambda y: functools.partial(torch.clone, y),
    "generator": lambda y: Holder((y for _ in range(1)), next),
}


@pytest.mark.parametrize("plan", [{"0": "colwise", "1": "rowwise"}, {"1": "colwise"}], ids=["whole", "split"])
def test_labels_inside_objects_are_compared(ranks, plan):
    def run(world):
        reference = Scoring(nn.Linear(3, 5), nn.Linear(5, 4))
        model, x = sm.parallelize(copy.deepcopy(reference), world, plan), torch.eye(3)
        for name, hold in HOLDERS.items():
            y = torch.tensor([0, 3, 1])
            close(model(x, hold(y)), reference(x, hold(y)), name)
            with pytest.raises(sm.RankMismatchError):
                model(x, hold(y.roll(world.rank)))

    ranks(run, 2)


class Caching(nn.Sequential):
    def forward(self, x, context):
        context.cache[: len(x)] = x
        hidden = self[0](context.cache[: len(x)]).type_as(context.cache)
        hidden = torch.addmm(context.cache[-3:, :1], torch.eye(3), hidden, beta=0)
        return self[1](hidden * context.mask)


def test_ranks_may_differ_in_what_an_object_holds_but_the_model_does_not_use(ranks):
    def run(world):
        reference = Caching(nn.Linear(3, 5), nn.Linear(5, 3))
        model, x = sm.parallelize(copy.deepcopy(reference), world), torch.eye(3)
        context = SimpleNamespace(cache=torch.full((9, 3), 1.0 + world.rank), mask=torch.arange(5.0), group=world)
        context.itself, context.log = context, logging.getLogger(f"rank {world.rank}")
        context.rank, context.table = world.rank, {}
        context.table["itself"] = context.table
        close(model(x, context), reference(x, context))
        context.mask = context.mask + world.rank
        with pytest.raises(sm.RankMismatchError, match=r"(?s)different inputs.*plain operand of"):
            model(x, context)
        context.mask = 1.0 + world.rank
        with pytest.raises(sm.RankMismatchError, match=r"(?s)different inputs.*argument of"):
            model(x, context)

    ranks(run, 2)


@dataclasses.dataclass
class Stamped(Batch):
    rank: int
    data: object


class Unreadable(torch.utils.data.Dataset):
    def __reduce_ex__(self, protocol):
        pytest.fail("a dataset was read")


def test_a_batch_may_carry_the_rank_and_a_dataset(ranks):
    def run(world):
        reference = Unpacking(nn.Linear(3, 5), nn.Linear(5, 3))
        model, batch = sm.parallelize(copy.deepcopy(reference), world), Stamped(torch.eye(3), world.rank, Unreadable())
        close(model(batch), reference(batch))

    ranks(run, 2)


def test_one_rank_may_ask_for_gradients_that_need_no_other_rank(ranks):
    def run(world):
        model, x = sm.parallelize(nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 3), nn.LayerNorm(3)), world), torch.eye(3)
        y = model(x)
        if world.rank == 0:
            torch.autograd.grad(y[0, 0], y, retain_graph=True)
        y[1, 1].backward()
        y = model(x)
        if world.rank == 0:
            torch.autograd.grad(y[0, 0], model[2].weight, retain_graph=True)
            torch.autograd.grad(y, model[2].weight, torch.ones(2, 3, 3), retain_graph=True, is_grads_batched=True)
        y[1, 1].backward()
        torch.autograd.grad(model(x)[world.rank, 0], model[2].weight)
        with pytest.raises(sm.RankMismatchError, match="different losses"):
            model(x)

    ranks(run, 2)


def test_generate_takes_objects_that_differ_harmlessly(ranks):
    def run(world):
        reference, ids = models.llama().eval(), models.tokens(0)[:1]
        model = sm.parallelize(copy.deepcopy(reference), world)
        config = copy.deepcopy(model.generation_config)
        config.max_new_tokens, config._original_object_hash = 3, world.rank  # a hash of text differs between processes
        streamer = None if world.rank else transformers.TextStreamer(SimpleNamespace(decode=lambda tokens: ""))
        limits = [transformers.MaxTimeCriteria(1000.0 + world.rank)]
        tokens = model.generate(ids, generation_config=config, streamer=streamer, stopping_criteria=limits)
        assert torch.equal(tokens, reference.generate(ids, generation_config=config))

    ranks(run, 2)


def test_different_targets_outside_the_model_are_an_error(ranks):
    def run(world):
        ids, x = models.tokens(0), torch.eye(3)
        llama = sm.parallelize(models.llama(), world)
        labels = ids.flatten().roll(world.rank)
        with pytest.raises(sm.RankMismatchError, match="cross_entropy mixes"):
            F.cross_entropy(llama(ids).logits.flatten(0, 1), labels)
        F.cross_entropy(llama(ids).logits.full_tensor().flatten(0, 1), labels).backward()
        with pytest.raises(sm.RankMismatchError, match="different losses"):
            llama(ids)
        explicit = nn.Sequential(sm.ColumnParallelLinear(3, 5, group=world), sm.RowParallelLinear(5, 3, group=world))
        for model in (explicit, sm.parallelize(nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 3)), world)):
            F.mse_loss(model(x), x + 1e-6 * world.rank).backward()  # as rounding might
            F.mse_loss(model(x), x.roll(world.rank, 0)).backward()
            with pytest.raises(sm.RankMismatchError, match="different losses"):
                model(x)

    ranks(run, 2)


@pytest.mark.cuda
def test_different_batches_on_a_gpu_raise_by_the_next_forward_or_save(ranks):
    def run(world):
        model = sm.parallelize(models.llama().cuda(), world)
        for later in (model.state_dict, lambda: model(models.tokens(0).cuda())):
            model(models.tokens(world.rank).cuda())
            with pytest.raises(sm.RankMismatchError, match="different inputs in an earlier"):
                later()

    ranks(run, 2)


def test_lora_keeps_one_wide_all_reduce_for_each_block(ranks):
    _, forward, backward = check_parity(ranks, 2, with_lora(zoo.build("llama")), zoo.loss)
    wide = [sum(call.bytes == 14 * 24 * 4 for call in calls) for calls in (forward, backward)]
    assert wide == [5, 4]  # the first block's input needs no gradient


def test_an_optimizer_that_has_stepped_already(ranks):
    def two_rounds(change):
        model = copy.deepcopy(original)
        optimizer = OPTIMIZERS["fused"](model.parameters())
        train(model, optimizer, [[0]])
        train(change(model), optimizer, [[1]])
        return model

    original = zoo.build("gpt2")
    reference = two_rounds(lambda model: model)
    ranks(lambda world: close_weights(two_rounds(lambda model: sm.parallelize(model, world)), reference), 2)
