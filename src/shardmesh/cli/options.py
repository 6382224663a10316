"""The commands and their flags. Reading them loads none of the library, so help and mistakes are quick."""

import argparse
import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import shardmesh as sm


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="shardmesh", description="Sharded training for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)
    for add_flags in (_train, _check, _plan, _export, _merge):
        summary = add_flags.__doc__
        add_flags(commands.add_parser(add_flags.__name__.lstrip("_"), help=summary, description=summary))
    return parser


def _train(parser: argparse.ArgumentParser) -> None:
    """Train a language model on conversations or a text, sharded over several ranks."""
    add, number = parser.add_argument, positive(float, or_zero=True)
    add("--model", help="a causal language model's hub name or folder (default: a small built-in transformer)")
    add(
        "--data", type=path, metavar="FILE", help="rows of messages, prompt and completion, or text: JSON, CSV, Parquet"
    )
    add("--text", type=path, metavar="FILE", help="UTF-8 text to train on (default: Python's own documentation)")
    add("--out", type=path, metavar="DIR", help="where to write the trained model and metrics.jsonl")
    add("--eval-data", type=path, metavar="FILE", help="held-out rows, to measure the loss on")
    add("--eval-every", type=count, metavar="N", help="steps between evaluations (default: a fifth of the run)")
    add("--chat-template", type=path, metavar="FILE", help="a Jinja template to use in place of the model's own")
    add("--ranks", type=count, help="processes to start (default: one for each GPU, or 2; under torchrun, its own)")

    add = parser.add_argument_group("optimizing").add_argument
    add("--epochs", type=count, metavar="N", help="passes over the data (default: 3 with --data)")
    add("--steps", type=count, help="optimizer steps, at most (default: 300 built-in, 20 with --model and --text)")
    add("--batch-size", type=count, help="sequences for each data-parallel rank (default: 8 built-in, else 1)")
    add("--seq-len", type=count, help="tokens in a sequence (default: 64 built-in, 512 to 2048 with --data, else 128)")
    add("--accumulate", type=count, default=1, metavar="N", help="batches in one step, weighted by their tokens")
    add("--lr", type=positive(float), help="AdamW's learning rate (default: 3e-3 built-in, 5e-4 with LoRA, else 5e-5)")
    add("--warmup", type=whole, metavar="STEPS", help="steps up to --lr (default: 5%% of them with --data, else 0)")
    schedules = ["constant", "linear", "cosine"]
    add("--schedule", choices=schedules, help="how --lr falls after that (default: cosine with --data, else constant)")
    add("--weight-decay", type=number, default=0.01, metavar="X", help="AdamW's weight decay (default: 0.01)")
    add("--seed", type=whole, default=1, metavar="N", help="for the data order, new weights and dropout (default: 1)")

    add = parser.add_argument_group("LoRA").add_argument
    add("--lora", type=count, metavar="RANK", help="train LoRA adapters of this rank, and write only those")
    add("--lora-alpha", type=positive(float), metavar="X", help="scales them by X / RANK (default: twice the rank)")
    add("--lora-dropout", type=probability, metavar="P", help="dropout of their inputs (default: 0)")
    targets = "layers to adapt, such as q_proj,v_proj (default: all linear layers but the head)"
    add("--lora-targets", type=names, metavar="NAMES", help=targets)
    add("--load-in-4bit", action="store_true", help="hold the frozen base in NF4, as QLoRA does")
    add("--merge", action="store_true", help="write the model with the adapters merged in, and those in DIR/adapters")

    add = parser.add_argument_group("sharding").add_argument
    add("--tp", type=count, default=1, metavar="N", help="ranks in each tensor-parallel group")
    add("--cp", type=count, default=1, metavar="N", help="ranks that share each sequence")
    add("--ep", type=count, default=1, metavar="N", help="ranks that divide each layer's experts")
    add("--replicas", type=count, default=1, metavar="N", help="keep N copies, each sharded over its own ranks")
    strategies = ["full", "layerwise", "replicate"]
    add("--strategy", choices=strategies, default="full", help="split each weight, give layers to owners, or copy")
    add("--dtype", choices=["float32", "bfloat16"], default="float32", help="of the model's weights")
    add("--compute-dtype", choices=["bfloat16", "float16"], help="mixed precision: the weights keep their dtype")
    add("--activation-checkpointing", action="store_true", help="recompute each block in backward")
    add("--no-reshard", action="store_true", help="keep gathered weights from forward until backward")
    add("--offload", action="store_true", help="keep shards and optimizer state in host memory")
    add("--bucket-mb", type=number, metavar="MIB", help="size of one exchange; by default up to 25")
    add("--prefetch", type=whole, default=1, metavar="N", help="buckets gathered ahead")
    _add_backend(add)
    add("--cpu", action="store_true", help="use no GPU, even if there are some")

    add = parser.add_argument_group("resuming").add_argument
    add("--checkpoint", type=path, metavar="DIR", help="save here, and resume from here if there is a checkpoint")
    add("--save-every", type=count, metavar="N", help="steps between checkpoints (default: only at the end)")


