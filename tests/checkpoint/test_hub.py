"""`from_pretrained` and `export`, against transformers' and PEFT's own loading and saving."""

import copy
import json
import os

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import shardmesh as sm
from shardmesh.checkpoint import tensorfile
from shardmesh.cli import main
from shardmesh.comm import RankLocal
from tests import models
from tests.checkpoint.common import assert_equal, gathered, net, shard, snapshot, whole

BOTH = {"dp": 2, "tp": 2}


def mixtral():
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 12,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=61, num_local_experts=11, **sizes))


def neox():
    sizes = {"hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(vocab_size=61, **sizes))


def tied_llama():
    return models.llama(tie_word_embeddings=True)


def t5():
    sizes = {"d_model": 8, "d_ff": 12, "d_kv": 4, "num_layers": 1, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=61, **sizes))


def written(folder):
    return {key: x for file in sorted(folder.glob("*.safetensors")) for key, x in load_file(file).items()}


def everything(model):
    return gathered({**dict(model.named_buffers()), **model.state_dict()})


def logits(model):
    return whole(model(models.tokens(0)).logits).detach()


@pytest.mark.parametrize("build", [tied_llama, models.gpt2, mixtral, neox])
def test_a_split_model_loads_and_exports_as_transformers_would(ranks, tmp_path, build):
    def run(world):
        model = sm.from_pretrained(AutoModelForCausalLM, tmp_path / "hub", sm.DeviceMesh(BOTH))
        assert not model.training and model.generation_config.max_new_tokens == 9
        assert len(list(model.parameters())) == len(list(reference.parameters()))
        assert_equal(everything(model), everything(reference))
        torch.testing.assert_close(logits(model), logits(reference))
        sm.export(tmp_path / "out", model, max_shard_size=5000)
        sm.save(tmp_path / "checkpoint", model)

    reference = build().eval()
    reference.generation_config.max_new_tokens = 9
    reference.save_pretrained(tmp_path / "hub", max_shard_size=4000)
    ranks(run, 4)
    assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "command")]) == 0
    assert (tmp_path / "out" / "model.safetensors.index.json").exists()
    for folder in (tmp_path / "out", tmp_path / "command"):
        assert_equal(written(folder), written(tmp_path / "hub"))
        assert_equal(everything(AutoModelForCausalLM.from_pretrained(folder)), everything(reference))
        for name in ("config.json", "generation_config.json"):
            assert json.loads((folder / name).read_text()) == json.loads((tmp_path / "hub" / name).read_text())


@pytest.mark.parametrize(
    "build, stored, asked",
    [
        (tied_llama, torch.bfloat16, None),
        (tied_llama, torch.bfloat16, torch.float32),
        (mixtral, torch.float32, "bfloat16"),
        (t5, torch.float32, torch.float16),  # which keeps some layers in float32
    ],
)
def test_dtypes_are_those_of_transformers(ranks, tmp_path, build, stored, asked):
    model = build().to(stored)
    model.save_pretrained(tmp_path)
    expected = everything(type(model).from_pretrained(tmp_path, dtype=asked))
    loaded = ranks(lambda world: everything(sm.from_pretrained(type(model), tmp_path, dtype=asked)), 3)
    assert_equal(loaded, [expected] * 3)


def add_lora(model, **options):
    torch.manual_seed(0)
    options = {
        "r": 2,
        "target_modules": ["q_proj", "o_proj"],
        "init_lora_weights": False,
        "task_type": "CAUSAL_LM",
    } | options
    return peft.get_peft_model(model, peft.LoraConfig(**options))


@pytest.mark.parametrize("build, prepare", [(tied_llama, add_lora), (mixtral, None)])
def test_each_rank_reads_only_its_part(ranks, tmp_path, monkeypatch, build, prepare):
    def counting(self, path, offset, out):
        count.set(count.get() + len(out) * (offset > 8))
        read(self, path, offset, out)

    def run(world):
        model = sm.from_pretrained(AutoModelForCausalLM, tmp_path, dtype=torch.float64, prepare=prepare)
        return count.get(), sum(p.to_local().numel() for name, p in model.named_parameters() if "lora" not in name)

    build().save_pretrained(tmp_path)
    count, read = RankLocal(int), tensorfile.Files.read
    monkeypatch.setattr(tensorfile.Files, "read", counting)
    for nbytes, elements in ranks(run, 3):
        assert nbytes == 4 * elements


