"""Programs that people write, in which a careless library would lose a file or give back other weights."""

import copy
import errno
import os
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import peft
import pytest
import schedulefree
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch import nn
from transformers import AutoModelForCausalLM

import shardmesh as sm
from shardmesh.checkpoint import tensorfile
from shardmesh.cli import main
from shardmesh.deferred import models as filling
from tests import models
from tests.checkpoint.common import adamw, assert_equal, gathered, net, shard, snapshot, train, whole
from tests.checkpoint.test_failures import raiser


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def opened(folder):
    return snapshot(AutoModelForCausalLM.from_pretrained(folder))


def with_adapter(base, name="default"):
    return peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM"), name)


# save_pretrained


def test_save_pretrained_on_every_rank_replaces_a_model_in_several_files(ranks, tmp_path):
    def run(world):
        model = shard(copy.deepcopy(new))
        model.save_pretrained(tmp_path, is_main_process=world.rank == 0, max_shard_size="30KB")

    models.llama().save_pretrained(tmp_path, max_shard_size=4000)
    new = models.llama()
    ranks(run, 2)
    assert_equal(opened(tmp_path), snapshot(new))


def test_save_pretrained_on_one_rank_needs_whole_tensors_and_else_changes_nothing(ranks, tmp_path):
    def run(world, gathering):
        model = sm.shard(copy.deepcopy(new))
        state = gathered(model.state_dict()) if gathering else model.state_dict()
        if world.rank == 0:
            model.save_pretrained(tmp_path, state_dict=state)

    models.llama().save_pretrained(tmp_path, max_shard_size=4000)
    before, new = files_in(tmp_path), models.llama(tie_word_embeddings=True)
    with pytest.raises(sm.CommunicationError, match="Every rank of a sharded model must call"):
        ranks(run, 2, False)
    assert files_in(tmp_path) == before
    ranks(run, 2, True)
    assert_equal(opened(tmp_path), snapshot(new))
    assert "lm_head.weight" not in load_file(tmp_path / "model.safetensors")


# Signals


@pytest.fixture
def handling():
    before = {}
    yield lambda number, handler: before.setdefault(number, signal.signal(number, handler))
    while before:
        signal.signal(*before.popitem())


def signalling(monkeypatch, owner, name, *numbers):
    """The next call of this function raises the signals first."""

    def call(*args):
        monkeypatch.undo()
        for number in numbers:
            signal.raise_signal(number)
        return getattr(owner, name)(*args)

    monkeypatch.setattr(owner, name, call)


def test_a_handler_that_saves_runs_after_the_save_that_it_interrupted(tmp_path, monkeypatch, handling):
    model = net()
    handling(signal.SIGTERM, lambda *_: sm.save(tmp_path, model, extra=["after", sm.load(tmp_path, model)]))
    signalling(monkeypatch, tensorfile.Writer, "append", signal.SIGTERM)
    sm.save(tmp_path, model, extra="first")
    assert sm.load(tmp_path, net()) == ["after", "first"]


