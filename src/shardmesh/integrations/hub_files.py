"""Writes whole tensors in the hub's layout, one at a time, and moves the files into place when all are written."""

import contextlib
import json
import logging
import math
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from shardmesh.checkpoint.folder import claimed, sync, writing_to
from shardmesh.checkpoint.tensorfile import CODES, Source, Writer, header
from shardmesh.comm import Group
from shardmesh.comm.agreement import on_first
from shardmesh.errors import CheckpointError
from shardmesh.integrations.lazy import Held, evaluate, origins
from shardmesh.tensor import DTensor

_STAGING = ".shardmesh-export"
_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_logger = logging.getLogger("shardmesh")

Tensors = dict[str, Source]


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


def write(folder: Path, files: dict[str, Tensors], add_configs: Callable[[Path], object], group: Group) -> None:
    """Every rank helps to gather each tensor, and the first writes it. `add_configs` runs on that rank too."""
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
        writers[-1].write(header((name, source.dtype, source.shape) for name, source in tensors.items()))

    with contextlib.ExitStack() as stack, contextlib.ExitStack() as current:
        step(lambda: stack.enter_context(_staged(folder, group.config.timeout / 2)))
        known: dict[int, Any] = {}
        for file, tensors in files.items():
            # The widest elements come first, which keeps each tensor aligned.
            tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
            step(lambda: begin(staging / file, tensors))  # noqa: B023
            for source in tensors.values():
                if any(id(origin) not in known for origin in origins(source)):
                    known.clear()
                    for origin in origins(source):
                        if isinstance(origin, Held) and isinstance(origin.tensor, DTensor):
                            evaluate(origin, known)
                step(lambda: writers[-1].append(evaluate(source, known)))  # noqa: B023
            step(current.close)
        step(lambda: add_configs(staging))
        step(lambda: _publish(folder, files))


@contextlib.contextmanager
def _staged(folder: Path, patience: float) -> Iterator[None]:
    with claimed(folder, patience):
        shutil.rmtree(folder / _STAGING, ignore_errors=True)
        (folder / _STAGING).mkdir()
        try:
            yield
        finally:
            shutil.rmtree(folder / _STAGING, ignore_errors=True)


def _publish(folder: Path, files: dict[str, Tensors]) -> None:
    staging, weights = folder / _STAGING, [file for file in files if _WEIGHTS.fullmatch(file)]
    if len(weights) > 1:
        sizes = [_nbytes(source) for file in weights for source in files[file].values()]
        index = {
            "metadata": {"total_size": sum(sizes)},
            "weight_map": {n: file for file in weights for n in files[file]},
        }
        (staging / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
    new = sorted(
        (path for path in staging.rglob("*") if path.is_file()), key=lambda path: path.name.endswith("index.json")
    )
    old = {name for name in os.listdir(folder) if _WEIGHTS.fullmatch(name)} if weights else set()
    for path in new:
        sync(path)
    if len(weights) > 1:  # The index goes first and comes last, so old and new parts never pass for one model.
        (folder / "model.safetensors.index.json").unlink(missing_ok=True)
    for path in new:
        target = folder / path.relative_to(staging)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.replace(target)
    for place in {place for file in files for place in Path(file).parents}:
        sync(folder / place)
    if stale := old - {path.name for path in new}:  # A loader would prefer some of these to the new weights.
        for name in stale:
            (folder / name).unlink(missing_ok=True)
        sync(folder)
    if weights and (folder / "adapter_config.json").exists():
        _logger.warning("%s also holds an adapter, which transformers will apply on top of these weights.", folder)


def _nbytes(source: Source) -> int:
    return math.prod(source.shape) * source.dtype.itemsize