def _check(parser: argparse.ArgumentParser) -> None:
    """Check that a model trains on several ranks as it does in one process."""
    add = parser.add_argument
    _add_model_and_mesh(add)
    add("--steps", type=count, default=2, help="optimizer steps (default: 2)")
    _add_backend(add)


def _plan(parser: argparse.ArgumentParser) -> None:
    """Tell how much memory and traffic a sharded model needs, and which meshes fit, without loading it."""
    add, dtypes = parser.add_argument, ["float32", "bfloat16", "float16"]
    _add_model_and_mesh(add)
    add("--dtype", choices=dtypes, default="float32", help="of weights, gradients and optimizer state")
    add("--compute-dtype", choices=dtypes, help="of gathered weights and activations (default: --dtype)")
    add("--memory", type=size, metavar="SIZE", help="what one rank has, such as 80GB or 24GiB; a bare number is GiB")
    add("--tokens", type=count, default=1024, help="in one rank's batch, for --tp, --cp and --ep (default: 1024)")
    add("--json", action="store_true", help="print JSON, with sizes in bytes")


def _export(parser: argparse.ArgumentParser) -> None:
    """Turn a checkpoint into a folder that transformers, PEFT or safetensors opens."""
    add = parser.add_argument
    add("checkpoint", type=path, metavar="CHECKPOINT", help="a folder that sm.save wrote, on any mesh")
    add("folder", type=path, metavar="DIR", help="where to write the model")
    add("--max-shard-gb", type=positive(float), default=5, metavar="GB", help="size of one weights file (default: 5)")


def _merge(parser: argparse.ArgumentParser) -> None:
    """Merge LoRA adapters into their base model."""
    add = parser.add_argument
    add("adapters", metavar="ADAPTERS", help="a folder or hub name with adapters, such as the --out of train --lora")
    add("folder", type=path, metavar="DIR", help="where to write the model")
    add("--dtype", choices=["float32", "bfloat16"], default="float32", help="of the merged weights")


def _add_model_and_mesh(add: Callable[..., object]) -> None:
    add("--model", required=True, help="a model's hub name or folder")
    add("--ranks", type=count, default=2, metavar="N", help="ranks in all (default: 2)")
    add("--tp", type=count, default=1, metavar="N", help="ranks in each tensor-parallel group")
    add("--cp", type=count, default=1, metavar="N", help="ranks that share each sequence")
    add("--ep", type=count, default=1, metavar="N", help="ranks that divide each layer's experts")


def _add_backend(add: Callable[..., object]) -> None:
    add("--backend", type=backend, metavar="NAME", help="shm, gloo, nccl or simulated (default: the fastest)")


def positive(kind: Callable[[str], Any], or_zero: bool = False) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if 0 <= (value := kind(text)) < 2**63 and (value or or_zero):
                return value
        wanted = f"{'0 or ' * or_zero}a positive {'whole ' * (kind is int)}number"
        raise argparse.ArgumentTypeError(f"expected {wanted}, not {text!r}")

    return parse


count, whole = positive(int), positive(int, or_zero=True)


def probability(text: str) -> float:
    if (value := positive(float, or_zero=True)(text)) >= 1:
        raise argparse.ArgumentTypeError(f"expected a number from 0 up to 1, not {text!r}")
    return value


def names(text: str) -> list[str]:
    if not (found := text.replace(",", " ").split()):
        raise argparse.ArgumentTypeError("expected names with commas between them, but it is empty")
    return found


def path(text: str) -> Path:
    if not text:  # An unset shell variable, which would mean the present folder.
        raise argparse.ArgumentTypeError("expected a path, but it is empty")
    return Path(os.path.expanduser(text))  # a shell leaves the tilde of --out=~/model


def backend(text: str) -> str:
    usable = [factory.name for factory in sm.backends() if factory.is_available()]
    if text.lower() not in (usable := sorted({*usable, "simulated"})):
        raise argparse.ArgumentTypeError(f"this machine has {', '.join(usable)}, and not {text!r}")
    return text.lower()


def size(text: str) -> int:
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) *(?:([kmgt])(i?b?))?", text.strip().lower())
    if not found or not float(found[1]):
        raise argparse.ArgumentTypeError(f"expected a size such as 80GB, 24GiB or 512MiB, not {text!r}")
    return int(float(found[1]) * (1000 if found[3] == "b" else 1024) ** " kmgt".index(found[2] or "g"))
