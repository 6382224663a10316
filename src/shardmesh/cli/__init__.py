"""The `shardmesh` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
from collections.abc import Sequence

from shardmesh.cli import check, export, plan, train
from shardmesh.cli.common import Refusal, tell
from shardmesh.errors import CheckpointError, CommunicationError

_COMMANDS = {"train": train, "check": check, "plan": plan, "export": export}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="shardmesh", description="Sharded training for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").splitlines()[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    args = parser.parse_args(argv)
    try:
        return _COMMANDS[args.command].run(args) or 0
    except (Refusal, CheckpointError, CommunicationError) as error:
        tell(error)
        return 1
    except KeyboardInterrupt:
        return 130
