"""What `shardmesh train` refuses: above all, whatever would train the wrong thing or lose a user's files."""

import argparse
import hashlib
import os
import tempfile
from typing import Any

from torch import Tensor

import shardmesh as sm
from shardmesh.cli.common import Refusal, hf_extra


def check_flags(args: argparse.Namespace, size: int) -> None:
    if args.ranks not in (None, size):
        raise Refusal(f"--ranks is {args.ranks}, but torchrun started {size}. Leave --ranks out.")
    if size % (args.tp * args.replicas):
        raise Refusal(f"{size} ranks do not divide by --tp {args.tp} times --replicas {args.replicas}. Change --ranks.")
    if args.model == "":
        raise Refusal("--model is empty. Name a model, or leave the flag out for the built-in one.")
    if args.lora and not args.model:
        raise Refusal("--lora adapts a pretrained model. Name one with --model.")
    if args.dtype != "float32" and args.compute_dtype:
        raise Refusal("--compute-dtype needs float32 weights to update. Leave --dtype out.")
    if args.save_every and not args.checkpoint:
        raise Refusal("--save-every needs a place to save. Add --checkpoint DIR.")
    for flag, folder in (("--out", args.out), ("--checkpoint", args.checkpoint)):
        try:
            if folder is not None:
                tempfile.TemporaryFile(dir=next(filter(os.path.lexists, (folder, *folder.parents)))).close()
        except OSError as error:
            raise Refusal(f"cannot write to {flag} {str(folder)!r}: {error.strerror}.") from None
    if args.out and args.out.exists():
        _check_out(args)


def _check_out(args: argparse.Namespace) -> None:
    """An export may replace one of its own kind. Beside another kind, a loader would mix the two."""
    out = args.out
    if args.model and os.path.isdir(args.model) and out.samefile(args.model):
        raise Refusal(f"--out {str(out)!r} is the folder of --model, which would be lost. Give another folder.")
    found = {name for name in ("config.json", "adapter_config.json") if (out / name).exists()}
    found |= {"model.safetensors" for _ in out.glob("model.safetensors*")}
    ours = {"adapter_config.json"} if args.lora else {"model.safetensors", *(["config.json"] if args.model else [])}
    if found and found != ours:
        raise Refusal(
            f"--out {str(out)!r} has {' and '.join(sorted(found))} of another kind of model or program. "
            "Give another folder."
        )


def check_model(args: argparse.Namespace, config: Any) -> None:
    # transformers gives these a causal head too, but BERT's would see the very token that it is to predict.
    is_encoder = type(config) in hf_extra("transformers").MODEL_FOR_MASKED_LM_MAPPING
    if getattr(config, "is_encoder_decoder", False) or (is_encoder and not getattr(config, "is_decoder", False)):
        raise Refusal(f"{args.model} ({config.model_type}) is not a causal language model. Name one, such as GPT-2.")
    if args.seq_len > (limit := getattr(config.get_text_config(), "max_position_embeddings", None) or 0) > 0:
        raise Refusal(f"--seq-len is {args.seq_len}, but {args.model} takes at most {limit} tokens.")


def check_tokenizer(args: argparse.Namespace, tokenizer: Any) -> None:
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one where it finds no files
        raise Refusal(f"{args.model} has no tokenizer. Save one beside the model, with its save_pretrained.")


def describe_run(args: argparse.Namespace, tokens: Tensor, world: sm.Group) -> dict[str, Any]:
    """What must stay the same for a checkpoint's weights and place in the data to keep their meaning."""
    text = f"{len(tokens):,} tokens (hash {hashlib.sha256(tokens.numpy().data).hexdigest()[:12]})"
    data = {"--text": text, "--seq-len": args.seq_len, "--seed": args.seed}
    first, *others = world.all_gather_object(data)
    for rank, theirs in enumerate(others, 1):
        if changes := _changes(first, theirs, "on rank 0", f"on rank {rank}"):
            raise Refusal(f"the ranks would read different data: {changes}. Give every host the same text and flags.")
    model = os.path.abspath(args.model) if args.model and os.path.isdir(args.model) else args.model
    return {"--model": model or "not given", "--lora": args.lora or "not given", "--dtype": args.dtype, **data}


def check_checkpoint(args: argparse.Namespace, run: dict[str, Any], saved: Any) -> None:
    if not isinstance(saved, dict) or saved.keys() != {"step", "position", "scaler", "run"}:
        raise Refusal(f"{args.checkpoint} was not saved by shardmesh train. Give --checkpoint another folder.")
    if changes := _changes(saved["run"], run, "there", "here"):
        raise Refusal(
            f"{args.checkpoint} is the checkpoint of another run: {changes}.\n"
            "Resume with what that run had, or give --checkpoint another folder to start anew."
        )
    if saved["step"] > args.steps:
        raise Refusal(
            f"{args.checkpoint} is at step {saved['step']}, past --steps {args.steps}. "
            "--steps counts from the first start, so raise it to go on."
        )


def _changes(old: dict[str, Any], new: dict[str, Any], there: str, here: str) -> str:
    return "; ".join(f"{flag} is {old[flag]} {there}, but {new[flag]} {here}" for flag in old if old[flag] != new[flag])
