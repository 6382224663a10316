"""`shardmesh train --data`, against plain transformers on each conversation alone."""

import errno
import os
import signal
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from shardmesh.cli import main
from shardmesh.cli.train import loop, steps
from shardmesh.cli.train.batches import Collator, Layout
from shardmesh.cli.train.data.encoding import Example
from shardmesh.cli.train.layouts import choose_collator, in_layout
from tests import models
from tests.cli.support import CHATS, byte_tokenizer, metrics, plain_loss, save_chat_model, train

TEMPLATES = {
    "SmolLM2's own": (None, "<|im_end|>"),
    "instructions in brackets": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content | trim }} {{ eos_token }}"
        "{% else %}{{ '[INST] ' + m.content + ' [/INST]\\n' }}{% endif %}{% endfor %}",
        " <|im_end|>",
    ),
    "with generation marks": (
        "{% for m in messages %}{{ '### ' + m.role + ':\\n' }}{% if m.role == 'assistant' %}{% generation %}"
        "{{ m.content }}<|endoftext|>{% endgeneration %}{% else %}{{ m.content }}{% endif %}{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '### assistant:\\n' }}{% endif %}",
        "<|endoftext|>",
    ),
}
TINY = {"vocab_size": 259, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "initializer_range": 0.2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}


def opened(folder):
    return (auto.from_pretrained(folder) for auto in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer))


def assert_first_step(out, model, tokenizer, ending="</s>", seq_len=None):
    loss, tokens = plain_loss(model, tokenizer, CHATS, ending, seq_len)
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(model.parameters())))
    first = metrics(out)[0]
    assert first["tokens"] == tokens
    assert (first["loss"], first["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=2e-5)


@pytest.fixture(scope="module")
def smollm2_vocabulary(tmp_path_factory):
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    return save_chat_model(tmp_path_factory.mktemp("smollm2"), tokenizer)


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_first_step_is_that_of_each_conversation_alone(smollm2_vocabulary, chats, tmp_path, name):
    (model, tokenizer), (template, ending) = opened(smollm2_vocabulary), TEMPLATES[name]
    flags = ["--model", smollm2_vocabulary, "--data", chats, "--steps", 1, "--seq-len", 70, "--batch-size", 7]
    if template:
        tokenizer.chat_template = template
        (tmp_path / "template").write_text(template)
        flags += ["--chat-template", tmp_path / "template"]
    for tp in (1, 2):
        assert train(*flags, "--tp", tp, "--out", tmp_path / "out") == 0
        assert_first_step(tmp_path / "out", model, tokenizer, ending)
    stops = transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id
    assert tokenizer.convert_tokens_to_ids(ending.strip()) in (stops if isinstance(stops, list) else [stops])


@pytest.mark.parametrize(
    "flags",
    [
        "--ranks 4 --tp 2 --accumulate 4",
        "--ranks 4 --cp 2 --accumulate 4",
        "--ranks 3 --batch-size 3 --activation-checkpointing --strategy layerwise",
    ],
)
def test_ranks_with_unequal_shares_or_none(chat_model, chats, tmp_path, flags):
    common = ["--model", chat_model, "--data", chats, "--steps", 1, "--seq-len", 200, "--out", tmp_path]
    assert train(*common, *flags.split()) == 0
    assert_first_step(tmp_path, *opened(chat_model))


@pytest.mark.parametrize(
    ("config", "layout"),
    [
        (transformers.GPT2Config(vocab_size=259, n_embd=16, n_layer=1, n_head=2, n_positions=80), Layout.SEGMENTS),
        (transformers.MistralConfig(**TINY, **HEADS, sliding_window=20), Layout.POSITIONS),
        (transformers.MambaConfig(**TINY, state_size=2), Layout.PADDED),
        (transformers.FalconH1Config(**TINY, **HEADS, mamba_d_ssm=8, mamba_n_heads=2, mamba_d_state=2), Layout.PADDED),
        (transformers.BloomConfig(vocab_size=259, hidden_size=16, n_layer=1, n_head=2), Layout.PADDED),
    ],
    ids=lambda value: getattr(value, "model_type", ""),
)
def test_every_kind_of_model_keeps_rows_apart(chats, tmp_path, monkeypatch, config, layout):
    config.update({"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "mamba_chunk_size": 16})
    folder, chosen = save_chat_model(tmp_path / "model", config=config), []
    monkeypatch.setattr(loop, "choose_collator", lambda *args: chosen.append(choose_collator(*args)) or chosen[-1])
    flags = ["--steps", 1, "--seq-len", 80, "--batch-size", 3, "--out", tmp_path]
    assert train("--model", folder, "--data", chats, *flags) == 0
    assert_first_step(tmp_path, *opened(folder))
    assert chosen[0].layout is layout


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 60), st.lists(st.integers(3, 4), min_size=2, max_size=90)), min_size=1))
def test_rows_that_begin_alike_get_their_own_loss(shapes):
    torch.manual_seed(0)
    model = models.llama(num_hidden_layers=2)
    rows = [torch.tensor([5] * shared + tail, dtype=torch.int32) for shared, tail in shapes[:6]]
    examples = [Example(row.numpy(), (torch.arange(len(row)) > 0).numpy()) for row in rows]
    [batch] = Collator(Layout.SEGMENTS, 512, True, torch.device("cpu"))([examples])
    with torch.no_grad():
        expected = sum(model(row[None], labels=row[None].long()).loss * (len(row) - 1) for row in rows)
        with in_layout(model, Layout.SEGMENTS):
            torch.testing.assert_close(batch.summed_loss(model), expected)


