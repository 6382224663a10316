"""Turn a checkpoint into a folder that transformers, PEFT or safetensors opens."""

import argparse
from pathlib import Path

from shardmesh.cli.common import hf_extra, positive
from shardmesh.integrations.exporting import MAX_SHARD_SIZE, export_checkpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, metavar="CHECKPOINT", help="a folder that sm.save wrote, on any mesh")
    parser.add_argument("folder", type=Path, metavar="DIR", help="where to write the model")
    parser.add_argument(
        "--max-shard-gb",
        type=positive(float),
        default=MAX_SHARD_SIZE / 1e9,
        metavar="GB",
        help="split the weights into files of this size (default: %(default)g)",
    )


def run(args: argparse.Namespace) -> None:
    try:
        export_checkpoint(args.checkpoint, args.folder, args.max_shard_gb * 1e9)
    except ModuleNotFoundError as error:
        hf_extra(error.name or "transformers")
        raise
    print(f"Wrote the model to {args.folder}.")
