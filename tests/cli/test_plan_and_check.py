import json
from functools import partial

import pytest
import torch
import transformers
from torch.multiprocessing.reductions import StorageWeakRef

import shardmesh as sm
from shardmesh.cli import check, estimate, main
from tests import models

SIZES = {"hidden_size": 48, "intermediate_size": 280, "num_hidden_layers": 4, "vocab_size": 160}
BUCKET_MB = 0.25  # small enough to divide that model


def planned(capsys, *arguments):
    assert main(["plan", "--json", *map(str, arguments)]) == 0
    return json.loads(capsys.readouterr().out)


def held(tensors):
    return sum((x.to_local() if isinstance(x, sm.DTensor) else x).nbytes for x in tensors if x.ndim)


def measure(world, tp, tied):
    mesh = sm.DeviceMesh({"dp": -1, "tp": tp})
    model = models.llama(**SIZES, tie_word_embeddings=tied)
    model = sm.parallelize(model, mesh["tp"]) if tp > 1 else model
    model = sm.FSDP(model, sm.FSDPConfig(bucket_mb=BUCKET_MB), mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    gathered, peaks, original = [], [0], sm.Group.all_gather

    def all_gather(group, x, *args, **kwargs):
        result = original(group, x, *args, **kwargs)
        if isinstance(result, list):
            gathered.extend((StorageWeakRef(each.untyped_storage()), each.nbytes) for each in result)
            peaks.append(sum(size for reference, size in gathered if not reference.expired()))
        return result

    for layer in model.model.layers:  # lets the prefetch land while the layer still holds its own weights
        layer.mlp.register_forward_hook(lambda *_: model._sharding._groups.everyone.submit(lambda: None).wait())
    batch = models.tokens(mesh.coords[0], 1, 32)
    model(batch, labels=batch).loss.backward()  # only the first step checks that the ranks have the same model
    optimizer.step()
    optimizer.zero_grad()
    with pytest.MonkeyPatch.context() as patch, sm.comm.record() as calls:
        patch.setattr(sm.Group, "all_gather", all_gather)
        model(batch, labels=batch).loss.backward()
    optimizer.step()

    def sent(chosen):
        shares = [call.bytes * (1 - 1 / len(call.ranks)) * (1 + (call.name == "all_reduce")) for call in chosen]
        return sum(shares)

    return {
        "weights": held(model.parameters()),
        "gradients": held(p.grad for p in model.parameters()),
        "optimizer": held(value for state in optimizer.state.values() for value in state.values()),
        "gathered": max(peaks),
        "sent_activations": sent(call for call in calls if not call.label.startswith("FSDP")),
        "sent": sent(calls),
    }


@pytest.mark.parametrize(("size", "tp", "tied"), [(2, 1, True), (2, 2, False), (4, 1, False), (4, 2, True)])
def test_the_plan_is_within_five_percent_of_a_real_run(ranks, tmp_path, size, tp, tied, monkeypatch, capsys):
    monkeypatch.setattr(estimate, "FSDPConfig", partial(sm.FSDPConfig, bucket_mb=BUCKET_MB))
    with torch.device("meta"):
        models.llama(**SIZES, tie_word_embeddings=tied).config.save_pretrained(tmp_path)
    plan = planned(capsys, "--model", tmp_path, "--ranks", size, "--tp", tp, "--tokens", 32)["plan"]
    real = max(ranks(measure, size, tp, tied, backend="gloo"), key=lambda rank: rank["weights"])
    assert {name: plan[name] for name in real} == pytest.approx(real, rel=0.05)


def test_which_meshes_fit_a_70b_model_on_1024_ranks(tmp_path, capsys):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    transformers.LlamaConfig(num_attention_heads=64, num_key_value_heads=8, **sizes).save_pretrained(tmp_path)
    facts = planned(capsys, "--model", tmp_path, "--ranks", 1024, "--dtype", "bfloat16", "--memory", "4GB")
    assert (facts["parameters"], facts["memory_limit"]) == (70_553_706_496, 4 * 10**9)
    assert facts["plan"]["weights"] == pytest.approx(2 * facts["parameters"] / 1024, rel=0.01)
    assert {mesh["tp"]: mesh["fits"] for mesh in facts["meshes"]} == {1: False, 2: False, 4: True, 8: True, 16: True}


def test_the_table_says_what_it_leaves_out(tmp_path, capsys):
    models.gpt2().config.save_pretrained(tmp_path / "[b]")
    assert main(["plan", "--model", str(tmp_path / "[b]"), "--ranks", "6", "--memory", "1k"]) == 0
    output = capsys.readouterr().out
    assert "[b]: " in output and "No mesh fits" in output and "Left out: activations" in output


@pytest.mark.parametrize("command", ["plan", "check"])
@pytest.mark.parametrize(("flags", "message"), [("--ranks 3 --tp 2", "do not divide"), ("", "cannot open the model")])
def test_bad_input_gets_one_message(command, flags, message, tmp_path, capsys):
    assert main([command, "--model", str(tmp_path), *flags.split()]) == 1
    error = capsys.readouterr().err
    assert message in error and error.count("shardmesh:") == 1


def vit():
    sizes = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 3, "intermediate_size": 7}
    return transformers.ViTForImageClassification(transformers.ViTConfig(image_size=8, patch_size=4, **sizes))


