"""Which sequences a step takes. A position, counted in sequences from the run's start, is all the state there is."""

import math

import numpy as np
from numpy.typing import NDArray


def permutation(size: int, seed: list[int]) -> NDArray[np.integer]:
    """NumPy's permutation for this seed, in the narrowest type that holds it."""
    order = np.arange(size, dtype=np.min_scalar_type(size))
    np.random.default_rng(seed).shuffle(order)
    return order


class Order:
    """The indices of `size` sequences, shuffled anew in each epoch, `per_step` at a time.

    With `whole_epochs`, an epoch's last step takes only what is left of it. Otherwise it runs on into the next.
    """

    def __init__(self, size: int, per_step: int, seed: int, whole_epochs: bool) -> None:
        self._size, self._per_step, self._seed, self._whole_epochs = size, per_step, seed, whole_epochs
        self._orders: dict[int, NDArray[np.integer]] = {}

    def step_at(self, position: int) -> list[int]:
        count = self._per_step
        if self._whole_epochs:
            count = min(count, self._size - position % self._size)
        return [self.index_at(place) for place in range(position, position + count)]

    def index_at(self, position: int) -> int:
        epoch, place = divmod(position, self._size)
        if epoch not in self._orders:
            self._orders.clear()
            self._orders[epoch] = permutation(self._size, [self._seed, epoch])
        return int(self._orders[epoch][place])

    def steps_left(self, position: int, epochs: int) -> int:
        """Until that many whole epochs are done. It is negative past their end."""
        epoch, place = divmod(position, self._size)
        steps_in_epoch = math.ceil(self._size / self._per_step)
        if epoch >= epochs:
            return 0 if position == epochs * self._size else -1
        return math.ceil((self._size - place) / self._per_step) + (epochs - epoch - 1) * steps_in_epoch
