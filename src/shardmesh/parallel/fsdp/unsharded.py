"""The parameters that FSDP leaves as they are, because they cannot be cut: see `why_whole`."""

from collections.abc import Mapping

import torch
from torch import Tensor

from shardmesh._torch.tensor import inner_tensors
from shardmesh.comm import Group
from shardmesh.comm.agreement import extremes
from shardmesh.errors import RankMismatchError
from shardmesh.parallel.equal import adopt_first, names_that_differ

_LABEL = "FSDP parameters that stay whole"


class Unsharded:
    """Every rank keeps these whole, and updates its own copy with the mean gradient."""

    def __init__(self, parameters: Mapping[str, Tensor], group: Group) -> None:
        self.parameters = parameters
        self._group = group

    def equalise(self) -> None:
        """Gives them the first rank's values."""
        present = {name: x for name, x in self.parameters.items() if not x.is_meta}
        for name in names_that_differ(self._group, _LABEL, present) if present else ():
            if not inner_tensors(present[name]):
                raise RankMismatchError(
                    f"The parameter {name!r} differs between ranks, and is of a kind that FSDP can neither shard nor "
                    "copy. Load the same weights on every rank, or seed the ranks alike before building the model.",
                    expected="the same values",
                    actual="different values",
                )
            adopt_first(self._group, name, present[name])

    @torch.no_grad()
    def average_gradients(self) -> None:
        """Ends a backward pass. What earlier passes left in `.grad` is equal on all ranks, so averaging keeps it."""
        trained = [x for x in self.parameters.values() if x.requires_grad]
        if not trained or self._group.size == 1:
            return
        _, used = extremes(self._group, _LABEL, [x.grad is not None for x in trained])
        for parameter in (x for x, flag in zip(trained, used) if flag):
            if (gradient := parameter.grad) is None:
                gradient = torch.zeros(parameter.shape, dtype=parameter.dtype, device=parameter.device)
            if gradient.layout is torch.strided and parameter.layout is torch.strided:
                self._group.all_reduce_(inner_tensors(gradient) or [gradient], "avg", label=_LABEL)
            else:
                mean = self._group.all_reduce([gradient.to_dense()], "avg", label=_LABEL)[0]
                gradient = mean if parameter.layout is torch.strided else mean.to_sparse(layout=parameter.layout)
            parameter.grad = gradient
