"""TRL's SFTTrainer with LoRA. Each rank reads only its part of the model.

torchrun --nproc-per-node 2 examples/frameworks/with_trl.py HuggingFaceTB/SmolLM2-135M-Instruct adapters
"""

import sys

from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

import shardmesh as sm

name, out = sys.argv[-2:]
data = Dataset.from_dict({"text": ["the quick brown fox jumps ", "over the lazy dog "] * 4})
args = SFTConfig(out, per_device_train_batch_size=2, learning_rate=1e-3, logging_steps=1, bf16=False)
lora = LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
trainer = sm.trainer(SFTTrainer, {"dp": -1})(name, args, train_dataset=data, peft_config=lora)
trainer.train()
trainer.save_model()
trainer.end()
