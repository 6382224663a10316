"""What every plug-in does: makes the mesh, shards the models that it is given, and knows who takes which batch."""

import contextlib
import dataclasses
from collections.abc import Mapping

import torch
from torch import nn

from shardmesh.comm import Group, init
from shardmesh.deferred.ranks import alone
from shardmesh.integrations.pretrained import shard_and_read
from shardmesh.layout import DeviceMesh
from shardmesh.parallel.apply import as_mesh
from shardmesh.parallel.entry import Entry
from shardmesh.parallel.fsdp import FSDPConfig
from shardmesh.parallel.random import RandomState

MeshLike = DeviceMesh | Mapping[str, int] | None


class Sharder:
    """A plug-in's `mesh` and `config`. It can be made and pickled before the job has started."""

    def __init__(self, mesh: MeshLike, config: FSDPConfig | None) -> None:
        if not isinstance(mesh, DeviceMesh | Mapping | None):
            raise TypeError(f'The mesh is a dict such as {{"dp": -1, "tp": 2}}, or None, not {mesh!r:.80}.')
        if not isinstance(config, FSDPConfig | None):
            raise TypeError(f"The config is an sm.FSDPConfig, or None, not {type(config).__name__}.")
        self._asked, self._config = mesh, config
        self._mesh: DeviceMesh | None = None

    def join(self) -> Group:
        """Starts the job if need be, and makes the mesh while all ranks are here. Returns the world."""
        world = init()
        if world.backend == "simulated" and world.size > 1:
            raise RuntimeError(
                "A framework keeps its state in the process, which simulated ranks share. "
                'Start real ranks: leave out backend="simulated".'
            )
        if self._mesh is None and self._asked is not None:
            self._mesh = as_mesh(self._asked)
            if self._mesh.size != world.size:
                raise ValueError(f"{self._mesh} has {self._mesh.size} ranks, but a framework runs on all {world.size}.")
        return world

    @property
    def mesh(self) -> DeviceMesh:
        """If none was asked for, that of the first model if it came sharded, and otherwise one axis "dp"."""
        if self._mesh is None:
            self.join()
            self._mesh = self._mesh or as_mesh(None)
        return self._mesh

    @property
    def data_group(self) -> Group:
        """One rank for each distinct batch, in the order of `data_rank`."""
        return self._along(self.mesh.data_axes)

    @property
    def same_batch_group(self) -> Group:
        """The ranks that take this rank's batch."""
        return self._along(tuple(axis for axis in self.mesh.names if axis not in self.mesh.data_axes))

    def _along(self, axes: tuple[str, ...]) -> Group:
        return self.mesh.group(*axes) if axes else alone()

    def share_random_state(self) -> None:
        """The ranks that take one batch must shuffle, mask and augment it alike."""
        if self.same_batch_group.size > 1:
            RandomState(None, python=True).adopt_first(self.same_batch_group)

    def follow(self, model: nn.Module) -> None:
        """Lets a model that is sharded already decide what the user has left open."""
        for module in model.modules():
            if "sharding_mesh" in vars(module):
                self._mesh = self._mesh or vars(module)["sharding_mesh"]
                self._config = self._config or vars(module)["sharding_plan"].config
                return

    def shard(self, model: nn.Module, device: torch.device) -> None:
        """Shards whatever part of `model` is not sharded yet, onto `device` unless the config names another."""
        self.follow(model)
        if (entry := Entry.of(model)) is not None:
            self._require_same_batches(model, entry)
        elif is_sharded(model):
            if loose := [name for name, x in model.named_parameters(recurse=False) if x.requires_grad]:
                raise ValueError(
                    f"A part of this {type(model).__name__} is sharded already, so its own parameters {loose} cannot "
                    "be. Put them into a submodule, or pass the model with no part sharded."
                )
            for child in model.children():
                self.shard(child, device)
        elif next(model.parameters(), None) is None:
            model.to(device)
        else:
            config = self._config or FSDPConfig()
            shard_and_read(model, self.mesh, dataclasses.replace(config, device=config.device or device))

    def _require_same_batches(self, model: nn.Module, entry: Entry) -> None:
        own, data_mesh = vars(model).get("sharding_mesh"), entry.replicas.data_mesh
        data_ranks = data_mesh.ranks if data_mesh else ()
        expected = self.data_group.ranks if self.mesh.data_size > 1 else ()
        if _wide_axes(own) != _wide_axes(self.mesh) if own else tuple(data_ranks) != tuple(expected):
            raise ValueError(
                f"This {type(model).__name__} is sharded over {own or 'another mesh'}, but the batches are dealt out "
                f"over {self.mesh}. Give the plug-in the model's mesh, or pass a model that is not sharded."
            )


def _wide_axes(mesh: DeviceMesh) -> list[tuple[str, int]]:
    return [(name, size) for name, size in zip(mesh.names, mesh.shape) if size > 1]


def is_sharded(model: nn.Module) -> bool:
    """Whether any part of it is."""
    return any(Entry.of(module) is not None for module in model.modules())


def no_sync(model: nn.Module, only_if_gathered: bool = False) -> contextlib.ExitStack:
    """`model.no_sync()`, of every sharded part.

    Frameworks do this unasked while they accumulate, which would keep a whole gradient of the model on each rank. For
    them, `only_if_gathered` limits it to models that were given room for their whole weights too.
    """
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if (entry := Entry.of(module)) is not None:
                plan = vars(module).get("sharding_plan")
                is_gathered = plan and (plan.config.strategy == "replicate" or not plan.config.reshard_after_forward)
                if is_gathered or not only_if_gathered:
                    stack.enter_context(entry.no_sync())
        return stack.pop_all()
