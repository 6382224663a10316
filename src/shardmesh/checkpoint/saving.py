"""`save`: the ranks write new files beside the old ones, and one rename of the manifest switches between them."""

import contextlib
import json
import os
import secrets
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardmesh._random import random_state
from shardmesh.checkpoint import datafile, manifest
from shardmesh.checkpoint.background import raise_unseen_failure, start_saving
from shardmesh.checkpoint.datafile import Entry
from shardmesh.checkpoint.folder import (
    PathLike,
    as_folder,
    claimed,
    create_by_renaming,
    delete,
    finish_freeing,
    sync,
    sync_descriptor,
    writing_to,
)
from shardmesh.checkpoint.interrupts import uninterrupted
from shardmesh.checkpoint.models import describe, state_of
from shardmesh.checkpoint.optimizers import Optimizers, as_list, encode_optimizer
from shardmesh.checkpoint.planning import Holding, holdings, plan
from shardmesh.checkpoint.reader import encode_layout
from shardmesh.checkpoint.tensorfile import Files, digest
from shardmesh.checkpoint.values import encode
from shardmesh.comm import Group, Handle
from shardmesh.comm.agreement import all_gather_json, gather_json, on_first, raising_together, together
from shardmesh.comm.pages import fresh
from shardmesh.deferred.models import shard_of, tensors_of, unwrap
from shardmesh.deferred.ranks import holders
from shardmesh.errors import CheckpointError, CommunicationError
from shardmesh.tensor import DTensor, histories_of


@overload
def save(
    path: PathLike,
    model: nn.Module,
    optimizer: Optimizers = None,
    extra: object = None,
    async_op: Literal[False] = False,
    *,
    group: Group | None = None,
) -> None: ...
@overload
def save(
    path: PathLike,
    model: nn.Module,
    optimizer: Optimizers = None,
    extra: object = None,
    *,
    async_op: Literal[True],
    group: Group | None = None,
) -> Handle[None]: ...
@overload
def save(
    path: PathLike,
    model: nn.Module,
    optimizer: Optimizers = None,
    extra: object = None,
    async_op: bool = False,
    *,
    group: Group | None = None,
) -> Handle[None] | None: ...
def save(
    path: PathLike,
    model: nn.Module,
    optimizer: Optimizers = None,
    extra: object = None,
    async_op: bool = False,
    *,
    group: Group | None = None,
) -> Handle[None] | None:
    """Saves a model, one or several optimizers, each rank's random state and `extra` into the folder `path`.

    Every rank calls it: those of `group`, by default those of the model's mesh, or the world for a plain model.
    When it returns the checkpoint is durable; until then, the one that was at `path` stays whole. With `async_op` it
    copies the state, and returns a Handle while the copy is written.

    `extra` holds JSON values, tensors and state dicts, and may differ between ranks.
    """
    folder, model = as_folder(path), unwrap(model)
    group = holders(tensors_of(model).values(), group)
    with uninterrupted("sm.save", group):
        for history in histories_of(tensors_of(model).values()):
            history.compare("sm.save")
        state = _State()
        with raising_together(group, "save"):
            raise_unseen_failure("The asynchronous save before this one")
            trees = state.collect(model, as_list(optimizer), extra)
            held = holdings(state.tensors, group)
        contents: dict[str, Any] = {"ranks": group.size, "state": _gather_variants(trees, group)}
        keys, assignment = plan(held, group)
        if assignment is not None:
            contents |= {"description": describe(model), "tensors": assignment.tensors, "tilings": assignment.tilings}
        job = _Save(folder, contents, _pieces({key: state.tensors[key] for key in keys}, held))
        if not async_op:
            job.run(group)
            return None
        together(group, "save: snapshot", job.snapshot)
        return start_saving(group, job.run)


