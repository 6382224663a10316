"""Random training programs. Each must give what one process gives, or an error on every rank.

`make programs` runs many. A program is a list of steps, and in some one rank deviates at one step. Whatever a rank
observes must be what one process would observe that ran this rank's own program.
"""

import argparse
import copy
import random
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import shardmesh as sm
from tests.fsdp.parity import whole
from tests.parallel.support import batch, build, size_of

MESHES = [{"dp": 2}, {"dp": 3}, {"tp": 2}, {"dp": 2, "tp": 2}, {"replica": 2, "dp": 2}, {"replica": 2}]
CONFIGS = [{}, {}, {"activation_checkpointing": True}, {"strategy": "layerwise"}, {"reshard_after_forward": False}]
OPTIMIZERS = [
    lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.5),
    lambda parameters: torch.optim.AdamW(parameters, 0.01, eps=1e-3, fused=True),
    lambda parameters: torch.optim.Adam(parameters, 0.01, eps=1e-3, foreach=True),
]


class Run:
    """A model under a program. `batches` are those that it runs itself. `odd` makes a step use another number."""

    def __init__(self, model, optimizer, batches, own, folder=None):
        self.model, self.optimizer = model, optimizer(model.parameters())
        self.batches, self.own, self.folder, self.saved = batches, own, folder, None

    def _loss(self, index, number, odd):
        return self.model(batch(index, number)).sin().add(odd).square().mean() / len(self.batches)

    def backward(self, number, odd):
        for index in self.batches:
            self._loss(index, number, odd).backward()

    def accumulate(self, number, odd):
        for index in self.batches:
            sm.accumulate(self.model, lambda at, index=index: self._loss(index, at, odd), [number, number + 1])

    def forward(self, number, odd):
        return self.model(batch(self.own, number)).detach()

    def step(self, number, odd):
        self.optimizer.param_groups[0]["lr"] *= 1 + odd
        self.optimizer.step()

    def zero_grad(self, number, odd):
        self.optimizer.zero_grad(set_to_none=number % 4 > 0)

    def clip(self, number, odd):
        if any(p.grad is not None for p in self.model.parameters()):
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.05 * (1 + odd))

    @torch.no_grad()
    def update(self, number, odd):
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                parameter -= 0.1 * (1 + odd) * parameter.grad

    @torch.no_grad()
    def write_shards(self, number, odd):
        for parameter in self.model.parameters():
            local = parameter.to_local() if isinstance(parameter, sm.DTensor) else parameter
            (local.data if number % 2 else local).mul_(0.9)

    def switch_mode(self, number, odd):
        self.model.train(not self.model.training)

    @torch.no_grad()
    def evaluate(self, number, odd):
        return self.model(batch(self.own, number))

    def state_dict(self, number, odd):
        return {name: whole(value).clone() for name, value in self.model.state_dict().items()}

    def save(self, number, odd):
        if self.folder is None:
            self.saved = copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()))
            return self.saved[0]
        sm.save(self.folder, self.model, self.optimizer)
        self.saved, plain = True, build().double()
        sm.load(self.folder, plain)
        sm.world().barrier()
        return plain.state_dict()

    def load(self, number, odd):
        if self.saved and self.folder:
            sm.load(self.folder, self.model, self.optimizer)
        elif self.saved:
            self.model.load_state_dict(self.saved[0])
            self.optimizer.load_state_dict(copy.deepcopy(self.saved[1]))


STEPS = {"backward": 5, "step": 4, "zero_grad": 3, "evaluate": 3, "write_shards": 2, "update": 2, "accumulate": 1}
STEPS |= dict.fromkeys(["forward", "clip", "switch_mode", "state_dict", "save", "load"], 1)


class Program(NamedTuple):
    mesh: dict
    config: dict
    optimizer: int
    steps: list
    deviation: tuple | None  # (rank, position, "skip" or "number")


def make(seed):
    chance = random.Random(seed)
    mesh = chance.choice(MESHES)
    steps = chance.choices(list(STEPS), list(STEPS.values()), k=chance.randint(6, 16))
    # A rank's shards are its own to write, and under data parallelism so is its loss.
    options = [(at, "skip") for at, step in enumerate(steps) if step in ("backward", "step", "zero_grad", "update")]
    numbered = ("step", "clip", "update", "backward") if list(mesh) == ["tp"] else ("step", "clip", "update")
    options += [(at, "number") for at, step in enumerate(steps) if step in numbered]
    deviation = (chance.randrange(size_of(mesh)), *chance.choice(options)) if options and seed % 2 else None
    return Program(mesh, chance.choice(CONFIGS), chance.randrange(len(OPTIMIZERS)), [*steps, "save"], deviation)


def run_rank(world, seed, folder):
    """The name of the error that ended the program on this rank, or None."""
    program, delays = make(seed), random.Random(f"{seed} {world.rank}")
    torch.manual_seed(seed)
    model = build().double()
    reference, optimizer = copy.deepcopy(model), OPTIMIZERS[program.optimizer]
    mesh = sm.shard(model, program.mesh, sm.FSDPConfig(**program.config)).sharding_mesh
    ours = Run(model, optimizer, [mesh.data_rank], mesh.data_rank, Path(folder) / str(seed))
    theirs = Run(reference, optimizer, range(mesh.data_size), mesh.data_rank)
    for at, step in enumerate(program.steps):
        if program.deviation == (world.rank, at, "skip"):
            continue
        odd = program.deviation == (world.rank, at, "number")
        if world.backend != "simulated" and delays.random() < 0.2:
            time.sleep(0.01)
        try:
            observed = getattr(ours, step)(at, odd)
        except sm.CommunicationError as error:
            if program.deviation is None:
                raise
            return type(error).__name__
        expected = getattr(theirs, step)(at, odd)
        if expected is not None:
            torch.testing.assert_close(observed, expected, msg=lambda text, at=at: f"step {at} of {program}: {text}")
    return None


def check(launch, seed, backend, folder):
    """Runs one program, and says how it ended."""
    program = make(seed)
    config = sm.CommunicationConfig(timeout=10 if program.deviation and backend == "gloo" else 60)
    errors = launch(run_rank, size_of(program.mesh), seed, str(folder), backend=backend, config=config)
    assert all(errors) or not any(errors), f"only some ranks raised in {program}: {errors}"
    return "error on every rank" if errors[0] else "reference"


def main():
    from tests.conftest import pooled_ranks

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--backends", nargs="+", default=["simulated", "shm", "simulated", "shm", "gloo"])
    args, outcomes = parser.parse_args(), Counter()
    with pooled_ranks() as launch:
        for seed in range(args.first, args.first + args.programs):
            backend = args.backends[seed % len(args.backends)]
            try:
                with tempfile.TemporaryDirectory() as folder:
                    outcomes[check(launch, seed, backend, folder)] += 1
            except Exception as error:
                outcomes["FAILED"] += 1
                print(f"seed {seed} on {backend}: {type(error).__name__}: {error}\n  {make(seed)}", flush=True)
    print(dict(outcomes))
    return bool(outcomes["FAILED"])


if __name__ == "__main__":
    raise SystemExit(main())
