"""`shardmesh train` on a small file and a large one, twice each: the time to finish, and the memory of a rank."""

import argparse
import re
import tempfile
import time
from pathlib import Path

import transformers

from benchmarks import conversations
from benchmarks.fine_tuning import run
from benchmarks.harness import print_table
from benchmarks.training import SMOLLM2


def save_tiny_model(folder: Path) -> Path:
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes)
    for part in (tokenizer, transformers.LlamaForCausalLM(config)):
        part.save_pretrained(folder)
    return folder


def write_file(path: Path, flag: str, megabytes: int) -> Path:
    chats = conversations.conversations(4000)
    if flag == "--data":
        block = conversations.write(path, chats).read_bytes()
    else:  # One emoji makes a Python string take four bytes for every character.
        block = ("😀" + "".join(f"{turn['content']}\n" for chat in chats for turn in chat)).encode()
    with path.open("wb") as stream:
        while stream.tell() < megabytes * 1e6:
            stream.write(block)
    return path


def measure(flags: list[object], cache: Path) -> tuple[float, int, float]:
    start = time.perf_counter()
    output, peak = run(["shardmesh", "train", "--cpu", "--steps", 10, *flags], XDG_CACHE_HOME=str(cache))
    per_rank = re.findall(r"memory per rank ([\d ]+) MiB", output)[-1]
    return time.perf_counter() - start, max(map(int, per_rank.split())), peak / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--text", action="store_true", help="plain text for the built-in model, in place of rows")
    args = parser.parse_args()
    flag, rows = "--text" if args.text else "--data", []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = [] if args.text else ["--model", save_tiny_model(folder / "model")]
        for megabytes in (1, args.megabytes):
            path = write_file(folder / "file", flag, megabytes)
            rows += [(megabytes, which, *measure([*model, flag, path], folder)) for which in ("first", "second")]
    header = ["MB", "run", "seconds", "MiB a rank, at the end", "peak MiB of all processes"]
    print_table(f"Ten steps on {flag}", header, rows, "transformers")


if __name__ == "__main__":
    main()
