"""The reduction loops, one for each dtype and op, generated as vector code when first needed.

Written as ordinary loops they would not be vectorised when the output is one of the inputs.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from llvmlite import ir

from shardmesh.comm.calls import ReduceOp
from shardmesh.comm.transports.shm import loader
from shardmesh.comm.transports.shm.native import I8, I32, I64, pointer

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


@functools.cache
def kernel(dtype: torch.dtype, op: ReduceOp) -> int:
    """The address of a C function of `(target, second, sources, count, nbytes)`.

    It reduces the `count` runs whose addresses are at `sources` into `target`, and into `second` unless that is 0.
    """
    if dtype is torch.bool:
        return kernel(torch.uint8, ReduceOp.MAX if op in (ReduceOp.SUM, ReduceOp.MAX) else ReduceOp.MIN)
    if dtype.is_complex and op is not ReduceOp.PRODUCT:
        return kernel(dtype.to_real(), op)
    name = f"{op}_{str(dtype).removeprefix('torch.')}"
    return loader.load(name, lambda: [str(_module(name, dtype, op))])(name)


def _splat(kind: Any, value: Any, width: int) -> Any:
    return ir.Constant(ir.VectorType(kind, width), [value] * width)


def _widen(builder: Any, x: Any, dtype: torch.dtype) -> Any:
    width = x.type.count
    floats = ir.VectorType(ir.FloatType(), width)
    if dtype is torch.bfloat16:
        return builder.bitcast(builder.shl(builder.zext(x, ir.VectorType(I32, width)), _splat(I32, 16, width)), floats)
    if dtype is not torch.float16:
        return x
    if loader.converts_halves():
        return builder.fpext(builder.bitcast(x, ir.VectorType(ir.HalfType(), width)), floats)
    word = functools.partial(_splat, I32, width=width)
    bits = builder.zext(x, ir.VectorType(I32, width))
    size = builder.and_(bits, word(0x7FFF))
    special = builder.icmp_unsigned(">=", size, word(0x7C00))  # An infinity or a NaN keeps the highest exponent.
    normal = builder.add(builder.shl(size, word(13)), builder.select(special, word(224 << 23), word(112 << 23)))
    tiny = builder.fmul(builder.sitofp(size, floats), _splat(ir.FloatType(), 2.0**-24, width))
    size = builder.select(builder.icmp_unsigned("<", size, word(0x400)), builder.bitcast(tiny, bits.type), normal)
    return builder.bitcast(builder.or_(size, builder.shl(builder.and_(bits, word(0x8000)), word(16))), floats)


def _round_off(builder: Any, bits: Any, count: int) -> Any:
    """Drops the lowest `count` bits, rounding to nearest, and ties to even."""
    word = functools.partial(_splat, I32, width=bits.type.count)
    odd = builder.and_(builder.lshr(bits, word(count)), word(1))
    return builder.lshr(builder.add(builder.add(bits, word(2 ** (count - 1) - 1)), odd), word(count))


def _narrow(builder: Any, x: Any, dtype: torch.dtype) -> Any:
    if dtype not in (torch.bfloat16, torch.float16):
        return x
    width = x.type.count
    bits, stored = builder.bitcast(x, ir.VectorType(I32, width)), ir.VectorType(_STORED[dtype], width)
    if dtype is torch.bfloat16:  # A NaN made from bfloat16 has no low bits to carry.
        return builder.trunc(_round_off(builder, bits, 16), stored)
    if loader.converts_halves():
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


def _combine(builder: Any, a: Any, b: Any, dtype: torch.dtype, op: ReduceOp) -> Any:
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
def _loop(builder: Any, start: Any, stop: Any, step: int) -> Iterator[Any]:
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


def _module(name: str, dtype: torch.dtype, op: ReduceOp) -> ir.Module:
    function = ir.Function(ir.Module(), ir.FunctionType(I64, [I64] * 5), name)
    builder = ir.IRBuilder(function.append_basic_block())
    target, second, sources, count, nbytes = function.args
    scalar = _STORED[dtype.to_real() if dtype.is_complex else dtype]
    done = I64(0)
    for step in [dtype.itemsize] if dtype.is_complex else [_BLOCK, dtype.itemsize]:
        width = 2 if dtype.is_complex else step // dtype.itemsize
        vector = ir.VectorType(scalar, width)
        stop = builder.and_(nbytes, I64(-step))
        with _loop(builder, done, stop, step) as offset:

            def load(rank: Any, offset: Any = offset, vector: Any = vector) -> Any:
                source = builder.load(builder.gep(pointer(builder, sources), [rank]))
                return _widen(
                    builder, builder.load(pointer(builder, builder.add(source, offset), vector), align=1), dtype
                )

            pair = _combine(builder, load(I64(0)), load(I64(1)), dtype, op)
            with builder.goto_entry_block():
                total = builder.alloca(pair.type)
            builder.store(pair, total)
            with _loop(builder, I64(2), count, 1) as rank:
                builder.store(_combine(builder, builder.load(total), load(rank), dtype, op), total)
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
    return function.module
