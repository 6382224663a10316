"""A Fabric loop with tensor parallelism. Fabric starts the processes itself.

python examples/frameworks/with_fabric.py HuggingFaceTB/SmolLM2-135M-Instruct runs
"""

import sys

import lightning
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardmesh as sm

name, out = sys.argv[-2:]
fabric = lightning.Fabric(strategy=sm.FabricStrategy({"dp": -1, "tp": 2}), devices=2)
fabric.launch()
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32").train()
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=1e-5))
tokens = AutoTokenizer.from_pretrained(name)(["the quick brown fox jumps"] * 8, return_tensors="pt").input_ids

for batch in fabric.setup_dataloaders(torch.utils.data.DataLoader(tokens, 2)):
    loss = model(batch, labels=batch).loss
    fabric.backward(loss)
    fabric.clip_gradients(model, optimizer, max_norm=1.0)
    optimizer.step()
    optimizer.zero_grad()
    fabric.print(f"loss {fabric.all_reduce(loss.detach()):.3f}")
fabric.save(f"{out}/last.ckpt", {"model": model, "optimizer": optimizer})
