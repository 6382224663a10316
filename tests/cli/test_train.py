import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

import shardmesh as sm
from shardmesh.cli import main, train
from shardmesh.cli.builtin import ByteTransformer
from shardmesh.cli.corpus import IGNORED, Corpus, read_text
from tests.fsdp.parity import assert_same, on_both, pair
from tests.models import TEXT


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "my [notes].txt"
    path.write_text(TEXT)
    return path


def command(*arguments):
    try:
        return main(["train", "--backend", "simulated", "--cpu", "--seq-len", "12", *map(str, arguments)])
    except SystemExit as stop:
        return stop.code


def losses(output):
    return [float(value) for value in re.findall(r"loss (\S+)", output)]


def test_it_starts_its_own_ranks_and_learns(text, capfd):
    assert main(["train", "--cpu", "--text", str(text), "--steps", "20", "--seq-len", "12"]) == 0
    output = capfd.readouterr().out
    assert ("over shm" in output) == (sys.platform == "linux")
    assert re.search(r"step 20/20 .* tokens/s  memory per rank \d+ \d+ MiB\nSample:\n.", output)
    assert losses(output)[-1] < losses(output)[0] / 2


def test_under_torchrun(text):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--standalone"]
    arguments = ["--local-addr", "127.0.0.1", "-m", "shardmesh", "train", "--cpu", "--text", text, "--steps", "2"]
    done = subprocess.run([*launcher, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("step 2/2") == 1


def test_transformers_opens_the_result(model_folder, text, tmp_path, capsys):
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


@pytest.mark.parametrize(
    "flags",
    [
        "--ranks 2 --batch-size 2 --strategy layerwise --activation-checkpointing --no-reshard --offload",
        "--ranks 2 --batch-size 1 --accumulate 2 --strategy replicate --bucket-mb 0 --prefetch 0",
        "--ranks 4 --batch-size 1 --replicas 2",
        "--ranks 4 --batch-size 2 --tp 2",
    ],
)
@pytest.mark.parametrize("pretrained", [False, True])
def test_sharding_does_not_change_the_losses(model_folder, text, flags, pretrained, capsys):
    common = ["--text", text, "--steps", 3, *(["--model", model_folder] if pretrained else [])]
    assert command(*common, "--ranks", 1, "--batch-size", 4) == 0
    expected = losses(capsys.readouterr().out)
    assert command(*common, *flags.split()) == 0
    assert len(expected) == 3 and losses(capsys.readouterr().out) == pytest.approx(expected, abs=2e-4)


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


@on_both
def test_micro_batches_are_weighted_by_their_tokens(ranks, backend):
    inputs = torch.arange(48).view(4, 1, 12)
    targets = torch.where(torch.arange(12) < torch.tensor([1, 7, 0, 12]).view(4, 1, 1), inputs + 1, IGNORED)

    def run(world):
        model, reference = pair(ByteTransformer, dtype=torch.float32)
        batches = list(zip(inputs, targets))[2 * world.rank :][:2]
        scaler = torch.amp.GradScaler("cpu", enabled=False)
        loss, tokens = train.accumulate(model, batches, world, scaler, torch.device("cpu"))
        expected = F.cross_entropy(reference(inputs[:, 0]).flatten(0, 1), targets.flatten())
        expected.backward()
        assert (loss, tokens) == (pytest.approx(expected.item()), 20)
        assert_same(model, reference)

    ranks(run, 2, backend=backend)


def test_an_epoch_has_every_target_once():
    _, targets = Corpus(torch.arange(23), 5, seed=1).batch(0, 5)
    assert sorted(targets[targets != IGNORED].tolist()) == list(range(1, 23))


def test_a_byte_order_mark_and_windows_line_ends_change_nothing(text):
    text.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_text(text) == TEXT


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (None, "", "No such file"),
        (b"\xef\xbb\xbf \r\n", "", "is empty"),
        (b"a", "", "single token"),
        ("café".encode("cp1252"), "", "not UTF-8"),
        ("text".encode("utf-16-le"), "", "UTF-16"),
        (b"text", "--model ./no/such/folder", "cannot open the model"),
        (b"text", "--ranks 3 --tp 2", "do not divide"),
        (b"text", "--lora 2", "--model"),
        (b"text", "--out {text}/inside", "cannot write"),
        (b"text", "--model {folder} --seq-len 65", "at most 64"),
    ],
)
def test_bad_input_gets_one_message(model_folder, tmp_path, content, flags, message, capsys):
    text = tmp_path / "text"
    if content is not None:
        text.write_bytes(content)
    assert command("--text", text, *[flag.format(text=text, folder=model_folder) for flag in flags.split()]) == 1
    error = capsys.readouterr().err
    assert message in error and error.count("shardmesh:") == 1 and "Traceback" not in error


def test_a_missing_extra_gets_one_message(model_folder, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert command("--model", model_folder) == 1
    assert capsys.readouterr().err.count('".[hf]"') == 1


def test_it_uses_public_names_only():
    with open(train.__file__) as source:
        assert set(re.findall(r"\bsm\.(\w+)", source.read())) <= set(sm.__all__)
