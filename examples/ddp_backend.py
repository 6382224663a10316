"""An ordinary DistributedDataParallel program, in which "gloo" has become "shardmesh".

torchrun --nproc-per-node 2 examples/ddp_backend.py
"""

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("shardmesh")
model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)

torch.manual_seed(dist.get_rank())
x = torch.randn(64, 8)
for step in range(5):
    loss = nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}  loss {loss:.3f}")
dist.destroy_process_group()
