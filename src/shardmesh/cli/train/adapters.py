"""LoRA: new adapters, or those of an earlier run that is given as --model."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING

from shardmesh.cli.common import Refusal, hf_extra, open_adapter_config, refusing

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel


def follow_saved_adapters(args: argparse.Namespace) -> None:
    """Sets `args.base`, the model with the weights. Where --model has adapters, they go on training as they are."""
    args.base = args.model
    saved = open_adapter_config(args.model) if args.model else None
    if saved is None:
        return
    is_changed = args.lora not in (None, saved["r"]) or args.lora_alpha not in (None, saved["lora_alpha"])
    if is_changed or args.lora_targets:
        raise Refusal(
            f"{args.model} has adapters of rank {saved['r']} and alpha {saved['lora_alpha']}, which go on training as "
            "they are. Leave the --lora flags out or, to start new adapters, run shardmesh merge first."
        )
    args.base, args.lora = saved["base_model_name_or_path"], saved["r"]


def add_adapters(args: argparse.Namespace, model: "PreTrainedModel") -> "PeftModel":
    peft = hf_extra("peft")
    if os.path.isdir(args.base):  # The adapters name their base, and are opened from any working folder.
        model.name_or_path = os.path.abspath(args.base)
    if args.base != args.model:
        config = peft.PeftConfig.from_pretrained(args.model)
        if args.lora_dropout is not None:
            config.lora_dropout = args.lora_dropout
        return peft.PeftModel.from_pretrained(model, args.model, is_trainable=True, config=config, torch_device="cpu")
    _check_targets(args.lora_targets or [], model)
    config = peft.LoraConfig(
        r=args.lora,
        lora_alpha=args.lora_alpha or 2 * args.lora,
        lora_dropout=args.lora_dropout or 0.0,
        target_modules=args.lora_targets or "all-linear",
        task_type="CAUSAL_LM",
    )
    with refusing(ValueError):
        return peft.get_peft_model(model, config)


def _check_targets(targets: list[str], model: "PreTrainedModel") -> None:
    """PEFT passes over a name that matches nothing, as long as another one matches."""
    layers = [name for name, module in model.named_modules() if getattr(getattr(module, "weight", None), "ndim", 0) > 1]
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            names = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
            raise Refusal(f"--lora-targets has {target!r}, but the model's layers are named {names}.")


def folder(args: argparse.Namespace) -> Path:
    """Where the ranks write what they trained. With --merge, --out itself gets the merged model."""
    return args.out / "adapters" if args.merge else args.out
