"""What Numba lacks for this job: raw memory, atomics and calls into C. Addresses are plain 64-bit integers."""

import ctypes
import platform
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numba
import xxhash
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.core.types.containers import UniTuple
from numba.core.types.misc import CPointer
from numba.extending import intrinsic

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_X86 = platform.machine() == "x86_64"
SYS_FUTEX = 202 if _X86 else 98

_SOURCES = xxhash.xxh3_64_hexdigest(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


def address_of(items: "array[int]") -> int:
    return items.buffer_info()[0]


@contextmanager
def _jit_enabled() -> Iterator[None]:
    """NUMBA_DISABLE_JIT, set to debug other code, must not apply: atomics have no meaning in the interpreter."""
    disabled, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, False
    try:
        yield
    finally:
        numba.config.DISABLE_JIT = disabled


@_jit_enabled()
def inline(fn: Callable[..., Any]) -> Any:
    """Makes `fn` callable from compiled code."""
    return numba.njit(fn, no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy", _nrt=False)


def compiled(arguments: int) -> Callable[[Callable[..., Any]], Any]:
    """Compiles a function of integers to a C function. Its `ctypes` attribute calls it without the GIL.

    Numba keeps the result beside the source, or else in the user's cache folder.
    """
    signature = types.int64(*[types.int64] * arguments)

    @_jit_enabled()
    def decorate(fn: Callable[..., Any]) -> Any:
        fn.__qualname__ += f"_{_SOURCES}"  # This names the cached file. Numba would notice changes to one source only.
        try:
            return numba.cfunc(signature, cache=True, error_model="numpy")(fn)
        except Exception:  # Neither folder is writable, or the cache is damaged. Any other failure comes again.
            return numba.cfunc(signature, error_model="numpy")(fn)

    return decorate


def primitive(returns: Any = types.int64) -> Callable[[Callable[..., Any]], Any]:
    """Makes `emit(builder, *integers)` callable from compiled code."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def typer(context: Any, *arguments: Any) -> Any:
            def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                result = emit(builder, *cgutils.unpack_tuple(builder, values[0]))
                return context.get_dummy_value() if returns is types.void else result

            return returns(UniTuple(types.int64, len(arguments))), generate

        typer.__name__ = emit.__name__
        return intrinsic(typer)

    return decorate


def pointer(builder: Any, address: Any, kind: Any = I64) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


def c_function(name: str, returns: Any = I64, *, variadic_after: int | None = None) -> Any:
    """A function of the C library or of Python. Both supported machines pass any integer in a 64-bit register."""
    symbol = f"shardmesh_{name}"  # Numba declares some of these itself, with other types.
    binding.add_symbol(symbol, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value)

    def emit(builder: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(returns, [I64] * (variadic_after or len(arguments)), var_arg=bool(variadic_after))
        result = builder.call(cgutils.get_or_insert_function(builder.module, kind, symbol), arguments)
        return builder.sext(result, I64)

    emit.__name__ = name
    return primitive()(emit)


@primitive()
def call(builder: Any, address: Any, *arguments: Any) -> Any:
    """Calls the C function at `address`."""
    return builder.call(pointer(builder, address, ir.FunctionType(I64, [I64] * len(arguments))), arguments)


@primitive(CPointer(types.int64))
def words(builder: Any, address: Any) -> Any:
    """The memory at `address`, to be indexed as 64-bit integers."""
    return pointer(builder, address)


@primitive()
def scratch(builder: Any, _: Any) -> Any:
    """The address of eight words on the stack."""
    return builder.ptrtoint(cgutils.alloca_once(builder, I64, size=8), I64)


@primitive()
def load_acquire(builder: Any, address: Any) -> Any:
    return builder.load_atomic(pointer(builder, address), "acquire", 8)


@primitive(types.void)
def store_release(builder: Any, address: Any, value: Any) -> None:
    builder.store_atomic(value, pointer(builder, address), "release", 8)


@primitive()
def fetch_or(builder: Any, address: Any, value: Any) -> Any:
    return builder.atomic_rmw("or", pointer(builder, address), value, "seq_cst")


@primitive()
def fetch_add(builder: Any, address: Any, value: Any) -> Any:
    return builder.atomic_rmw("add", pointer(builder, address), value, "seq_cst")


@primitive(types.void)
def fence(builder: Any, _: Any) -> None:
    builder.fence("seq_cst")


@primitive(types.void)
def pause(builder: Any, _: Any) -> None:
    name, arguments = ("llvm.x86.sse2.pause", []) if _X86 else ("llvm.aarch64.hint", [I32(1)])
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


@primitive(types.void)
def memcpy(builder: Any, target: Any, source: Any, nbytes: Any) -> None:
    cgutils.raw_memcpy(builder, pointer(builder, target, I8), pointer(builder, source, I8), nbytes, 1)


syscall = c_function("syscall", variadic_after=1)
sched_yield = c_function("sched_yield", I32)
sched_getcpu = c_function("sched_getcpu", I32)
clock_gettime = c_function("clock_gettime", I32)
