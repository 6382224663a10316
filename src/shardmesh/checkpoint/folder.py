"""What makes changes to a folder durable, and keeps two writers apart."""

import contextlib
import errno
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from shardmesh.comm import Handle
from shardmesh.errors import CheckpointError

if sys.platform != "win32":
    import fcntl

PathLike = str | os.PathLike[str]

_FREEING = "shardmesh-free"
_LARGE = 16 << 20


def as_folder(path: PathLike) -> Path:
    """Absolute, so that a change of directory cannot redirect a save in progress."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise TypeError(f"The first argument is the path of a folder, but got {path!r:.60}.")
    return Path(path).expanduser().absolute()


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot write to {folder}: {error.strerror or error}.") from error


def sync(path: Path) -> None:
    """Makes a file's contents, or the names in a folder, durable."""
    if sys.platform != "win32":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            sync_descriptor(descriptor)
        finally:
            os.close(descriptor)


def sync_descriptor(descriptor: int) -> None:
    """`os.fsync`, where the file system has it. SMB, for one, has none for folders."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise


def create_by_renaming(path: Path, scratch: Path) -> None:
    """Makes an empty file at `path`. That shows, before any data is written, whether a rename can replace a file."""
    try:
        for each in (path, scratch):
            each.touch(exist_ok=False)
        try:
            scratch.replace(path)
        except OSError as error:
            raise CheckpointError(
                f"Cannot write to {path.parent}: its file system does not rename files ({error.strerror or error}), "
                "so old files could not be replaced safely. Write to another file system, and copy the folder."
            ) from error
    except BaseException:
        for each in (scratch, path):
            with contextlib.suppress(OSError):
                each.unlink()
        raise


def delete(path: Path, freeing_later: bool) -> None:
    """Takes a file's name away now. Freeing a large file's space takes far longer, and can be left to a thread.

    The kernel frees a nameless file when it is closed, or after a crash when it mounts the disk, so nothing can leak.
    """
    held = None
    with contextlib.suppress(OSError):
        if freeing_later and sys.platform != "win32" and path.stat().st_size > _LARGE:
            held = os.open(path, os.O_RDONLY)
    if held is None:
        return path.unlink(missing_ok=True)
    try:
        path.unlink(missing_ok=True)
        if not os.fstat(held).st_nlink:  # NFS gives an open file a hidden name instead, which must not stay.
            with contextlib.suppress(RuntimeError):  # No thread can start while the interpreter shuts down.
                threading.Thread(target=os.close, args=(held,), name=_FREEING).start()
                held = None
    finally:
        if held is not None:
            os.close(held)


def finish_freeing() -> None:
    for thread in threading.enumerate():
        if thread.name == _FREEING and thread.is_alive():
            thread.join()


@contextlib.contextmanager
def claimed(folder: Path, patience: float) -> Iterator[None]:
    """Makes the folder, and locks it where the file system can. The lock ends with its process, however that ends."""
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"{folder} is a file, but a folder is needed there. Choose another path.")
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in new:
        sync(path.parent)
    if sys.platform == "win32":
        yield
        return
    descriptor, deadline = os.open(folder, os.O_RDONLY), time.monotonic() + patience
    try:
        while not _lock(descriptor, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise CheckpointError(f"Another job is writing to {folder}. Give each job a folder of its own.")
            Handle().try_wait(0.02)  # A sleep that lets other simulated ranks run.
        yield
    finally:
        _lock(descriptor, fcntl.LOCK_UN)  # Closing is not enough if a DataLoader has forked meanwhile.
        os.close(descriptor)


def _lock(descriptor: int, operation: int) -> bool:
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True
