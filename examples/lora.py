"""LoRA adapters on a sharded pretrained model, exported for PEFT.

torchrun --nproc-per-node 2 examples/lora.py distilbert/distilgpt2 adapters
"""

import sys

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardmesh as sm

name, out = sys.argv[-2:]
world = sm.init()
lora = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
config = sm.FSDPConfig(device=sm.device())
model = sm.from_pretrained(AutoModelForCausalLM, name, config=config, prepare=lambda m: peft.get_peft_model(m, lora))
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)

texts = ["the quick brown fox jumps", "over the lazy dog"]
batch = AutoTokenizer.from_pretrained(name)(texts[world.rank % 2], return_tensors="pt").input_ids.to(sm.device())
model.train()
for step in range(5):
    loss = model(input_ids=batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if world.rank == 0:
        print(f"step {step}  loss {loss:.3f}")
sm.export(out, model)
sm.shutdown()
