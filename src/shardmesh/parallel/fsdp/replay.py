"""Remembers the collectives of earlier passes, so that ranks can repeat them without agreeing on each again.

Note [Replay]
The first round of a pass is always agreed on. If an earlier pass began in the same way, all ranks then follow its
rounds, which are the *script*, with no exchange. A rank serves the script up to the round that has what it wants, and
sends zeros where it has no gradient. If the script lacks what it wants, it serves all the rest, and then asks. So every
rank runs the whole script before the next exchange, and that exchange tells which parts of it anyone had a use for.

A script that did not fit costs traffic, never a result. It is dropped until two passes in a row are alike.
All of this follows from what the ranks have exchanged, so it is the same on every rank.
"""

from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

_MOST_SCRIPTS = 64


class Collective(NamedTuple):
    """One gather or reduction, of some weights of one bucket."""

    request: int
    bucket: int
    weights: int  # bit `i` stands for the bucket's weight `i`


Round = tuple[Collective, ...]


class _Script(NamedTuple):
    rounds: list[Round] | None
    trusted: bool


class Replay:
    """The scripts of earlier passes, and how far the current pass has come in its own."""

    def __init__(self) -> None:
        self._scripts: dict[Hashable, _Script] = {}
        self.opening: Hashable | None = None  # what the ranks posted in this pass's first round; None between passes
        self.ahead: deque[Round] = deque()  # the rounds of the script that this rank has yet to serve
        self._follows_script = False
        self._fits = True
        self._agreed: list[Round] = []

    def open(self, opening: Hashable) -> None:
        script = self._scripts.get(opening)
        self.opening, self._agreed, self._fits = opening, [], True
        self._follows_script = script is not None and script.trusted
        if script is not None and script.trusted:
            self.ahead.extend(script.rounds or ())

    def note_agreed(self, collectives: Round) -> None:
        self._agreed.append(collectives)

    def note_waste(self) -> None:
        """Says that no rank had a use for much of the script."""
        self._fits = False

    def close(self, longest: int | None) -> None:
        """Ends a pass that went well. One of more than `longest` rounds is not worth the risk of repeating."""
        earlier = self._scripts.get(self.opening)
        if earlier is None and len(self._scripts) == _MOST_SCRIPTS:
            self._scripts.clear()
        if self._follows_script:
            if self._agreed or not self._fits:
                self._scripts[self.opening] = _Script(None, trusted=False)
        elif longest is None or len(self._agreed) <= longest:
            self._scripts[self.opening] = _Script(self._agreed, earlier is None or earlier.rounds == self._agreed)
        self.opening = None
