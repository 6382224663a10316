"""What `shardmesh train` refuses: above all, whatever would train the wrong thing or lose a user's files."""

import argparse
import importlib.util
import itertools
import os
import tempfile
from typing import TYPE_CHECKING

from shardmesh.cli.common import Refusal, hf_extra, mesh_shape
from shardmesh.cli.train import adapters

if TYPE_CHECKING:
    from transformers import PretrainedConfig

_NEEDS = {
    "--model NAME": ("--lora", "--data", "--eval-data", "--chat-template"),
    "--lora RANK": ("--lora-alpha", "--lora-dropout", "--lora-targets", "--load-in-4bit", "--merge"),
    "--out DIR": ("--merge",),
    "--eval-data FILE": ("--eval-every",),
    "--checkpoint DIR": ("--save-every",),
}
"""Each flag, and those that mean nothing without it."""


def check_flags(args: argparse.Namespace, size: int) -> None:
    if args.ranks not in (None, size):
        raise Refusal(f"--ranks is {args.ranks}, but torchrun started {size}. Leave --ranks out.")
    mesh_shape(size, args)
    if args.model == "":
        raise Refusal("--model is empty. Name a model, or leave the flag out for the built-in one.")
    if args.data and args.text:
        raise Refusal("--data and --text are two ways to give what is learnt. Leave one out.")
    for needed, flags in _NEEDS.items():
        for flag in flags:
            if _is_given(args, flag) and not _is_given(args, needed.split()[0]):
                raise Refusal(f"{flag} needs {needed} too. Add that, or leave {flag} out.")
    if args.load_in_4bit and not importlib.util.find_spec("bitsandbytes"):
        raise Refusal('--load-in-4bit needs bitsandbytes: pip install ".[bitsandbytes]" in the shardmesh checkout.')
    if args.dtype != "float32" and args.compute_dtype:
        raise Refusal("--compute-dtype needs float32 weights to update. Leave --dtype out.")
    for flag, folder in (("--out", args.out), ("--checkpoint", args.checkpoint)):
        try:
            if folder is not None:
                tempfile.TemporaryFile(dir=next(filter(os.path.lexists, (folder, *folder.parents)))).close()
        except OSError as error:
            raise Refusal(f"cannot write to {flag} {str(folder)!r}: {error.strerror}.") from None
    if args.out and args.out.exists():
        _check_out(args)


def _is_given(args: argparse.Namespace, flag: str) -> bool:
    return bool(getattr(args, flag.removeprefix("--").replace("-", "_")))


def _check_out(args: argparse.Namespace) -> None:
    """An export may replace one of its own kind. Beside another kind, a loader would mix the two."""
    out = args.out
    for model, written in itertools.product({args.model, args.base}, {out, adapters.folder(args)}):
        if model and os.path.isdir(model) and written.exists() and written.samefile(model):
            raise Refusal(f"--out {str(out)!r} has the files of --model, which would be lost. Give another folder.")
    found = {name for name in ("config.json", "adapter_config.json") if (out / name).exists()}
    found |= {"model.safetensors" for _ in out.glob("model.safetensors*")}
    ours = {"model.safetensors", "config.json"} if args.model else {"model.safetensors"}
    if args.lora and not args.merge:
        ours = {"adapter_config.json"}
    if found and found != ours:
        raise Refusal(
            f"--out {str(out)!r} has {' and '.join(sorted(found))} of another kind of model or program. "
            "Give another folder."
        )


def check_model(args: argparse.Namespace, config: "PretrainedConfig", limit: int) -> None:
    # transformers gives these a causal head too, but BERT's would see the very token that it is to predict.
    is_encoder = type(config) in hf_extra("transformers").MODEL_FOR_MASKED_LM_MAPPING
    if getattr(config, "is_encoder_decoder", False) or (is_encoder and not getattr(config, "is_decoder", False)):
        raise Refusal(f"{args.model} ({config.model_type}) is not a causal language model. Name one, such as GPT-2.")
    if limit and (args.seq_len or 0) > limit:
        raise Refusal(f"--seq-len is {args.seq_len}, but {args.model} takes at most {limit} tokens.")
