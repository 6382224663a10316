"""A Llama that is split in pairs by tensor parallelism, and between the pairs by FSDP.

torchrun --nproc-per-node 4 examples/fsdp_with_tp.py
"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import shardmesh as sm

world = sm.init()
mesh = sm.DeviceMesh({"dp": -1, "tp": 2})
config = LlamaConfig(vocab_size=100, hidden_size=48, intermediate_size=96, num_hidden_layers=2, num_attention_heads=3)

model = LlamaForCausalLM(config).to(sm.device())
model = sm.shard(model, mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, fused=True)

generator = torch.Generator().manual_seed(mesh.data_rank)  # one batch for each pair
batch = torch.randint(100, (4, 16), generator=generator).to(sm.device())
for step in range(5):
    loss = model(batch, labels=batch).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    mean = world.all_reduce(loss.detach(), "avg")
    if world.rank == 0:
        print(f"step {step}  loss {mean:.3f}")
sm.shutdown()
