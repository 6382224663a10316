"""transformers' Trainer on a sharded model.

torchrun --nproc-per-node 2 examples/frameworks/with_trainer.py HuggingFaceTB/SmolLM2-135M-Instruct tuned
"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import shardmesh as sm

name, out = sys.argv[-2:]
tokenizer = AutoTokenizer.from_pretrained(name)
tokens = tokenizer("the quick brown fox jumps over the lazy dog").input_ids
data = [{"input_ids": tokens, "labels": tokens}] * 8

model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
args = TrainingArguments(out, per_device_train_batch_size=2, num_train_epochs=2, logging_steps=1, save_strategy="no")
trainer = sm.trainer(Trainer)(model, args, train_dataset=data, processing_class=tokenizer)
trainer.train()
trainer.save_model()
trainer.end()
