"""DTensor: a tensor on a mesh. `rules/` says how each family of functions is sharded."""

from shardmesh._torch import hooks
from shardmesh._torch.patches import Patch
from shardmesh.tensor import dispatch, rules
from shardmesh.tensor.convert import become, distribute, local_map, unbecome
from shardmesh.tensor.dtensor import DTensor, local_of, shard_as, wrap
from shardmesh.tensor.fingerprints import checksum
from shardmesh.tensor.functions import Unwrap, gathering, needs_gathering, with_history
from shardmesh.tensor.history import History, Provenance, histories_of
from shardmesh.tensor.logits import DeferredLogits, computed
from shardmesh.tensor.owner import MemoryOwner

__all__ = [
    "DTensor",
    "History",
    "MemoryOwner",
    "Provenance",
    "become",
    "checksum",
    "distribute",
    "histories_of",
    "local_map",
    "local_of",
    "rules",
    "shard_as",
    "unbecome",
    "wrap",
]

dispatch.install()
# Each mesh applies these for as long as it lives, which is longer than any DTensor on it.
Patch.FUNCTION_APPLY.define(
    lambda: hooks.intercepting_functions(
        DTensor, needs_gathering, gathering, with_history, Unwrap, DeferredLogits, computed
    )
)
Patch.DATA_ASSIGNMENT.define(lambda: hooks.intercepting_data_assignment(DTensor))
Patch.MUON.define(lambda: hooks.intercepting_muon(DTensor))
Patch.FOREACH_TYPES.define(lambda: hooks.accepted_by_foreach(DTensor))
