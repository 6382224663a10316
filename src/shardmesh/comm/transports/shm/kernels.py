"""The reduction loops, one for each dtype and op, generated as vector code.

Written as ordinary loops they would not be vectorised when the output is one of the inputs.
"""

from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils, types

from shardmesh.comm.calls import ReduceOp
from shardmesh.comm.transports.shm.native import I8, I32, I64, compiled, pointer, primitive

_BLOCK = 128
"""Bytes that one iteration takes from each rank."""

_STORED = {
    torch.float32: ir.FloatType(),
    torch.float64: ir.DoubleType(),
    torch.float16: ir.HalfType(),
    torch.bfloat16: ir.IntType(16),
    torch.int8: I8,
    torch.int16: ir.IntType(16),
    torch.int32: I32,
    torch.int64: I64,
    torch.uint8: I8,
}
_OPS = (ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MAX, ReduceOp.MIN)
_KERNELS = [(dtype, op) for dtype in _STORED for op in _OPS]
_KERNELS += [(torch.complex64, ReduceOp.PRODUCT), (torch.complex128, ReduceOp.PRODUCT)]


def kernel(dtype: torch.dtype, op: ReduceOp) -> int:
    """The number by which `fold` knows a reduction. Its lowest bit asks for the division of an average."""
    plain = ReduceOp.SUM if op is ReduceOp.AVG else op
    if dtype is torch.bool:
        dtype, plain = torch.uint8, ReduceOp.MAX if op in (ReduceOp.SUM, ReduceOp.MAX) else ReduceOp.MIN
    elif dtype.is_complex and plain is ReduceOp.SUM:
        dtype = dtype.to_real()
    return 2 * _KERNELS.index((dtype, plain)) + (op is ReduceOp.AVG)


def _splat(kind: Any, value: Any, width: int) -> Any:
    return ir.Constant(ir.VectorType(kind, width), [value] * width)


def _widen(builder: Any, x: Any, dtype: torch.dtype) -> Any:
    width = x.type.count
    floats = ir.VectorType(ir.FloatType(), width)
    if dtype is torch.bfloat16:
        return builder.bitcast(builder.shl(builder.zext(x, ir.VectorType(I32, width)), _splat(I32, 16, width)), floats)
    return builder.fpext(x, floats) if dtype is torch.float16 else x


def _narrow(builder: Any, x: Any, dtype: torch.dtype) -> Any:
    width = x.type.count
    if dtype is torch.bfloat16:  # To nearest, ties to even. A NaN made from bfloat16 has no low bits to carry.
        bits = builder.bitcast(x, ir.VectorType(I32, width))
        odd = builder.and_(builder.lshr(bits, _splat(I32, 16, width)), _splat(I32, 1, width))
        rounded = builder.add(builder.add(bits, _splat(I32, 0x7FFF, width)), odd)
        return builder.trunc(builder.lshr(rounded, _splat(I32, 16, width)), ir.VectorType(_STORED[dtype], width))
    return builder.fptrunc(x, ir.VectorType(_STORED[dtype], width)) if dtype is torch.float16 else x


def _combine(builder: Any, a: Any, b: Any, dtype: torch.dtype, op: ReduceOp) -> Any:
    if dtype.is_complex:
        (ar, ai), (br, bi) = ([builder.extract_element(x, I32(index)) for index in (0, 1)] for x in (a, b))
        real = builder.fsub(builder.fmul(ar, br), builder.fmul(ai, bi))
        imaginary = builder.fadd(builder.fmul(ar, bi), builder.fmul(ai, br))
        return builder.insert_element(builder.insert_element(a, real, I32(0)), imaginary, I32(1))
    floating = dtype.is_floating_point
    if op is ReduceOp.SUM:
        return builder.fadd(a, b) if floating else builder.add(a, b)
    if op is ReduceOp.PRODUCT:
        return builder.fmul(a, b) if floating else builder.mul(a, b)
    order = ">" if op is ReduceOp.MAX else "<"
    if floating:  # A NaN wins, as in torch.maximum.
        keep = builder.or_(builder.fcmp_ordered(order, a, b), builder.fcmp_unordered("uno", a, a))
    else:
        keep = (builder.icmp_signed if dtype.is_signed else builder.icmp_unsigned)(order, a, b)
    return builder.select(keep, a, b)


def _emit_kernel(builder: Any, dtype: torch.dtype, op: ReduceOp, average: Any, *arguments: Any) -> None:
    target, second, sources, count, nbytes = arguments
    scalar = _STORED[dtype.to_real() if dtype.is_complex else dtype]
    done = I64(0)
    for step in [dtype.itemsize] if dtype.is_complex else [_BLOCK, dtype.itemsize]:
        width = 2 if dtype.is_complex else step // dtype.itemsize
        vector = ir.VectorType(scalar, width)
        stop = builder.and_(nbytes, I64(-step))
        with cgutils.for_range_slice(builder, done, stop, I64(step)) as (offset, _):

            def load(rank: Any, offset: Any = offset, vector: Any = vector) -> Any:
                source = builder.load(builder.gep(pointer(builder, sources), [rank]))
                return _widen(
                    builder, builder.load(pointer(builder, builder.add(source, offset), vector), align=1), dtype
                )

            total = cgutils.alloca_once_value(builder, _combine(builder, load(I64(0)), load(I64(1)), dtype, op))
            with cgutils.for_range_slice(builder, I64(2), count, I64(1)) as (rank, _):
                builder.store(_combine(builder, builder.load(total), load(rank), dtype, op), total)
            if dtype.is_floating_point and op is ReduceOp.SUM:
                with builder.if_then(average):
                    wide = total.type.pointee
                    first = builder.insert_element(wide(None), builder.sitofp(count, wide.element), I32(0))
                    divisor = builder.shuffle_vector(first, first, _splat(I32, 0, width))
                    builder.store(builder.fdiv(builder.load(total), divisor), total)
            result = _narrow(builder, builder.load(total), dtype)
            builder.store(result, pointer(builder, builder.add(target, offset), vector), align=1)
            with builder.if_then(builder.icmp_signed("!=", second, I64(0))):
                builder.store(result, pointer(builder, builder.add(second, offset), vector), align=1)
        done = stop


@primitive(types.void)
def _dispatch(builder: Any, number: Any, *arguments: Any) -> None:
    end = builder.append_basic_block()
    average = builder.trunc(number, ir.IntType(1))
    switch = builder.switch(builder.lshr(number, I64(1)), end)
    for index, (dtype, op) in enumerate(_KERNELS):
        block = builder.append_basic_block()
        switch.add_case(I64(index), block)
        builder.position_at_end(block)
        _emit_kernel(builder, dtype, op, average, *arguments)
        builder.branch(end)
    builder.position_at_end(end)


@compiled(6)
def fold(number: int, target: int, second: int, sources: int, count: int, nbytes: int) -> int:
    """Reduces the `count` runs whose addresses are at `sources` into `target`, and into `second` unless that is 0."""
    _dispatch(number, target, second, sources, count, nbytes)
    return 0
