import re
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import shardmesh as sm
from shardmesh.cli import main, train
from shardmesh.cli.common import Refusal
from shardmesh.cli.train import sample
from shardmesh.cli.train.data.files import DataFile
from shardmesh.cli.train.data.order import permutation
from shardmesh.cli.train.data.text import read_pieces
from shardmesh.cli.train.progress import identify
from tests.cli.support import metrics
from tests.cli.support import train as train_command
from tests.models import TEXT


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "my [notes].txt"
    path.write_text(TEXT)
    return path


def command(*arguments):
    return train_command("--seq-len", 12, *arguments)


def losses(output):
    return [float(value) for value in re.findall(r"loss (\S+)", output)]


@pytest.mark.long
def test_it_starts_its_own_ranks_and_learns(text, capfd):
    assert main(["train", "--cpu", "--text", str(text), "--steps", "20", "--seq-len", "12"]) == 0
    output = capfd.readouterr().out
    assert ("over shm" in output) == (sys.platform == "linux")
    assert re.search(r"step 20/20 .* tokens/s  memory per rank \d+ \d+ MiB\nSample:\n.", output)
    assert losses(output)[-1] < losses(output)[0] / 2


@pytest.mark.long
def test_under_torchrun(text):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--standalone"]
    arguments = ["--local-addr", "127.0.0.1", "-m", "shardmesh", "train", "--cpu", "--text", text, "--steps", "2"]
    done = subprocess.run([*launcher, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("step 2/2") == 1


def test_transformers_opens_the_result(model_folder, text, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sample, "SAMPLE_TOKENS", 40)
    out = tmp_path / "tuned [1]"
    assert command("--model", model_folder, "--text", text, "--out", out, "--steps", 12, "--lr", 0.02) == 0
    output = capsys.readouterr().out
    assert "[red]brown[/red]" in output and str(out) in output
    batch = transformers.AutoTokenizer.from_pretrained(out)(TEXT[:54], return_tensors="pt").input_ids
    assert transformers.AutoModelForCausalLM.from_pretrained(out)(batch, labels=batch).loss < losses(output)[0] / 2


def test_lora_writes_adapters_that_peft_opens(model_folder, text, tmp_path):
    import peft

    assert command("--model", model_folder, "--text", text, "--out", tmp_path, "--steps", 2, "--lora", 2) == 0
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert all(p.any() for name, p in adapted.named_parameters() if "lora_B" in name)


SHARDINGS = [
    "--ranks 2 --batch-size 2 --strategy layerwise --activation-checkpointing --no-reshard --offload",
    "--ranks 2 --batch-size 1 --accumulate 2 --strategy replicate --bucket-mb 0 --prefetch 0",
    "--ranks 4 --batch-size 1 --replicas 2",
    "--ranks 4 --batch-size 2 --tp 2",
    "--ranks 4 --batch-size 2 --cp 2",
    "--ranks 4 --batch-size 1 --ep 2",
]


@pytest.mark.parametrize("pretrained", [False, True])
def test_sharding_does_not_change_the_losses(model_folder, text, pretrained, capsys):
    common = ["--text", text, "--steps", 3, *(["--model", model_folder] if pretrained else [])]
    assert command(*common, "--ranks", 1, "--batch-size", 4) == 0
    expected = losses(capsys.readouterr().out)
    assert len(expected) == 3
    for flags in SHARDINGS:
        assert command(*common, *flags.split()) == 0, flags
        assert losses(capsys.readouterr().out) == pytest.approx(expected, abs=2e-4), flags


@pytest.mark.parametrize("dtype", ["--dtype=float32", "--dtype=bfloat16", "--compute-dtype=float16"])
def test_a_resumed_run_ends_on_the_same_bits(text, tmp_path, dtype, capsys):
    common = ["--text", text, "--batch-size", 1, dtype]
    assert command(*common, "--steps", 4, "--out", tmp_path / "whole") == 0
    for steps in (2, 4):
        saving = ["--checkpoint", tmp_path / "saved", "--save-every", 3]
        assert command(*common, *saving, "--steps", steps, "--out", tmp_path / "resumed") == 0
    assert "Resuming from step 2" in capsys.readouterr().out
    whole, resumed = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "resumed"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_an_epoch_counts_every_token_but_the_first_once(text, tmp_path):
    assert command("--text", text, "--epochs", 1, "--batch-size", 20, "--accumulate", 2, "--out", tmp_path) == 0
    assert sum(line["tokens"] for line in metrics(tmp_path)) == len(TEXT) - 1


@pytest.mark.parametrize("size", [1, 255, 256, 70_000])
def test_the_order_is_numpys_permutation(size):
    assert np.array_equal(permutation(size, [1, 2]), np.random.default_rng([1, 2]).permutation(size))


def test_a_byte_order_mark_and_windows_line_ends_change_nothing(text):
    text.write_bytes((200 * TEXT).replace("\n", "\r\n").encode("utf-8-sig"))
    pieces = list(read_pieces(DataFile("--text", "text", text)))
    assert "".join(pieces) == 200 * TEXT and len(pieces) == 4 and all(piece.endswith("\n") for piece in pieces)


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (None, "", "No such file"),
        (b"\xef\xbb\xbf \r\n", "", "is empty"),
        (b"a", "", "single token"),
        (b'{"Messages": [{"role": "user", "content": "a"}]}', "", "Give it as --data"),
        (b'[[{"role": "user", "content": "a"}]]', "", "Give it as --data"),
        (b"prompt,completion\na,b", "", "Give it as --data"),
        (b"text", "--data {text}", "Leave one out"),
        (b"text", "--model {folder} --merge", "--lora RANK"),
        (b"the fox", "--model {folder} --lora 2 --lora-targets q_proj,vproj", "has 'vproj'"),
        ("café".encode("cp1252"), "", "not UTF-8"),
        ("text".encode("utf-16-le"), "", "UTF-16"),
        (b"text", "--model ./no/such/folder", "cannot open the model"),
        (b"text", "--ranks 3 --tp 2", "do not divide"),
        (b"text", "--lora 2", "--model"),
        (b"text", "--out {text}/inside", "cannot write"),
        (b"text", "--model {folder} --seq-len 65", "at most 64"),
        (b"text", "--model {folder} --out {folder}/.", "would be lost"),
        (b"text", "--out {folder}", "another kind of model"),
        (b"text", "--model=", "--model is empty"),
        (b"text", "--out {text}", "cannot write"),
    ],
)
def test_bad_input_gets_one_message(model_folder, tmp_path, content, flags, message, capsys):
    text = tmp_path / "text"
    if content is not None:
        text.write_bytes(content)
    assert command("--text", text, *[flag.format(text=text, folder=model_folder) for flag in flags.split()]) == 1
    error = capsys.readouterr().err
    assert message in error and error.count("shardmesh:") == 1 and "Traceback" not in error


