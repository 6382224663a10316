"""A tensor that lies on several ranks, and gives the answers of an ordinary one.

torchrun --nproc-per-node 2 examples/dtensor.py
"""

import torch

import shardmesh as sm

world = sm.init()
mesh = sm.DeviceMesh({"x": -1})
full = torch.arange(15.0, device=sm.device()).view(5, 3).requires_grad_()

x = sm.distribute(full, mesh, [sm.Shard(0)])  # five rows need not divide evenly
loss = (x @ x.T).softmax(0)[1:3].std()
loss.backward()
(full @ full.T).softmax(0)[1:3].std().backward()
torch.testing.assert_close(x.grad.full_tensor(), full.grad)

columns = x.redistribute([sm.Shard(1)])
if world.rank == 0:
    x.show()
    columns.show()
    print("The gradient is that of one process.")
sm.shutdown()
