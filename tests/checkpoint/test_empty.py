"""`empty_init` and `materialize`. The reference is ordinary construction from the same seed."""

import copy
import gc
import math

import peft
import pytest
import torch
from torch import nn
from torch.nn.init import orthogonal_

import shardmesh as sm
from shardmesh._torch.patches import Patch
from tests import models
from tests.checkpoint.common import Net, adamw, assert_equal, gathered, shard, train, whole


class Custom(nn.Module):
    """Initialises by hand, in the ways that people do, and has no reset_parameters."""

    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.randn(3, 4) * 0.02 + torch.arange(4))
        self.layers = nn.ModuleList(nn.Linear(4, 6) for _ in range(4))
        nn.init.trunc_normal_(self.layers[0].weight, std=0.5, a=-0.3, b=0.3)
        nn.init.orthogonal_(self.layers[1].weight, gain=2)
        self.layers[1].bias.data[2:4].fill_(1)
        self.layers[2].weight.data = self.layers[1].weight.data.flip(0) / math.sqrt(2)
        self.layers[2].bias.data = torch.linspace(0, 1, 6)
        self.layers[3].weight.data.normal_(generator=torch.Generator().manual_seed(3))
        self.twin = copy.deepcopy(self.layers[0])
        self.pieces = nn.Parameter(torch.Tensor(2, 3))
        self.pieces.data[0], self.pieces.data[1] = 1, torch.tensor([4.0, 5, 6], device=self.token.device)
        self.rates = [rate.item() for rate in torch.linspace(0, 0.1, 3)] + torch.ones(2).tolist()
        table = torch.zeros(5, 4)
        table[:, ::2] = torch.arange(5.0)[:, None].sin()
        self.register_buffer("table", table, persistent=False)
        self.mask = torch.ones(3, 3).tril().bool()