def resized(model):
    torch.manual_seed(0)
    model.resize_token_embeddings(70)
    model.model.norm.weight.data.mul_(3)


@pytest.mark.parametrize(
    "prepare",
    [
        resized,
        lambda model: add_lora(model, use_dora=True, modules_to_save=["norm"]),
        lambda model: add_lora(model, init_lora_weights="pissa"),
        lambda model: add_lora(model).merge_and_unload().bfloat16(),
    ],
    ids=["resized", "dora", "pissa", "merged"],
)
def test_prepare_may_read_and_change_weights(ranks, tmp_path, prepare):
    reference = tied_llama()
    reference.save_pretrained(tmp_path)
    expected = everything(prepare(reference) or reference)
    loaded = ranks(lambda world: everything(sm.from_pretrained(AutoModelForCausalLM, tmp_path, prepare=prepare)), 2)
    assert_equal(loaded, [expected] * 2)


def test_a_new_head_is_initialised_alike_on_all_ranks(ranks, tmp_path):
    def run(world):
        torch.manual_seed(world.rank)
        return everything(sm.from_pretrained(cls, tmp_path, sm.DeviceMesh(BOTH), num_labels=3))

    cls = transformers.AutoModelForSequenceClassification
    tied_llama().save_pretrained(tmp_path)
    torch.manual_seed(0)
    assert_equal(ranks(run, 4), [everything(cls.from_pretrained(tmp_path, num_labels=3))] * 4)


def test_old_files_with_no_prefix_or_with_both_tied_names(tmp_path):
    reference = models.gpt2()
    reference.config.save_pretrained(tmp_path)
    torch.save(reference.state_dict(), tmp_path / "pytorch_model.bin")
    for _ in range(2):
        model = sm.from_pretrained(AutoModelForCausalLM, tmp_path)
        assert type(model) is type(reference) and model.lm_head.weight is model.transformer.wte.weight
        assert all(type(p) is torch.nn.Parameter and p.requires_grad for p in model.parameters())
        assert_equal(everything(model), everything(reference))
        save_file(reference.transformer.state_dict(), tmp_path / "model.safetensors")


def test_loading_errors_reach_every_rank(ranks, tmp_path):
    def run(world):
        with pytest.raises(OSError, match="no file named"):
            sm.from_pretrained(AutoModelForCausalLM, tmp_path / ("empty" if world.rank else "whole"))
        with pytest.raises(sm.CheckpointError, match=r"model\.safetensors is damaged"):
            sm.from_pretrained(AutoModelForCausalLM, tmp_path / "cut")
        with pytest.raises(ValueError, match="device_map"):
            sm.from_pretrained(AutoModelForCausalLM, tmp_path / "whole", device_map="auto")
        with pytest.raises(ValueError, match='no axis "tp"'):
            sm.from_pretrained(AutoModelForCausalLM, tmp_path / "whole", {"dp": 2}, tp_plan={"lm_head": "colwise"})

    model = tied_llama()
    model.config.save_pretrained(tmp_path / "empty")
    for name in ("whole", "cut"):
        model.save_pretrained(tmp_path / name)
    os.truncate(tmp_path / "cut" / "model.safetensors", 9000)
    ranks(run, 2)


def test_an_adapter_only_export_opens_in_peft(ranks, tmp_path):
    def prepare(model):
        model = add_lora(model, modules_to_save=["lm_head"])
        model.add_adapter("second", peft.LoraConfig(r=3, target_modules=["up_proj"]))
        return model

    def run(world):
        model = sm.from_pretrained(AutoModelForCausalLM, tmp_path / "hub", sm.DeviceMesh(BOTH), prepare=prepare)
        model(models.tokens(world.rank // 2)).logits.sin().mean().backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
        sm.export(tmp_path / "out", model)
        sm.save(tmp_path / "checkpoint", model)
        return logits(model.eval())

    models.llama().save_pretrained(tmp_path / "hub")
    expected = ranks(run, 4)[0]
    prepare(AutoModelForCausalLM.from_pretrained(tmp_path / "hub")).save_pretrained(tmp_path / "peft")
    assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "command")]) == 0
    for folder in (tmp_path / "out", tmp_path / "command"):
        for part in ("", "second"):
            assert written(folder / part).keys() == written(tmp_path / "peft" / part).keys()
            assert peft.PeftConfig.from_pretrained(folder / part) == peft.PeftConfig.from_pretrained(
                tmp_path / "peft" / part
            )
        torch.testing.assert_close(logits(peft.AutoPeftModelForCausalLM.from_pretrained(folder)), expected)
    loaded = ranks(lambda world: logits(sm.from_pretrained(AutoModelForCausalLM, tmp_path / "out")), 2)
    torch.testing.assert_close(loaded[0], expected)


