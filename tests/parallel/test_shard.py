"""One call for every mesh."""

import copy
import inspect
import threading
import types

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardmesh as sm
from shardmesh.parallel.planning import make_plan
from tests import models
from tests.fsdp.parity import assert_same, block, sgd, whole
from tests.parallel.support import MESHES, assert_gradients, backward_both, batch, build, pair, plain_loss, size_of

OTHER_MESHES = [
    {"replica": 2},
    {"dp": 2, "replica": 2},
    {"tp": 2, "replica": 2},
    {"a": 2, "b": 2},
    {"dp": 1},
    {"tp": 1},
]
on_every_mesh = pytest.mark.parametrize("shape", MESHES.values(), ids=MESHES)


@pytest.mark.parametrize("shape", [*MESHES.values(), *OTHER_MESHES], ids=str)
def test_a_script_changes_only_its_mesh(ranks, shape):
    def run(world):
        model, reference = pair(shape)
        mesh, optimizers = model.sharding_mesh, [sgd(each.parameters()) for each in (model, reference)]
        for step in range(2):
            steps = [2 * step, 2 * step + 1]
            losses = sm.accumulate(model, lambda at: plain_loss(model, mesh.data_rank, at) / 2, steps)
            for index in range(mesh.data_size):
                expected = sm.accumulate(reference, lambda at, i=index: plain_loss(reference, i, at) / 2, steps)
                if index == mesh.data_rank:
                    torch.testing.assert_close(losses, expected)
            for parameter in reference.parameters():
                parameter.grad /= mesh.data_size
            for each, optimizer in zip((model, reference), optimizers):
                nn.utils.clip_grad_norm_(each.parameters(), 0.05)
                optimizer.step()
            assert_same(model, reference)
            model.zero_grad()
            reference.zero_grad()
        coords = dict(zip(mesh.names, mesh.coords))
        for name, parameter in model.named_parameters():
            local = parameter.to_local() if isinstance(parameter, sm.DTensor) else parameter
            assert local.shape == model.sharding_plan.stored_shape(name, coords)
        return mesh.data_rank, mesh.data_size

    found = ranks(run, size_of(shape))
    count = size_of(shape) // shape.get("tp", 1)
    assert sorted(found) == sorted([(index, count) for index in range(count)] * shape.get("tp", 1))


@on_every_mesh
def test_unshard_gives_back_an_ordinary_model(ranks, shape):
    def run(world):
        model, reference = pair(shape)
        backward_both(model, reference)
        twin = copy.deepcopy(model)
        assert sm.unshard(model) is model
        assert all(type(p) is nn.Parameter and type(p.grad) is torch.Tensor for p in model.parameters())
        assert [set(vars(each)) for each in model.modules()] == [set(vars(each)) for each in reference.modules()]
        assert_same(model, reference)
        reference.zero_grad()
        twin.zero_grad()
        backward_both(twin, reference, 1)
        assert_gradients(twin, reference)
        model.zero_grad()
        reference.zero_grad()
        backward_both(sm.shard(model, shape), reference, 2)
        assert_gradients(model, reference)

    ranks(run, size_of(shape))


@on_every_mesh
def test_a_config_applies_on_every_mesh(ranks, shape):
    def run(world):
        config, calls = sm.FSDPConfig(compute_dtype=torch.bfloat16, activation_checkpointing=True), []
        model, reference = pair(shape, config=config, dtype=torch.float32)
        model[0][1].register_forward_hook(lambda *_: calls.append(1))
        output = model(batch(0).float())
        output.float().sum().backward()
        assert output.dtype is torch.bfloat16 and len(calls) == 2
        assert all(p.dtype is p.grad.dtype is torch.float32 for p in model.parameters())
        torch.testing.assert_close(output, reference.bfloat16()(batch(0).bfloat16()), atol=0.05, rtol=0.05)

    ranks(run, size_of(shape))


def test_the_model_is_itself(ranks, model_folder, tmp_path):
    def run(world):
        plain = transformers.LlamaForCausalLM.from_pretrained(model_folder)
        model = sm.from_pretrained(transformers.AutoModelForCausalLM, model_folder, {"dp": 2, "tp": 2})
        assert type(model) is type(plain) and inspect.signature(model.forward) == inspect.signature(plain.forward)
        assert [(n, p.shape) for n, p in model.named_parameters()] == [
            (n, p.shape) for n, p in plain.named_parameters()
        ]
        ids, count = models.tokens(model.sharding_mesh.data_rank), 2 + model.sharding_mesh.data_rank
        assert torch.equal(model.generate(ids, max_new_tokens=count), plain.generate(ids, max_new_tokens=count))
        model.save_pretrained(tmp_path / "saved")
        assert_same(model, transformers.LlamaForCausalLM.from_pretrained(tmp_path / "saved"))

    ranks(run, 4)


def test_the_plan_needs_no_ranks():
    with torch.device("meta"):
        plan = make_plan(build(), {"replica": 2, "dp": 2, "tp": 2})
    entry = plan["0.2.weight"]
    assert entry.stored == {"tp": sm.Shard(1), "replica": sm.Replicate(), "dp": sm.Shard(0)}
    assert (entry.computed, entry.gradient_axes, entry.divisor) == ({"tp": sm.Shard(1)}, ("replica", "dp"), 4)
    assert plan.stored_shape("0.2.weight", {"dp": 1, "tp": 1}) == (2, 3)
    assert "tp: dim 1, dp: dim 0" in str(plan) and "sum over replica × dp, / 4" in str(plan)


