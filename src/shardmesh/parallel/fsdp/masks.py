"""Gives each data-parallel rank dropout masks of its own, in every call into the model from outside.

Note [Forking]
A recomputation must fork exactly where its first run did, and cannot tell whether that run came from outside. So
the decision depends only on what checkpointing restores: a module that has ever been called from outside forks the
generators, unless they are forked already.
"""

import contextlib
from collections.abc import Iterator
from operator import attrgetter

import torch
from torch import nn

from shardmesh._random import random_state
from shardmesh._torch.autograd import is_plain_inference
from shardmesh._torch.tensor import hide_from_compiler
from shardmesh.parallel.fsdp.rounds import Rounds
from shardmesh.parallel.fsdp.scope import Scope
from shardmesh.tensor.generators import forked, is_forked


class Masks:
    def __init__(self, coordinate: int | None, rounds: Rounds) -> None:
        self._coordinate = coordinate
        self._rounds = rounds
        self._parts: dict[nn.Module, list[nn.Module]] = {}

    def note_entry(self, module: nn.Module) -> None:
        if module not in self._parts:
            self._parts[module] = list(module.modules())

    @hide_from_compiler
    def own(self, module: nn.Module, whole_model: bool) -> Scope:
        stack = Scope()
        training = any(map(attrgetter("training"), self._parts.get(module, ())))
        if training and self._coordinate is not None and not is_forked():
            # Training the whole model always takes its draw, so ranks on different paths keep their generators alike.
            fork = forked if whole_model and module.training and not is_plain_inference() else _forked_if_used
            stack.enter_context(fork(self._coordinate, self._rounds.device))
        return stack


@contextlib.contextmanager
def _forked_if_used(coordinate: int, device: torch.device) -> Iterator[None]:
    """A call that draws nothing leaves no trace in the generators, so one rank may make it alone."""

    def states() -> list[bytes]:
        found = random_state([device] if device.type == "cuda" else [], python=False)
        return [state.numpy().tobytes() for state in found.values() if state is not None]

    before = torch.get_rng_state()
    with forked(coordinate, device):
        start = states()
        yield
        unused = states() == start
    if unused:
        torch.set_rng_state(before)
