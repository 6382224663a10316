"""Random functions give the values that one process would draw: every rank draws the whole, and keeps its part."""

from typing import Any

import torch
from torch import Tensor

from shardmesh._nested import tensors_in
from shardmesh._torch.tensor import SAMPLERS
from shardmesh.layout import DeviceMesh
from shardmesh.tensor.dispatch import planned
from shardmesh.tensor.dtensor import DTensor, shard_as, wrap
from shardmesh.tensor.generators import in_step
from shardmesh.tensor.registry import OPS, handler

_DRAWS = """
    bernoulli binomial multinomial normal poisson rrelu rrelu_ native_dropout torch.dropout torch.dropout_
    alpha_dropout feature_dropout feature_alpha_dropout svd_lowrank pca_lowrank lobpcg lstm gru rnn_tanh rnn_relu
    F.rrelu F.alpha_dropout F.feature_alpha_dropout F.gumbel_softmax F.multi_head_attention_forward
    F.fractional_max_pool2d F.fractional_max_pool2d_with_indices F.fractional_max_pool3d
    F.fractional_max_pool3d_with_indices alpha_dropout_ feature_dropout_ feature_alpha_dropout_ rand randn randint
    randperm
"""
_INITIALISERS = [torch.nn.init.normal_, torch.nn.init.uniform_, torch.nn.init.kaiming_uniform_]


@handler(_DRAWS)
@handler(SAMPLERS)
def draw(func: Any, *args: Any, **kwargs: Any) -> Any:
    """A draw that depends on its operands' values, which are gathered."""
    operands = [x for x in tensors_in(args, kwargs) if type(x) is DTensor]
    with in_step(DeviceMesh.joint([x.mesh for x in operands]), operands[0].device, kwargs.get("generator")):
        return planned(OPS[func], args, kwargs)


def _drawn(func: Any, x: DTensor, blank: Tensor, args: Any, kwargs: Any) -> DTensor:
    """`func` of a blank whole tensor, laid out like `x`."""
    with in_step(x.mesh, torch.device(kwargs.get("device") or x.device), kwargs.get("generator")):
        whole = func(blank, *args, **kwargs)
    layout = x.sharding.gradient
    local = shard_as(whole.detach(), layout, func.__name__)
    return wrap((local if layout.is_replicated else local.clone()).requires_grad_(whole.requires_grad), layout)


@handler("bernoulli_ cauchy_ exponential_ geometric_ log_normal_ normal_ random_ uniform_")
@handler(_INITIALISERS)
def fill(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    x, *rest = args or [kwargs.pop("tensor")]
    if tensors_in(rest, kwargs):
        return draw(func, x, *rest, **kwargs)
    # The functions of `nn.init` turn gradients off for themselves.
    with torch.set_grad_enabled(torch.is_grad_enabled() and func not in _INITIALISERS):
        return x.copy_(_drawn(func, x, x.stand_in(x.device), rest, kwargs))


@handler("rand_like randn_like randint_like")
def like(func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if type(input) is not DTensor or tensors_in(args, kwargs):
        return draw(func, input, *args, **kwargs)
    return _drawn(func, input, input.stand_in(input.device), args, kwargs)


@handler("F.dropout F.dropout1d F.dropout2d F.dropout3d")
def dropout(func: Any, x: DTensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if 0 <= p <= 1 and not (p and training):
        return x
    noise = _drawn(func, x, torch.ones_like(x.stand_in(x.device)), (p, training), {})
    return x.mul_(noise) if inplace else x * noise
