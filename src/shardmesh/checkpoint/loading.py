"""`load`: every rank checks all that it will read, and only when all have succeeded does anything change."""

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardmesh._random import set_random_state
from shardmesh._torch.loading import customises_loading
from shardmesh.checkpoint.background import finish_saving
from shardmesh.checkpoint.folder import PathLike, as_folder
from shardmesh.checkpoint.interrupts import uninterrupted
from shardmesh.checkpoint.manifest import NAME, Manifest
from shardmesh.checkpoint.optimizers import Optimizers, as_list, restore_optimizer
from shardmesh.checkpoint.reader import Reader
from shardmesh.checkpoint.tensorfile import Files
from shardmesh.comm import Group
from shardmesh.comm.agreement import all_gather_json, raising_together, together
from shardmesh.deferred.empty import initial_values
from shardmesh.deferred.models import allocate, fill_all, listed, plain_name, tensors_of, unwrap
from shardmesh.deferred.ranks import alone, everyone, holders
from shardmesh.deferred.sources import Source
from shardmesh.errors import CheckpointError, CheckpointNotFoundError, CommunicationError
from shardmesh.quantised.layers import in_parts
from shardmesh.tensor import DTensor, histories_of

_ATTEMPTS = 5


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
    finish_saving()
    for attempts_left in reversed(range(_ATTEMPTS)):
        with Files() as files, contextlib.ExitStack() as stack:
            loading = _Loading(folder, model, optimizers, job, files)
            try:
                loading.open(team)
                if loading.has_quantised_parts():
                    stack.enter_context(in_parts(model))
                with raising_together(team, "load: check"):
                    loading.check(team)
            except CheckpointError:
                # Another job may have saved meanwhile, and deleted the files that the old manifest names.
                if attempts_left and any(together(team, "load: retry", loading.is_replaced)):
                    continue
                raise
            with uninterrupted("sm.load", team):  # Or a handler could save a model that is half loaded.
                for history in histories_of(tensors):
                    history.restart()  # Whatever the ranks had written apart is overwritten.
                return loading.apply(team)


class _Loading:
    """One attempt at a load: `open` and `check` change nothing, and `apply` does what they have planned."""

    def __init__(self, folder: Path, model: nn.Module, optimizers: list[Optimizer], job: Group, files: Files) -> None:
        self._folder, self._model, self._optimizers, self._job, self._files = folder, model, optimizers, job, files
        self._manifest: Manifest | None = None
        self._steps: list[Callable[[], Any]] = []
        self.writes: list[tuple[Tensor, Source]] = []
        self.extra: Any = None
        self._misfit = ""
        self._hooked = tuple(  # The prefixes of the names that some module's own code loads.
            plain_name(f"{name}." if name else "")
            for name, module in model.named_modules(remove_duplicate=False)
            if customises_loading(module)
        )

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

    def has_quantised_parts(self) -> bool:
        """Whether the saved model had quantised weights in parts, which a plain one has only if taken apart."""
        assert self._manifest is not None
        return any(name.endswith("_codes") for name in self._manifest.weights(0))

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
        model, live = self._model, tensors_of(self._model)
        state = model.state_dict(keep_vars=True)
        keys = {plain_name(key): key for key in state}
        saved = reader.weights(set(keys))
        if keys.keys() != saved.keys():
            sides = {"The checkpoint lacks": keys.keys() - saved.keys(), "The model lacks": saved.keys() - keys.keys()}
            reason = " ".join(f"{side} {listed(sorted(names))}." for side, names in sides.items() if names)
            self._leave_to_hooks(keys.keys() ^ saved.keys(), reason)
        for name in keys.keys() - saved.keys():
            del state[keys[name]]
        own, sources, needs_modules = set(map(id, live.values())), {}, bool(self._hooked)
        for name, node in saved.items():
            x: Any = state.get(keys.get(name, name))
            if nn.parameter.is_lazy(x):
                self._refuse(f"{name!r} has no shape yet. Run one forward before loading a lazy module.")
            dense = isinstance(node, dict) and "$tensor" in node and isinstance(x, Tensor)
            fits = not dense or (source := reader.saved(node, x)).shape == x.shape or name.endswith("_extra_state")
            if not fits:
                reason = f"{name!r} was saved with shape {list(source.shape)}, but the model has {list(x.shape)}."
                self._leave_to_hooks([name], reason)
            if not fits or id(x) not in own or x.layout is not torch.strided:
                # Extra state, and whatever a hook made: only the modules know where that goes.
                state[keys.get(name, name)], needs_modules = reader.value(node), True
            elif not dense:
                self._refuse(f"{name!r} was not saved as a dense tensor.")
            elif id(x) not in sources:
                sources[id(x)] = name, source
                reader.plan_write(x, source)
            elif not reader.are_equal(sources[id(x)][1], source):
                self._refuse(f"The model ties {sources[id(x)][0]!r} to {name!r}, but they were saved apart.")
        if needs_modules:  # Most tensors in `state` are the model's own, which by then have been filled.
            self._steps.append(torch.no_grad()(lambda: model.load_state_dict(state)))
        unsaved = {name: x for name, x in live.items() if x.is_meta and id(x) not in sources}
        if self._misfit and unsaved.keys() & keys.keys():
            self._refuse(self._misfit)
        self.writes += initial_values(model, unsaved, alone())

    def _leave_to_hooks(self, names: Iterable[str], reason: str) -> None:
        """A module's own loading code may rename or reshape what does not fit. Without such code, it is refused."""
        if not all(name.startswith(self._hooked) for name in names):
            self._refuse(reason)
        self._misfit = self._misfit or reason

    def _check_optimizers(self, reader: Reader) -> None:
        variants = reader.manifest.states("optimizer", self._job.rank)
        if self._optimizers and len(variants[0]) != len(self._optimizers):
            raise CheckpointError(
                f"{self._folder} holds {len(variants[0])} optimizers, but load got {len(self._optimizers)}. "
                "Pass those that were saved, or none."
            )
        for index, optimizer in enumerate(self._optimizers):
            saved = [variant[index] for variant in variants if index < len(variant)]
            self._steps.append(restore_optimizer(optimizer, self._model, saved, reader))

    def _refuse(self, reason: str) -> None:
        raise CheckpointError(f"The checkpoint at {self._folder} does not fit this model. {reason}")

    def apply(self, team: Group) -> Any:
        """Changes the model, the optimizers and the random state, and returns `extra`."""
        allocate(self._model, None)
        # Only the model's hooks can tell whether they mend a misfit, so then there has to be a way back.
        on_trial = any(all_gather_json(team, "load: trial", bool(self._misfit)))
        backup = [(x, x.detach().clone()) for x in tensors_of(self._model).values()] if on_trial else []
        fill_all(self.writes, team, "load: read")
        try:
            with raising_together(team, "load: install"):
                for step in self._steps:
                    step()
        except Exception as error:
            if not on_trial or isinstance(error, CommunicationError):
                raise
            with torch.no_grad():
                for x, before in backup:
                    if x.shape == before.shape and 0 not in x.stride():
                        x.copy_(before)
            self._refuse(self._misfit or str(error))
        return self.extra
