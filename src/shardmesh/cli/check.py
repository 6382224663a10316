"""`shardmesh check`: the parity check on a transformers model, with inputs that it makes up."""

import argparse
import sys
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import shardmesh as sm
from shardmesh._nested import tensors_in
from shardmesh.cli.common import Refusal, mesh_shape, model_class, open_config, opening, refusing


def run(args: argparse.Namespace) -> int:
    shape = mesh_shape(args.ranks, args)
    with opening(args.model):  # before any rank starts
        model_class(open_config(args.model))
    build = partial(_build, args.model)
    try:
        sm.testing.assert_parity(build, _shard, _loss, shape, steps=args.steps, backend=args.backend)
    except AssertionError as difference:
        print(f"{args.model} differs from one process.\n{difference}", file=sys.stderr)
        return 1
    print(f"{args.model} matches one process on the mesh {shape}: losses, gradients and weights, {args.steps} steps.")
    return 0


def _build(name: str) -> Any:
    with opening(name):
        return model_class(open_config(name)).from_pretrained(name, dtype=torch.float32).to(sm.device())


def _shard(model: Any, mesh: sm.DeviceMesh) -> Any:
    with refusing(ValueError):
        return sm.shard(model, mesh)


def _loss(model: Any, batch: int) -> Tensor:
    """Random inputs of the kind that the model takes, and cross-entropy of its scores with random targets."""
    config, kind = model.config, model.main_input_name
    vocabulary = getattr(config.get_text_config(), "vocab_size", 0)
    if kind == "input_ids":
        inputs = {kind: torch.randint(vocabulary, (2, 16))}
    elif kind == "pixel_values":
        size = getattr(config, "image_size", 224)
        sides = [size, size] if isinstance(size, int) else size
        inputs = {kind: torch.randn(2, getattr(config, "num_channels", 3), *sides)}
    else:
        raise Refusal(
            f"check makes up token ids and images, but this model takes {kind}. Use sm.testing.assert_parity."
        )
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.randint(vocabulary or 2, (2, 8))
    # A slice of transformers' output is a tuple.
    outputs = tensors_in(model(**{name: value.to(sm.device()) for name, value in inputs.items()})[:], {})
    # A mixture of experts may put its balancing loss before the scores.
    balancing = sum(x for x in outputs if x.ndim == 0)
    scores = next(x for x in outputs if x.ndim > 1).flatten(0, -2)
    if scores.shape[1] == 1:
        return scores.square().mean() + balancing
    return F.cross_entropy(scores, torch.randint(scores.shape[1], scores.shape[:1]).to(scores.device)) + balancing
