"""The `shardmesh` command. `options` has the flags, and each subcommand is a module with `run(args)`."""

import importlib
import io
import sys
from collections.abc import Sequence

from shardmesh.cli.failures import explain, tell
from shardmesh.cli.options import make_parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # for a terminal that has only ASCII
    args = make_parser().parse_args(argv)
    try:
        return importlib.import_module(f"{__name__}.{args.command}").run(args) or 0
    except Exception as error:
        if (message := explain(error)) is None:
            raise
        tell(message)
        return 1
    except KeyboardInterrupt:
        return 130
