"""The folder where tokenised data is kept between runs, and arrays that are mapped from it."""

import contextlib
import json
import mmap
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import numpy as np
import xxhash
from numpy.typing import DTypeLike, NDArray

from shardmesh.cli.common import Refusal

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_VERSION = 2
"""Part of every key. Raise it when the same input would give other files."""


@contextlib.contextmanager
def cache_folder() -> Iterator[Path]:
    """The user's cache or, where that cannot be written, a folder that lasts as long as this block."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "shardmesh", "data").absolute()
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        yield folder
        return
    with tempfile.TemporaryDirectory() as temporary:
        yield Path(temporary)


def cached(cache: Path, key: list[object], write: Callable[[Path], Mapping[str, object]]) -> Path:
    """The entry for `key`. If there is none, `write` fills a new folder, and returns the facts to keep with it.

    An entry gets its name only when it is whole, and never changes after that.
    """
    entry = cache / xxhash.xxh3_128_hexdigest(json.dumps([_VERSION, *key]).encode())
    partial = entry.with_suffix(".partial")
    try:
        with filelock.FileLock(entry.with_suffix(".lock")):
            if _is_whole(entry):
                return entry
            for folder in (entry, partial):
                shutil.rmtree(folder, ignore_errors=True)
            try:
                partial.mkdir()
                facts = write(partial)
                (partial / "facts.json").write_text(json.dumps({**facts, "sizes": _sizes(partial)}))
                partial.rename(entry)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise Refusal(
            f"cannot keep the tokens in {str(cache)!r}: {error.strerror or error}. XDG_CACHE_HOME moves that folder."
        ) from error
    return entry


def read_facts(entry: Path) -> dict[str, Any]:
    return json.loads((entry / "facts.json").read_text())


def _is_whole(entry: Path) -> bool:
    """A power cut, or a cleaner of old files, may have left part of it."""
    try:
        return read_facts(entry)["sizes"] == _sizes(entry)
    except (OSError, ValueError):
        return False


def _sizes(entry: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in entry.glob("*.bin")}


def tokenizer_key(tokenizer: "PreTrainedTokenizerBase | None") -> object:
    """All that decides which tokens a text becomes."""
    if tokenizer is None:
        return None
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    special = {name: str(token) for name, token in tokenizer.special_tokens_map.items()}
    return [type(tokenizer).__name__, rules, tokenizer.chat_template, special, tokenizer.split_special_tokens]


class MappedArray:
    """A file as a read-only array. Indexing copies, then unmaps the pages, so they never add up in this process."""

    def __init__(self, path: Path, dtype: DTypeLike) -> None:
        with path.open("rb") as stream:
            self._map = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        self._array = np.frombuffer(self._map, dtype)

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, index: slice | NDArray[np.integer]) -> NDArray[Any]:
        values = self._array[index].copy()
        if hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)
        return values
