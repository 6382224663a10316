"""The binomial tree along which ranks combine a value in O(log n) messages each, and pass on news."""

from collections.abc import Sequence
from typing import NamedTuple


class Node(NamedTuple):
    """A rank's place in a tree. The tree has two roots, which swap their halves: that saves a message's latency.

    Attributes:
        children: Each one's subtree follows this rank, and the subtrees before it, in the tree's list of ranks.
        parent: For a root, the other root. None for a rank that is alone.
        half: For a root, 0 or 1: which half of the list is its subtree.
    """

    children: list[int]
    parent: int | None
    half: int | None

    @classmethod
    def of(cls, rank: int, ranks: Sequence[int]) -> "Node":
        if len(ranks) == 1:
            return cls([], None, None)
        index, middle = ranks.index(rank), 1 << ((len(ranks) - 1).bit_length() - 1)
        span = (index & -index) or middle
        steps = [1 << power for power in range(span.bit_length() - 1)]
        children = [ranks[index + step] for step in steps if index + step < len(ranks)]
        return cls(children, ranks[index ^ span], index // middle if span == middle else None)

    @property
    def neighbours(self) -> list[int]:
        return self.children if self.parent is None else [self.parent, *self.children]
