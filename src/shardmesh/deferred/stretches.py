"""Draws any stretch of a large `uniform_` or `normal_` on the CPU, with the values that the whole call gives there.

PyTorch's generator is a Mersenne Twister, from which these calls take a fixed number of words for each element. So a
stretch needs only the state that many words on. Nothing promises that, so `_words_each` tries it before it is used.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardmesh._torch.twister import WORDS, twister_of, with_twister

GROUP = 16
"""`normal_` turns this many words into values at once, and draws the last ones again if its length is no multiple."""

_OPERATORS = (torch.ops.aten.uniform_.default, torch.ops.aten.normal_.default)
_LARGE = 1 << 17
_FAR = 1 << 21  # From here on, a jump is quicker than stepping.
_DEGREE, _MIDDLE, _TWIST = 19937, 397, 0x9908B0DF


def is_divisible(operator: Any, dtype: torch.dtype, length: int) -> bool:
    return length >= _LARGE and operator in _OPERATORS and dtype.is_floating_point and _words_each(operator, dtype) > 0


def widened(start: int, stop: int, length: int) -> tuple[int, int]:
    """The shortest stretch that holds this one, and can be drawn alone."""
    stop = -(-stop // GROUP) * GROUP
    return min(start, length - GROUP) // GROUP * GROUP, length if stop > length - GROUP else stop


def state_at(element: int, state: Tensor, operator: Any, dtype: torch.dtype) -> Tensor:
    """The generator's state once a call that began at `state` has come to this element."""
    return _skip(state, element * _words_each(operator, dtype))


@functools.cache
def _words_each(operator: Any, dtype: torch.dtype) -> int:
    """0 if the end of a call cannot be drawn alone."""
    generator = torch.Generator().manual_seed(1)
    before = generator.get_state()
    whole = operator(torch.empty(_LARGE + GROUP + 3, dtype=dtype, device="cpu"), generator=generator)
    after = generator.get_state()
    for words in (1, 2) if twister_of(before) else ():
        generator.set_state(_skip(before, _LARGE * words))
        end = operator(whole.new_empty(GROUP + 3), generator=generator)
        if torch.equal(end, whole[_LARGE:]) and torch.equal(generator.get_state(), after):
            return words
    return 0


def _skip(state: Tensor, count: int) -> Tensor:
    if not count:
        return state
    twister: Any = np.random.MT19937(0)
    twister.state = {"bit_generator": "MT19937", "state": twister_of(state)}
    if count >= _FAR:
        blocks, count = divmod(count, WORDS)
        _jump(twister, blocks)
    twister.random_raw(count, output=False)
    return with_twister(state, **twister.state["state"])


def _jump(twister: Any, blocks: int) -> None:
    """Moves on by whole blocks, in time that hardly grows with their number.

    The words obey a linear recurrence over GF(2). So the block that starts n words on is the sum of those that start
    i words on, over the terms t^i of t^n modulo the recurrence's polynomial.
    """
    following = []
    for _ in range(_DEGREE // WORDS + 2):  # From the next block on, since a seed's first word need not obey it.
        twister.random_raw(WORDS, output=False)
        following.append(twister.state["state"]["key"])
    windows = np.lib.stride_tricks.sliding_window_view(np.concatenate(following), WORDS)
    key = functools.reduce(np.bitwise_xor, (np.bitwise_xor.reduce(windows[terms]) for terms in _terms(blocks - 1)))
    twister.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": twister.state["state"]["pos"]}}


@functools.lru_cache(64)
def _terms(blocks: int) -> list[np.ndarray]:
    """The terms for this many blocks, in batches that fit the cache. A polynomial is an integer, a bit for a term."""
    modulus = 1
    for bit in range(32):  # Matsumoto and Nishimura's polynomial, by Horner's rule
        modulus = (modulus << WORDS ^ modulus << _MIDDLE) >> (bit < 31) ^ (_TWIST >> bit & 1)
    multiples = [0]
    for shift in range(8):
        multiples += [multiple ^ modulus << shift for multiple in multiples]
    power = 1
    for digit in f"{blocks * WORDS:b}":
        power = int(f"{power:b}", 4) << int(digit)  # Squaring spreads the bits.
        while (excess := power.bit_length() - _DEGREE) > 0:
            shift = max(0, excess - 8)
            power ^= multiples[power >> _DEGREE + shift] << shift  # The modulus has no other term near its highest.
    return np.array_split(np.flatnonzero([digit == "1" for digit in reversed(f"{power:b}")]), 64)
