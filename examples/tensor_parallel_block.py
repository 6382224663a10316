"""A hand-written tensor-parallel MLP: one all-reduce forward, and one backward.

torchrun --nproc-per-node 2 examples/tensor_parallel_block.py
"""

import torch
from torch import nn

import shardmesh as sm


class Block(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate = sm.ColumnParallelLinear(width, hidden)
        self.up = sm.ColumnParallelLinear(width, hidden)
        self.down = sm.RowParallelLinear(hidden, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(nn.functional.silu(self.gate(x)) * self.up(x))


world = sm.init()
torch.manual_seed(0)  # the ranks of a tensor-parallel group work on the same batch
with sm.TensorParallel(world):
    block = Block(64, 171).to(sm.device())

with sm.trace() as trace:
    block(torch.randn(8, 64, device=sm.device(), requires_grad=True)).square().mean().backward()
if world.rank == 0:
    print(trace)
sm.shutdown()
