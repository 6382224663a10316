"""`sm.FabricStrategy`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from lightning.fabric.strategies import DDPStrategy
from lightning.fabric.strategies.strategy import _BackwardSyncControl
from torch import Tensor, nn
from torch.optim import Optimizer

from shardmesh.integrations.frameworks.compatibility import require_methods
from shardmesh.integrations.frameworks.sharder import MeshLike, no_sync
from shardmesh.integrations.frameworks.strategy import ShardedStrategy
from shardmesh.integrations.frameworks.whole import accept_whole_state, whole
from shardmesh.parallel.fsdp import FSDPConfig

require_methods(DDPStrategy, "lightning", _convert_stateful_objects_in_state="state filter")


class FabricStrategy(ShardedStrategy, DDPStrategy):
    """For `lightning.Fabric(strategy=...)`: `fabric.setup` shards a module over `mesh`.

    Other keywords, such as `start_method` and `timeout`, are those of `DDPStrategy`.
    """

    def __init__(self, mesh: MeshLike = None, config: FSDPConfig | None = None, **kwargs: Any) -> None:
        super().__init__(mesh, config, **kwargs)
        self._backward_sync_control = _NoSync()

    def setup_module(self, module: nn.Module) -> nn.Module:
        self._shard(module)
        return module

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        accept_whole_state(optimizer)
        return optimizer

    def module_to_device(self, module: nn.Module) -> None:
        """Only shards go there."""

    @contextlib.contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with self._building(self.precision.module_init_context(), empty_init):
            yield

    def clip_gradients_norm(self, *args: Any, **kwargs: Any) -> Tensor:
        return whole(super().clip_gradients_norm(*args, **kwargs))

    def all_reduce(self, tensor: Tensor, group: dist.ProcessGroup | None = None, reduce_op: Any = "mean") -> Tensor:
        return super().all_reduce(whole(tensor), self._among_data_ranks(group), reduce_op)

    def save_checkpoint(
        self,
        path: Any,
        state: dict[str, Any],
        storage_options: object = None,
        filter: dict[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        self._write(self._convert_stateful_objects_in_state(state, filter or {}), path, storage_options)


class _NoSync(_BackwardSyncControl):
    """What `fabric.no_backward_sync` calls."""

    @contextlib.contextmanager
    def no_backward_sync(self, module: nn.Module, enabled: bool) -> Iterator[None]:
        with no_sync(module) if enabled else contextlib.nullcontext():
            yield
