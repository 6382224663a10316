"""DTensor: a tensor on a mesh. `rules/` says how each family of functions is sharded."""

from shardmesh._torch.hooks import intercept_custom_functions, teach_pytorch
from shardmesh.tensor import dispatch, rules
from shardmesh.tensor.checksum import checksum
from shardmesh.tensor.convert import become, distribute, local_map, unbecome
from shardmesh.tensor.dtensor import DTensor, local_of, on_first_use, shard_as, wrap
from shardmesh.tensor.functions import gathering, needs_gathering, with_history
from shardmesh.tensor.keeper import Keeper

__all__ = [
    "DTensor",
    "Keeper",
    "become",
    "checksum",
    "distribute",
    "local_map",
    "local_of",
    "rules",
    "shard_as",
    "unbecome",
    "wrap",
]

dispatch.install()
on_first_use.append(lambda: teach_pytorch(DTensor))
on_first_use.append(lambda: intercept_custom_functions(DTensor, needs_gathering, gathering, with_history))
