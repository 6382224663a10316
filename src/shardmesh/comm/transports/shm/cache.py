"""Files that are slow to make, kept from one job to the next. Only the first process that wants one makes it."""

import fcntl
import os
import struct
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import xxhash

_SEAL = struct.Struct("<QQ")
_ROOM = 2**15
"""More bytes than the largest file needs."""
_PATIENCE = 60.0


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


def seal(data: bytes) -> bytes:
    return _SEAL.pack(len(data), xxhash.xxh3_64_intdigest(data)) + data


def unseal(content: bytes | memoryview) -> bytes | None:
    """The data that `seal` put at the start of `content`, unless it is damaged or only partly written."""
    length, digest = _SEAL.unpack(bytes(content[: _SEAL.size]).ljust(_SEAL.size))
    data = bytes(content[_SEAL.size : _SEAL.size + length])
    return data if digest == xxhash.xxh3_64_intdigest(data) else None


def _lock(descriptor: int) -> None:
    """Waits for whoever is making the file, but not for ever: that may be another job, which Ctrl-Z has stopped."""
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        with suppress(BlockingIOError, PermissionError):
            return fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.005)
    raise TimeoutError


def cached(name: str, make: Callable[[], bytes]) -> bytes:
    """The kept result of `make()`. One that is damaged is made again, and one that cannot be kept is still returned."""
    data = None
    for folder in _folders():
        with suppress(OSError):
            if kept := unseal((folder / name).read_bytes()):
                return kept
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            with open(folder / name, "ab+") as file:
                _lock(file.fileno())
                file.seek(0)
                if kept := unseal(file.read()):
                    return kept
                file.truncate(0)
                file.write(bytes(_ROOM))  # On a full disk, go on to the next folder before the work and not after.
                file.flush()
                data = data or make()
                file.truncate(0)
                file.write(seal(data))
            return data
    return data or make()
