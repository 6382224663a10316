"""What the strategies for Lightning and Fabric share. See Note [Data ranks]."""

import contextlib
import functools
import os
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.plugins import CheckpointIO, TorchCheckpointIO
from lightning.fabric.utilities.seed import pl_worker_init_function
from torch import Tensor, nn
from torchmetrics import Metric

from shardmesh.comm.agreement import all_gather_json, raising_together
from shardmesh.deferred import empty_init
from shardmesh.integrations.frameworks.sharder import MeshLike, Sharder
from shardmesh.integrations.frameworks.whole import whole, whole_on_host
from shardmesh.layout import DeviceMesh
from shardmesh.parallel.fsdp import FSDPConfig

_LAUNCH_OPTIONS = {
    *("accelerator", "parallel_devices", "cluster_environment", "checkpoint_io", "precision", "precision_plugin"),
    *("process_group_backend", "timeout", "start_method"),
}


class ShardedStrategy:
    """Comes before the framework's `DDPStrategy`, of which it keeps the launchers and the process group."""

    root_device: torch.device
    is_global_zero: bool
    checkpoint_io: CheckpointIO

    def __init__(self, mesh: MeshLike = None, config: FSDPConfig | None = None, **kwargs: Any) -> None:
        if others := sorted(kwargs.keys() - _LAUNCH_OPTIONS):
            raise TypeError(
                f"sm.{type(self).__name__} does not take {others}: it uses no DistributedDataParallel. "
                f"Beside the mesh and the config it takes {sorted(_LAUNCH_OPTIONS)}."
            )
        super().__init__(**kwargs)
        self._sharder = Sharder(mesh, config)
        self._data_process_group: dist.ProcessGroup | None = None

    @property
    def mesh(self) -> DeviceMesh:
        """It exists once the processes have been launched, as in `configure_model`."""
        if not dist.is_initialized():
            raise RuntimeError("The mesh exists only after the launch. Use it in a hook, or after fabric.launch().")
        return self._sharder.mesh

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": self.mesh.data_size, "rank": self.mesh.data_rank}

    def setup_environment(self) -> None:
        super().setup_environment()  # type: ignore[misc]
        self._sharder.join()
        if type(self.checkpoint_io) is TorchCheckpointIO:
            self.checkpoint_io = _MappedCheckpointIO()

    def process_dataloader(self, dataloader: Any) -> Any:
        """Workers of the ranks that take one batch must draw the same numbers."""
        seeder = getattr(dataloader, "worker_init_fn", None)
        if isinstance(seeder, functools.partial) and seeder.func is pl_worker_init_function:
            dataloader.worker_init_fn = functools.partial(seeder.func, rank=self.mesh.data_rank)
        return dataloader

    def _shard(self, model: nn.Module) -> None:
        self._sharder.shard(model, self.root_device)
        group = self._among_data_ranks(None)
        for metric in metrics_in(model):
            metric.to(self.root_device)
            metric.process_group = metric.process_group or group

    def _building(self, precision: contextlib.AbstractContextManager[Any], empty: bool | None) -> contextlib.ExitStack:
        """Modules are built on the CPU or with no memory, since a whole one may not fit the device."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(precision)
            if empty:
                stack.enter_context(empty_init())
            return stack.pop_all()

    # Collectives

    def _among_data_ranks(self, group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
        """The group to use in place of `group`. The default one, which may be given as None, means the data ranks."""
        if group not in (None, dist.group.WORLD) or not dist.is_initialized() or self.mesh.data_size == self.mesh.size:
            return group
        if self._data_process_group is None:
            mine = self._sharder.data_group.ranks if self.mesh.data_axes else [dist.get_rank()]
            parts = sorted(set(map(tuple, all_gather_json(self.mesh.group(), "data ranks", mine))))
            self._data_process_group, _ = dist.new_subgroups_by_enumeration(list(map(list, parts)))
        return self._data_process_group

    def all_gather(self, tensor: Tensor, group: dist.ProcessGroup | None = None, sync_grads: bool = False) -> Tensor:
        return super().all_gather(whole(tensor), self._among_data_ranks(group), sync_grads)  # type: ignore[misc]

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if not dist.is_initialized():
            return decision
        votes = sum(all_gather_json(self._sharder.join(), "decision", bool(decision)))
        return votes == dist.get_world_size() if all else votes > 0

    # Checkpoints

    def _write(self, checkpoint: dict[str, Any], path: str | os.PathLike[str], storage_options: object) -> None:
        """The framework's usual file, so that it opens on any mesh, and with no shardmesh."""
        checkpoint = whole_on_host(checkpoint, self.is_global_zero)
        with raising_together(self.mesh.group(), "save_checkpoint"):
            if self.is_global_zero:
                self.checkpoint_io.save_checkpoint(checkpoint, path, storage_options=storage_options)


class _MappedCheckpointIO(TorchCheckpointIO):
    """Maps a local file into memory, so that the ranks of a host share one copy of it."""

    def load_checkpoint(self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None) -> dict[str, Any]:
        if not os.path.isfile(path):
            return super().load_checkpoint(path, map_location, weights_only)
        return torch.load(path, map_location, weights_only=weights_only, mmap=True)


def metrics_in(model: nn.Module) -> list[Metric]:
    return [module for module in model.modules() if isinstance(module, Metric)]
