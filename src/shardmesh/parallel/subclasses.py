"""Which parameters are more than their values, and so cannot be cut into shards."""

import torch
from torch import Tensor

from shardmesh._torch.tensor import inner_tensors
from shardmesh.tensor import DTensor


def why_whole(parameter: Tensor) -> str:
    """Why the parameter must stay whole on every rank, as it is. It is empty for one that can be sharded."""
    kind = type(parameter)
    if kind is DTensor:
        return ""
    if inner_tensors(parameter) is not None:
        return f"{kind.__name__} wraps other tensors"
    if parameter.layout is not torch.strided or parameter.is_nested or parameter.is_quantized:
        return "it is not a dense tensor"
    # A class that has its own way to move keeps more than its values, as bitsandbytes' do beside their packed bytes.
    if kind.to is not Tensor.to:
        return f"{kind.__name__} packs its values"
    return ""
