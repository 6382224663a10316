"""The flags of `shardmesh train`."""

import argparse

from shardmesh.cli.common import add_backend_argument, count, path, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", help="a causal language model's hub name or folder (default: a small built-in transformer)")
    add("--text", type=path, metavar="FILE", help="UTF-8 text to train on (default: Python's own documentation)")
    add("--out", type=path, metavar="DIR", help="where to write the trained model")
    add("--ranks", type=count, help="processes to start (default: one for each GPU, or 2; under torchrun, its own)")
    add("--steps", type=count, help="optimizer steps (default: 300 for the built-in model, else 20)")
    add("--batch-size", type=count, help="sequences for each data-parallel rank (default: 8 built-in, else 1)")
    add("--seq-len", type=count, help="tokens in a sequence (default: 64 built-in, else 128)")
    add("--lr", type=positive(float), help="AdamW's learning rate (default: 3e-3 built-in, 5e-4 with LoRA, else 5e-5)")
    add("--accumulate", type=count, default=1, metavar="N", help="batches in one step, weighted by their tokens")
    add("--lora", type=count, metavar="RANK", help="train LoRA adapters of this rank, and write only those")
    add(
        "--seed",
        type=positive(int, or_zero=True),
        default=1,
        help="for the data order, new weights and dropout (default: 1)",
    )

    add = parser.add_argument_group("sharding").add_argument
    add("--tp", type=count, default=1, metavar="N", help="ranks in each tensor-parallel group")
    add("--replicas", type=count, default=1, metavar="N", help="keep N copies, each sharded over its own ranks")
    add("--strategy", choices=["full", "layerwise", "replicate"], default="full")
    add("--dtype", choices=["float32", "bfloat16"], default="float32", help="of the model's weights")
    add("--compute-dtype", choices=["bfloat16", "float16"], help="mixed precision: the weights keep their dtype")
    add("--activation-checkpointing", action="store_true", help="recompute each block in backward")
    add("--no-reshard", action="store_true", help="keep gathered weights from forward until backward")
    add("--offload", action="store_true", help="keep shards and optimizer state in host memory")
    add("--bucket-mb", type=positive(float, or_zero=True), default=25, metavar="MIB", help="size of one exchange")
    add("--prefetch", type=positive(int, or_zero=True), default=1, metavar="N", help="buckets gathered ahead")
    add_backend_argument(add)
    add("--cpu", action="store_true", help="use no GPU, even if there are some")

    add = parser.add_argument_group("resuming").add_argument
    add("--checkpoint", type=path, metavar="DIR", help="save here, and resume from here if there is a checkpoint")
    add("--save-every", type=count, metavar="N", help="steps between checkpoints (default: only at the end)")


def fill_defaults(args: argparse.Namespace) -> None:
    pretrained = {"steps": 20, "batch_size": 1, "seq_len": 128, "lr": 5e-4 if args.lora else 5e-5}
    builtin = {"steps": 300, "batch_size": 8, "seq_len": 64, "lr": 3e-3}
    for name, value in (pretrained if args.model else builtin).items():
        if getattr(args, name) is None:
            setattr(args, name, value)
