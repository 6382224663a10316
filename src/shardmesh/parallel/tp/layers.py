"""Layers that are split from the start. They are the `torch.nn` layers, treated as `parallelize` would treat them."""

from typing import Any

from torch import nn

from shardmesh._torch.dispatch import without_modes
from shardmesh.comm import Group
from shardmesh.layout import DeviceMesh, Shard
from shardmesh.parallel.check import Check
from shardmesh.parallel.entry import Entry
from shardmesh.parallel.equal import require_same_model
from shardmesh.parallel.tp import forwards
from shardmesh.parallel.tp.apply import split_parameters
from shardmesh.parallel.tp.context import TensorParallel, as_mesh
from shardmesh.parallel.tp.finding import by_heads

Ranks = Group | DeviceMesh | TensorParallel | None


class ColumnParallelLinear(nn.Linear):
    """An `nn.Linear` whose output features are divided among the ranks of `group`, or of the current context.

    It returns a DTensor that is sharded on the last dimension, or with `gather_output` a plain tensor.
    With `heads`, each rank gets whole attention heads, out of that many. `factory` is `device` and `dtype`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        gather_output: bool = False,
        *,
        group: Ranks = None,
        heads: int | None = None,
        **factory: Any,
    ) -> None:
        mesh = as_mesh(group)
        shard = _shard(0, out_features, heads, mesh)
        super().__init__(in_features, out_features, bias, **factory)
        entry = _place(self, mesh, weight=shard, bias=shard)
        forwards.Column(self, entry, mesh, "", gather_output)


class RowParallelLinear(nn.Linear):
    """An `nn.Linear` whose input features are divided. It takes a sharded or a whole input, and returns a plain sum."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        group: Ranks = None,
        heads: int | None = None,
        **factory: Any,
    ) -> None:
        mesh = as_mesh(group)
        shard = _shard(1, in_features, heads, mesh)
        super().__init__(in_features, out_features, bias, **factory)
        entry = _place(self, mesh, weight=shard)
        forwards.Row(self, entry, mesh, "")


class VocabParallelEmbedding(nn.Embedding):
    """An `nn.Embedding` whose rows are divided. It returns a plain tensor, and its weight can be a column layer's."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        group: Ranks = None,
        **factory: Any,
    ) -> None:
        mesh = as_mesh(group)
        super().__init__(num_embeddings, embedding_dim, padding_idx, **factory)
        entry = _place(self, mesh, weight=Shard(0))
        forwards.Embedding(self, entry, mesh, "")


def _shard(dim: int, features: int, heads: int | None, mesh: DeviceMesh) -> Shard:
    if heads is not None and (heads < 1 or features % heads):
        raise ValueError(f"{features} features cannot be divided into heads={heads} of equal width.")
    return Shard(dim, heads and by_heads(heads, mesh.size))


@without_modes()  # It may be called inside `empty_init`.
def _place(layer: nn.Module, mesh: DeviceMesh, **shards: Shard) -> Entry:
    require_same_model(mesh.group(), type(layer).__name__, {"layer": layer.extra_repr()})
    entry = split_parameters(
        layer, mesh, {name: shards[name] for name, _ in layer.named_parameters() if name in shards}
    )
    Check.of(entry).equalise(layer)
    return entry