def test_ctrl_c_lets_a_load_or_a_save_finish_and_a_second_one_abandons_it(tmp_path, monkeypatch, handling):
    handling(signal.SIGINT, signal.default_int_handler)
    for presses, extra in (1, "finished"), (2, "abandoned"):
        signalling(monkeypatch, tensorfile.Writer, "append", *[signal.SIGINT] * presses)
        with pytest.raises(KeyboardInterrupt):
            sm.save(tmp_path, net(presses), extra=extra)
    assert sm.load(tmp_path, net()) == "finished"
    model = net(5)
    signalling(monkeypatch, filling, "fill", signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        sm.load(tmp_path, model)
    assert_equal(snapshot(model), snapshot(net(1)))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_save_inside_a_save_is_refused(tmp_path, monkeypatch, handling):
    sm.save(tmp_path, net(), extra="last")
    handling(signal.SIGWINCH, lambda *_: sm.save(tmp_path, net(), extra="inner"))
    signalling(monkeypatch, tensorfile.Writer, "append", signal.SIGWINCH)
    with pytest.raises(sm.CheckpointError, match=r"in the middle of sm\.save"):
        sm.save(tmp_path, net(), extra="outer")
    assert sm.load(tmp_path, net()) == "last"


def test_a_save_inside_a_collective_is_refused(ranks, tmp_path):
    def run(world):
        def handler(*_):
            try:
                sm.save(tmp_path, model)
            except sm.CheckpointError as error:
                errors.append(str(error))
            (tmp_path / "handled").touch()

        model, errors, x = net(), [], torch.ones(2)
        for _ in range(3):  # A repeated call takes another path.
            world.all_reduce(x)
        if world.rank == 0:
            previous = signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, 0.2)
        while world.rank == 1 and not (tmp_path / "handled").exists():
            time.sleep(0.01)
        assert world.all_reduce(x).tolist() == [2, 2]
        if world.rank == 0:
            signal.signal(signal.SIGALRM, previous)
            assert "in the middle of a collective" in errors[0]

    ranks(run, 2, backend="shm")
    assert os.listdir(tmp_path) == ["handled"]


# The last asynchronous save


def test_shutdown_raises_the_failure_of_the_last_asynchronous_save(ranks, tmp_path):
    def run(world):
        sm.save(tmp_path / "file" / "below", shard(net()), async_op=True)
        with pytest.raises(sm.CheckpointError, match="last asynchronous save failed"):
            sm.shutdown()
        assert world.closed

    (tmp_path / "file").touch()
    ranks(run, 2)


PROGRAM = """
import atexit, multiprocessing, sys
atexit.register(print, "earlier handlers ran")
import torch, shardmesh as sm

def save():
    sm.save(sys.argv[1], torch.nn.Linear(2, 2), async_op=True)

child = multiprocessing.get_context("fork").Process(target=save)
child.start()
child.join()
print(child.exitcode)
save()
"""


def test_a_program_whose_last_asynchronous_save_failed_does_not_exit_with_zero(tmp_path):
    (tmp_path / "file").touch()
    done = subprocess.run([sys.executable, "-c", PROGRAM, tmp_path / "file" / "below"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "1\nearlier handlers ran\n")
    assert done.stderr.count("The last asynchronous save failed") == 2


# Folders that hold something already


def test_adapters_that_are_exported_in_turn_all_stay(tmp_path):
    base, logits = models.llama(), {}
    for name in ("french", "german"):
        model = with_adapter(copy.deepcopy(base), name)
        logits[name] = model(models.tokens(0)).logits
        sm.export(tmp_path, model)
    for name, expected in logits.items():
        model = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / name)
        torch.testing.assert_close(model(models.tokens(0)).logits, expected)


def test_an_export_that_a_loader_would_mix_with_the_folders_files_is_refused(tmp_path):
    models.llama().save_pretrained(tmp_path / "base")
    adapted = with_adapter(AutoModelForCausalLM.from_pretrained(tmp_path / "base"))
    merged = copy.deepcopy(adapted).merge_and_unload()
    sm.export(tmp_path / "adapter", adapted)
    sm.export(tmp_path / "merged", merged)
    before = files_in(tmp_path)
    for folder, model, held in (
        ("adapter", merged, "an adapter"),
        ("merged", adapted, "a model"),
        ("merged", net(), "a"),
    ):
        with pytest.raises(sm.CheckpointError, match=f"it holds {held}"):
            sm.export(tmp_path / folder, model)
    assert files_in(tmp_path) == before
    sm.export(tmp_path / "base", adapted)
    reopened = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    torch.testing.assert_close(reopened(models.tokens(0)).logits, adapted(models.tokens(0)).logits)


def test_a_new_model_takes_nothing_over_from_the_one_that_it_replaces(tmp_path):
    def tokenizer(**options):
        words = Tokenizer(WordLevel({"a": 0, "b": 1}, "a"))
        return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **options)

    sm.export(tmp_path / "used", models.llama(), tokenizer=tokenizer(chat_template={"default": "A", "tools": "T"}))
    model = models.llama().model
    for name in ("used", "fresh"):
        sm.export(tmp_path / name, model, tokenizer=tokenizer())
    assert files_in(tmp_path / "used") == files_in(tmp_path / "fresh")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "used").chat_template is None


