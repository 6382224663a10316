"""What the commands share: argument types, finding a model, and refusing with one message."""

import argparse
import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import shardmesh as sm


class Refusal(Exception):
    """A mistake that the user can mend. It is shown as one message, with no traceback."""


@contextlib.contextmanager
def together(world: sm.Group) -> Iterator[None]:
    """If any rank refuses in here, all refuse for that reason."""
    reason = None
    try:
        yield
    except Refusal as error:
        reason = str(error)
    if reason := next(filter(None, world.all_gather_object(reason)), None):
        raise Refusal(reason)


@contextlib.contextmanager
def refusing(*kinds: type[Exception]) -> Iterator[None]:
    """For errors whose own message tells the user enough."""
    try:
        yield
    except kinds as error:
        raise Refusal(str(error)) from None


def tell(error: Exception) -> None:
    print(f"shardmesh: {error}", file=sys.stderr, flush=True)


def positive(kind: Callable[[str], Any], or_zero: bool = False) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if 0 <= (value := kind(text)) < 2**63 and (value or or_zero):
                return value
        wanted = f"{'0 or ' * or_zero}a positive {'whole ' * (kind is int)}number"
        raise argparse.ArgumentTypeError(f"expected {wanted}, not {text!r}")

    return parse


count = positive(int)


def path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # a shell leaves the tilde of --out=~/model


def backend(text: str) -> str:
    usable = [factory.name for factory in sm.backends() if factory.is_available()]
    if text.lower() not in (usable := sorted({*usable, "simulated"})):
        raise argparse.ArgumentTypeError(f"this machine has {', '.join(usable)}, and not {text!r}")
    return text.lower()


def add_mesh_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="a model's hub name or folder")
    parser.add_argument("--ranks", type=count, default=2, metavar="N", help="ranks in all (default: 2)")
    parser.add_argument("--tp", type=count, default=1, metavar="N", help="ranks in each tensor-parallel group")


def add_backend_argument(add: Callable[..., object]) -> None:
    add("--backend", type=backend, metavar="NAME", help="shm, gloo, nccl or simulated (default: the fastest)")


def mesh_shape(ranks: int, tp: int) -> dict[str, int]:
    if ranks % tp:
        raise Refusal(f"{ranks} ranks do not divide by --tp {tp}. Make --ranks a multiple of it.")
    return {"dp": ranks // tp, "tp": tp}


def open_config(name: str) -> Any:
    """Never runs code that comes with a model, about which transformers would ask on every rank."""
    with opening(name) as transformers:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def model_class(config: Any) -> Any:
    """The class that the model was saved from; failing that, its language model, or else its bare network."""
    transformers = hf_extra("transformers")
    saved = getattr(transformers, (config.architectures or [""])[0], None)
    for kinds in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING):
        saved = saved or kinds.get(type(config), None)
    if saved is None:
        raise ValueError(f"transformers has no model for a {type(config).__name__}")
    return saved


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
