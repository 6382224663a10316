"""Products. Each is an einsum, with perhaps a term that is added once."""

from collections.abc import Sequence
from typing import Any

import torch

from shardmesh.tensor.registry import rule
from shardmesh.tensor.solver import Composite, Operand, Rule, Unsupported, broadcast, common_shape


def contraction(equation: str, factors: Sequence[Any], addend: Operand | None = None, anchor: Any = None) -> Rule:
    """The rule for an einsum equation, in which "..." broadcasts."""
    inputs, arrow, output = equation.replace(" ", "").replace("...", ".").partition("->")
    terms = inputs.split(",")
    if not arrow:
        output = "." + "".join(sorted(label for label in inputs if label.isalpha() and inputs.count(label) == 1))
    if len(terms) != len(factors) or any(not isinstance(x, Operand) or x.dtype is torch.bool for x in factors):
        raise Unsupported
    batches = []
    for term, x in zip(terms, factors):
        start, count = max(term.find("."), 0), x.ndim - len(term.replace(".", ""))
        if count < 0 or (count and "." not in term):
            raise Unsupported
        batches.append(x.shape[start : start + count])
    batch = common_shape(batches)

    def labels(term: str, sizes: Sequence[int]) -> list[Any]:
        before, dots, after = term.partition(".")
        return [*before, *(broadcast(sizes, batch) if dots else ()), *after]

    operands = {x: labels(term, sizes) for x, term, sizes in zip(factors, terms, batches)}
    result = labels(output, batch)
    lengths = {label: length for x in factors for label, length in zip(operands[x], x.shape)}
    if not set(result) <= set(lengths):
        raise Unsupported
    if addend is not None:
        fitted = broadcast(addend.shape, [lengths[label] for label in result])
        operands[addend] = [None if d is None else result[d] for d in fitted]
    summed = [label for label in lengths if label not in result]
    return Rule(operands, result, summed, [[x] for x in factors], addend, anchor)  # type: ignore[arg-type]


_EQUATIONS = {"mm": "ik,kj->ij", "bmm": "bik,bkj->bij", "mv": "ik,k->i", "dot": "k,k->", "outer": "i,j->ij"}
_EQUATIONS |= {"vdot": _EQUATIONS["dot"], "ger": _EQUATIONS["outer"]}
_WITH_ADDEND = {"addmm": "ik,kj->ij", "baddbmm": "bik,bkj->bij", "addmv": "ik,k->i", "addr": "i,j->ij"}


def _in_order(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The operands. PyTorch's names for them sort into their order: input, mat1, mat2; input, batch1, batch2."""
    names = sorted(set(kwargs) - {"alpha", "beta"}, key=lambda name: (name != "input", name))
    return [*args, *(kwargs[name] for name in names)]


@rule(" ".join(_EQUATIONS), exact=False)
def product(func: Any, *args: Any, **kwargs: Any) -> Rule:
    return contraction(_EQUATIONS[func.__name__], _in_order(args, kwargs))


@rule(" ".join(_WITH_ADDEND), exact=False, in_place=True)
def product_plus(func: Any, *args: Any, **kwargs: Any) -> Rule:
    addend, *factors = _in_order(args, kwargs)
    if not isinstance(addend, Operand):
        raise Unsupported
    return contraction(_WITH_ADDEND[func.__name__.rstrip("_")], factors, addend)


@rule("matmul __matmul__ __rmatmul__ linalg.matmul", exact=False)
def matmul(func: Any, x: Operand, other: Operand) -> Rule:
    if func.__name__ == "__rmatmul__":
        x, other = other, x
    rows, columns = "i" * (x.ndim > 1), "j" * (other.ndim > 1)
    return contraction(f"...{rows}k,...k{columns}->...{rows}{columns}", [x, other])


@rule("F.linear", exact=False)
def linear(func: Any, x: Operand, weight: Operand, bias: Operand | None = None) -> Rule:
    return contraction("...i,oi->...o", [x, weight], bias, anchor=weight)


@rule("einsum")
def einsum(func: Any, equation: str, *operands: Any) -> Rule | Composite:
    factors = operands[0] if isinstance(operands[0], list | tuple) else operands
    answer = contraction(equation, factors)
    if len(factors) > 1 or answer.summed:
        return answer
    # With nothing to multiply or sum, the result is a view.
    if len(answer.result) < factors[0].ndim:
        raise Unsupported
    order = [answer.operands[factors[0]].index(label) for label in answer.result]
    return Composite(lambda equation, x: (x[0] if isinstance(x, list | tuple) else x).permute(order))


@rule("tensordot")
def tensordot(func: Any, x: Operand, other: Operand, dims: int = 2) -> Rule:
    if not 0 <= dims <= min(x.ndim, other.ndim):
        raise Unsupported
    letters = "abcdefghijklmnopqrstuvwxyz"
    first, second = letters[: x.ndim], letters[x.ndim - dims :][: other.ndim]
    return contraction(f"{first},{second}", [x, other])
