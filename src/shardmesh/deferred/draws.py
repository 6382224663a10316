"""Gives recorded random steps the numbers that ordinary construction would have given them.

A step's numbers depend on all draws before it. So `resolve` goes through the random steps in order, skipping what it
can and drawing the rest on scratch memory, and notes the generator's state at each. From then on every step can be
repeated alone.

Constructors may also set the generator: to a seed, or as `fork_rng` does, back to a state that they took earlier. To
notice that, each recorded draw leaves the generator at a *mark*, a valid state of its own. If the generator is not
there the next time, it has been set; and if it is at an earlier mark, that tells which draw it goes back to.
"""

import torch
from torch import Tensor

from shardmesh._torch.dispatch import without_modes
from shardmesh._torch.twister import marked
from shardmesh.deferred import stretches
from shardmesh.deferred.graph import Evaluation, Step, Value


class Draws:
    """The random steps of one graph."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.is_recording = False
        self._unresolved: list[Step] = []
        self._marks: dict[bytes, Step] = {}
        self._states_after: dict[Step, Tensor] = {}
        self._mark = self._true_state = torch.get_rng_state()

    def add(self, step: Step) -> None:
        own = next((x for x in (*step.args, *step.kwargs.values()) if isinstance(x, torch.Generator)), None)
        step.generator = own or torch.default_generator
        was_set = not self.unmark()
        self.steps.append(step)
        self._unresolved.append(step)
        if own is not None:  # The constructor may go on using its generator, so that has to advance now.
            return self.resolve()
        if was_set:
            step.random_state = self._true_state = torch.get_rng_state()
        self._mark = marked(self._true_state, step.number)
        self._marks[_key(self._mark)] = step
        torch.set_rng_state(self._mark)

    def unmark(self) -> bool:
        """Takes the generator off its mark. False if it has been set instead."""
        present = torch.get_rng_state()
        if is_at_mark := torch.equal(present, self._mark):
            torch.set_rng_state(self._true_state)
            self._mark = self._true_state
        elif earlier := self._marks.get(_key(present)):
            torch.set_rng_state(self._mark)
            self.resolve()
            torch.set_rng_state(self._states_after[earlier])
        elif self._unresolved and self._unresolved[0].random_state is None:
            self._unresolved[0].random_state = self._true_state  # The draws so far start from where it was.
        return is_at_mark

    def resolve(self) -> None:
        """Makes the draws that are due, which leaves the generator where ordinary construction would."""
        with without_modes():
            if self.is_recording:
                self.unmark()
            due, self._unresolved, present = self._unresolved, [], torch.get_rng_state()
            # Draws that have a start of their own must not undo a later seed.
            keep = due and due[0].random_state is not None and not torch.equal(present, self._true_state)
            for step in due:
                self._advance_past(step)
            if keep:
                torch.set_rng_state(present)
            self._mark = self._true_state = torch.get_rng_state()

    def _advance_past(self, step: Step) -> None:
        assert step.generator is not None
        evaluation = Evaluation()
        evaluation.compute(*(Value(*read) for read in step.reads))
        if step.random_state is None:
            step.random_state = step.generator.get_state()
        if step.is_divisible():
            length = step.writes[0].shape.numel()
            start, _ = stretches.widened(length, length, length)
            step.draw(start, torch.empty(length - start, dtype=step.writes[0].dtype, device="cpu"))
        else:
            evaluation.run(step)
        self._states_after[step] = step.generator.get_state()

    def take_over(self, states: list[Tensor]) -> None:
        """Gives the steps the states that `resolve` has found on another rank."""
        for step, state in zip(self.steps, states, strict=True):
            step.random_state = state
        self._unresolved = []


def _key(state: Tensor) -> bytes:
    return state.numpy().tobytes()
