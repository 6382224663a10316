"""What else people do with a quantised model, and what is refused."""

import copy
import weakref

import bitsandbytes as bnb
import peft
import pytest
import torch
import transformers
from torch import nn
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, Int8WeightOnlyConfig, quantize_

import shardmesh as sm
from shardmesh.quantised.four_bit import FourBit
from tests import models
from tests.quantised.support import MESHES, add_lora, assert_all_close, load_plain, load_sharded, size_of, train


@pytest.mark.parametrize("mesh", ["dp", "tp"])
def test_dora_and_preparation_for_kbit_training(ranks, folders, mesh):
    def prepare(model):
        return add_lora(peft.prepare_model_for_kbit_training(model), use_dora=True)

    mesh = MESHES[mesh]
    expected = train(prepare(load_plain(folders["even"], "nf4")), batches=mesh.get("dp", 1))
    assert_all_close(ranks(lambda _: train(load_sharded(folders["even"], mesh, "nf4", prepare=prepare)), 2), expected)


@pytest.mark.parametrize("name", ["nf4-double", "torchao", "llm-int8"])
def test_lora_that_is_added_after_sharding(ranks, folders, name):
    def run(world):
        return train(add_lora(load_sharded(folders["even"], MESHES["tp"], name, prepare=None)))

    assert_all_close(ranks(run, 2), train(add_lora(load_plain(folders["even"], name))))


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_processes_with_recomputation(ranks, folders, backend):
    folder, config = folders["even"], sm.FSDPConfig(activation_checkpointing=True, bucket_mb=0)
    results = ranks(lambda _: train(load_sharded(folder, MESHES["dp"], "nf4-double", config)), 2, backend=backend)
    assert_all_close(results, train(add_lora(load_plain(folder, "nf4-double")), batches=2))


def test_mixed_precision_leaves_the_scales_alone(ranks, folders):
    def run(world):
        config = sm.FSDPConfig(compute_dtype=torch.bfloat16)
        return load_sharded(folders["even"], MESHES["dp"], "nf4", config, None)(models.tokens(0)).logits.detach()

    reference = load_plain(folders["even"], "nf4")
    for parameter in reference.parameters():
        parameter.data = parameter.data.bfloat16() if parameter.is_floating_point() else parameter.data
    assert_all_close(ranks(run, 2), reference(models.tokens(0)).logits, rtol=0, atol=0)


def test_int8_inputs_are_quantised_as_in_one_process(ranks, folders):
    def run(world):
        model = load_sharded(folders["even"], MESHES["tp"], "llm-int8", prepare=None).eval()
        return model(models.tokens(0)).logits.detach().full_tensor()

    assert_all_close(ranks(run, 2), load_plain(folders["even"], "llm-int8").eval()(models.tokens(0)).logits)


def test_a_copy_generates(ranks, folders):
    def generate(model):
        return model.generate(models.tokens(0), max_new_tokens=3, do_sample=False)

    results = ranks(lambda _: generate(copy.deepcopy(load_sharded(folders["even"], MESHES["dp-tp"], "nf4"))), 4)
    assert_all_close(results, generate(add_lora(load_plain(folders["even"], "nf4"))))


class ReadsWeights(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down = nn.Linear(6, 10), nn.Linear(10, 6)
        quantize_(self, Int8WeightOnlyConfig(set_inductor_config=False))

    def forward(self, x):
        return nn.functional.linear(self.up(x).to(self.down.weight.dtype), self.down.weight, self.down.bias)


@pytest.mark.parametrize("mesh", MESHES.values(), ids=MESHES)
def test_a_weight_can_be_read_and_not_written(ranks, mesh):
    def run(world):
        model = ReadsWeights()
        before = model.up.weight
        sm.shard(model, mesh)
        assert any(p is before for p in model.parameters())
        for write in (model.up.weight.data.zero_, lambda: nn.init.normal_(model.up.weight)):
            with pytest.raises(RuntimeError, match="cannot be changed"):
                write()
        model.up.weight.requires_grad_(False).requires_grad = False
        result = model(x).detach()
        assert sm.unshard(model).up.weight is before
        return result

    x = torch.randn(3, 6)
    assert_all_close(ranks(run, size_of(mesh)), ReadsWeights()(x))


def test_parallelize_and_fsdp_as_single_steps(ranks):
    def run(world):
        mesh, model = sm.DeviceMesh(MESHES["dp-tp"]), ReadsWeights()
        with sm.FSDP(sm.parallelize(model, mesh["tp"]), mesh=mesh["dp"]) as wrapper:
            assert model.up.weight_int8_codes.mesh.size == 4
            result = wrapper(x).detach()
        with sm.FSDP(other := ReadsWeights()):
            assert isinstance(other.up.weight_int8_codes, sm.DTensor)
        return [result, other(x).detach(), sm.unshard(model)(x).detach()]

    x = torch.randn(3, 6)
    assert_all_close(ranks(run, 4), [ReadsWeights()(x)] * 3)


@pytest.mark.parametrize("inputs", [3, 64, 192])
def test_layers_of_which_some_ranks_hold_nothing(ranks, inputs):
    def run(world=None):
        torch.manual_seed(0)
        model = nn.Sequential(bnb.nn.LinearNF4(inputs, 2), nn.Tanh(), bnb.nn.LinearNF4(2, 64)).to("cpu")
        if world:
            sm.shard(model, {"tp": 3}, tp_plan={"0": "colwise", "2": "rowwise"})
        x = torch.linspace(-1, 1, 4 * inputs).view(4, inputs).requires_grad_()
        (y := model(x)).square().sum().backward()
        return y.detach(), x.grad

    assert_all_close(ranks(run, 3), run())


def test_one_weight_is_whole_at_a_time(ranks, folders, monkeypatch):
    wholes, own = [], FourBit.quantise

    def quantise(format, weight):
        assert not any(whole() is not None for whole in wholes)
        parts = own(format, weight)
        wholes.extend(map(weakref.ref, (weight, *parts.values())))
        return parts

    monkeypatch.setattr(FourBit, "quantise", quantise)
    ranks(lambda _: load_sharded(folders["even"], {"dp": 1}, "nf4") and None, 1)
    assert len(wholes) == 7 * 3


def test_what_cannot_be_sharded_is_refused(ranks, folders):
    def run(world):
        with pytest.raises(ValueError, match="has not been quantised yet"):
            sm.shard(nn.Sequential(bnb.nn.Linear4bit(64, 64)))
        settings = transformers.TorchAoConfig(Int8DynamicActivationInt8WeightConfig())
        with pytest.raises(ValueError, match="Int8DynamicActivationInt8WeightConfig cannot be sharded"):
            load_sharded(folders["even"], MESHES["dp"], quantization_config=settings)
        model = ReadsWeights()
        with pytest.raises(ValueError, match="matches no module"):
            sm.shard(model, {"tp": 2}, tp_plan={"nothing": "colwise"})
        assert type(model.up.weight).__name__ == "Int8Tensor"

    ranks(run, 2)


@pytest.mark.cuda
@pytest.mark.parametrize("offload", [False, True])
def test_on_gpus(gpus, folders, offload):
    folder = folders["even"]

    def run(world):
        model = load_sharded(folder, MESHES["dp-tp"], "torchao", sm.FSDPConfig(device="cuda", offload=offload))
        return train(model, device="cuda")

    assert_all_close(gpus(run, 4), train(add_lora(load_plain(folder, "torchao")), batches=2))
