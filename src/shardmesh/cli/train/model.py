"""The mesh, and the sharded model with its tokenizer and optimizer."""

import argparse
import functools
import os
from typing import TYPE_CHECKING

import torch
from torch import nn

import shardmesh as sm
from shardmesh.cli.common import Refusal, mesh_shape, open_config, open_tokenizer, opening
from shardmesh.cli.train import checks
from shardmesh.cli.train.adapters import add_adapters
from shardmesh.cli.train.builtin import ByteTransformer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def make_mesh(args: argparse.Namespace) -> sm.DeviceMesh:
    return sm.DeviceMesh(mesh_shape(sm.world().size, args))


def inspect_model(args: argparse.Namespace) -> tuple["PreTrainedTokenizerBase | None", int]:
    """The tokenizer, and how many tokens the model takes, or 0 for any number. No weights are read."""
    if not args.model:
        return None, 0
    config = open_config(args.base)
    limit = max(0, getattr(config.get_text_config(), "max_position_embeddings", None) or 0)
    checks.check_model(args, config, limit)
    tokenizer = open_tokenizer(args.model, args.base)
    if args.chat_template:
        try:
            tokenizer.chat_template = args.chat_template.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise Refusal(f"cannot read --chat-template {os.fspath(args.chat_template)!r}: {error}.") from None
    return tokenizer, limit


def build_model(args: argparse.Namespace, mesh: sm.DeviceMesh, device: torch.device) -> nn.Module:
    config = sm.FSDPConfig(
        strategy=args.strategy,
        reshard_after_forward=not args.no_reshard,
        compute_dtype=args.compute_dtype and getattr(torch, args.compute_dtype),
        activation_checkpointing=args.activation_checkpointing,
        offload=args.offload,
        bucket_mb=args.bucket_mb,
        prefetch=args.prefetch,
        device=device,
    )
    dtype = getattr(torch, args.dtype)
    if not args.model:
        return sm.shard(ByteTransformer().to(dtype), mesh, config)
    prepare = functools.partial(add_adapters, args) if args.lora else None
    with opening(args.base) as transformers:
        options = {"dtype": dtype}
        if args.load_in_4bit:
            options["quantization_config"] = transformers.BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_use_double_quant=True,
                bnb_4bit_compute_dtype=config.compute_dtype or dtype,
            )
        return sm.from_pretrained(
            transformers.AutoModelForCausalLM, args.base, mesh, config, prepare=prepare, **options
        )


def build_optimizer(args: argparse.Namespace, model: nn.Module) -> torch.optim.AdamW:
    """On rows, biases and the scales of norms are spared weight decay: they are the second group."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [[p for p in trained if p.ndim > 1], [p for p in trained if p.ndim <= 1]] if args.data else [trained]
    return torch.optim.AdamW([{"params": group} for group in groups if group], fused=True)


def set_rates(optimizer: torch.optim.Optimizer, lr: float, weight_decay: float) -> None:
    """Flags decide these at every step, whatever a checkpoint has restored."""
    for index, group in enumerate(optimizer.param_groups):
        group.update(lr=lr, weight_decay=0.0 if index else weight_decay)
