"""What the commands share: finding a model, and refusing with one message."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from typing import Any


class Refusal(Exception):
    """A mistake that the user can mend. It is shown as one message, with no traceback."""


@contextlib.contextmanager
def refusing(*kinds: type[Exception]) -> Iterator[None]:
    """For errors whose own message tells the user enough."""
    try:
        yield
    except kinds as error:
        raise Refusal(str(error)) from None


def tell(error: Exception) -> None:
    print(f"shardmesh: {error}", file=sys.stderr, flush=True)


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
