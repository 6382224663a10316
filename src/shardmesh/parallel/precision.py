"""Casts the inputs of a call under mixed precision."""

import torch
from torch import Tensor

from shardmesh._nested import map_tensors
from shardmesh.parallel.entry import Call, Stage, Step


class CastInputs(Step):
    """Casts what comes from outside, once. What the model computes in float32 stays so, as under `model.to(dtype)`."""

    stage = Stage.INPUTS

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def enter(self, call: Call) -> None:
        if not call.is_generate:
            call.args, call.kwargs = map_tensors(self._cast, (call.args, dict(call.kwargs)), undo=call)

    def _cast(self, x: Tensor) -> Tensor:
        return x.to(self._dtype) if x.is_floating_point() else x
