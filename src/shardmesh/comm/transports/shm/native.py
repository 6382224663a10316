"""What the compiled code is written with: Numba's decorators, raw memory, atomics and calls into C.

Every value in that code is a 64-bit integer, called a word. Addresses are words too.
"""

import ctypes
import platform
from array import array
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numba
import xxhash
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic, register_jitable

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
IS_X86 = platform.machine() == "x86_64"
CPU_FEATURES = binding.get_host_cpu_features().flatten()

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_CACHE_KEY = xxhash.xxh3_64_hexdigest(_SOURCES + CPU_FEATURES.encode())

inline = register_jitable(error_model="numpy")
"""Makes a function callable from compiled code."""


def compiled(fn: Callable[..., int]) -> Any:
    """Compiles a function of words to a C function, or loads it from Numba's cache."""
    # The name picks the cache's files. Numba itself would miss a change in a function that this one calls from another
    # file, and two kinds of processor that write to one shared folder at once could get each other's code.
    fn.__qualname__ += f"_{_CACHE_KEY}"
    signature = types.int64(*[types.int64] * fn.__code__.co_argcount)
    disabled, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, False  # This code cannot run as Python.
    try:
        return numba.cfunc(signature, error_model="numpy", cache=True)(fn)
    except Exception:  # No folder can be written, the disk is full, or a file is damaged.
        return numba.cfunc(signature, error_model="numpy")(fn)
    finally:
        numba.config.DISABLE_JIT = disabled


def primitive(emit: Callable[..., ir.Value | None], returns: types.Type = types.int64) -> Callable[..., Any]:
    """Makes `emit(builder, *words)`, which writes LLVM code, callable from compiled code as `emit(*words)`."""

    def generate(context: object, builder: ir.IRBuilder, signature: object, values: Sequence[ir.Value]) -> ir.Value:
        (packed,) = values
        return emit(builder, *(builder.extract_value(packed, index) for index in range(len(packed.type)))) or I64(0)

    return intrinsic(lambda context, *arguments: (returns(types.Tuple([types.int64] * len(arguments))), generate))


def address_of(items: "array[int]") -> int:
    return items.buffer_info()[0]


def pointer(builder: ir.IRBuilder, address: ir.Value, kind: ir.Type = I64) -> ir.Value:
    return builder.inttoptr(address, kind.as_pointer())


words = primitive(pointer, returns=types.CPointer(types.int64))
"""`words(address)` is the memory there, to be indexed as words."""


def _call_symbol(builder: ir.IRBuilder, symbol: str, kind: ir.FunctionType, arguments: Sequence[ir.Value]) -> ir.Value:
    return builder.call(builder.module.globals.get(symbol) or ir.Function(builder.module, kind, symbol), arguments)


def c_function(name: str, returns: ir.Type = I64, *, variadic_after: int | None = None) -> Callable[..., int]:
    """A function of the C library or of Python. Both supported machines pass any integer in a 64-bit register."""
    symbol = f"shardmesh_{name}"  # Numba declares some of these itself, with other types.
    binding.add_symbol(symbol, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value)

    def emit(builder: ir.IRBuilder, *arguments: ir.Value) -> ir.Value:
        kind = ir.FunctionType(returns, [I64] * (variadic_after or len(arguments)), var_arg=bool(variadic_after))
        return builder.sext(_call_symbol(builder, symbol, kind, arguments), I64)

    return primitive(emit)


@primitive
def call(builder: ir.IRBuilder, address: ir.Value, *arguments: ir.Value) -> ir.Value:
    """Calls the C function at `address`."""
    return builder.call(pointer(builder, address, ir.FunctionType(I64, [I64] * len(arguments))), arguments)


@primitive
def scratch(builder: ir.IRBuilder) -> ir.Value:
    """The address of eight words on the stack."""
    with builder.goto_entry_block():
        return builder.ptrtoint(builder.alloca(I64, 8), I64)


@primitive
def pause(builder: ir.IRBuilder) -> None:
    """Tells the processor that this is a loop that spins."""
    name, arguments = ("llvm.x86.sse2.pause", []) if IS_X86 else ("llvm.aarch64.hint", [I32(1)])
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    _call_symbol(builder, name, kind, arguments)


@primitive
def memcpy(builder: ir.IRBuilder, target: ir.Value, source: ir.Value, nbytes: ir.Value) -> None:
    arguments = [pointer(builder, target, I8), pointer(builder, source, I8), nbytes]
    copy = builder.module.declare_intrinsic("llvm.memcpy", [argument.type for argument in arguments])
    builder.call(copy, [*arguments, ir.IntType(1)(0)])


@primitive
def store_release(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    builder.store_atomic(value, pointer(builder, address), "release", 8)


@primitive
def fence(builder: ir.IRBuilder) -> None:
    builder.fence("seq_cst")


load_acquire = primitive(lambda builder, address: builder.load_atomic(pointer(builder, address), "acquire", 8))
fetch_or = primitive(lambda builder, address, x: builder.atomic_rmw("or", pointer(builder, address), x, "seq_cst"))
fetch_add = primitive(lambda builder, address, x: builder.atomic_rmw("add", pointer(builder, address), x, "seq_cst"))
