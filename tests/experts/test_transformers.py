"""Expert parallelism on transformers' models: LoRA, precision, files and `generate`."""

import copy
import json
import math

import peft
import pytest
import torch
import torch.nn.functional as F

import shardmesh as sm
from shardmesh._torch import grouped
from shardmesh.cli import main
from tests import models
from tests.experts.mixtures import seeded, train_alongside
from tests.tp.parity import whole
from tests.zoo import columns
from tests.zoo.shrinking import build

STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def loss_of(model, index, step):
    ids = models.tokens(index + 9 * step, length=5 + index)
    return model(input_ids=ids, labels=ids, output_router_logits=True, use_cache=False).loss


def staying(model):
    return [name for name, entry in model.sharding_plan.items() if "ep" in entry.computed]


@pytest.mark.parametrize(
    ("name", "mesh", "reentrant"), [("gpt_oss", {"ep": 4}, True), ("qwen3_moe", {"ep": 2, "tp": 2}, False)]
)
def test_balancing_losses_and_transformers_own_recomputation(ranks, name, mesh, reentrant):
    reference = build(name).train()
    reference.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert all(ranks(lambda world: staying(train_alongside(copy.deepcopy(reference), mesh, loss_of)), 4))


def test_with_sequences_cut_by_position(ranks):
    reference = build("qwen3_moe")

    def run(world):
        with sm.comm.record() as calls:
            train_alongside(copy.deepcopy(reference), {"ep": 2, "cp": 2}, loss_of)
        return {call.name for call in calls if call.label.startswith("experts ")}

    assert all("all_to_all" in names for names in ranks(run, 4))


@pytest.mark.parametrize(
    ("stacks", "mesh", "stay"), [([], {"ep": 2}, 4), (STACKS, {"dp": 2, "ep": 2}, 4), (STACKS, {"ep": 2, "tp": 2}, 0)]
)
def test_lora(ranks, stacks, mesh, stay):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=stacks, init_lora_weights=False)
    reference = seeded(peft.get_peft_model, build("qwen3_moe"), config)

    def run(world):
        own = copy.deepcopy(reference)
        model = train_alongside(own, mesh, loss_of)
        with model.disable_adapter(), own.disable_adapter(), torch.no_grad():
            torch.testing.assert_close(loss_of(model, 0, 0), loss_of(own, 0, 0))
        return len(staying(model))

    assert set(ranks(run, math.prod(mesh.values()))) == {stay}


def test_mixed_precision(ranks):
    def run(world, reference):
        model = sm.shard(copy.deepcopy(reference), {"ep": 2}, sm.FSDPConfig(compute_dtype=torch.bfloat16))
        gathered = sm.shard(copy.deepcopy(reference), {"dp": 2}, sm.FSDPConfig(compute_dtype=torch.bfloat16))
        for each in (model, gathered):
            loss_of(each, world.rank, 0).backward()
        for ours, theirs in zip(model.parameters(), gathered.parameters()):
            assert ours.grad.dtype is torch.float32
            assert whole((ours.grad - theirs.grad).norm()) <= 0.05 * whole(theirs.grad.norm())

    ranks(run, 2, build("qwen3_moe"))


@pytest.mark.parametrize("check", [columns.load, columns.export, columns.generate])
def test_loading_exporting_and_generating(check):
    with columns.reference_for(build("qwen3_moe")) as reference:
        assert columns.judge(reference, columns.Column(check, {"dp": 2, "ep": 2})) == ("right", "")


def test_ranks_generate_unequally_many_tokens(ranks):
    reference = build("qwen3_moe").eval()

    def run(world):
        model = sm.shard(copy.deepcopy(reference), {"ep": 2})
        options = {"do_sample": False, "max_new_tokens": 1 + 3 * world.rank, "eos_token_id": None}
        with torch.inference_mode():
            assert torch.equal(*(each.generate(models.tokens(world.rank), **options) for each in (model, reference)))

    ranks(run, 2)


def test_a_checkpoint_opens_on_other_meshes(ranks, tmp_path):
    reference = build("qwen3_moe")

    def run(world):
        states = []
        for index, mesh in enumerate([{"dp": 2, "ep": 2}, {"dp": 2, "tp": 2}, {"ep": 4}]):
            model = sm.shard(copy.deepcopy(reference), mesh)
            optimizer = torch.optim.AdamW(model.parameters())
            if index:
                sm.load(tmp_path / str(index - 1), model, optimizer)
            else:
                loss_of(model, world.rank, 0).backward()
                optimizer.step()
            sm.save(tmp_path / str(index), model, optimizer)
            states.append([(whole(p.detach()), whole(optimizer.state[p]["exp_avg"])) for p in model.parameters()])
        torch.testing.assert_close(states[1:], [states[0]] * 2, rtol=0, atol=0)

    ranks(run, 4)


def test_the_commands(ranks, tmp_path, capsys):
    (reference := build("qwen3_moe")).save_pretrained(tmp_path)
    flags = ["--model", str(tmp_path), "--ranks", "2", "--ep", "2"]
    assert main(["plan", *flags, "--tokens", "14", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)["plan"]

    def run(world):
        model = sm.shard(copy.deepcopy(reference), {"ep": 2})
        with sm.comm.record() as calls:
            model(models.tokens(world.rank), labels=models.tokens(0)).loss.backward()
        sent = sum(call.bytes // 2 for call in calls if call.name == "all_to_all")
        return sum(p.to_local().nbytes for p in model.parameters()), sent

    held, sent = ranks(run, 2)[0]
    assert (plan["weights"], plan["sent_tokens"]) == (held, pytest.approx(sent, rel=0.3))
    assert main(["check", *flags, "--backend", "simulated"]) == 0
    assert "'ep': 2" in capsys.readouterr().out


@pytest.mark.parametrize("transposed", [False, True])
def test_the_fast_grouped_product(monkeypatch, transposed):
    monkeypatch.setattr(grouped, "prefers_onednn", lambda: True)
    x, stack = torch.randn(150, 128, requires_grad=True), torch.randn(3, 128, 128, requires_grad=True)
    offsets, gradient = torch.tensor([147, 147, 150], dtype=torch.int32), torch.randn(150, 128)
    plain = F.grouped_mm(x, stack.mT if transposed else stack, offs=offsets)
    with grouped.fast_products(x.device):
        fast = F.grouped_mm(x, stack.mT if transposed else stack, offs=offsets)
    assert type(fast.grad_fn) is not type(plain.grad_fn)
    ours, theirs = ((y, *torch.autograd.grad(y, (x, stack), gradient)) for y in (fast, plain))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
