"""Functions of one element at a time."""

from math import inf
from typing import Any

import torch

from shardmesh.tensor.registry import OPS, Role, rule
from shardmesh.tensor.solver import Operand, Rule, Unsupported, broadcast, common_shape, operands_in

_MATH = """
    abs absolute acos acosh addcdiv addcmul angle arccos arccosh arcsin arcsinh arctan arctan2 arctanh asin asinh atan
    atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil clamp
    clamp_max clamp_min clip complex copysign cos cosh deg2rad digamma eq erf erfc erfinv exp exp2 expm1 fill fix
    float_power floor floor_divide fmax fmin fmod frac frexp gcd ge greater greater_equal gt heaviside hypot i0 igamma
    igammac isclose isfinite isinf isnan isneginf isposinf isreal lcm ldexp le lerp less less_equal lgamma log log10
    log1p log2 logaddexp logaddexp2 logical_and logical_not logical_or logical_xor logit lt masked_fill maximum minimum
    mvlgamma nan_to_num ne nextafter not_equal polar polygamma pow rad2deg reciprocal remainder round rsqrt rsub sgn
    sigmoid sign signbit sin sinc sinh sqrt square tan tanh trunc xlogy copy_
"""
_OPERATORS = """
    abs and eq floordiv ge gt iand ifloordiv ilshift imod invert ior ipow irshift ixor le lshift lt mod ne or pow rand
    rfloordiv rlshift rmod ror rpow rrshift rshift rsub rtruediv rxor xor
"""
_ACTIVATIONS = """
    relu celu selu threshold hardshrink F.relu F.relu6 F.celu F.selu F.elu F.gelu F.silu F.mish F.leaky_relu F.hardtanh
    F.hardswish F.hardsigmoid F.logsigmoid F.softplus F.softshrink F.softsign F.tanhshrink F.threshold
"""
_SPECIAL = """
    airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 chebyshev_polynomial_t chebyshev_polynomial_u chebyshev_polynomial_v
    chebyshev_polynomial_w digamma entr erf erfc erfcx erfinv exp2 expit expm1 gammainc gammaincc gammaln
    hermite_polynomial_h hermite_polynomial_he i0 i0e i1 i1e laguerre_polynomial_l legendre_polynomial_p log1p log_ndtr
    logit modified_bessel_i0 modified_bessel_i1 modified_bessel_k0 modified_bessel_k1 multigammaln ndtr ndtri polygamma
    psi round scaled_modified_bessel_k0 scaled_modified_bessel_k1 shifted_chebyshev_polynomial_t
    shifted_chebyshev_polynomial_u shifted_chebyshev_polynomial_v shifted_chebyshev_polynomial_w sinc
    spherical_bessel_j0 xlog1py xlogy zeta
"""


@rule(f"{_MATH} {_ACTIVATIONS} init.constant_", exact=False, in_place=True)
@rule(" ".join(f"Tensor.__{name}__" for name in _OPERATORS.split()), exact=False)
@rule(" ".join(f"special.{name}" for name in _SPECIAL.split()), exact=False)
def pointwise(func: Any, *args: Any, **kwargs: Any) -> Rule:
    operands = operands_in(args, kwargs)
    shape = common_shape([x.shape for x in operands])
    return Rule(
        {x: broadcast(x.shape, shape) for x in operands}, range(len(shape)), strides=inherited_strides(operands, shape)
    )


def inherited_strides(operands: list[Operand], shape: list[int]) -> tuple[int, ...] | None:
    """The result keeps the memory order of its first operand, which a shard of one row cannot show.

    That order decides which element gets which random number, and whether a reshape is a view.
    """
    first = next((x for x in operands if x.ndim), None)
    if first is None or not first.strides or 0 in first.strides or list(first.shape) != shape:
        return None
    like = torch.empty_like(torch.empty_strided(shape, first.strides, device="meta"))
    return None if like.is_contiguous() else like.stride()


def _linear(func: Any, operands: list[Any], is_linear: bool, *args: Any, **kwargs: Any) -> Rule:
    answer = pointwise(func, *args, **kwargs)
    answer.linear = [operands] if is_linear and all(map(_adds_up, operands)) else []
    return answer


def _adds_up(x: Any) -> bool:
    """The parts of a narrow integer add up only by wrapping around, which they stop doing in a wider dtype."""
    return isinstance(x, Operand) and (x.dtype.is_floating_point or x.dtype.is_complex or x.dtype is torch.int64)


def _is_scale(value: Any) -> bool:
    """A tensor is none: it may hold infinity, and a part that is zero would turn that into NaN."""
    return type(value) in (int, float) and 0 < abs(value) < inf


@rule("neg negative clone zero_ conj_physical Tensor.__neg__", exact=False, in_place=True)
def unary_linear(func: Any, x: Operand, **kwargs: Any) -> Rule:
    answer = _linear(func, [x], True, x)
    if kwargs.get("memory_format") not in (None, torch.preserve_format):
        answer.strides = None
    return answer


@rule("add sub subtract __add__ __radd__ __iadd__ __sub__ __isub__", exact=False, in_place=True)
def add(func: Any, x: Any, other: Any, *, alpha: Any = 1) -> Rule:
    return _linear(func, [x, other], _is_scale(alpha), x, other, alpha)


@rule("mul multiply __mul__ __rmul__ __imul__", exact=False, in_place=True)
@rule("div divide true_divide __truediv__ __itruediv__", exact=False, in_place=True)
def scale(func: Any, x: Any, other: Any, *, rounding_mode: str | None = None) -> Rule:
    return _linear(func, [x], _is_scale(other) and rounding_mode is None, x, other)


@rule("where", exact=False)
def where(func: Any, *args: Any, **kwargs: Any) -> Rule:
    if len(args) + len(kwargs) == 1:  # That is `nonzero`.
        raise Unsupported
    return pointwise(func, *args, **kwargs)


for _op in OPS.values():
    if _op.rule in (pointwise, add, scale, where):
        _op.role = Role.ELEMENTWISE
