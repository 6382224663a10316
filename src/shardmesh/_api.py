"""Every public name."""

from shardmesh import comm, testing
from shardmesh.checkpoint import empty_init, load, materialize, save
from shardmesh.comm import (
    CommunicationConfig,
    DeviceType,
    Group,
    Handle,
    ReduceOp,
    backends,
    device,
    init,
    register_backend,
    shutdown,
    spawn,
    world,
)
from shardmesh.errors import (
    CheckpointError,
    CommunicationError,
    CommunicationTimeoutError,
    PeerLostError,
    RankMismatchError,
)
from shardmesh.integrations import export, from_pretrained
from shardmesh.layout import DeviceMesh, Layout, Partial, Placement, Replicate, Shard
from shardmesh.parallel.fsdp import FSDP, FSDPConfig, ShardingStrategy
from shardmesh.parallel.tp import (
    ColumnParallelLinear,
    RowParallelLinear,
    TensorParallel,
    TensorParallelPlan,
    VocabParallelEmbedding,
    parallelize,
)
from shardmesh.tensor import DTensor, distribute, local_map
from shardmesh.tracing import trace

__all__ = [
    "FSDP",
    "CheckpointError",
    "ColumnParallelLinear",
    "CommunicationConfig",
    "CommunicationError",
    "CommunicationTimeoutError",
    "DTensor",
    "DeviceMesh",
    "DeviceType",
    "FSDPConfig",
    "Group",
    "Handle",
    "Layout",
    "Partial",
    "PeerLostError",
    "Placement",
    "RankMismatchError",
    "ReduceOp",
    "Replicate",
    "RowParallelLinear",
    "Shard",
    "ShardingStrategy",
    "TensorParallel",
    "TensorParallelPlan",
    "VocabParallelEmbedding",
    "backends",
    "comm",
    "device",
    "distribute",
    "empty_init",
    "export",
    "from_pretrained",
    "init",
    "load",
    "local_map",
    "materialize",
    "parallelize",
    "register_backend",
    "save",
    "shutdown",
    "spawn",
    "testing",
    "trace",
    "world",
]
