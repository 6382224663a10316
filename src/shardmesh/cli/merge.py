"""`shardmesh merge`: LoRA adapters and their base model, as one ordinary model."""

import argparse
import os
from pathlib import Path

import torch

import shardmesh as sm
from shardmesh.cli.common import Refusal, hf_extra, open_adapter_config, open_tokenizer, opening


def run(args: argparse.Namespace) -> None:
    merge(args.adapters, args.folder, args.dtype)


def merge(adapters: str | Path, folder: Path, dtype: str) -> None:
    """Runs in one process, with the whole model in host memory."""
    adapters = os.fspath(adapters)
    config = open_adapter_config(adapters)
    if config is None:
        raise Refusal(f"{adapters!r} has no adapter_config.json. Give the --out of a run with --lora.")
    base = config["base_model_name_or_path"]
    if (folder / "adapter_config.json").exists() or (folder.exists() and os.path.isdir(base) and folder.samefile(base)):
        raise Refusal(f"{str(folder)!r} has adapters or their base model, which would be lost. Give another folder.")
    tokenizer = open_tokenizer(adapters, base)
    with opening(base) as transformers:
        model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=getattr(torch, dtype))
    with opening(adapters):
        model = hf_extra("peft").PeftModel.from_pretrained(model, adapters, torch_device="cpu")
    sm.export(folder, model.merge_and_unload(), tokenizer=tokenizer)
    print(f"Wrote the merged model to {folder}.")
