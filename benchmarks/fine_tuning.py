"""`shardmesh train` beside TRL's SFTTrainer, or with --learn, whether it learns.

Every contender is a command of its own, on all cores. It trains float32 weights with fused AdamW on the same
conversations, about 1,024 tokens a step, and counts only the answers. The first step is left out of the speed.
In float32 on an AMD processor our layers multiply with oneDNN; in bfloat16 both sides have the same kernels.
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
import transformers

from benchmarks import conversations
from benchmarks.harness import headline, print_table, pss
from benchmarks.training import SMOLLM2, small_llama

TOKENS, TRAINING, HELD_OUT = 1024, 320, 40
OURS = {"shardmesh": [], "shardmesh-bfloat16": ["--compute-dtype", "bfloat16"]}
TRL = [
    f"trl{ranks}-{dtype}-{batches}"
    for ranks in (1, 2)
    for dtype in ("float32", "bfloat16")
    for batches in ("padded", "packed-256")
]


def command(name: str, model: str, data: Path, out: Path, steps: int) -> list[object]:
    common = ["--model", model, "--data", data, "--out", out, "--steps", steps]
    if name in OURS:
        return ["shardmesh", "train", "--cpu", *common, *OURS[name]]
    ranks, setting = name.removeprefix("trl").split("-", 1)
    launcher = ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks, "-m"]
    return [*(launcher if ranks != "1" else []), "benchmarks.trl_sft", setting, *common, "--tokens", TOKENS]


def run(arguments: list[object], **environment: str) -> tuple[str, int]:
    """What a module prints, and the peak of its processes' summed PSS."""
    peak = 0
    with tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, "-m", *map(str, arguments)]
        process = psutil.Popen(command, stdout=output, stderr=output, env=os.environ | environment)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(pss(each.pid) for each in (process, *process.children(recursive=True))))
            time.sleep(0.5)
        output.seek(0)
        if process.returncode:
            raise subprocess.SubprocessError(f"{command} failed:\n{output.read()}")
        return output.read(), peak


def read_metrics(out: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def save_llama(folder: Path) -> str:
    tokenizer, config = transformers.AutoTokenizer.from_pretrained(SMOLLM2), small_llama().config
    config.vocab_size = len(tokenizer)
    for part in (tokenizer, transformers.LlamaForCausalLM(config)):
        part.save_pretrained(folder)
    return str(folder)


def compare(args: argparse.Namespace, folder: Path) -> None:
    model = SMOLLM2 if args.model == "smollm2" else save_llama(folder / "llama")
    data = conversations.write(folder / "rows.jsonl", conversations.conversations(TRAINING))
    speeds, peaks = {name: [] for name in args.contenders}, {}
    for _ in range(args.rounds):
        for name in args.contenders:
            _, peaks[name] = run(command(name, model, data, folder / name, args.steps))
            lines = read_metrics(folder / name)
            speeds[name] += [
                now["tokens"] / (now["seconds"] - was["seconds"]) for was, now in itertools.pairwise(lines)
            ]
            print(f"{name}: {speeds[name]} tokens/s, {peaks[name] / 2**30:.2f} GiB", file=sys.stderr)
    speed = {name: statistics.median(samples) for name, samples in speeds.items()}
    best = max((speed[name] for name in speed if name in TRL), default=torch.nan)
    rows = [(name, speed[name], speed[name] / best, peaks[name] / 2**30) for name in speed]
    header = ["contender", "counted tokens/s", "of TRL's best", "peak GiB"]
    print_table(f"Fine-tuning {args.model}", header, rows, "transformers", "trl")
    if ours := [speed[name] / best for name in speed if name in OURS and best > 0]:
        headline(f"Fine-tuning {'SmolLM2' if args.model == 'smollm2' else 'a small Llama'} / TRL", max(ours))


def exact_answers(model: str | Path, chats: list[list[dict[str, str]]]) -> int:
    """How many of the answers plain transformers gives word for word, with the end of the turn."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    prompts = tokenizer.apply_chat_template(
        [chat[:-1] for chat in chats], add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    answers = network.generate(**prompts, max_new_tokens=24, do_sample=False)[:, prompts["input_ids"].shape[1] :]
    texts = tokenizer.batch_decode(answers)
    return sum(text.startswith(chat[-1]["content"] + tokenizer.eos_token) for text, chat in zip(texts, chats))


def learn(folder: Path) -> None:
    chats = conversations.conversations(TRAINING + HELD_OUT)
    data = conversations.write(folder / "rows.jsonl", chats[:TRAINING])
    held_out = conversations.write(folder / "held-out.jsonl", chats[TRAINING:])
    flags = ["--data", data, "--eval-data", held_out, "--epochs", 1, "--out", folder / "tuned"]
    print(run(["shardmesh", "train", "--cpu", "--model", SMOLLM2, *flags])[0])
    rows = [
        (name, exact_answers(model, chats[TRAINING:])) for name, model in (("before", SMOLLM2), ("after", flags[-1]))
    ]
    print_table("SmolLM2, one epoch", ["training", f"exact answers of {HELD_OUT} held out"], rows, "transformers")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["llama", "smollm2"], default="llama")
    parser.add_argument("--contenders", nargs="+", choices=[*OURS, *TRL], default=[*OURS, *TRL])
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--learn", action="store_true")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        os.environ["XDG_CACHE_HOME"] = name
        if args.learn:
            learn(Path(name))
        else:
            compare(args, Path(name))


if __name__ == "__main__":
    main()
