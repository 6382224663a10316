"""Keeping the random generators of a mesh's ranks in step."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from shardmesh.layout import DeviceMesh

# A generator's state includes its seed, whose top bits tell a forked one.
_MARK, _SEED_BITS = 0x5D3E71, 40


class _Thread(threading.local):
    keeps_seed = False


_thread = _Thread()


@contextmanager
def keeping_own_seeds(keeps: bool) -> Iterator[None]:
    """Where ranks hold batches of their own, their seeds may pick those. `in_step` then gives each its state back."""
    before, _thread.keeps_seed = _thread.keeps_seed, keeps
    try:
        yield
    finally:
        _thread.keeps_seed = before


def _default(device: torch.device) -> torch.Generator:
    if device.type != "cuda":
        return torch.default_generator
    return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]


@contextmanager
def in_step(mesh: DeviceMesh, device: torch.device, generator: torch.Generator | None = None) -> Iterator[None]:
    """Every rank adopts the first rank's state."""
    if mesh.size == 1 or device.type == "meta":
        yield
        return
    generator = generator or _default(device)
    own = generator.get_state()
    first = mesh.group().broadcast(own, label="random state")
    generator.set_state(first)
    try:
        yield
    finally:
        if _thread.keeps_seed and not torch.equal(own, first):
            generator.set_state(own)


def is_forked() -> bool:
    return torch.initial_seed() >> _SEED_BITS == _MARK


@contextmanager
def forked(coordinate: int, device: torch.device) -> Iterator[None]:
    """Reseeds the default generators from one draw and `coordinate`, and restores them on exit.

    It has to be the default generators, because those are the ones that activation checkpointing replays.
    """
    generators = {torch.default_generator, _default(device)}
    seed = _MARK << _SEED_BITS | (int(torch.randint(2**62, (), device="cpu")) + coordinate) % 2**_SEED_BITS
    states = {generator: generator.get_state() for generator in generators}
    try:
        for generator in generators:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in states.items():
            generator.set_state(state)
