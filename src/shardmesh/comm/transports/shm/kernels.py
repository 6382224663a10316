"""The reduction loops, one for each dtype and op, written as LLVM vector code.

Numba has no 16-bit floats, and would not vectorise an ordinary loop whose output is one of its inputs. All are compiled
together at the start, so that no collective ever waits for the compiler.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import numba
import torch
from llvmlite import ir

from shardmesh.comm.calls import ReduceOp
from shardmesh.comm.transports.shm.native import CPU_FEATURES, I8, I32, I64, IS_X86, compiled, pointer, primitive

_BLOCK = 128
"""Bytes that one iteration takes from each rank."""

_STORED = {
    torch.float32: ir.FloatType(),
    torch.float64: ir.DoubleType(),
    torch.float16: ir.IntType(16),
    torch.bfloat16: ir.IntType(16),
    torch.int8: I8,
    torch.int16: ir.IntType(16),
    torch.int32: I32,
    torch.int64: I64,
    torch.uint8: I8,
}
_KERNELS = [(dtype, op) for dtype in _STORED for op in ReduceOp if dtype.is_floating_point or op is not ReduceOp.AVG]
_KERNELS += [(torch.complex64, ReduceOp.PRODUCT), (torch.complex128, ReduceOp.PRODUCT)]

_FEATURES = CPU_FEATURES if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
_CONVERTS_FLOAT16 = not IS_X86 or (numba.config.ENABLE_AVX and "+f16c" in _FEATURES)
"""Whether the processor does. If not, LLVM would call helpers that a Python process lacks."""


@functools.cache
def kernel(dtype: torch.dtype, op: ReduceOp) -> int:
    """The address of a C function of `(target, second, sources, count, nbytes)`.

    It reduces the `count` runs whose addresses are at `sources` into `target`, and into `second` unless that is 0.
    """
    if dtype is torch.bool:
        return kernel(torch.uint8, ReduceOp.MAX if op in (ReduceOp.SUM, ReduceOp.MAX) else ReduceOp.MIN)
    if dtype.is_complex and op is not ReduceOp.PRODUCT:
        return kernel(dtype.to_real(), op)
    return _kernel_address.ctypes(_KERNELS.index((dtype, op)))


def _splat(kind: ir.Type, value: float, width: int) -> ir.Value:
    return ir.Constant(ir.VectorType(kind, width), [value] * width)


def _widen(builder: ir.IRBuilder, x: ir.Value, dtype: torch.dtype) -> ir.Value:
    """16-bit floats as float32, in which they are accumulated. Other dtypes stay as they are."""
    width = x.type.count
    floats = ir.VectorType(ir.FloatType(), width)
    if dtype is torch.bfloat16:
        return builder.bitcast(builder.shl(builder.zext(x, ir.VectorType(I32, width)), _splat(I32, 16, width)), floats)
    if dtype is not torch.float16:
        return x
    if _CONVERTS_FLOAT16:
        return builder.fpext(builder.bitcast(x, ir.VectorType(ir.HalfType(), width)), floats)
    word = functools.partial(_splat, I32, width=width)
    bits = builder.zext(x, ir.VectorType(I32, width))
    size = builder.and_(bits, word(0x7FFF))
    special = builder.icmp_unsigned(">=", size, word(0x7C00))  # An infinity or a NaN keeps the highest exponent.
    normal = builder.add(builder.shl(size, word(13)), builder.select(special, word(224 << 23), word(112 << 23)))
    tiny = builder.fmul(builder.sitofp(size, floats), _splat(ir.FloatType(), 2.0**-24, width))
    size = builder.select(builder.icmp_unsigned("<", size, word(0x400)), builder.bitcast(tiny, bits.type), normal)
    return builder.bitcast(builder.or_(size, builder.shl(builder.and_(bits, word(0x8000)), word(16))), floats)


def _round_off(builder: ir.IRBuilder, bits: ir.Value, count: int) -> ir.Value:
    """Drops the lowest `count` bits, rounding to nearest, and ties to even."""
    word = functools.partial(_splat, I32, width=bits.type.count)
    odd = builder.and_(builder.lshr(bits, word(count)), word(1))
    return builder.lshr(builder.add(builder.add(bits, word(2 ** (count - 1) - 1)), odd), word(count))


def _narrow(builder: ir.IRBuilder, x: ir.Value, dtype: torch.dtype) -> ir.Value:
    """The inverse of `_widen`."""
    if dtype not in (torch.bfloat16, torch.float16):
        return x
    width = x.type.count
    bits, stored = builder.bitcast(x, ir.VectorType(I32, width)), ir.VectorType(_STORED[dtype], width)
    if dtype is torch.bfloat16:  # A NaN made from bfloat16 has no low bits to carry.
        return builder.trunc(_round_off(builder, bits, 16), stored)
    if _CONVERTS_FLOAT16:
        return builder.bitcast(builder.fptrunc(x, ir.VectorType(ir.HalfType(), width)), stored)
    word = functools.partial(_splat, I32, width=width)
    size = builder.and_(bits, word(0x7FFFFFFF))
    half = _round_off(builder, builder.sub(size, word(112 << 23)), 13)
    # The last bit of 0.5 is worth the least float16, so adding it rounds a number below the normal ones.
    tiny = builder.bitcast(builder.fadd(builder.bitcast(size, x.type), _splat(ir.FloatType(), 0.5, width)), bits.type)
    half = builder.select(builder.icmp_unsigned("<", size, word(113 << 23)), builder.sub(tiny, word(126 << 23)), half)
    half = builder.select(builder.icmp_unsigned(">=", size, word(143 << 23)), word(0x7C00), half)
    half = builder.select(builder.icmp_unsigned(">", size, word(255 << 23)), word(0x7E00), half)
    return builder.trunc(builder.or_(half, builder.and_(builder.lshr(bits, word(16)), word(0x8000))), stored)


def _combine(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, dtype: torch.dtype, op: ReduceOp) -> ir.Value:
    if dtype.is_complex:
        (ar, ai), (br, bi) = ([builder.extract_element(x, I32(index)) for index in (0, 1)] for x in (a, b))
        real = builder.fsub(builder.fmul(ar, br), builder.fmul(ai, bi))
        imaginary = builder.fadd(builder.fmul(ar, bi), builder.fmul(ai, br))
        return builder.insert_element(builder.insert_element(a, real, I32(0)), imaginary, I32(1))
    floating = dtype.is_floating_point
    if op in (ReduceOp.SUM, ReduceOp.AVG):
        return builder.fadd(a, b) if floating else builder.add(a, b)
    if op is ReduceOp.PRODUCT:
        return builder.fmul(a, b) if floating else builder.mul(a, b)
    order = ">" if op is ReduceOp.MAX else "<"
    if floating:  # A NaN wins, as in torch.maximum.
        keep = builder.or_(builder.fcmp_ordered(order, a, b), builder.fcmp_unordered("uno", a, a))
    else:
        keep = (builder.icmp_signed if dtype.is_signed else builder.icmp_unsigned)(order, a, b)
    return builder.select(keep, a, b)


@contextmanager
def _loop(builder: ir.IRBuilder, start: ir.Value, stop: ir.Value, step: int) -> Iterator[ir.Value]:
    before = builder.block
    test, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    index = builder.phi(I64)
    index.add_incoming(start, before)
    builder.cbranch(builder.icmp_signed("<", index, stop), body, end)
    builder.position_at_end(body)
    yield index
    index.add_incoming(builder.add(index, I64(step)), builder.block)
    builder.branch(test)
    builder.position_at_end(end)


def _define_kernel(module: ir.Module, dtype: torch.dtype, op: ReduceOp) -> ir.Function:
    function = ir.Function(module, ir.FunctionType(I64, [I64] * 5), f"{op}_{dtype}")
    function.linkage = "internal"
    function.attributes.add("optsize")  # The loops are vectorised already, and unrolling them is slow to compile.
    builder = ir.IRBuilder(function.append_basic_block())
    target, second, sources, count, nbytes = function.args

    def load(rank: ir.Value, offset: ir.Value, vector: ir.Type) -> ir.Value:
        source = builder.load(builder.gep(pointer(builder, sources), [rank]))
        return _widen(builder, builder.load(pointer(builder, builder.add(source, offset), vector), align=1), dtype)

    scalar = _STORED[dtype.to_real() if dtype.is_complex else dtype]
    done = I64(0)
    for step in [dtype.itemsize] if dtype.is_complex else [_BLOCK, dtype.itemsize]:
        width = 2 if dtype.is_complex else step // dtype.itemsize
        vector = ir.VectorType(scalar, width)
        stop = builder.and_(nbytes, I64(-step))
        with _loop(builder, done, stop, step) as offset:
            pair = _combine(builder, load(I64(0), offset, vector), load(I64(1), offset, vector), dtype, op)
            with builder.goto_entry_block():
                total = builder.alloca(pair.type)
            builder.store(pair, total)
            with _loop(builder, I64(2), count, 1) as rank:
                builder.store(_combine(builder, builder.load(total), load(rank, offset, vector), dtype, op), total)
            result = builder.load(total)
            if op is ReduceOp.AVG:
                first = builder.insert_element(pair.type(None), builder.sitofp(count, pair.type.element), I32(0))
                result = builder.fdiv(result, builder.shuffle_vector(first, first, _splat(I32, 0, width)))
            result = _narrow(builder, result, dtype)
            builder.store(result, pointer(builder, builder.add(target, offset), vector), align=1)
            with builder.if_then(builder.icmp_signed("!=", second, I64(0))):
                builder.store(result, pointer(builder, builder.add(second, offset), vector), align=1)
        done = stop
    builder.ret(I64(0))
    return function


@primitive
def _select_kernel(builder: ir.IRBuilder, index: ir.Value) -> ir.Value:
    address = I64(0)
    for position, (dtype, op) in enumerate(_KERNELS):
        candidate = builder.ptrtoint(_define_kernel(builder.module, dtype, op), I64)
        address = builder.select(builder.icmp_signed("==", index, I64(position)), candidate, address)
    return address


@compiled
def _kernel_address(index: int) -> int:
    return _select_kernel(index)
