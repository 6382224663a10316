"""Whether a call's arguments fit a rule's signature.

PyTorch has more spellings than any rule knows: other overloads, other keywords, a tensor in place of a number. A rule's
parameters and their annotations say which it covers, and other calls take the fallback. So nothing but `Unsupported` is
ever caught around a rule, and a fault in one is not hidden.
"""

import functools
import inspect
import numbers
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Union, get_args, get_origin

# As in PyTorch, NumPy's numbers count, and an integer may stand for a float.
_NUMBERS: dict[object, type] = {bool: numbers.Integral, int: numbers.Integral, float: numbers.Real}


def fits(rule: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    signature = _signature(rule)
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError:
        return False
    for name, value in given.items():
        parameter = signature.parameters[name]
        if parameter.kind is parameter.VAR_KEYWORD:
            value = value.values()
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            value = [value]
        if not all(_is_a(item, parameter.annotation) for item in value):
            return False
    return True


@functools.cache
def _signature(rule: Callable[..., object]) -> inspect.Signature:
    return inspect.signature(rule, eval_str=True)


def _is_a(value: object, annotation: Any) -> bool:
    if annotation is Any or annotation is inspect.Parameter.empty:
        return True
    origin = get_origin(annotation)
    if origin is types.UnionType or origin is Union:
        return any(_is_a(value, choice) for choice in get_args(annotation))
    if origin is Sequence:
        return isinstance(value, list | tuple) and all(_is_a(item, *get_args(annotation)) for item in value)
    return isinstance(value, _NUMBERS.get(annotation, origin or annotation))
