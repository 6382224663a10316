"""`load`: every rank checks all that it will read, and only when all have succeeded does anything change."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh._random import set_random_state
from shardmesh.checkpoint.collector import collector_paused
from shardmesh.checkpoint.empty import initial_values
from shardmesh.checkpoint.folder import PathLike, as_folder
from shardmesh.checkpoint.manifest import NAME, Manifest
from shardmesh.checkpoint.models import allocate, fill_all, listed, plain_name, tensors_of, unwrap
from shardmesh.checkpoint.optimizers import Optimizers, as_list, restore_optimizer
from shardmesh.checkpoint.ranks import CheckpointNotFoundError, alone, everyone, holders
from shardmesh.checkpoint.reader import Reader
from shardmesh.checkpoint.saving import finish_saving
from shardmesh.checkpoint.tensorfile import Files, Source
from shardmesh.comm import Group
from shardmesh.comm.agreement import together
from shardmesh.errors import CheckpointError
from shardmesh.tensor import DTensor

_ATTEMPTS = 5


@collector_paused()
def load(path: PathLike, model: nn.Module, optimizer: Optimizers = None, *, group: Group | None = None) -> Any:
    """Restores a checkpoint into a model on any mesh, and returns this rank's `extra`.

    Every rank of a sharded model calls it; a plain model loads with no communication, unless `group` is given.
    Parameters without memory get it. The random state is restored too.

    Raises:
        CheckpointError: The checkpoint is damaged or does not fit, and nothing has changed. If no save was ever
            completed at `path`, the error is also a FileNotFoundError.
    """
    folder, model, optimizers = as_folder(path), unwrap(model), as_list(optimizer)
    tensors = tensors_of(model).values()
    team, job = holders(tensors, group, alone), holders(tensors, group, everyone)
    finish_saving(raising=False)
    for attempts_left in reversed(range(_ATTEMPTS)):
        with Files() as files:
            loading = _Loading(folder, model, optimizers, job, files)
            try:
                loading.open(team)
                together(team, "load: check", lambda: loading.check(team))  # noqa: B023
            except CheckpointError:
                # Another job may have saved meanwhile, and deleted the files that the old manifest names.
                if attempts_left and any(together(team, "load: retry", loading.is_replaced)):
                    continue
                raise
            allocate(model, None)
            fill_all(loading.writes, team, "load: read")
            together(team, "load: install", loading.install)
            return loading.extra


class _Loading:
    def __init__(self, folder: Path, model: nn.Module, optimizers: list[Any], job: Group, files: Files) -> None:
        self._folder, self._model, self._optimizers, self._job, self._files = folder, model, optimizers, job, files
        self._manifest: Manifest | None = None
        self._steps: list[Callable[[], Any]] = []
        self.writes: list[tuple[Tensor, Source]] = []
        self.extra: Any = None

    def open(self, team: Group) -> None:
        checksums = together(team, "load", self._read_manifest)
        missing = [rank for rank, checksum in zip(team.ranks, checksums) if checksum is None]
        if len(missing) == team.size:
            raise CheckpointNotFoundError(f"There is no checkpoint at {self._folder}: {NAME} is missing.")
        if missing:  # As a FileNotFoundError, some ranks would take this for a first run.
            raise CheckpointError(
                f"Ranks {missing} do not see the checkpoint that the others see. "
                "Give every rank the same path, on a file system that all hosts share."
            )
        if len(set(checksums)) > 1:
            raise CheckpointError(f"The ranks see different checkpoints at {self._folder}. Give all the same path.")

    def _read_manifest(self) -> str | None:
        try:
            self._manifest = Manifest.open(self._folder, self._files)
        except CheckpointNotFoundError:
            return None
        return self._manifest.checksum

    def is_replaced(self) -> bool:
        return self._manifest is not None and self._manifest.checksum != self._read_manifest()

    def check(self, team: Group) -> None:
        manifest, job = self._manifest, self._job
        assert manifest is not None
        manifest.check_files(team.rank, team.size)
        mesh = next((x.mesh for x in tensors_of(self._model).values() if isinstance(x, DTensor)), None)
        reader = Reader(manifest, job, mesh)
        try:
            self._check_model(reader)
            self._check_optimizers(reader)
            self.extra, random = reader.value(reader.section("extra")), reader.value(reader.section("random"))
        except (LookupError, AttributeError, TypeError, ValueError, RecursionError) as error:
            raise CheckpointError(f"{self._folder / NAME} is not a valid manifest: {error!r:.200}.") from error
        # A rank that is new to the job keeps its own stream, rather than repeat another's.
        if job.rank < manifest.ranks or not manifest.differed("random"):
            self._steps.append(lambda: set_random_state(random))
        if team.rank == 0:
            sections = ["model", "random", "extra", *["optimizer"] * bool(self._optimizers)]
            reader.verify_the_rest(sections, range(job.size) if team is job else [job.rank])
        self.writes += reader.writes

    def _check_model(self, reader: Reader) -> None:
        model, saved = self._model, reader.section("model")
        state = model.state_dict(keep_vars=True)
        names, live = set(map(plain_name, state)), tensors_of(model)
        if names != saved.keys():
            sides = {"The checkpoint lacks": names - saved.keys(), "The model lacks": saved.keys() - names}
            self._refuse(" ".join(f"{side} {listed(sorted(keys))}." for side, keys in sides.items() if keys))
        own, sources, computed = set(map(id, live.values())), {}, {}
        for key, x in state.items():
            name = plain_name(key)
            node = saved[name]
            if nn.parameter.is_lazy(x):
                self._refuse(f"{name!r} has no shape yet. Run one forward before loading a lazy module.")
            dense = isinstance(node, dict) and "$tensor" in node and isinstance(x, Tensor)
            if dense and (source := reader.saved(node, x)).shape != x.shape and not name.endswith("_extra_state"):
                self._refuse(f"{name!r} was saved with shape {list(source.shape)}, but the model has {list(x.shape)}.")
            if id(x) not in own or x.layout is not torch.strided:
                computed[key] = reader.value(node)
            elif not dense:
                self._refuse(f"{name!r} was not saved as a dense tensor.")
            elif id(x) not in sources:
                sources[id(x)] = name, source
                reader.plan_write(x, source)
            elif sources[id(x)][1] is not source:
                self._refuse(f"The model ties {sources[id(x)][0]!r} to {name!r}, but they were saved apart.")
        if computed:  # Extra state, and whatever a hook made: only the modules know where that goes.
            self._steps.append(lambda: model.load_state_dict({**state, **computed}))
        unsaved = {name: x for name, x in live.items() if x.is_meta and id(x) not in sources}
        self.writes += initial_values(model, unsaved, alone())

    def _check_optimizers(self, reader: Reader) -> None:
        saved = reader.section("optimizer")
        if self._optimizers and len(saved) != len(self._optimizers):
            raise CheckpointError(
                f"{self._folder} holds {len(saved)} optimizers, but load got {len(self._optimizers)}. "
                "Pass those that were saved, or none."
            )
        self._steps += [
            restore_optimizer(ours, self._model, theirs, reader) for ours, theirs in zip(self._optimizers, saved)
        ]

    def _refuse(self, reason: str) -> None:
        raise CheckpointError(f"The checkpoint at {self._folder} does not fit this model. {reason}")

    def install(self) -> None:
        for step in self._steps:
            step()