@pytest.mark.parametrize(
    ("config", "message"),
    [("BertConfig", "not a causal"), ("BartConfig", "not a causal"), ("GPT2Config", "no tokenizer")],
)
def test_models_that_cannot_learn_text_are_refused(tmp_path, config, message, capsys):
    getattr(transformers, config)().save_pretrained(tmp_path)
    assert command("--model", tmp_path) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("present", "flags"),
    [("config.json", []), ("adapter_config.json", []), ("model.safetensors.index.json", ["--lora", 2])],
)
def test_out_is_not_mixed_with_another_kind_of_model(model_folder, tmp_path, present, flags, capsys):
    (tmp_path / present).write_text("mine")
    assert command("--model", model_folder, "--out", tmp_path, *flags) == 1
    assert "another kind" in capsys.readouterr().err and (tmp_path / present).read_text() == "mine"


def test_a_checkpoint_resumes_only_its_own_run(text, tmp_path, capsys):
    common = ["--text", text, "--checkpoint", tmp_path, "--out", tmp_path, "--steps", 2, "--batch-size", 1, "--seed", 0]
    assert command(*common) == 0
    (other := tmp_path / "other").write_text(TEXT[::-1])
    changes = {"--text": other, "--seq-len": 8, "--seed": 2, "--dtype": "bfloat16", "--steps": 1}
    for flag, value in changes.items():
        assert command(*common, flag, value) == 1
        assert f"{flag} " in capsys.readouterr().err.splitlines()[0]
    assert command(*common, "--steps", 9, "--lr", 1e18, "--save-every", 9) == 1
    assert "diverged" in capsys.readouterr().err
    assert command(*common, "--steps", 3, "--ranks", 3, "--compute-dtype", "float16") == 0
    assert "Resuming from step 2" in capsys.readouterr().out and text.read_text() == TEXT


def test_ranks_that_read_different_texts_are_refused(ranks):
    def run(world):
        with pytest.raises(Refusal, match=r"--text is 9 tokens .* on rank 0, but 9 tokens .* on rank 1"):
            identify(world, Namespace(seq_len=4, seed=1), {"--text": {"tokens": 9, "hash": world.rank}})

    ranks(run, 2)


def test_dropout_resumes_on_the_same_bits_with_few_positions(model_folder, text, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder)
    config = transformers.GPT2Config(vocab_size=len(tokenizer), n_positions=12, n_embd=8, n_layer=1, n_head=2)
    for part in (transformers.GPT2LMHeadModel(config), tokenizer):
        part.save_pretrained(tmp_path / "base")
    common = ["--model", tmp_path / "base", "--text", text, "--ranks", 4, "--tp", 2]
    assert command(*common, "--steps", 2, "--out", tmp_path / "whole") == 0
    for steps in (1, 2):
        assert command(*common, "--steps", steps, "--checkpoint", tmp_path / "saved", "--out", tmp_path / "again") == 0
    whole, again = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "again"))
    assert whole == again


def test_a_missing_extra_gets_one_message(model_folder, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert command("--model", model_folder) == 1
    assert capsys.readouterr().err.count('".[hf]"') == 1


def test_it_uses_public_names_only():
    source = "".join(path.read_text() for path in Path(train.__file__).parent.rglob("*.py"))
    assert set(re.findall(r"\bsm\.(\w+)", source)) <= set(sm.__all__)
    assert set(re.findall(r"from shardmesh\.(?!cli\b)([\w.]+)", source)) <= {"comm.agreement"}