def t5():
    config = transformers.T5Config(vocab_size=11, d_model=12, d_kv=4, d_ff=17, num_layers=1, num_heads=3)
    return transformers.T5ForConditionalGeneration(config)


def mixtral():
    sizes = {"hidden_size": 12, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=11, num_hidden_layers=1, output_router_logits=True, **sizes)
    return transformers.MixtralForCausalLM(config)


@pytest.mark.parametrize("build", [models.llama, vit, t5, mixtral])
def test_check_passes(build, tmp_path, capsys):
    build().save_pretrained(tmp_path)
    assert main(["check", "--model", str(tmp_path), "--ranks", "4", "--tp", "2", "--backend", "simulated"]) == 0
    assert "matches one process" in capsys.readouterr().out


def test_check_fails_and_names_the_parameter(tmp_path, monkeypatch, capsys):
    def faulty(model, mesh):
        model = sm.FSDP(model, mesh=mesh["dp"])
        model.lm_head.weight.register_hook(lambda gradient: 2 * gradient)

    models.llama().save_pretrained(tmp_path)
    monkeypatch.setattr(check, "_shard", faulty)
    assert main(["check", "--model", str(tmp_path), "--backend", "simulated"]) == 1
    assert "'lm_head.weight' on rank 0 is 2 times" in capsys.readouterr().err


@pytest.mark.parametrize("line", [["export", "run", ""], ["train", "--out", ""]], ids=" ".join)
def test_an_empty_path_is_not_the_present_folder(capsys, line):
    with pytest.raises(SystemExit, match="2"):
        main(line)
    assert "expected a path, but it is empty" in capsys.readouterr().err


def test_plan_and_check_with_a_shared_sequence(ranks, model_folder, capsys):
    flags = ["--model", str(model_folder), "--ranks", "2", "--cp", "2"]
    plan = planned(capsys, *flags, "--tokens", 32)["plan"]

    def run(world):
        model, ids = sm.shard(models.llama(), {"cp": 2}), models.tokens(0, 1, 32)
        with sm.comm.record() as calls:
            model(ids, labels=ids).loss.backward()
        return held(model.parameters()), sum(call.bytes // 2 for call in calls if call.name == "all_to_all")

    assert (plan["weights"], plan["sent_attention"]) == ranks(run, 2)[0]
    assert main(["check", *flags, "--backend", "simulated"]) == 0
    assert "'cp': 2" in capsys.readouterr().out
