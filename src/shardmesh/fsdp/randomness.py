"""Gives data-parallel ranks different dropout masks, and leaves the user's random state alike on all of them."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def forked(coordinate: int, device: torch.device) -> Iterator[None]:
    """Reseeds the default generators from one draw and `coordinate`, and restores them on exit.

    It has to be the default generators, because those are the ones that activation checkpointing replays.
    """
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    seed = int(torch.randint(2**62, (), device="cpu")) + coordinate
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in zip(generators, states):
            generator.set_state(state)
