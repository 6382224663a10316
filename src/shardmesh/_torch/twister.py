"""The Mersenne Twister within the bytes of a CPU generator's state (CPUGeneratorImplStateLegacy), in NumPy's terms."""

from typing import Any

import numpy as np
from torch import Tensor

WORDS = 624

_BYTES = 5056
_START = np.dtype([("seed", "u8"), ("left", "i4"), ("seeded", "i4"), ("next", "u8"), ("key", "u8", WORDS)])


def _fields(state: Tensor) -> Any:
    return state.numpy()[: _START.itemsize].view(_START)[0]


def twister_of(state: Tensor) -> dict[str, Any] | None:
    """The block of words, and how many of them are spent. None if this PyTorch has another kind of state."""
    if len(state) != _BYTES:
        return None
    fields = _fields(state)
    return {"key": fields["key"].astype(np.uint32), "pos": WORDS + 1 - int(fields["left"])}


def with_twister(state: Tensor, key: np.ndarray, pos: int) -> Tensor:
    fields = _fields(state := state.clone())
    fields["key"], fields["next"], fields["left"] = key, pos, WORDS + 1 - pos
    return state


def marked(state: Tensor, number: int) -> Tensor:
    """A valid state with the same seed, which differs for each `number` and which no drawing or seeding leads to."""
    _fields(state := state.clone())["key"][1] ^= np.uint64(number)
    return state
