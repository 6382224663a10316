"""The `shardmesh` command. `options` has the flags, and each subcommand is a module with `run(args)`."""

import importlib
from collections.abc import Sequence

from shardmesh.cli.common import Refusal, tell
from shardmesh.cli.options import make_parser
from shardmesh.errors import CheckpointError, CommunicationError


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    try:
        return importlib.import_module(f"{__name__}.{args.command}").run(args) or 0
    except (Refusal, CheckpointError, CommunicationError) as error:
        tell(error)
        return 1
    except KeyboardInterrupt:
        return 130
