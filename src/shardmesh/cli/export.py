"""`shardmesh export`: a checkpoint as a model folder."""

import argparse

from shardmesh.cli.common import hf_extra
from shardmesh.integrations.exporting import export_checkpoint


def run(args: argparse.Namespace) -> None:
    try:
        export_checkpoint(args.checkpoint, args.folder, args.max_shard_gb * 1e9)
    except ModuleNotFoundError as error:
        hf_extra(error.name or "transformers")
        raise
    print(f"Wrote the model to {args.folder}.")
