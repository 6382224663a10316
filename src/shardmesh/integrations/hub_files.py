"""Writes whole tensors in the hub's layout, one at a time, and moves the files into place when all are written."""

import contextlib
import json
import math
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from shardmesh.checkpoint.folder import claimed, create_by_renaming, sync, writing_to
from shardmesh.checkpoint.tensorfile import CODES, Files, Writer, header
from shardmesh.comm import Group
from shardmesh.comm.agreement import on_first
from shardmesh.deferred.graph import Evaluation, inputs_of
from shardmesh.deferred.sources import Held, Source
from shardmesh.errors import CheckpointError

_STAGING = ".shardmesh-export"
_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_INDEX = "model.safetensors.index.json"
# A new file on the left makes the old files on the right stale, and a loader would still read them.
_SUPERSEDED = {
    "config.json": ["generation_config.json"],
    "tokenizer_config.json": [
        *("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt", "added_tokens.json"),
        *("special_tokens_map.json", "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    ],
}

Tensors = dict[str, Source]


@dataclass(frozen=True)
class Contents:
    """What an export puts into a folder."""

    files: dict[str, Tensors]
    """The tensors of each safetensors file, by its path within the folder."""
    add_configs: Callable[[Path], object]
    """Writes the other files into the folder that it is given."""
    base_model: str = ""
    """For adapters, the name or folder of the model that they adapt."""
    metadata: dict[str, str] | None = None
    """More entries for the header of each safetensors file."""


def split(tensors: Tensors, max_bytes: float) -> dict[str, Tensors]:
    """The tensors of each file. Only one that is larger than `max_bytes` by itself exceeds it."""
    parts: list[Tensors] = [{}]
    size = 0
    for name, source in tensors.items():
        if parts[-1] and size + _nbytes(source) > max_bytes:
            parts, size = [*parts, {}], 0
        parts[-1][name] = source
        size += _nbytes(source)
    if len(parts) == 1:
        return {"model.safetensors": parts[0]}
    return {f"model-{index:05}-of-{len(parts):05}.safetensors": part for index, part in enumerate(parts, 1)}


def write(folder: Path, contents: Contents, group: Group) -> None:
    """Every rank helps to gather each tensor, and the first writes it."""
    files = contents.files
    for name, source in (item for tensors in files.values() for item in tensors.items()):
        if source.dtype not in CODES:
            raise CheckpointError(f"Cannot export {name!r}: safetensors has no dtype for {source.dtype}.")
    staging, writers = folder / _STAGING, []

    def step(action: Callable[[], object]) -> None:
        def run() -> None:
            with writing_to(folder):
                action()

        on_first(group, "export", run)

    def begin(path: Path, tensors: Tensors) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        writers.append(current.enter_context(Writer(path)))
        specs = [(name, source.dtype, source.shape) for name, source in tensors.items()]
        writers[-1].write(header(specs, contents.metadata))

    with contextlib.ExitStack() as stack, contextlib.ExitStack() as current:
        step(lambda: stack.enter_context(_staged(folder, group.config.timeout / 2)))
        step(lambda: contents.add_configs(staging))
        step(lambda: _refuse_mixture(folder, contents))
        inputs: set[int] = set()
        for file, tensors in files.items():
            # The widest elements come first, which keeps each tensor aligned.
            tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
            step(lambda: begin(staging / file, tensors))  # noqa: B023
            for source in tensors.values():
                needed = inputs_of(source)
                if not needed or not inputs.issuperset(map(id, needed)):  # Parts of one weight share one gather.
                    inputs = set(map(id, needed))
                    evaluation = Evaluation()  # The last weight goes before the next one comes.
                    evaluation = Evaluation({id(x): x.whole() for x in needed if isinstance(x, Held)})
                step(lambda: writers[-1].append(*evaluation.compute(source)))  # noqa: B023
            step(current.close)
        step(lambda: _publish(folder, files))


@contextlib.contextmanager
def _staged(folder: Path, patience: float) -> Iterator[None]:
    with claimed(folder, patience):
        shutil.rmtree(folder / _STAGING, ignore_errors=True)
        (folder / _STAGING).mkdir()
        try:
            create_by_renaming(folder / _STAGING / "probe", folder / _STAGING / "scratch")
            (folder / _STAGING / "probe").unlink()
            yield
        finally:
            shutil.rmtree(folder / _STAGING, ignore_errors=True)


def _refuse_mixture(folder: Path, contents: Contents) -> None:
    """Refuses to leave files in the folder with which a loader would open something else than was written."""
    has_model, has_adapter = (folder / "config.json").exists(), (folder / "adapter_config.json").exists()
    names = {name for file, tensors in contents.files.items() if _WEIGHTS.fullmatch(file) for name in tensors}
    if names and has_adapter:
        reason = "an adapter, which transformers would apply on top of these weights"
    elif has_model and "adapter_model.safetensors" in contents.files and not _is_at(contents.base_model, folder):
        reason = "a model, which transformers would take for this adapter's base"
    elif has_model and names and not (folder / _STAGING / "config.json").exists() and _is_other_model(folder, names):
        reason = "a transformers model, whose config would not fit these weights"
    else:
        return
    raise CheckpointError(f"Cannot export to {folder}: it holds {reason}. Choose another folder, or empty this one.")


def _is_at(name: str, folder: Path) -> bool:
    return os.path.isdir(name) and folder.samefile(name)


def _is_other_model(folder: Path, names: set[str]) -> bool:
    """Whether transformers wrote the folder's config, for tensors of which none has one of these names."""
    if b'"transformers_version"' not in (folder / "config.json").read_bytes():
        return False
    with Files() as files, contextlib.suppress(CheckpointError, ValueError, MemoryError):
        old = {name for path in folder.glob("model*.safetensors") for name, _ in files.tensors(path)}
        return bool(old) and old.isdisjoint(names)
    return False


def _publish(folder: Path, files: dict[str, Tensors]) -> None:
    staging, weights = folder / _STAGING, [file for file in files if _WEIGHTS.fullmatch(file)]
    if len(weights) > 1:
        sizes = [_nbytes(source) for file in weights for source in files[file].values()]
        index = {
            "metadata": {"total_size": sum(sizes)},
            "weight_map": {n: file for file in weights for n in files[file]},
        }
        (staging / _INDEX).write_text(json.dumps(index, indent=2) + "\n")
    new = [path.relative_to(staging) for path in staging.rglob("*") if path.is_file()]
    old = {Path(name) for name in os.listdir(folder) if weights and _WEIGHTS.fullmatch(name)}
    for pattern in (pattern for path in new for pattern in _SUPERSEDED.get(str(path), ())):
        old.update(path.relative_to(folder) for path in folder.glob(pattern))
    for path in new:
        sync(staging / path)
    # From here on old files go, so whatever happens, the new ones must outlive the staging folder.
    ready = staging.replace(folder / f"{_STAGING}-{secrets.token_hex(4)}")
    try:
        _move_in(ready, folder, new, stale=old.difference(new))
    except OSError as error:
        error.strerror = f"{error.strerror or error}. The new files that are not in place yet are in {ready}"
        raise
    shutil.rmtree(ready, ignore_errors=True)


def _move_in(ready: Path, folder: Path, new: list[Path], stale: set[Path]) -> None:
    if Path(_INDEX) in new:  # The index goes first and comes last, so old and new parts never pass for one model.
        (folder / _INDEX).unlink(missing_ok=True)
    for path in sorted(new, key=lambda path: (path.name == _INDEX, path.suffix != ".safetensors")):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (ready / path).replace(folder / path)
    for place in {place for path in new for place in path.parents}:
        sync(folder / place)
    for path in stale:
        (folder / path).unlink(missing_ok=True)
    if stale:
        sync(folder)


def _nbytes(source: Source) -> int:
    return math.prod(source.shape) * source.dtype.itemsize