class Reseeding(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(2, 3)
        self.order = torch.randperm(5).tolist()
        self.second = nn.Linear(2, 3)
        for name in ("third", "fourth"):
            torch.manual_seed(4)
            self.add_module(name, nn.Linear(2, 3))


class Forking(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(2, 3)
        with torch.random.fork_rng():
            self.aside = nn.Linear(2, 3)
            torch.manual_seed(4)
            self.seeded = nn.Linear(2, 3)
        self.second = nn.Linear(2, 3)
        with torch.random.fork_rng():
            self.last = nn.Linear(2, 3)


def large():
    """Draws that are skipped by steps and by jumps, with rows that end inside a group of 16."""
    model = nn.Sequential(nn.Embedding(2601, 2503), nn.Linear(403, 331), nn.Linear(384, 768, dtype=torch.bfloat16))
    return model.extend([nn.Embedding(401, 333, dtype=torch.float64), nn.Embedding(7, 2, dtype=torch.float64)])


def standard():
    return nn.ModuleList(
        [
            nn.Conv2d(2, 3, 2),
            nn.BatchNorm2d(3),
            nn.LSTM(3, 2),
            nn.Embedding(5, 2, padding_idx=1),
            nn.MultiheadAttention(4, 2),
        ]
    ).to(torch.bfloat16)


def adapted():
    """PEFT casts an adapter to its base's dtype and back, unless it finds it on the meta device."""
    return peft.get_peft_model(models.llama().bfloat16(), peft.LoraConfig(r=2, init_lora_weights=False))


class Wary(nn.Module):
    """Skips work for meta tensors, and initialises with a function that it imported by name."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)
        orthogonal_(self.layer.weight)
        if not self.layer.bias.is_meta and self.layer.bias.device.type != "meta":
            self.layer.bias.data.to("cpu").mul_(2)


def everything(model):
    return gathered({**dict(model.named_buffers()), **model.state_dict(), "next": torch.rand(2)})


@pytest.mark.parametrize(
    "build", [Net, Custom, Wary, adapted, Reseeding, Forking, large, standard, models.llama, models.gpt2]
)
def test_materialize_equals_ordinary_construction(ranks, build):
    def run(world):
        torch.manual_seed(0)
        with sm.empty_init():
            model = build()
        assert all(p.is_meta for p in model.parameters()) and not any(b.is_meta for b in model.buffers())
        for name in ("rates", "mask", "order"):
            assert_equal(getattr(model, name, None), getattr(reference, name, None))
        return everything(sm.materialize(shard(model) if world else model))

    torch.manual_seed(0)
    reference = build()
    expected = everything(reference)
    assert_equal([run(None), *ranks(run, 3)], [expected] * 4)


@pytest.mark.parametrize("axes", [{"dp": 2, "tp": 2}, {"tp": 4}], ids=str)
def test_values_are_the_first_ranks_on_any_mesh(ranks, axes):
    def run(world):
        with sm.empty_init():
            model = models.llama()
        model = shard(model, axes, plan=None)
        torch.manual_seed(world.rank)
        return gathered(sm.materialize(model)(models.tokens(0)).logits)

    torch.manual_seed(0)
    torch.testing.assert_close(ranks(run, 4), [models.llama()(models.tokens(0)).logits.detach()] * 4)


def test_a_rank_draws_only_its_rows_of_a_large_weight(ranks, monkeypatch):
    def run(world):
        torch.manual_seed(0)
        with sm.empty_init():
            model = nn.Sequential(nn.Linear(500, 600, bias=False), nn.Linear(600, 500, bias=False))
        model = shard(model, {"dp": 2, "tp": 2}, plan={"0": "colwise", "1": "rowwise"})
        return everything(sm.materialize(model)), torch.get_rng_state()

    torch.manual_seed(0)
    expected = everything(nn.Sequential(nn.Linear(500, 600, bias=False), nn.Linear(600, 500, bias=False)))
    expected = [expected, torch.get_rng_state()]
    monkeypatch.setattr("shardmesh.deferred.graph.Evaluation.run", None)
    assert_equal(ranks(run, 4), [expected] * 4)


@pytest.mark.parametrize(
    "write", [nn.init.normal_, nn.init.trunc_normal_, lambda weight: weight.data.zero_()], ids=["init", "skip", "data"]
)
@pytest.mark.parametrize("axes", [{"dp": 2}, {"tp": 2}], ids=str)
def test_a_write_that_was_not_recorded_is_an_error(ranks, tmp_path, write, axes):
    def run(world):
        for before_sharding in (True, False):
            with sm.empty_init():
                model = Net()
            model = model.double() if before_sharding else shard(model, axes)
            write(model.up.weight)
            model = shard(model, axes) if before_sharding else model
            with pytest.raises(sm.CheckpointError, match=r"write to 'up\.weight' came after"):
                sm.materialize(model)
            sm.load(tmp_path, model)  # which overwrites it anyway

    sm.save(tmp_path, Net())
    ranks(run, 2)


def test_a_copy_gets_the_same_values_and_an_assignment_is_a_write():
    with sm.empty_init():
        model = Custom()
    twin, changed = copy.deepcopy(model.double()), copy.deepcopy(model)
    changed.token.data = changed.token.data * 2
    assert_equal(gathered(sm.materialize(twin).state_dict()), gathered(sm.materialize(model).state_dict()))
    with pytest.raises(sm.CheckpointError, match="write to 'token' came after"):
        sm.materialize(copy.deepcopy(changed))


@pytest.mark.parametrize("sharded", [False, True])
def test_casts_round_as_they_would_and_are_no_writes(ranks, sharded):
    def cast(model):
        for p in model.bfloat16().float().parameters():
            p.data = p.data.float().contiguous()
            p.data = p.data.clone().half().float()
        return model

    def run(world):
        torch.manual_seed(0)
        with sm.empty_init():
            model = Net()
        return everything(sm.materialize(cast(shard(model, {"tp": 2})) if sharded else shard(cast(model))))

    torch.manual_seed(0)
    assert_equal([everything(cast(Net()))] * 2, ranks(run, 2))


def test_another_memory_format_is_no_write():
    torch.manual_seed(0)
    with sm.empty_init():
        model = nn.Conv2d(1, 4, 1)
    sm.materialize(model.to(memory_format=torch.channels_last))
    torch.manual_seed(0)
    assert torch.equal(model.weight, nn.Conv2d(1, 4, 1).weight)


@pytest.mark.parametrize(
    "change", [torch.t, lambda x: (x * 2).bfloat16(), lambda x: x.half().mul_(2), lambda x: x.half().mul_(2).float()]
)
def test_an_assignment_of_other_values_after_the_block_is_a_write(change):
    with sm.empty_init():
        model = nn.Linear(3, 3)
    model.weight.data = change(model.weight.data)
    with pytest.raises(sm.CheckpointError, match="write to 'weight' came after"):
        sm.materialize(model)


def test_sharding_inside_the_block_keeps_copies_and_assignments(ranks):
    def build():
        model = Custom().double()
        nn.init.normal_(model.twin.bias)
        return model

    def run(world):
        torch.manual_seed(0)
        with sm.empty_init():
            model = shard(build())
        return everything(sm.materialize(model))

    torch.manual_seed(0)
    assert_equal([everything(build())] * 2, ranks(run, 2))


def test_parallel_layers_and_sharding_inside_the_block(ranks):
    def run(world):
        torch.manual_seed(0)
        with sm.TensorParallel(world), sm.empty_init():
            model = nn.Sequential(sm.ColumnParallelLinear(3, 5), sm.RowParallelLinear(5, 3))
        assert all(p.is_meta for p in model.parameters())
        first = everything(sm.materialize(model))
        torch.manual_seed(0)
        with sm.empty_init():
            model = shard(nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 3)))
        second = everything(sm.materialize(model))
        torch.manual_seed(0)
        with sm.empty_init():
            model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 3))
            sm.parallelize(model, world, {"0": "colwise", "1": "rowwise"})
        third = everything(sm.materialize(model))
        torch.manual_seed(0)
        with sm.empty_init():
            model = sm.shard(nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 3)))
        return [first, second, third, everything(sm.materialize(model))]

    torch.manual_seed(0)
    assert_equal(ranks(run, 2), [[everything(nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 3)))] * 4] * 2)


def test_an_optimizer_may_be_built_before_there_is_memory(ranks):
    def run(world, empty):
        torch.manual_seed(0)
        with sm.empty_init() if empty else torch.no_grad():
            model = Net()
        optimizer = adamw(model)
        model = sm.materialize(shard(model))
        train(model, optimizer, 2)
        return everything(model)

    assert_equal(ranks(run, 2, True), ranks(run, 2, False))


def test_an_adapter_that_is_added_after_the_block_is_refused():
    with sm.empty_init():
        model = nn.Sequential(nn.Linear(3, 3)).bfloat16()
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["0"]))
    with pytest.raises(sm.CheckpointError, match=r"lora_B\.default\.weight' came after.*inside the block"):
        sm.materialize(model)


def test_pytorch_is_as_it_was_once_the_parameters_have_memory():
    with sm.empty_init():
        assert gc.isenabled()
        model = Custom()
    assert nn.init.orthogonal_ is not orthogonal_
    sm.materialize(model)
    gc.collect()
    assert not Patch.EMPTY_PARAMETERS.is_installed and nn.init.orthogonal_ is orthogonal_


def test_a_model_larger_than_any_memory_can_be_built():
    with sm.empty_init():
        model = nn.Sequential(nn.Linear(10**6, 10**6), nn.Embedding(10**6, 10**6))
        model.table = nn.Parameter(torch.randn(10**6, 10**6) / 2)
    assert sum(p.numel() for p in model.parameters()) > 3 * 10**12
    assert not nn.Linear(1, 1).weight.is_meta


@pytest.mark.parametrize("block", [sm.empty_init, lambda: torch.device("meta")], ids=["empty_init", "meta"])
def test_rotary_buffers_survive_a_load(ranks, tmp_path, block):
    def run(world):
        with block():
            model = models.llama()
        model = shard(model)
        sm.load(tmp_path, model)
        return whole(model(models.tokens(0)).logits).detach()

    reference = models.llama()
    sm.save(tmp_path, reference)
    torch.testing.assert_close(ranks(run, 2), [reference(models.tokens(0)).logits.detach()] * 2)


def test_a_model_from_the_meta_device_uses_its_modules_initialisers(ranks):
    def run(world):
        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), models.llama())
        torch.manual_seed(0)
        return everything(sm.materialize(shard(model)))

    state = ranks(run, 1)[0]
    assert_equal(ranks(run, 3), [state] * 3)
    torch.manual_seed(0)
    assert_equal(state["0.weight"], nn.Linear(3, 5).weight.detach())
    assert_equal(state["2.model.rotary_emb.inv_freq"], models.llama().model.rotary_emb.inv_freq)
    assert state["2.lm_head.weight"].std() == pytest.approx(0.2, rel=0.1) and state["1.running_var"].eq(1).all()


def test_what_stays_unwritten_is_named(ranks, tmp_path):
    def run(world):
        with sm.empty_init():
            model = nn.Linear(2, 2)
            model.blank, model.half_done = nn.Parameter(torch.empty(3)), nn.Parameter(torch.empty(3))
            model.half_done.data[:2] = 0
        with pytest.raises(sm.CheckpointError, match="value to 'blank', 'half_done'"):
            sm.materialize(shard(model))
        with pytest.raises(sm.CheckpointError, match="no values yet"):
            sm.save(tmp_path, model)
        with torch.device("meta"):
            model = Net()
        with pytest.raises(sm.CheckpointError, match=r"value to 'speeds'\."):
            sm.load(tmp_path, shard(model))
        assert model.scale.is_meta

    sm.save(tmp_path, Net())
    ranks(run, 2)
