"""What the commands share: finding a model, and refusing with one message."""

import argparse
import contextlib
import errno
import importlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Refusal(Exception):
    """A mistake that the user can mend. It is shown as one message, with no traceback."""


@contextlib.contextmanager
def refusing(*kinds: type[Exception]) -> Iterator[None]:
    """For errors whose own message tells the user enough."""
    try:
        yield
    except kinds as error:
        raise Refusal(str(error)) from None


def mesh_shape(ranks: int, args: argparse.Namespace) -> dict[str, int]:
    """The axes that the flags ask for. "dp" takes the ranks that are left."""
    axes = {name: size for name in ("ep", "cp") if (size := getattr(args, name)) > 1} | {"tp": args.tp}
    copies = {"replica": args.replicas} if "replicas" in args else {}
    taken = math.prod((axes | copies).values())
    if ranks % taken:
        flags = [f"--{name} {size}" for name, size in reversed(axes.items())]
        flags += [f"--replicas {size}" for size in copies.values()]
        raise Refusal(f"{ranks} ranks do not divide by {' times '.join(flags)}. Make --ranks a multiple of it.")
    return {**copies, "dp": ranks // taken, **axes}


def open_config(name: str) -> Any:
    """Never runs code that comes with a model, about which transformers would ask on every rank."""
    with opening(name) as transformers:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def open_adapter_config(name: str) -> dict[str, Any] | None:
    """The settings of the LoRA adapters that `name` has, if it has adapters."""
    with opening(name) as transformers:
        found = transformers.utils.find_adapter_config_file(name)
        config = found and json.loads(Path(found).read_bytes())
    if config and not (config.get("peft_type") == "LORA" and config.get("base_model_name_or_path")):
        raise Refusal(f"the adapters of {name} are not LoRA's, or name no base model. Merge them with PEFT first.")
    return config or None


def open_tokenizer(name: str, base: str) -> "PreTrainedTokenizerBase":
    """That of `name`. Adapters may have none of their own, and then take that of their `base`."""
    with opening(name) as transformers:
        if name != base and not transformers.models.auto.tokenization_auto.get_tokenizer_config(name):
            name = base
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one where it finds no files
        raise Refusal(f"{name} has no tokenizer. Save one beside the model, with its save_pretrained.")
    return tokenizer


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
    """Imports transformers, peft or datasets."""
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
        if getattr(error, "errno", None) in (errno.ENOMEM, errno.EMFILE):  # no fault of the model's
            raise
        reason = str(error).strip().partition("\n")[0]
        raise Refusal(
            f"cannot open the model {model!r}: {reason}\n"
            "--model takes the name of a model on the Hugging Face hub, or a folder that save_pretrained wrote."
        ) from None
