"""Collectives, blocking and asynchronous, and what happens when ranks disagree.

torchrun --nproc-per-node 2 examples/collectives.py
"""

import torch

import shardmesh as sm

world = sm.init()
mine = torch.tensor([1.0, 10.0], device=sm.device()) * (world.rank + 1)

pending = world.all_reduce(mine, "sum", async_op=True)
ragged = world.all_gather_list(torch.arange(world.rank + 1))
total = pending.wait()
if world.rank == 0:
    print("sum:", total.tolist())
    print("one tensor from each rank:", [part.tolist() for part in ragged])

# A mismatch closes its group, so this one is made on a group of its own.
try:
    world.subgroup(range(world.size)).all_reduce(torch.ones(8 + world.rank))
except sm.RankMismatchError as error:
    if world.rank == 0:
        print(error)
sm.shutdown()
