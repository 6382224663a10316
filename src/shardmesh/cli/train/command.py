"""What happens outside the ranks: checking the flags, starting the ranks, and ending with one message."""

import argparse
import contextlib
import os
from collections.abc import Iterator

import torch

import shardmesh as sm
from shardmesh.cli import merge
from shardmesh.cli.common import Refusal, refusing
from shardmesh.cli.failures import tell
from shardmesh.cli.train import adapters, checks, settings
from shardmesh.cli.train.data.cache import cache_folder
from shardmesh.cli.train.data.files import data_file
from shardmesh.cli.train.data.text import default_text
from shardmesh.cli.train.loop import Outcome, train
from shardmesh.cli.train.sources import Inputs
from shardmesh.comm.agreement import raising_together

_STOPPED = 130


def run(args: argparse.Namespace) -> int:
    outcome = _under_torchrun(args) if "RANK" in os.environ else _on_own_ranks(args)
    if outcome is Outcome.STOPPED:
        return _STOPPED
    if args.merge and os.environ.get("RANK", "0") == "0":  # now that the training state's memory is free
        merge.merge(adapters.folder(args), args.out, args.dtype)
    return 0


def _on_own_ranks(args: argparse.Namespace) -> Outcome:
    size = args.ranks or (0 if args.cpu else torch.cuda.device_count()) or 2
    with _prepared(args, size) as inputs:
        return sm.spawn(train, size, args, inputs, backend=args.backend)[0]


def _under_torchrun(args: argparse.Namespace) -> Outcome:
    with refusing(ValueError):
        world = sm.init(args.backend)
    try:
        with contextlib.ExitStack() as stack:
            with raising_together(world, "train"):
                inputs = stack.enter_context(_prepared(args, world.size))
            outcome = train(world, args, inputs)
    except (Refusal, sm.CheckpointError) as error:  # every rank has it, and one tells it
        if world.rank == 0:
            tell(str(error))
        world.barrier()  # torchrun ends all ranks as soon as one exits
        raise SystemExit(1) from None
    sm.shutdown()
    return outcome


@contextlib.contextmanager
def _prepared(args: argparse.Namespace, size: int) -> Iterator[Inputs]:
    """Refuses what can be refused before any work is done, completes the flags, and gives the files."""
    adapters.follow_saved_adapters(args)
    checks.check_flags(args, size)
    settings.fill_defaults(args)
    with contextlib.ExitStack() as stack:
        flag, path = ("--data", args.data) if args.data else ("--text", args.text)
        training = stack.enter_context(data_file(flag, path) if path else default_text())
        evaluation = args.eval_data and stack.enter_context(data_file("--eval-data", args.eval_data))
        yield Inputs(training, evaluation, stack.enter_context(cache_folder()))
