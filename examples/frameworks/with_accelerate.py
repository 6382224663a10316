"""An accelerate loop with tensor parallelism, and with FSDP too on 4 ranks or more.

torchrun --nproc-per-node 2 examples/frameworks/with_accelerate.py HuggingFaceTB/SmolLM2-135M-Instruct tuned
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardmesh as sm

name, out = sys.argv[-2:]
accelerator = sm.Accelerator({"dp": -1, "tp": 2}, gradient_accumulation_steps=2)
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32").train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
tokens = AutoTokenizer.from_pretrained(name)(["the quick brown fox jumps"] * 16, return_tensors="pt").input_ids
model, optimizer, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(tokens, 2, shuffle=True))

for batch in loader:
    with accelerator.accumulate(model):
        loss = model(batch, labels=batch).loss
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    accelerator.print(f"loss {accelerator.reduce(loss, 'mean'):.3f}")
model.save_pretrained(out)
accelerator.end_training()