def test_refusals_leave_the_model_as_it_was(ranks):
    def run(world):
        model = build()
        for mesh, options, message in [
            ({"dp": 2}, {"tp_plan": {"0.0": "colwise"}}, 'no axis "tp"'),
            ({"tp": 2}, {"config": sm.FSDPConfig(units="nothing")}, "matches nothing"),
            ({"dp": 3}, {}, "3 places"),
        ]:
            with pytest.raises(ValueError, match=message):
                sm.shard(model, mesh, **options)
        with pytest.raises(TypeError, match="FSDPConfig"):
            sm.shard(model, None, {"offload": True})
        with pytest.raises(sm.RankMismatchError, match="different models"):
            sm.shard(block(5, 7 + world.rank), {"tp": 2})
        assert all(type(p) is nn.Parameter for p in model.parameters())
        with pytest.raises(ValueError, match="sharded already"):
            sm.shard(sm.shard(model))

    ranks(run, 2)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@pytest.mark.parametrize("backend", ["simulated", "gloo"])
def test_a_checkpoint_inside_a_block(ranks, backend):
    def run(world):
        model, reference = pair({"dp": 2, "tp": 2}, lambda: nn.Sequential(*[Checkpointed(*block()) for _ in range(2)]))
        backward_both(model, reference)
        assert_gradients(model, reference)

    ranks(run, 4, backend=backend)


def test_a_part_of_a_sharded_model_cannot_be_unsharded_alone(ranks):
    def run(world):
        with pytest.raises(ValueError, match="part of another model"):
            sm.unshard(sm.shard(build())[0])

    ranks(run, 2)


def test_converting_the_wrapper_keeps_it(ranks):
    def run(world):
        model = sm.FSDP(build())
        assert model.to("cpu") is model.float() is model.cpu() is model

    ranks(run, 2)


def wrap_in_ddp(world):
    torch.distributed.init_process_group("shardmesh", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(RuntimeError, match=r"DistributedDataParallel.*sm\.trainer"):
            nn.parallel.DistributedDataParallel(sm.shard(build()))
    finally:
        torch.distributed.destroy_process_group()


def test_wrapping_in_ddp_names_the_cause(ranks):
    ranks(wrap_in_ddp, 2, backend="shm")


@pytest.mark.parametrize("call", [lambda model, x: model(x), lambda model, x: model[0](x)], ids=["model", "part"])
def test_four_threads_run_inference_at_once(ranks, call):
    def run(world):
        model, reference = pair({"dp": 2})
        errors = []

        @torch.no_grad()
        def infer(index):
            for step in range(60):
                try:
                    torch.testing.assert_close(call(model, batch(index, step)), call(reference, batch(index, step)))
                except Exception as error:
                    errors.append(error)

        threads = [threading.Thread(target=infer, args=(index,)) for index in range(4)]
        for method in (threading.Thread.start, threading.Thread.join):
            list(map(method, threads))
        assert errors == []

    ranks(run, 2, backend="shm")


class Helped(nn.Sequential):
    def forward(self, x):
        found = []
        helper = threading.Thread(target=lambda: found.append(self[0](x)))
        helper.start()
        helper.join()
        return self[1](found[0])


def test_a_forward_may_run_a_part_on_another_thread(ranks):
    def run(world):
        model, reference = pair({"dp": 2}, lambda: Helped(block(), block()))
        backward_both(model, reference)
        assert_gradients(model, reference)

    ranks(run, 2, backend="shm")


def test_a_forward_that_a_kernel_library_removed_is_put_back(ranks):
    def run(world):
        model, reference = pair({"tp": 2})
        del model[0][2].forward
        model[2][2].forward = types.MethodType(nn.Linear.forward, model[2][2])
        seen = []
        for layer in (model[0][2], model[2][2]):
            layer.register_forward_hook(lambda _, __, y: seen.append(type(y)))
        backward_both(model, reference)
        assert_gradients(model, reference)
        assert seen == [torch.Tensor] * 2

    ranks(run, 2)


class Rotating(nn.Linear):
    def forward(self, x, angles, losses):
        y = super().forward(x) * angles.cos().to(x.dtype)
        losses[len(losses)] = y.float().square().mean()
        return y


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Rotating(5, 5) for _ in range(3))

    def forward(self, x, losses):
        angles = torch.arange(5.0) * 321.7
        for each in self.blocks:
            x = each(x, angles, losses)
        return x


@pytest.mark.parametrize("recompute", [False, True])
def test_only_what_comes_from_outside_is_cast_and_shared_containers_stay_shared(ranks, recompute):
    def run(world):
        config = sm.FSDPConfig(compute_dtype=torch.bfloat16, activation_checkpointing=recompute)
        model, reference = pair({"dp": 2}, Rotary, config, torch.float32)
        given = torch.ones(())
        ours, theirs = {0: given}, {0: given}
        output = model(batch(0).float(), ours)
        assert torch.equal(output, reference.bfloat16()(batch(0).bfloat16(), theirs))
        for losses in (ours, theirs):
            sum(losses.values()).backward()
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        assert ours[0] is given
        assert torch.equal(whole(model.blocks[0].weight.grad), reference.blocks[0].weight.grad.float())

    ranks(run, 2)


def test_quantised_weights_start_from_the_first_ranks(ranks):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    def quantised(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(block(16, 32), nn.LayerNorm(16), nn.Linear(16, 16))
        quantize_(model, Int8WeightOnlyConfig(), lambda module, name: name == "2")
        return model

    x = torch.randn(3, 16)
    expected = quantised(0)(x)
    ranks(lambda world: torch.testing.assert_close(sm.parallelize(quantised(world.rank), world)(x), expected), 2)