class _State:
    """One rank's state, as JSON trees and the tensors to which they refer."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._keys: dict[int, tuple[str, Tensor]] = {}

    def collect(self, model: nn.Module, optimizers: list[Optimizer], extra: object) -> dict[str, str]:
        def section(name: str, value: Any) -> Any:
            self._keys = {}  # Ties count within a section, so each can be loaded without the others.
            if name == "optimizer":
                return [encode_optimizer(item, model, f"{name}/{i}", self._refer) for i, item in enumerate(value)]
            if name == "model":
                return {key: encode(item, f"{name}/{key}", self._refer) for key, item in value.items()}
            return encode(value, name, self._refer)

        values = zip(manifest.SECTIONS, (state_of(model), optimizers, random_state(), extra))
        return {name: json.dumps(section(name, value)) for name, value in values}

    def _refer(self, tensor: Tensor, key: str) -> dict[str, Any]:
        if tensor.is_meta or nn.parameter.is_lazy(tensor):
            raise CheckpointError(
                f"Cannot save {key!r}, which has no values yet. Call sm.materialize or sm.load first."
            )
        if id(tensor) not in self._keys:
            while key in self.tensors:
                key += "'"
            self._keys[id(tensor)] = key, tensor
            self.tensors[key] = tensor.reduced() if isinstance(tensor, DTensor) else tensor
        key = self._keys[id(tensor)][0]
        if isinstance(tensor, DTensor) and not isinstance(tensor, nn.Parameter):
            return {"$tensor": key, "layout": encode_layout(tensor.sharding)}
        return {"$tensor": key}


class _Piece(NamedTuple):
    name: str
    is_frozen: bool
    values: Tensor


def _pieces(tensors: dict[str, Tensor], held: dict[str, Holding]) -> list[_Piece]:
    """In the order in which a load reads them, but widest elements first, which keeps each aligned in the file."""
    pieces = []
    for key, x in tensors.items():
        local, boxes = shard_of(x)
        for index, (_, part) in enumerate(boxes):
            pieces.append(_Piece(f"{key}@{index}", held[key].is_frozen, local if len(boxes) == 1 else local[part]))
    return sorted(pieces, key=lambda piece: -piece.values.itemsize)


def _gather_variants(trees: dict[str, str], group: Group) -> dict[str, list[dict[str, Any]]]:
    """On the first rank, each section's distinct values with the ranks that have them. Each value travels once."""
    digests = all_gather_json(group, "save: state", [digest(tree.encode()) for tree in trees.values()])
    columns = dict(zip(trees, zip(*digests)))
    unique = {name: trees[name] for name, column in columns.items() if column.index(column[group.rank]) == group.rank}
    sent = gather_json(group, "save: state", unique)
    if group.rank != 0:
        return {}
    variants: dict[str, list[dict[str, Any]]] = {}
    for name, column in columns.items():
        holders_of: dict[str, list[int]] = defaultdict(list)
        for rank, value in enumerate(column):
            holders_of[value].append(rank)
        variants[name] = [{"ranks": ranks, "value": json.loads(sent[ranks[0]][name])} for ranks in holders_of.values()]
        del variants[name][0]["ranks"]
    return variants