def test_long_rows_are_cut_and_counted(chat_model, chats, tmp_path, capsys):
    flags = ["--steps", 1, "--seq-len", 30, "--batch-size", 7, "--out", tmp_path]
    assert train("--model", chat_model, "--data", chats, *flags) == 0
    assert_first_step(tmp_path, *opened(chat_model), seq_len=30)
    output = capsys.readouterr().out
    assert "Cut 5 of 7 rows" in output and "2 of them lose their whole answer" in output


def test_a_whole_run_follows_plain_training(chat_model, chats, tmp_path, capsys):
    flags = ["--epochs", 5, "--warmup", 2, "--lr", 0.01, "--weight-decay", 0.5, "--eval-every", 2, "--out", tmp_path]
    assert train("--model", chat_model, "--data", chats, "--eval-data", chats, *flags) == 0
    lines, (model, tokenizer) = metrics(tmp_path), opened(chat_model)
    matrices, vectors = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1))
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], weight_decay=0.5)
    for step, (line, lr) in enumerate(zip(lines, [0.005, 0.01, 0.01, 0.0075, 0.0025], strict=True), 1):
        loss, _ = plain_loss(model, tokenizer, CHATS, "</s>")
        assert (line["step"], line["lr"], line["loss"]) == pytest.approx((step, lr, loss.item()), rel=1e-4)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()
    assert [line["step"] for line in lines if "eval_loss" in line] == [2, 4, 5]
    for trained in (model, next(opened(tmp_path))):
        assert lines[-1]["eval_loss"] == pytest.approx(plain_loss(trained, tokenizer, CHATS, "</s>")[0].item(), 1e-4)
    output = capsys.readouterr().out
    assert all(words in output for words in ("before training", "after training", "Loss by step"))
    assert any((tmp_path / "tensorboard").iterdir())


def weights(folder, name="model"):
    return load_file(folder / f"{name}.safetensors")


def test_a_signal_saves_and_the_same_command_goes_on_bit_for_bit(chat_model, chats, tmp_path, monkeypatch):
    common = ["--model", chat_model, "--data", chats, "--seq-len", 70, "--epochs", 2]
    common += ["--lora", 2, "--lora-dropout", 0.3]
    assert train(*common, "--out", tmp_path / "whole") == 0
    step, signals = loop.Run.step, {2: signal.SIGTERM, 4: signal.SIGINT}

    def signalled(run):
        if run.world.rank == 1 and (number := signals.get(run.progress.step + 1)):
            os.kill(os.getpid(), number)
        return step(run)

    monkeypatch.setattr(loop.Run, "step", signalled)
    again = [*common, "--out", tmp_path / "again", "--checkpoint", tmp_path / "saved"]
    for last_step in signals:
        assert train(*again) == 130
        assert len(metrics(tmp_path / "again")) == last_step
    with open(tmp_path / "again" / "metrics.jsonl", "a") as lines:
        lines.write('{"step": 5, "loss": 1.0}\n{"step": 6, "lo')  # as a later start leaves it, if that is killed
    assert train(*again) == 0
    folders = tmp_path / "whole", tmp_path / "again"
    torch.testing.assert_close(*(weights(folder, "adapter_model") for folder in folders), rtol=0, atol=0)
    whole, resumed = ([line | {"seconds": 0} for line in metrics(folder)] for folder in folders)
    assert resumed == whole and sum(line["tokens"] for line in whole) == 2 * 52


