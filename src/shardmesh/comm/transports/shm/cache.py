"""Files that are slow to make, kept from one job to the next. Only the first process that wants one makes it."""

import fcntl
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import xxhash

_DIGEST_BYTES = 16


def _folders() -> Iterator[Path]:
    """Where Numba would keep its files, and then a private temporary folder, for a user with nowhere else to write."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(chosen, "shardmesh")
    else:
        yield Path(__file__).with_name("__pycache__")
        if (home := Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))).is_absolute():
            yield home / "shardmesh"
    with suppress(OSError):
        private = Path(tempfile.gettempdir(), f"shardmesh-{os.geteuid()}")
        private.mkdir(0o700, exist_ok=True)
        if (status := private.lstat()).st_uid == os.geteuid() and not status.st_mode & 0o077:  # It holds code.
            yield private


def _intact(content: bytes) -> bytes | None:
    digest, data = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return data if digest == xxhash.xxh3_128_digest(data) else None


def cached(name: str, make: Callable[[], bytes]) -> bytes:
    """The kept result of `make()`. One that is damaged is made again, and one that cannot be kept is still returned."""
    data = None
    for folder in _folders():
        with suppress(OSError):
            if kept := _intact((folder / name).read_bytes()):
                return kept
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            with open(folder / name, "ab+") as file:
                fcntl.lockf(file, fcntl.LOCK_EX)
                file.seek(0)
                if kept := _intact(file.read()):
                    return kept
                data = data or make()
                file.truncate(0)
                file.write(xxhash.xxh3_128_digest(data) + data)
            return data
    return data or make()