def test_new_files_survive_a_failure_while_they_move_into_place(tmp_path, monkeypatch):
    def replace(path, target, plain=Path.replace):
        return raiser(OSError(errno.EIO, "I/O error"))() if path.name.startswith("model-00002") else plain(path, target)

    sm.export(tmp_path, net(0), max_shard_size=300)
    with monkeypatch.context() as patch, pytest.raises(sm.CheckpointError, match="not in place yet"):
        patch.setattr(Path, "replace", replace)
        sm.export(tmp_path, net(1), max_shard_size=300)
    assert not (tmp_path / "model.safetensors.index.json").exists()
    for path in tmp_path.glob(".shardmesh-export-*/*"):
        path.replace(tmp_path / path.name)
    found = {name: x for path in tmp_path.glob("*.safetensors") for name, x in load_file(path).items()}
    assert_equal(found, snapshot(net(1))["model"])


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz])
def test_fnuz_float8_is_exported(tmp_path, dtype):
    model = nn.Linear(3, 2).to(dtype)
    sm.export(tmp_path, model)
    weight = load_file(tmp_path / "model.safetensors")["weight"]
    assert weight.dtype == dtype and torch.equal(weight.float(), model.weight.float())


# Ranks that hold different layers


def stages(names, seed=0):
    """The tied weight `shared` is in both stages, under two names."""
    torch.manual_seed(seed)
    layers, shared = {name: nn.Linear(2, 3) for name in "ab"}, nn.Parameter(torch.randn(2))
    model = nn.ModuleDict({name: layers[name] for name in names})
    for layer in model.values():
        layer.shared = shared
    return model, adamw(model)


def stepped(model, optimizer):
    for layer in model.values():
        layer(torch.ones(2)).square().sum().backward()
    optimizer.step()
    return model, optimizer


def test_the_layers_of_all_ranks_are_loaded_and_exported(ranks, tmp_path):
    def run(world):
        sm.save(tmp_path / "checkpoint", *stages("ab"[world.rank]))
        model, optimizer = stages("ab"[world.rank])
        del model["ab"[world.rank]].shared
        sm.save(tmp_path / "trained", *stepped(model, adamw(model)))
        model, optimizer = stages("ba"[world.rank], seed=1)
        sm.load(tmp_path / "checkpoint", model, optimizer)
        return snapshot(model)["model"]

    second, first = ranks(run, 2)
    expected, (model, _) = snapshot(stages("ab")[0])["model"], stages("ab", seed=1)
    sm.load(tmp_path / "checkpoint", model)
    assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "out")]) == 0
    assert_equal(
        [first | second, snapshot(model)["model"], load_file(tmp_path / "out/model.safetensors")], [expected] * 3
    )
    reference = stages("ab")[0]
    for layer in (*model.values(), *reference.values()):
        del layer.shared
    sm.load(tmp_path / "trained", model, optimizer := adamw(model))
    assert_equal(snapshot(model, optimizer), snapshot(*stepped(reference, adamw(reference))))
    del model["b"].bias
    with pytest.raises(sm.CheckpointError, match=r"model lacks 'b\.bias'"):
        sm.load(tmp_path / "trained", model)


# Code that load_state_dict runs


class Derived(nn.Linear):
    """Keeps a value that follows from its weight."""

    def __init__(self, by_hook):
        super().__init__(3, 3)
        self.scale = 1.0
        if by_hook:
            self.register_load_state_dict_post_hook(lambda module, _: module.derive())

    def derive(self):
        self.scale *= whole(self.weight).abs().max().item()


class Overriding(Derived):
    def _load_from_state_dict(self, *args):
        super()._load_from_state_dict(*args)
        self.derive()