class _Save:
    """The steps that touch the disk. The first rank owns the folder meanwhile."""

    def __init__(self, folder: Path, contents: dict[str, Any], pieces: list[_Piece]) -> None:
        self._folder, self._contents, self._pieces = folder, contents, pieces

    def snapshot(self) -> None:
        """Copies all pieces into one block, which can have huge pages. Their order keeps each aligned in it."""
        sizes = [piece.values.nbytes for piece in self._pieces]
        block = fresh(torch.empty(0, dtype=torch.uint8, device="cpu"), [sum(sizes)])
        self._pieces = [
            _Piece(name, is_frozen, part.view(x.dtype).view(x.shape).copy_(x))
            for (name, is_frozen, x), part in zip(self._pieces, block.split(sizes))
        ]

    def run(self, group: Group) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self._pieces.clear)
            finish_freeing()  # Or the disk would need room for three checkpoints.
            owning = self._owning(group.config.timeout)
            token, earlier = on_first(group, "save: begin", lambda: stack.enter_context(owning))
            try:
                with raising_together(group, "save: write"):
                    entries = self._write(token, earlier, group)
                written = gather_json(group, "save: files", entries)
                stale = on_first(group, "save: commit", lambda: self._commit(token, written))
            except BaseException as error:
                if isinstance(error, Exception) and not isinstance(error, CommunicationError):
                    # All ranks are here. None goes on before the space is free again.
                    on_first(group, "save: undo", lambda: self._undo(token))
                elif group.rank == 0:  # Others may still be writing, so the pending file stays to mark their data.
                    self._undo(token, keep_pending=True)
                raise
            together(group, "save: tidy", lambda: self._remove(stale[group.rank :: group.size], freeing_later=True))

    @contextlib.contextmanager
    def _owning(self, timeout: float) -> Iterator[tuple[str, list[str]]]:
        """Gives this save's token, and those of the saves whose files are in the folder."""
        folder, token = self._folder, _new_token()
        with writing_to(folder), claimed(folder, timeout / 2):
            self._tidy()
            create_by_renaming(folder / manifest.pending_file(token), folder / manifest.pending_file(_new_token()))
            if not (folder / manifest.NAME).exists():
                sync(folder)  # Data that outlived its pending file would pass for a checkpoint that lost its manifest.
            yield token, sorted(set(manifest.own_files(folder).values()) - {token})

    def _undo(self, token: str, keep_pending: bool = False) -> None:
        pending = manifest.pending_file(token)
        with contextlib.suppress(OSError):  # The next save tries again.
            own = manifest.own_files(self._folder)
            if pending in own:  # Only the commit takes it away.
                self._remove([name for name in own if own[name] == token and not (keep_pending and name == pending)])

    def _remove(self, names: list[str], freeing_later: bool = False) -> None:
        """Pending files go last, and only once the data is gone for good."""
        pending = [name for name in names if name.endswith(".pending")]
        with contextlib.suppress(OSError):  # The next save tries again.
            for name in set(names).difference(pending):
                delete(self._folder / name, freeing_later)
            for name in pending:
                sync(self._folder)
                (self._folder / name).unlink(missing_ok=True)

    def _tidy(self) -> None:
        """Frees the space of saves that were cut short. Refuses a folder whose manifest is someone else's."""
        path, own = self._folder / manifest.NAME, manifest.own_files(self._folder)
        if not os.path.lexists(path):  # Data whose manifest was lost stays until the commit, as a checkpoint would.
            return self._remove(list(own.keys() - manifest.committed(own)))
        if not manifest.is_ours(path):
            raise CheckpointError(f"{path} is not a checkpoint's, and will not be overwritten. Choose another folder.")
        if len(set(own.values())) > 1:
            with contextlib.suppress(CheckpointError):  # Without a manifest to go by, all stay until the commit.
                needed = {file.path.name for file in manifest.Manifest.open(self._folder, Files()).files}
                sync(self._folder)
                self._remove([name for name in own if name not in needed])

    def _write(self, token: str, earlier: list[str], group: Group) -> tuple[Entry, Entry | None]:
        """Writes this rank's two files. That of frozen weights stays as it is if an `earlier` save's is the same."""
        folder, rank = self._folder, group.rank
        if not (folder / manifest.pending_file(token)).exists():
            raise CheckpointError(_unshared(folder, group.ranks[rank]))
        frozen = [(name, x) for name, is_frozen, x in self._pieces if is_frozen]
        others = [(name, x) for name, is_frozen, x in self._pieces if not is_frozen]
        with writing_to(folder):
            entry = datafile.write(folder / manifest.data_file(token, rank, frozen=False), others)
            if not frozen:
                return entry, None
            for old in earlier:
                if kept := datafile.reuse(folder / manifest.data_file(old, rank, frozen=True), frozen):
                    return entry, kept
            return entry, datafile.write(folder / manifest.data_file(token, rank, frozen=True), frozen)

    def _commit(self, token: str, written: list[tuple[Entry, Entry | None]]) -> list[str]:
        """Returns the files that are no longer needed."""
        folder, (files, frozen_files) = self._folder, zip(*written)
        for rank, file in enumerate(files):
            if not (folder / file["name"]).exists():
                raise CheckpointError(_unshared(folder, rank))
        text = manifest.render({"files": files, "frozen_files": frozen_files, **self._contents})
        new = manifest.Manifest(folder, text, Files())
        new.check_tensors()  # What load would refuse must not replace what it accepts.
        with writing_to(folder):
            pending = folder / manifest.pending_file(token)
            with pending.open("r+b") as file:
                file.write(text)
                file.flush()
                sync_descriptor(file.fileno())
            sync(folder)
            pending.replace(folder / manifest.NAME)
            sync(folder)
            return sorted(manifest.own_files(folder).keys() - {file.path.name for file in new.files})


def _new_token() -> str:
    return secrets.token_hex(8)


def _unshared(folder: Path, rank: int) -> str:
    return (
        f"Rank {rank} and the first rank do not see the same folder at {folder}. "
        "Give every rank the same path, on a file system that all hosts share."
    )
