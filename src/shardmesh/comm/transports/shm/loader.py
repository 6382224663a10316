"""Machine code: made by LLVM, cached, and linked into this process. With the code cached, Numba is never imported."""

import ctypes
import functools
import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import xxhash

from shardmesh.comm.transports.shm import shortcut  # noqa: F401  # It declares the C functions that the code calls.
from shardmesh.comm.transports.shm.cache import cached
from shardmesh.comm.transports.shm.native import Function

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

_FOLDER = Path(__file__).parent
_TRIPLE, _CPU, _FEATURES = llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
_SOURCES = b"".join(path.read_bytes() for path in sorted(_FOLDER.glob("*.py")))
_VERSION = xxhash.xxh3_64_hexdigest(_SOURCES + f"{_TRIPLE} {_CPU} {_FEATURES} {llvm.llvm_version_info}".encode())


def converts_halves() -> bool:
    """Whether the processor converts float16. If not, LLVM would call helpers that a Python process lacks."""
    return not _TRIPLE.startswith("x86") or "+f16c" in _FEATURES.split(",")


def _machine() -> Any:
    return llvm.Target.from_triple(_TRIPLE).create_target_machine(_CPU, _FEATURES, jit=True)


def _object_code(texts: list[str]) -> bytes:
    """Links LLVM modules and optimises them. Of Numba's functions, only what the others use is kept."""
    machine, context = _machine(), llvm.create_context()
    module = llvm.parse_assembly("", context)
    module.triple, module.data_layout = _TRIPLE, str(machine.target_data)

    def link(text: str) -> None:
        part = llvm.parse_assembly(text, context)
        part.triple, part.data_layout = module.triple, module.data_layout
        module.link_in(part)

    for text in texts:
        link(text)
    # Numba's runtime, which ranks do not load, is needed only to report an exception, and this code raises none.
    for name in [value.name for value in module.functions if value.name.startswith("numba_")]:
        link(f"declare void @abort() noreturn\ndefine void @{name}() {{ call void @abort() unreachable }}")
    for value in (*module.functions, *module.global_variables):
        if value.name.startswith(("_Z", "numba_")) and not value.is_declaration:
            value.linkage = "internal"
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def load(name: str, modules: Callable[[], list[str]]) -> Callable[[str], int]:
    """Links the code of `modules()`, which is called only if `name` is not cached. Returns the look-up of addresses."""
    code = cached(f"{name}-{_VERSION}.o", lambda: _object_code(modules()))
    linker = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    linker.add_object_file(llvm.ObjectFileRef.from_data(code))
    linker.finalize_object()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(linker))  # Threads may be running its code as the interpreter ends.
    return linker.get_function_address


def _run_compiler() -> list[str]:
    # The user's settings, such as NUMBA_DISABLE_JIT, are for other code, and so is a .numba_config.yaml in the job's
    # folder. Optimising once, after linking, is enough.
    env = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    env |= {"NUMBA_OPT": "0", "OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-P", str(_FOLDER / "compiler.py")]
    done = subprocess.run(command, env=env, cwd=_FOLDER, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode < 0:
        raise RuntimeError(
            f"the process that compiles the shared-memory transport was killed by signal {-done.returncode}, perhaps "
            'for lack of memory. Start the job again, or pass backend="gloo".'
        )
    if done.returncode:
        raise RuntimeError(
            f"Numba could not compile the shared-memory transport:\n{done.stderr.decode(errors='replace')}\n"
            'Reinstall Numba, or pass backend="gloo".'
        )
    return json.loads(done.stdout.splitlines()[-1])


@functools.cache
def _engine() -> Callable[[str], int]:
    return load("engine", _run_compiler)


def address(fn: Function) -> int:
    """Where the code of a `compiled` function is."""
    return _engine()(fn.__name__)


def function(fn: Function, *, keep_gil: bool = False) -> Function:
    """A `compiled` function, to be called from Python."""
    prototype = ctypes.PYFUNCTYPE if keep_gil else ctypes.CFUNCTYPE
    return prototype(*[ctypes.c_int64] * (1 + fn.__code__.co_argcount))(address(fn))