@pytest.mark.parametrize("build", [lambda: Derived(True), lambda: Overriding(False)], ids=["hook", "override"])
def test_a_load_runs_what_load_state_dict_would(ranks, tmp_path, build):
    def run(world):
        model = nn.Sequential(build())
        sm.load(tmp_path, shard(model))
        return model[0].scale

    saved, reference = nn.Sequential(build()), nn.Sequential(build())
    sm.save(tmp_path, saved)
    reference.load_state_dict(saved.state_dict())
    assert ranks(run, 2) == [reference[0].scale] * 2


def test_a_hook_may_rename_old_keys_and_a_misfit_that_remains_changes_nothing(ranks, tmp_path):
    def rename(module, state, prefix, *_):
        state[f"{prefix}new.weight"] = state.pop(f"{prefix}old.weight")

    def build(*names):
        return nn.ModuleDict({name: nn.Linear(2, 3, bias=False) for name in names})

    def run(world, *names):
        torch.manual_seed(1)
        model = build(*names)
        model.register_load_state_dict_pre_hook(rename)
        before = snapshot(model := shard(model))
        if "more" not in names:
            sm.load(tmp_path, model)
            return list(snapshot(model)["model"].values())
        with pytest.raises(sm.CheckpointError, match=r"lacks 'more\.weight'"):
            sm.load(tmp_path, model)
        assert_equal(snapshot(model), before)

    sm.save(tmp_path, saved := build("old", "same"))
    assert_equal(ranks(run, 2, "new", "same"), [list(saved.state_dict().values())] * 2)
    ranks(run, 2, "new", "same", "more")


# Optimizers that wrap another


class Lookahead:
    """Keeps the inner state dict inside its own."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.zero_grad = inner, inner.param_groups, inner.zero_grad
        self.slow = [p.detach().clone() for p in inner.param_groups[0]["params"]]

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for p, slow in zip(self.param_groups[0]["params"], self.slow):
            p.copy_(slow.lerp_(p, 0.5))

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "slow": self.slow}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])
        self.param_groups, self.slow = self.inner.param_groups, state["slow"]


def schedule_free(inner):
    optimizer = schedulefree.ScheduleFreeWrapper(inner)
    optimizer.train()
    return optimizer


@pytest.mark.parametrize("wrap", [schedule_free, Lookahead])
def test_an_optimizer_that_wraps_another_resumes(ranks, tmp_path, wrap):
    def run(world):
        results = []
        for seed in (0, 1):
            model = shard(net(seed))
            optimizer = wrap(torch.optim.SGD([model.up.weight, model.down.weight], lr=0.05, momentum=0.5))
            if seed:
                sm.load(tmp_path, model, optimizer)
            else:
                train(model, optimizer, 2)
                sm.save(tmp_path, model, optimizer)
            train(model, optimizer, 2)
            results.append(snapshot(model, optimizer))
        assert_equal(*results)
        with pytest.raises(sm.CheckpointError, match="SGD, which does not fit Adam"):
            sm.load(tmp_path, model, wrap(torch.optim.Adam([model.up.weight, model.down.weight])))

    ranks(run, 2)


# File systems


def test_a_file_system_that_cannot_sync_folders(tmp_path, monkeypatch):
    def fsync(descriptor, plain=os.fsync):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        plain(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    for step in range(2):
        sm.save(tmp_path / "checkpoint", net(step), extra=step)
        sm.export(tmp_path / "out", net(step))
    assert sm.load(tmp_path / "checkpoint", net()) == 1 and len(os.listdir(tmp_path / "checkpoint")) == 2
    assert_equal(load_file(tmp_path / "out/model.safetensors"), snapshot(net(1))["model"])


@pytest.mark.parametrize("write", [sm.save, sm.export])
def test_a_file_system_without_rename_is_refused_before_any_data_is_written(tmp_path, monkeypatch, write):
    write(tmp_path, net())
    before = files_in(tmp_path)
    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, raiser(OSError(errno.ENOSYS, "Function not implemented")))
    monkeypatch.setattr(tensorfile.Writer, "write", raiser(AssertionError("data was written")))
    with pytest.raises(sm.CheckpointError, match="does not rename files"):
        write(tmp_path, net(1))
    assert files_in(tmp_path) == before
