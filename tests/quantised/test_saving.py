"""Checkpoints and exports of quantised models, which the libraries open as their own."""

import peft
import pytest
import torch

import shardmesh as sm
from shardmesh.integrations.exporting import export_checkpoint
from tests import models
from tests.quantised.support import (
    MESHES,
    add_lora,
    assert_all_close,
    assert_same_state,
    load_plain,
    load_sharded,
    sgd,
    train,
)

FORMATS = ["nf4-double", "torchao", "llm-int8"]


@pytest.mark.parametrize("name", FORMATS)
def test_resuming_on_another_mesh_and_exporting_the_adapter(ranks, folders, tmp_path, name):
    folder, saved = folders["even"], tmp_path / "saved"

    def begin(world):
        model = load_sharded(folder, MESHES["dp-tp"], name)
        train(model, range(1), optimizer := sgd(model))
        sm.save(saved, model, optimizer)
        sm.export(tmp_path / "adapter", model)

    def spoilt(model):
        for parameter in model.parameters():
            parameter.detach().zero_()
        return model

    def resume(world):
        model = spoilt(load_sharded(folder, MESHES["dp"], name))
        sm.load(saved, model, optimizer := sgd(model))
        return train(model, range(1, 2), optimizer)

    ranks(begin, 4)
    reference = add_lora(load_plain(folder, name))
    train(reference, range(1), optimizer := sgd(reference), batches=2)
    export_checkpoint(saved, tmp_path / "from checkpoint", 1e9)
    plain = add_lora(load_plain(folder, name))
    sm.load(saved, plain)
    exported = [
        peft.PeftModel.from_pretrained(load_plain(folder, name), tmp_path / path)
        for path in ("adapter", "from checkpoint")
    ]
    tokens = models.tokens(5)
    logits = [model.train()(tokens).logits for model in (plain, *exported)]
    assert_all_close(logits, reference(tokens).logits, rtol=1e-3, atol=1e-3)
    assert_all_close(ranks(resume, 2), train(reference, range(1, 2), optimizer, batches=2))


@pytest.mark.parametrize(
    ("name", "model"), [("nf4-double", "odd"), ("fp4-bf16", "even"), ("torchao", "odd"), ("llm-int8", "gpt2")]
)
def test_exporting_the_quantised_model(ranks, folders, tmp_path, name, model):
    def run(world):
        sm.export(tmp_path / "first", load_sharded(folders[model], MESHES["tp"], name, prepare=None))
        stored = load_sharded(tmp_path / "first", MESHES["dp"], prepare=None)
        stored.save_pretrained(tmp_path / "second")
        sm.save(tmp_path / "saved", stored)

    ranks(run, 2)
    export_checkpoint(tmp_path / "saved", tmp_path / "third", 1e9)
    expected = load_plain(folders[model], name)
    for path in ("first", "second", "third"):
        assert_same_state(load_plain(tmp_path / path), expected)


def test_a_checkpoint_of_another_format_is_refused(ranks, folders, tmp_path):
    def run(world):
        sm.save(tmp_path, load_sharded(folders["even"], MESHES["dp"], "nf4"))
        with pytest.raises(sm.CheckpointError, match="weight_fp4_codes"):
            sm.load(tmp_path, load_sharded(folders["even"], MESHES["dp"], "fp4"))

    ranks(run, 2)


@pytest.mark.parametrize("name", FORMATS)
def test_merging_needs_an_unsharded_model(ranks, folders, name):
    def run(world):
        model = load_sharded(folders["even"], MESHES["dp"], name)
        with pytest.raises((RuntimeError, AttributeError), match=r"call sm\.unshard"):
            model.merge_and_unload()
        return sm.unshard(model).merge_and_unload()(models.tokens(0)).logits.detach()

    expected = add_lora(load_plain(folders["even"], name)).merge_and_unload()(models.tokens(0)).logits
    assert_all_close(ranks(run, 2), expected)


def test_outside_a_job_the_model_is_the_librarys(folders):
    with torch.no_grad():
        assert_same_state(load_sharded(folders["odd"], None, "nf4", prepare=None), load_plain(folders["odd"], "nf4"))
