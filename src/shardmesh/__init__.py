"""Sharded training for PyTorch.

Every `import torch` imports this package, to learn of its torch.distributed backend. So each public name loads its
module only when it is first used. To add a name, put it in `_PUBLIC`, and import it below for editors.
"""

import importlib
from typing import TYPE_CHECKING

from shardmesh import _register

_register.register()

_PUBLIC = {
    "checkpoint": ["load", "save"],
    "deferred": ["empty_init", "materialize"],
    "comm": [
        "CommunicationConfig",
        "DeviceType",
        "Group",
        "Handle",
        "ReduceOp",
        "backends",
        "device",
        "init",
        "register_backend",
        "shutdown",
        "spawn",
        "stop_requested",
        "world",
    ],
    "errors": [
        "CheckpointError",
        "CommunicationError",
        "CommunicationTimeoutError",
        "PeerLostError",
        "RankMismatchError",
    ],
    "integrations": ["export", "from_pretrained"],
    "layout": ["DeviceMesh", "Layout", "Partial", "Placement", "Replicate", "Shard"],
    "parallel.apply": ["accumulate", "shard", "unshard"],
    "parallel.fsdp": ["FSDP", "FSDPConfig", "ShardingStrategy"],
    "parallel.tp": [
        "ColumnParallelLinear",
        "RowParallelLinear",
        "TensorParallel",
        "TensorParallelPlan",
        "VocabParallelEmbedding",
        "parallelize",
    ],
    "tensor": ["DTensor", "distribute", "local_map"],
    "tracing": ["trace"],
}
"""Every public name, by the module that defines it."""

_PLUG_INS = {
    "Accelerator": "accelerator",
    "FabricStrategy": "fabric",
    "LightningStrategy": "lightning",
    "trainer": "trainer",
}
"""Public too, but each imports a framework. So `import *` and `dir`, which must work without one, leave them out."""

if TYPE_CHECKING:
    from shardmesh import comm as comm, testing as testing
    from shardmesh.checkpoint import load as load, save as save
    from shardmesh.deferred import empty_init as empty_init, materialize as materialize
    from shardmesh.comm import (
        CommunicationConfig as CommunicationConfig,
        DeviceType as DeviceType,
        Group as Group,
        Handle as Handle,
        ReduceOp as ReduceOp,
        backends as backends,
        device as device,
        init as init,
        register_backend as register_backend,
        shutdown as shutdown,
        spawn as spawn,
        stop_requested as stop_requested,
        world as world,
    )
    from shardmesh.errors import (
        CheckpointError as CheckpointError,
        CommunicationError as CommunicationError,
        CommunicationTimeoutError as CommunicationTimeoutError,
        PeerLostError as PeerLostError,
        RankMismatchError as RankMismatchError,
    )
    from shardmesh.integrations import export as export, from_pretrained as from_pretrained
    from shardmesh.integrations.frameworks.accelerator import Accelerator as Accelerator
    from shardmesh.integrations.frameworks.fabric import FabricStrategy as FabricStrategy
    from shardmesh.integrations.frameworks.lightning import LightningStrategy as LightningStrategy
    from shardmesh.integrations.frameworks.trainer import trainer as trainer
    from shardmesh.layout import (
        DeviceMesh as DeviceMesh,
        Layout as Layout,
        Partial as Partial,
        Placement as Placement,
        Replicate as Replicate,
        Shard as Shard,
    )
    from shardmesh.parallel.apply import accumulate as accumulate, shard as shard, unshard as unshard
    from shardmesh.parallel.fsdp import FSDP as FSDP, FSDPConfig as FSDPConfig, ShardingStrategy as ShardingStrategy
    from shardmesh.parallel.tp import (
        ColumnParallelLinear as ColumnParallelLinear,
        RowParallelLinear as RowParallelLinear,
        TensorParallel as TensorParallel,
        TensorParallelPlan as TensorParallelPlan,
        VocabParallelEmbedding as VocabParallelEmbedding,
        parallelize as parallelize,
    )
    from shardmesh.tensor import DTensor as DTensor, distribute as distribute, local_map as local_map
    from shardmesh.tracing import trace as trace
else:
    _HOMES = {name: module for module, names in _PUBLIC.items() for name in names}
    __all__ = sorted([*_HOMES, "comm", "testing"])
    _HOMES |= {name: f"integrations.frameworks.{module}" for name, module in _PLUG_INS.items()}

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version(__name__)
        if name in _HOMES:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
            return globals()[name]
        if name in __all__ or name in _PUBLIC:
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
