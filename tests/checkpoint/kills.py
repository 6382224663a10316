"""Kills ranks at random moments of repeated saves: `python -m tests.checkpoint.kills [COUNT]`.

After each kill the folder must load, and hold exactly the last state whose save returned, or the one after it.
"""

import collections
import itertools
import multiprocessing
import os
import random
import socket
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import shardmesh as sm

SIZE = 2


def build():
    return nn.Sequential(*[nn.Linear(301, 400) for _ in range(4)])


def value(parameter, step):
    return torch.arange(parameter.numel(), dtype=torch.float32).view(parameter.shape) + step


def keep_saving(rank, port, path, returned, async_op):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    world = sm.init(rank=rank, size=SIZE)
    model = sm.FSDP(build())
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
    try:
        first = sm.load(path, model, optimizer)["step"] + 1
    except FileNotFoundError:
        first = 1
    try:
        for step in itertools.count(first):
            with torch.no_grad():
                for p in model.parameters():
                    optimizer.state[p]["momentum_buffer"] = -p.copy_(value(p, step))
            handle = sm.save(path, model, optimizer, {"step": step, "rank": world.rank}, async_op)
            if async_op:
                handle.wait()
            returned[rank] = step
    except sm.CommunicationError:
        os._exit(0)


def run(path, count, seed=0):
    """Counts the kills by what they left: a save that was cut short, or only a checkpoint."""
    chance, outcomes = random.Random(seed), collections.Counter()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["shardmesh.checkpoint", "shardmesh.parallel.fsdp", "shardmesh.comm.transports.shm.transport", "torch._dynamo"]
    )
    for _ in range(count):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        returned, async_op = context.RawArray("q", SIZE), chance.random() < 0.3
        job = [context.Process(target=keep_saving, args=(r, port, path, returned, async_op)) for r in range(SIZE)]
        try:
            for process in job:
                process.start()
            while not all(returned):
                assert all(process.is_alive() for process in job), "a rank failed before it was killed"
                time.sleep(0.005)
            time.sleep(chance.uniform(0, 0.1))
            for process in chance.sample(job, chance.randint(1, SIZE)):
                process.kill()
            for process in job:
                process.join(30)
            assert {process.exitcode for process in job} <= {0, -9}, "a rank hung, or raised the wrong error"
        finally:
            for process in job:
                process.kill()
        model = build()
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
        step = sm.load(path, model, optimizer)["step"]
        assert step - max(returned) in (0, 1), f"save {max(returned)} returned, but the folder holds {step}"
        for p in model.parameters():
            assert torch.equal(p, value(p, step)) and torch.equal(optimizer.state[p]["momentum_buffer"], -p)
        files = len(os.listdir(path))
        assert files <= 2 * (SIZE + 1), "leftovers pile up"
        outcomes["during a save" if files > SIZE + 1 else "between saves"] += 1
    return outcomes


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        found = run(Path(folder), int(sys.argv[1]) if len(sys.argv) > 1 else 200)
    print(f"{found.total()} kills, and each left a whole checkpoint: {dict(found)}")
