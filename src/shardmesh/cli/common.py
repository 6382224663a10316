"""What the commands share: argument types, finding a model, and refusing with one message."""

import argparse
import contextlib
import importlib
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import shardmesh as sm


class Refusal(Exception):
    """A mistake that the user can mend. It is shown as one message, with no traceback."""


@contextlib.contextmanager
def refusing_once(world: sm.Group) -> Iterator[None]:
    """If any rank refuses in here, all stop, and the first rank alone tells why."""
    reason = None
    try:
        yield
    except (Refusal, sm.CheckpointError) as error:
        reason = str(error)
    if reason := next(filter(None, world.all_gather_object(reason)), None):
        if world.rank == 0:
            print(f"shardmesh: {reason}", file=sys.stderr, flush=True)
        world.barrier()  # torchrun ends all ranks as soon as one exits
        raise SystemExit(1)


def positive(kind: Callable[[str], Any]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if 0 < (value := kind(text)) < math.inf:
                return value
        raise argparse.ArgumentTypeError(f"expected a positive {'whole ' * (kind is int)}number, not {text!r}")

    return parse


def hf_extra(name: str) -> Any:
    """Imports transformers or peft."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise Refusal(
            f'this needs {error.name}, which is not installed. Install the "hf" extra: '
            'pip install ".[hf]" in the shardmesh checkout.'
        ) from None


@contextlib.contextmanager
def opening(model: str) -> Iterator[Any]:
    """Gives transformers, quietened, and turns its failure to open `model` into a refusal."""
    transformers = hf_extra("transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except (OSError, ValueError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise Refusal(
            f"cannot open the model {model!r}: {reason}\n"
            "--model takes the name of a model on the Hugging Face hub, or a folder that save_pretrained wrote."
        ) from None
