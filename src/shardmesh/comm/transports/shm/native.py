"""What compiled code is written with: raw memory, atomics and calls into C. Addresses are plain 64-bit integers.

The decorators only take note of a function, for `compiler`. Neither this module nor those that use them may import
PyTorch or Numba: the compiler's process does without the first, and a rank without the second.
"""

import ctypes
import platform
from array import array
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_X86 = platform.machine() == "x86_64"
SYS_FUTEX = 202 if _X86 else 98

Function = Callable[..., Any]
EXPORTED: list[Function] = []
INLINED: list[Function] = []
PRIMITIVES: list[Function] = []


def address_of(items: "array[int]") -> int:
    return items.buffer_info()[0]


def compiled(fn: Function) -> Function:
    """Marks a function of integers that becomes a C function. `loader` finds it."""
    EXPORTED.append(fn)
    return fn


def inline(fn: Function) -> Function:
    """Makes a function of integers callable from the compiled code that follows it."""
    INLINED.append(fn)
    return fn


def primitive(emit: Function) -> Function:
    """Makes `emit(builder, *integers)` callable from compiled code, without its first argument."""
    PRIMITIVES.append(emit)
    return emit


def pointer(builder: Any, address: Any, kind: Any = I64) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


def _call_symbol(builder: Any, symbol: str, kind: Any, arguments: Any) -> Any:
    return builder.call(builder.module.globals.get(symbol) or ir.Function(builder.module, kind, symbol), arguments)


def c_function(name: str, returns: Any = I64, *, variadic_after: int | None = None) -> Function:
    """A function of the C library or of Python. Both supported machines pass any integer in a 64-bit register."""
    symbol = f"shardmesh_{name}"  # Numba declares some of these itself, with other types.
    binding.add_symbol(symbol, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value)

    def emit(builder: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(returns, [I64] * (variadic_after or len(arguments)), var_arg=bool(variadic_after))
        return builder.sext(_call_symbol(builder, symbol, kind, arguments), I64)

    return primitive(emit)


@primitive
def call(builder: Any, address: Any, *arguments: Any) -> Any:
    """Calls the C function at `address`."""
    return builder.call(pointer(builder, address, ir.FunctionType(I64, [I64] * len(arguments))), arguments)


@primitive
def words(builder: Any, address: Any) -> Any:
    """The memory at `address`, to be indexed as 64-bit integers."""
    return pointer(builder, address)


@primitive
def scratch(builder: Any) -> Any:
    """The address of eight words on the stack."""
    with builder.goto_entry_block():
        return builder.ptrtoint(builder.alloca(I64, 8), I64)


@primitive
def load_acquire(builder: Any, address: Any) -> Any:
    return builder.load_atomic(pointer(builder, address), "acquire", 8)


@primitive
def store_release(builder: Any, address: Any, value: Any) -> None:
    builder.store_atomic(value, pointer(builder, address), "release", 8)


@primitive
def fetch_or(builder: Any, address: Any, value: Any) -> Any:
    return builder.atomic_rmw("or", pointer(builder, address), value, "seq_cst")


@primitive
def fetch_add(builder: Any, address: Any, value: Any) -> Any:
    return builder.atomic_rmw("add", pointer(builder, address), value, "seq_cst")


@primitive
def fence(builder: Any) -> None:
    builder.fence("seq_cst")


@primitive
def pause(builder: Any) -> None:
    name, arguments = ("llvm.x86.sse2.pause", []) if _X86 else ("llvm.aarch64.hint", [I32(1)])
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    _call_symbol(builder, name, kind, arguments)


@primitive
def memcpy(builder: Any, target: Any, source: Any, nbytes: Any) -> None:
    arguments = [pointer(builder, target, I8), pointer(builder, source, I8), nbytes]
    copy = builder.module.declare_intrinsic("llvm.memcpy", [argument.type for argument in arguments])
    builder.call(copy, [*arguments, ir.IntType(1)(0)])


syscall = c_function("syscall", variadic_after=1)
sched_yield = c_function("sched_yield", I32)
sched_getcpu = c_function("sched_getcpu", I32)
clock_gettime = c_function("clock_gettime", I32)
