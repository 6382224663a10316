"""The way out of a split model: results are plain tensors wherever that needs no gathering."""

from typing import Any

from torch import Tensor, nn

from shardmesh._nested import map_tensors
from shardmesh._torch.tensor import hide_from_compiler
from shardmesh.layout import DeviceMesh
from shardmesh.parallel.entry import Entry, EntryPoint
from shardmesh.parallel.tp.forwards import Forward


class ModelForward(Forward):
    """The `forward` of the whole model, or of one inside it that generates. `sequence` says if tokens are split."""

    def __init__(self, module: nn.Module, entry: Entry, mesh: DeviceMesh, sequence: bool) -> None:
        super().__init__(module, entry, mesh, f"{type(module).__name__}.forward")
        self.sequence = sequence

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.hand_out(self.own(*args, **kwargs))

    @hide_from_compiler
    def hand_out(self, result: Any) -> Any:
        call = None if self.entry is None else self.entry.current
        is_generating = call is not None and (call.is_generate or call.outer is not None)

        def leave(x: Any) -> Tensor:
            if not self.is_local(x):
                return x
            cut = x.sharding.cutters
            by_sequence = self.sequence and x.ndim <= 3 and x.ndim - 2 in cut
            # Sampling wants all of one row of logits. Heads in a KV cache, which has four dimensions, stay put.
            return self.whole(x) if not cut or by_sequence or (is_generating and x.ndim - 1 in cut) else x

        return map_tensors(leave, result)


class Generate(EntryPoint):
    """While this runs, the model's logits are gathered, so that choosing a token is ordinary PyTorch."""

    def __init__(self, forward: ModelForward, entry: Entry) -> None:
        super().__init__(forward.module, "generate", entry)
        self._forward = forward

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._forward.hand_out(self.own(*args, **kwargs))
