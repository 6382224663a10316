"""Signals both ranks at a random moment of training, and saves from there: `make signals`.

The save comes from `except KeyboardInterrupt` or from the handler. It must write a whole step, or raise on every rank
and keep the last checkpoint.
"""

import collections
import random
import signal
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import shardmesh as sm

RATE, BETA = 0.125, 0.9
KINDS = [{"foreach": False}, {"foreach": True}, {"fused": True}]


class Constant(nn.ModuleList):
    """Every gradient is 1, so each of Adam's steps takes `RATE` from each weight."""

    def forward(self):
        return sum(layer(torch.ones(layer.in_features)).sum() for layer in self)


def build(kind=0):
    model = Constant(nn.Linear(64, 64) for _ in range(6))
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model, torch.optim.Adam(model.parameters(), RATE, (BETA, 0.99), **KINDS[kind])


class Saved(BaseException):
    """Ends the training loop from the handler."""


def train_until_signalled(world, seed, path):
    chance = random.Random(seed)
    model, optimizer = build(chance.randrange(len(KINDS)))
    sm.shard(model, {"dp": -1})
    in_handler, outcome = chance.random() < 0.5, []

    def step():
        model().backward()
        optimizer.step()
        optimizer.zero_grad()

    def save():
        try:
            sm.save(path, model, optimizer)
            outcome.append("saved")
        except (RuntimeError, sm.CommunicationError):
            outcome.append("refused")

    def handler(*_):
        if in_handler:
            save()
        raise Saved if in_handler else KeyboardInterrupt

    step()
    sm.save(path, model, optimizer)
    before = signal.signal(signal.SIGALRM, handler)
    try:
        # Python drops an exception that a handler raises in a finalizer, so the signal repeats, as a user's would.
        signal.setitimer(signal.ITIMER_REAL, chance.uniform(0.002, 0.02), 5)
        while not outcome:
            step()
    except (KeyboardInterrupt, Saved, sm.CommunicationError):
        signal.setitimer(signal.ITIMER_REAL, 0)
        if not outcome:
            save()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    return outcome[0]


def run(ranks, folder, seeds):
    """Counts how the saves ended."""
    outcomes = collections.Counter()
    for seed in seeds:
        path, backend = Path(folder) / "checkpoint", "gloo" if seed % 4 == 3 else "shm"
        config = sm.CommunicationConfig(timeout=3 if backend == "gloo" else 60)
        first, second = ranks(train_until_signalled, 2, seed, path, backend=backend, config=config)
        assert first == second, f"seed {seed}: the save raised on one rank alone"
        model, optimizer = build()
        sm.load(path, model, optimizer)
        steps = int(optimizer.state[model[0].weight]["step"])
        for parameter in model.parameters():
            state = optimizer.state[parameter]
            assert state["step"] == steps, f"seed {seed}: the checkpoint is torn"
            torch.testing.assert_close(parameter, torch.full_like(parameter, -RATE * steps), atol=0.01, rtol=0)
            torch.testing.assert_close(state["exp_avg"], torch.full_like(parameter, 1 - BETA**steps))
        outcomes[first] += 1
    return outcomes


if __name__ == "__main__":
    from tests.conftest import pooled_ranks

    with tempfile.TemporaryDirectory() as folder, pooled_ranks() as ranks:
        found = run(ranks, folder, range(int(sys.argv[1]) if len(sys.argv) > 1 else 300))
    print(f"{found.total()} signalled saves, and each left a whole checkpoint: {dict(found)}")
