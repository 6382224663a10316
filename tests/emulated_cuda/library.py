"""Compiles the device's C++ half, and loads it."""

import ctypes
import fcntl
import functools
import hashlib
import os
import shutil
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path

SOURCES = Path(__file__).with_name("native")
COMPILER = os.environ.get("CXX", "c++")


def _torch_folder():
    return Path(PathFinder.find_spec("torch").origin).parent


def torch_is_built_for_gpus():
    return any((_torch_folder() / "lib" / name).exists() for name in ("libc10_cuda.so", "libc10_hip.so"))


def obstacle():
    """Why the device cannot be emulated on this machine, or None if it can."""
    if sys.platform != "linux":
        return "the emulated GPU needs Linux"
    if torch_is_built_for_gpus():
        return "the emulated GPU needs a CPU-only build of PyTorch"
    if not shutil.which(COMPILER):
        return f"the emulated GPU needs a C++20 compiler, and there is no {COMPILER!r}: install g++, or set CXX"
    return None


def build():
    """The compiled library. It is kept for each version of the sources and of PyTorch."""
    torch = _torch_folder()
    inputs = [*sorted(SOURCES.iterdir()), torch / "version.py"]
    digest = hashlib.sha256(b"".join([bytes(torch), *map(Path.read_bytes, inputs)])).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shardmesh-tests")
    cache.mkdir(parents=True, exist_ok=True)
    library = cache / f"emulated-cuda-{digest}.so"
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Of processes that start together, one compiles.
        if not library.exists():
            partial = library.with_suffix(".partial")
            compiling = ["-std=c++20", "-shared", "-fPIC", "-isystem", torch / "include", SOURCES / "library.cpp"]
            linking = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu", "-o", partial]
            subprocess.run([COMPILER, *compiling, *linking], check=True)
            partial.replace(library)
    return library


@functools.cache
def native():
    """The functions at the end of library.cpp. The first call must come before PyTorch is imported."""
    return ctypes.CDLL(build())