@pytest.mark.parametrize(
    "config",
    [
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, prefix_projection=True),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.LoraConfig(r=2, use_dora=True, init_lora_weights="pissa"),
    ],
    ids=["prefix", "prompt", "dora"],
)
def test_other_adapters_export_as_peft_saves_them(ranks, tmp_path, config):
    def run(world):
        model = shard(copy.deepcopy(reference))
        sm.export(tmp_path / "out", model)
        sm.save(tmp_path / "checkpoint", model)

    reference = peft.get_peft_model(models.llama(), config)
    reference.save_pretrained(tmp_path / "peft")
    ranks(run, 2)
    assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "command")]) == 0
    assert_equal([written(tmp_path / "out"), written(tmp_path / "command")], [written(tmp_path / "peft")] * 2)


def test_an_adapter_name_cannot_lead_out_of_the_folder(tmp_path):
    model = add_lora(models.llama())
    model.add_adapter("team/second", model.peft_config["default"])
    sm.export(tmp_path / "out", model)
    assert (tmp_path / "out/team/second/adapter_model.safetensors").exists()
    model.add_adapter(str(tmp_path / "outside"), model.peft_config["default"])
    with pytest.raises(sm.CheckpointError, match="leads out of the folder"):
        sm.export(tmp_path / "out", model)
    assert os.listdir(tmp_path) == ["out"]


def test_the_command_imports_nothing_that_a_checkpoint_names_and_survives_a_bad_config(tmp_path, caplog):
    model = add_lora(models.llama())
    vars(model.peft_config["default"]).update(megatron_config={"a": 1}, megatron_core="no_such_module")
    sm.save(tmp_path / "checkpoint", model)
    assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "out")]) == 0
    assert (tmp_path / "out/adapter_model.safetensors").exists()
    model = models.llama()
    model.config.hidden_act = "of a later release"
    sm.save(tmp_path / "checkpoint", model)
    assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "whole")]) == 0
    assert_equal(load_file(tmp_path / "whole/model.safetensors"), gathered(model.state_dict()))
    assert "Cannot rebuild" in caplog.text


def test_any_other_model_exports_its_state_dict(ranks, tmp_path, capsys):
    def run(world):
        model = shard(net(), BOTH)
        sm.export(tmp_path / "out", model)
        sm.save(tmp_path / "checkpoint", model)

    ranks(run, 4)
    assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "command")]) == 0
    for folder in (tmp_path / "out", tmp_path / "command"):
        assert os.listdir(folder) == ["model.safetensors"]
        assert_equal(written(folder), snapshot(net())["model"])
    assert main(["export", str(tmp_path / "out"), str(tmp_path / "none")]) == 1
    assert "no checkpoint" in capsys.readouterr().err


def test_exporting_again_replaces_the_weights_or_leaves_them_whole(ranks, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    def failing(world):
        with pytest.raises(sm.CheckpointError, match="No space left"):
            sm.export(tmp_path, shard(copy.deepcopy(other)))

    (tmp_path / "tokenizer.json").write_text("mine")
    for size in (10**9, 20_000, 10_000, 10**9):
        model, other = tied_llama(), tied_llama()
        sm.export(tmp_path, model, max_shard_size=size)
        assert_equal(everything(AutoModelForCausalLM.from_pretrained(tmp_path)), everything(model))
    monkeypatch.setattr(tensorfile.Writer, "append", full)
    ranks(failing, 2)
    assert sorted(os.listdir(tmp_path)) == [
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "tokenizer.json",
    ]
    assert_equal(everything(AutoModelForCausalLM.from_pretrained(tmp_path)), everything(model))
