"""Numba's part: a script that prints the LLVM modules of the compiled functions as a JSON list. `loader` runs it.

In a process of its own it can work while the ranks import PyTorch, and under other settings than the user's Numba code.
"""

import gc
import importlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numba
from numba import types
from numba.core import cgutils
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.extending import intrinsic

_PACKAGE = "shardmesh.comm.transports.shm"
_WORD = types.int64
_NEEDLESS = ("WithLifting", "Inline", "Literal", "MakeFunction", "ReconstructSSA", "PreLowerStripPhis")
"""Passes for what this code does not use: `with`, closures, literal types, and variables that change their type."""


class _Pipeline(CompilerBase):
    def define_pipelines(self) -> list[Any]:
        manager = DefaultPassBuilder.define_nopython_pipeline(self.state)
        manager.passes = [step for step in manager.passes if not any(word in step[0].__name__ for word in _NEEDLESS)]
        manager.finalize()
        return [manager]


_OPTIONS = {"error_model": "numpy", "no_rewrites": True, "_nrt": False, "pipeline_class": _Pipeline}


def _as_intrinsic(emit: Any, returns: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *cgutils.unpack_tuple(builder, values[0])) or context.get_constant(_WORD, 0)

    return intrinsic(lambda context, *arguments: (returns(types.Tuple([_WORD] * len(arguments))), generate))


def _modules(sources: list[ModuleType]) -> Iterator[str]:
    def replace(old: object, new: object) -> None:
        for module in sources:
            vars(module).update({name: new for name, value in vars(module).items() if value is old})

    def arguments(fn: Any) -> tuple[Any, ...]:
        return (_WORD,) * fn.__code__.co_argcount

    native = sources[0]
    for emit in native.PRIMITIVES:
        replace(emit, _as_intrinsic(emit, types.CPointer(_WORD) if emit is native.words else _WORD))
    for fn in native.INLINED:  # With no signature, each constant argument would get a version of its own.
        replace(fn, numba.njit([arguments(fn)], no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(fn))
    for fn in native.EXPORTED:
        made = numba.cfunc(_WORD(*arguments(fn)), **_OPTIONS)(fn)
        yield made.inspect_llvm().replace(made.native_name, fn.__name__)


if __name__ == "__main__":
    gc.disable()
    for depth, folder in enumerate(Path(__file__).parents[:4]):  # Empty packages, since the real ones import PyTorch.
        package = ModuleType(_PACKAGE.rsplit(".", depth)[0])
        package.__path__, sys.modules[package.__name__] = [str(folder)], package
    sources = [importlib.import_module(f"{_PACKAGE}.{name}") for name in ("native", "views", "engine", "shortcut")]
    print(f"\n{json.dumps(list(_modules(sources)))}", flush=True)
    os._exit(0)  # Taking Numba apart would take a tenth as long again.
