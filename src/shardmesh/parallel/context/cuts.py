"""Where a sequence is cut: the ids of an embedding, and the input of a block that got it whole."""

from typing import Any

import torch
from torch import Tensor, nn

from shardmesh._torch.autograd import in_transform
from shardmesh._torch.tensor import hide_from_compiler, version
from shardmesh.layout import DeviceMesh, Layout, Shard
from shardmesh.parallel.check import SharedForward
from shardmesh.parallel.entry import Entry
from shardmesh.tensor import DTensor, shard_as, wrap


class Cut(SharedForward):
    """Gives a module only this rank's positions of its first argument.

    Any cut gives the right answer, and so does none: ranks that compute the same have the same gradients, whose mean
    is what FSDP takes. So a sequence with fewer positions than ranks stays whole, and so does `generate`'s.
    """

    def __init__(self, module: nn.Module, entry: Entry, mesh: DeviceMesh, name: str) -> None:
        super().__init__(module, entry, name, compares_arguments=True)
        self.mesh = mesh

    def positions(self, x: Tensor) -> int | None:
        """The dimension of `x` that counts positions, if it is a sequence."""
        raise NotImplementedError

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        key = next(iter(kwargs), "")
        whole = args[0] if args else kwargs.get(key)
        if (part := self._cut(whole)) is None:
            return self.own(*args, **kwargs)
        before = version(part._local)
        result = self.own(part, *args[1:], **kwargs) if args else self.own(**{**kwargs, key: part})
        if version(part._local) != before:  # The module has written its argument, which its caller may read.
            whole.copy_(part)  # type: ignore[union-attr]
        return result

    @hide_from_compiler
    def _cut(self, x: Any) -> DTensor | None:
        call = None if self.entry is None else self.entry.current
        if in_transform() or (call is not None and (call.is_generate or call.outer is not None)):
            return None
        if type(x) is DTensor:
            is_whole = x.mesh is self.mesh and x.sharding.is_replicated and x._owner is None
        else:
            is_whole = type(x) is Tensor and x.layout is torch.strided and not x.is_nested
        dim = self.positions(x) if is_whole else None
        if dim is None or x.shape[dim] < self.mesh.size or not x.numel():
            return None
        self.check.note_input(self.name, x)
        layout = Layout(self.mesh, [Shard(dim)], x.shape)
        # A copy lets go of the whole.
        return wrap(shard_as(x, layout, self.name).clone(memory_format=torch.contiguous_format), layout)


class CutIds(Cut):
    """For an embedding, whose result is then never whole."""

    def positions(self, x: Tensor) -> int | None:
        return _longest(x.shape) if x.ndim in (1, 2) and not x.is_floating_point() else None


class CutStream(Cut):
    """For a block, which takes [batch, positions, width], or a convolution's [batch, channels, positions]."""

    def __init__(self, module: nn.Module, entry: Entry, mesh: DeviceMesh, name: str) -> None:
        super().__init__(module, entry, mesh, name)
        self.compares_arguments = Entry.of(module) is entry
        layers = (layer for layer in module.modules() if isinstance(layer, nn.Conv1d | nn.Linear | nn.LayerNorm))
        self._convolves = isinstance(next(layers, None), nn.Conv1d)

    def positions(self, x: Tensor) -> int | None:
        if x.ndim != 3 or not x.is_floating_point():
            return None
        return 2 if self._convolves else _longest(x.shape[:2])


def _longest(lengths: torch.Size) -> int:
    """Some models put positions before the batch. Where this takes a large batch for them, that divides as well."""
    return 0 if lengths[0] > lengths[-1] else len(lengths) - 1