def test_adapters_can_be_trained_on_and_merged(chat_model, chats, tmp_path, capsys):
    first, second, merged = (tmp_path / name for name in ("first", "second", "merged"))
    common = ["--data", chats, "--eval-data", chats, "--steps", 2, "--lr", 0.02]
    lora = ["--lora", 2, "--lora-alpha", 8, "--lora-targets", "q_proj,down_proj"]
    assert train("--model", chat_model, *common, *lora, "--out", first) == 0
    assert {name.split(".")[-3] for name in weights(first, "adapter_model")} == {"q_proj", "down_proj"}
    assert peft.PeftConfig.from_pretrained(first).lora_alpha == 8
    assert train("--model", first, *common, "--tp", 2, "--merge", "--out", second) == 0
    assert metrics(second)[0]["loss"] == pytest.approx(metrics(first)[-1]["eval_loss"], 1e-5)
    assert main(["merge", str(first), str(merged)]) == 0
    for folder, run in ((second, second), (second / "adapters", second), (merged, first)):
        loss, _ = plain_loss(*opened(folder), CHATS, "</s>")
        assert loss.item() == pytest.approx(metrics(run)[-1]["eval_loss"], 1e-5)
    assert not (merged / "adapter_config.json").exists()
    assert train("--model", first, *common, "--lora", 4) == 1 and "shardmesh merge" in capsys.readouterr().err
    assert main(["merge", str(first), str(chat_model)]) == 1 and "would be lost" in capsys.readouterr().err


def test_a_model_with_no_template_is_refused_before_its_weights_are_read(chats, tmp_path, capsys):
    folder = save_chat_model(tmp_path / "model", byte_tokenizer(template=None))
    (folder / "model.safetensors").unlink()
    assert train("--model", folder, "--data", chats) == 1
    assert "line 1: it is a conversation, but the model has no chat template" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fail", "message"),
    [
        (lambda *_: torch.empty(2**60, dtype=torch.uint8), "out of memory"),
        (lambda *_: bytearray(2**60), "out of memory"),
        (lambda *_: exec("raise error", {"error": OSError(errno.EMFILE, os.strerror(errno.EMFILE))}), "ulimit -n"),
    ],
)
def test_running_out_gets_one_message(monkeypatch, capsys, fail, message):
    monkeypatch.setattr(steps, "backward", fail)
    assert train() == 1
    error = capsys.readouterr().err
    assert message in error and error.count("shardmesh:") == 1


@pytest.mark.long
def test_a_process_on_an_ascii_terminal_reads_a_pipe_and_stops_on_sigterm(tmp_path):
    command = [sys.executable, "-m", "shardmesh", "train", "--cpu", "--text", "/dev/stdin", "--steps", "100000"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = os.environ | {"PYTHONIOENCODING": "ascii", "FORCE_COLOR": "1"}
    with subprocess.Popen([*command, "--checkpoint", tmp_path / "é"], env=environment, **pipes) as process:
        try:
            process.stdin.write(models.TEXT.encode())
            process.stdin.close()
            assert any(b"tokens/s" in line for line in process.stdout)
            process.terminate()
            assert b"Stopped, and saved step" in process.stdout.read(), process.stderr.read()
            assert process.wait() == 130 and (tmp_path / "é" / "manifest.json").exists()
        finally:
            process.kill()


@pytest.mark.cuda
@pytest.mark.parametrize("flags", ["--tp 1", "--tp 2"])
def test_on_gpus(chat_model, chats, tmp_path, flags):
    common = ["train", "--backend", "simulated", "--ranks", 2, "--model", chat_model, "--data", chats, "--steps", 1]
    assert main([*map(str, common), "--eval-data", str(chats), "--out", str(tmp_path), *flags.split()]) == 0
    assert_first_step(tmp_path, *opened(chat_model))


@pytest.mark.parametrize("tp", [1, 2])
def test_a_4_bit_base(chats, tmp_path, tp):
    config = transformers.LlamaConfig(**TINY | {"hidden_size": 128, "intermediate_size": 128}, **HEADS)
    folder, out = save_chat_model(tmp_path / "model", config=config), tmp_path / "out"
    flags = ["--lora", 2, "--load-in-4bit", "--steps", 2, "--tp", tp, "--out", out]
    assert train("--model", folder, "--data", chats, "--eval-data", chats, *flags) == 0
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=nf4, device_map="cpu")
    loss, _ = plain_loss(peft.PeftModel.from_pretrained(base, out).train(), byte_tokenizer(), CHATS, "</s>")
    assert metrics(out)[-1]["eval_loss"] == pytest.approx(loss.item(), 1e-4)
