"""`save`: the ranks write new files beside the old ones, and one rename of the manifest switches between them."""

import contextlib
import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh._random import random_state
from shardmesh.checkpoint import manifest
from shardmesh.checkpoint.assignment import Task, assign, holding
from shardmesh.checkpoint.background import raise_unseen_failure, start_saving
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
from shardmesh.checkpoint.models import describe, shard_of, state_of, tensors_of, unwrap
from shardmesh.checkpoint.optimizers import Optimizers, as_list, encode_optimizer
from shardmesh.checkpoint.ranks import holders
from shardmesh.checkpoint.reader import encode_layout
from shardmesh.checkpoint.tensorfile import Files, Writer, box_shape, digest, header
from shardmesh.checkpoint.values import encode
from shardmesh.comm import Group, Handle
from shardmesh.comm.agreement import on_first, raising_together, together
from shardmesh.comm.pages import fresh
from shardmesh.errors import CheckpointError, CommunicationError
from shardmesh.layout import Box
from shardmesh.tensor import DTensor


def save(
    path: PathLike,
    model: nn.Module,
    optimizer: Optimizers = None,
    extra: Any = None,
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
        state = _State()
        with raising_together(group, "save"):
            raise_unseen_failure("The asynchronous save before this one")
            collected = state.collect(model, as_list(optimizer), extra, group)
        trees, holdings = zip(*group.all_gather_object(collected, label="save"))
        table, tasks = assign(holdings)
        contents = {"ranks": group.size, "description": describe(model), "state": _merge(trees), "tensors": table}
        job = _Save(folder, contents, state.pieces(tasks[group.rank]))
        if not async_op:
            job.run(group)
            return None
        together(group, "save: snapshot", job.snapshot)
        return start_saving(group, job.run)


class _State:
    """One rank's state, as JSON trees and the tensors to which they refer."""

    def __init__(self) -> None:
        self._tensors: dict[str, Tensor] = {}
        self._keys: dict[int, tuple[str, Tensor]] = {}

    def collect(self, model: nn.Module, optimizers: list[Any], extra: Any, group: Group) -> Any:
        def section(name: str, value: Any) -> Any:
            self._keys = {}  # Ties count within a section, so each can be loaded without the others.
            if name == "optimizer":
                return [encode_optimizer(item, model, f"{name}/{i}", self._refer) for i, item in enumerate(value)]
            if name == "model":
                return {key: encode(item, f"{name}/{key}", self._refer) for key, item in value.items()}
            return encode(value, name, self._refer)

        values = zip(manifest.SECTIONS, (state_of(model), optimizers, random_state(), extra))
        trees = {name: json.dumps(section(name, value)) for name, value in values}
        teams: dict[int, tuple[int, ...]] = {}
        return trees, {key: holding(key, x, group, teams) for key, x in self._tensors.items()}

    def _refer(self, tensor: Tensor, key: str) -> dict[str, Any]:
        if tensor.is_meta or nn.parameter.is_lazy(tensor):
            raise CheckpointError(
                f"Cannot save {key!r}, which has no values yet. Call sm.materialize or sm.load first."
            )
        if id(tensor) not in self._keys:
            while key in self._tensors:
                key += "'"
            self._keys[id(tensor)] = key, tensor
            self._tensors[key] = tensor.reduced() if isinstance(tensor, DTensor) else tensor
        key = self._keys[id(tensor)][0]
        if isinstance(tensor, DTensor) and not isinstance(tensor, nn.Parameter):
            return {"$tensor": key, "layout": encode_layout(tensor.sharding)}
        return {"$tensor": key}

    def pieces(self, tasks: list[Task]) -> list[tuple[Task, Box, Tensor]]:
        """In the order in which a load reads them, but widest elements first, which keeps each aligned in the file."""
        pieces, order = [], {key: index for index, key in enumerate(self._tensors)}
        for task in sorted(tasks, key=lambda task: (order[task.key], task.box)):
            local, boxes = shard_of(self._tensors[task.key])
            box, part = boxes[task.box]
            pieces.append((task, box, local if len(boxes) == 1 else local[part]))
        return sorted(pieces, key=lambda piece: -piece[2].itemsize)


def _merge(trees: tuple[dict[str, str], ...]) -> dict[str, list[dict[str, Any]]]:
    """Each section's distinct values, with the ranks that have them."""
    merged = {}
    for name in manifest.SECTIONS:
        variants: dict[str, list[int]] = {}
        for rank, tree in enumerate(trees):
            variants.setdefault(tree[name], []).append(rank)
        merged[name] = [({"ranks": r} if r[0] else {}) | {"value": json.loads(text)} for text, r in variants.items()]
    return merged


class _Save:
    """The steps that touch the disk. The first rank owns the folder meanwhile."""

    def __init__(self, folder: Path, contents: dict[str, Any], pieces: list[tuple[Task, Box, Tensor]]) -> None:
        self._folder, self._contents, self._pieces = folder, contents, pieces

    def snapshot(self) -> None:
        """Copies all pieces into one block, which can have huge pages. Their order keeps each aligned in it."""
        sizes = [x.nbytes for _, _, x in self._pieces]
        block = fresh(torch.empty(0, dtype=torch.uint8, device="cpu"), [sum(sizes)])
        self._pieces = [
            (task, box, part.view(x.dtype).view(x.shape).copy_(x))
            for (task, box, x), part in zip(self._pieces, block.split(sizes))
        ]

    def run(self, group: Group) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self._pieces.clear)
            finish_freeing()  # Or the disk would need room for three checkpoints.
            token = on_first(group, "save: begin", lambda: stack.enter_context(self._owning(group.config.timeout)))
            try:
                written = together(group, "save: write", lambda: self._write(token, group))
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
    def _owning(self, timeout: float) -> Iterator[str]:
        folder, token = self._folder, _new_token()
        with writing_to(folder), claimed(folder, timeout / 2):
            self._tidy()
            create_by_renaming(folder / manifest.pending_file(token), folder / manifest.pending_file(_new_token()))
            if not (folder / manifest.NAME).exists():
                sync(folder)  # Data that outlived its pending file would pass for a checkpoint that lost its manifest.
            yield token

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
                needed = {file.name for file in manifest.Manifest.open(self._folder, Files()).files}
                sync(self._folder)
                self._remove([name for name in own if name not in needed])

    def _write(self, token: str, group: Group) -> tuple[dict[str, Any], list[Any]]:
        if not (self._folder / manifest.pending_file(token)).exists():
            raise CheckpointError(_unshared(self._folder, group.ranks[group.rank]))
        path, entries = self._folder / manifest.data_file(token, group.rank), []
        start = header((f"{task.key}@{task.box}", x.dtype, x.shape) for task, _, x in self._pieces)
        with writing_to(self._folder), Writer(path) as file:
            file.write(start)
            for task, box, x in self._pieces:
                piece = {"file": group.rank, "offset": file.size, "start": [side.start for side in box]}
                entries.append((task.key, task.variant, piece | {"shape": box_shape(box), "checksums": file.append(x)}))
        return {
            "name": path.name,
            "size": file.size,
            "header_size": len(start),
            "header_checksum": digest(start),
        }, entries

    def _commit(self, token: str, written: list[Any]) -> list[str]:
        """Returns the files that are no longer needed."""
        folder, contents = self._folder, self._contents
        for rank, (file, entries) in enumerate(written):
            if not (folder / file["name"]).exists():
                raise CheckpointError(_unshared(folder, rank))
            for key, variant, piece in entries:
                contents["tensors"][key][variant]["pieces"].append(piece)
        text = manifest.render({"files": [file for file, _ in written], **contents})
        manifest.Manifest(folder, text, Files())  # What load would refuse must not replace what it accepts.
        with writing_to(folder):
            pending = folder / manifest.pending_file(token)
            with pending.open("r+b") as file:
                file.write(text)
                file.flush()
                sync_descriptor(file.fileno())
            sync(folder)
            pending.replace(folder / manifest.NAME)
            sync(folder)
            return sorted(name for name, owner in manifest.own_files(folder).items() if owner != token)


def _new_token() -> str:
    return secrets.token_hex(8)


def _unshared(folder: Path, rank: int) -> str:
    return (
        f"Rank {rank} and the first rank do not see the same folder at {folder}. "
        "Give every rank the same path, on a file system that all hosts share."
    )
