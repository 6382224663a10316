"""The values of the flags that were not given, and the learning rate of each step."""

import argparse
import math

from shardmesh.cli.common import Refusal
from shardmesh.cli.train.data.order import Order

_SHORTEST, _LONGEST = 512, 2048
_WARMUP = 0.05
"""The part of a run on rows that warms up."""


def fill_defaults(args: argparse.Namespace) -> None:
    """Fills all but --seq-len for rows, which depends on them, and --warmup, which depends on the steps."""
    defaults: dict[str, object] = {"steps": 20, "batch_size": 1, "seq_len": 128, "lr": 5e-4 if args.lora else 5e-5}
    defaults |= {"schedule": "constant", "warmup": 0}
    if not args.model:
        defaults |= {"steps": 300, "batch_size": 8, "seq_len": 64, "lr": 3e-3}
    if args.data:
        defaults |= {"steps": None, "seq_len": None, "schedule": "cosine", "warmup": None}
        defaults |= {"epochs": None if args.steps else 3}
    if args.epochs:
        defaults |= {"steps": None}
    for name, value in defaults.items():
        if getattr(args, name) is None:
            setattr(args, name, value)


def fitting_length(longest_row: int, model_limit: int) -> int:
    """The default --seq-len for rows. Short packs give a small file enough steps to learn from."""
    length = min(max(_SHORTEST, 1 << (longest_row - 1).bit_length()), _LONGEST)
    return min(length, model_limit or length)


def last_step(args: argparse.Namespace, order: Order, done: int, position: int) -> int:
    """Where --steps or --epochs ends the run, whichever does so first."""
    if args.steps and done > args.steps:
        raise Refusal(
            f"{args.checkpoint} is at step {done}, past --steps {args.steps}. "
            "--steps counts from the first start, so raise it to go on."
        )
    if not args.epochs:
        return args.steps
    if (left := order.steps_left(position, args.epochs)) < 0:
        raise Refusal(
            f"{args.checkpoint} is past --epochs {args.epochs}, which counts from the first start. Raise it to go on."
        )
    return min(done + left, args.steps or done + left)


def learning_rate(args: argparse.Namespace, step: int, steps: int) -> float:
    """For a step that counts from 1. It rises to --lr, and then falls towards 0, so that no step is wasted."""
    warmup = math.ceil(_WARMUP * steps) if args.warmup is None else args.warmup
    if step <= warmup:
        return args.lr * step / warmup
    progress = (step - 1 - warmup) / (steps - warmup)
    factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return args.lr * factors[args.schedule]
