"""Makes a model's head defer its logits where they are large. See Note [Deferred logits]."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh._torch.autograd import in_transform, is_plain_inference, own_parameters
from shardmesh._torch.tensor import hide_from_compiler
from shardmesh.parallel.check import Check, entry_for
from shardmesh.parallel.entry import Entry, EntryPoint
from shardmesh.tensor import DTensor
from shardmesh.tensor.logits import deferred_linear

_FEWEST_CLASSES = 1024
_LARGE = 2**24  # elements
# Deferring copies the weight, which is as large as the logits of one token for each input feature.
_TOKENS_PER_FEATURE = 2


class DeferringHead(EntryPoint):
    """The `forward` of the linear layer that gives the logits."""

    def __init__(self, module: nn.Linear, entry: Entry) -> None:
        super().__init__(module, "forward", entry)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or kwargs or len(args) != 1 or not self._defers(*args):
            return self.own(*args, **kwargs)
        assert self.entry is not None
        (x,), weight, replicas = args, self.module.weight, self.entry.replicas
        Check.of(self.entry).note_input("the head", x)
        casts = torch.is_autocast_enabled(x.device.type) and weight.dtype is not torch.float64
        dtype = torch.get_autocast_dtype(x.device.type) if casts else weight.dtype
        return deferred_linear(x, weight, self.module.bias, dtype, replicas if replicas.same_batch else None)

    @hide_from_compiler
    def _defers(self, x: Any) -> bool:
        weight, call = self.module.weight, None if self.entry is None else self.entry.current
        if type(x) not in (Tensor, DTensor) or x.is_nested or x.layout is not torch.strided or x.ndim < 2:
            return False
        tokens, (classes, features) = x.shape[:-1].numel(), weight.shape
        if tokens * classes < _LARGE or tokens < _TOKENS_PER_FEATURE * features or x.shape[-1] != features:
            return False
        if type(weight) is DTensor and (weight._owner is not None or list(weight.sharding.cutters) != [0]):
            return False
        is_generating = call is not None and (call.is_generate or call.outer is not None)
        # Gradients are also off inside an autograd function, which would give its history to the deferred tensor.
        is_eager = (torch.is_grad_enabled() or is_plain_inference()) and not in_transform()
        is_real = x.is_floating_point() and weight.is_floating_point() and x.device == weight.device and not x.is_meta
        return is_eager and is_real and not is_generating


def find_head(model: nn.Module, blocks: Sequence[nn.Module]) -> tuple[str, nn.Linear] | None:
    """The widest linear layer outside the repeated `blocks`, if it is an ordinary one and may score a vocabulary."""
    inside = {part for block in blocks if block is not model for part in block.modules() if part is not block}
    layers = [(name, x) for name, x in model.named_modules() if isinstance(x, nn.Linear) and x not in inside]
    if not layers:
        return None
    name, head = max(reversed(layers), key=lambda pair: pair[1].out_features)
    is_ordinary = type(head).forward is nn.Linear.forward and "forward" not in vars(head)
    is_wide = head.out_features >= _FEWEST_CLASSES and head.out_features > head.in_features
    has_plain_weight = type(own_parameters(head).get("weight")) is nn.Parameter
    return (name, head) if is_ordinary and is_wide and has_plain_weight else None


def defer_logits(model: nn.Module, head: nn.Linear) -> None:
    entry = entry_for(model)
    DeferringHead(head, entry)
    entry.undoers.append(_compute_logits_at_once)


def _compute_logits_at_once(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(point := vars(module).get("forward"), DeferringHead):
            point.remove()
