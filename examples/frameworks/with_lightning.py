"""Lightning's Trainer on a sharded model. Lightning starts the processes itself.

python examples/frameworks/with_lightning.py HuggingFaceTB/SmolLM2-135M-Instruct runs
"""

import sys

import lightning
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardmesh as sm

name, out = sys.argv[-2:]


class LanguageModel(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = None

    def configure_model(self):
        if self.model is None:  # Each rank reads only its part. A model from the constructor works too.
            mesh, config = self.trainer.strategy.mesh, sm.FSDPConfig(device=self.trainer.strategy.root_device)
            self.model = sm.from_pretrained(AutoModelForCausalLM, name, mesh, config, dtype="float32").train()

    def training_step(self, batch):
        loss = self.model(batch, labels=batch).loss
        self.log("loss", loss, prog_bar=True, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-5)


tokens = AutoTokenizer.from_pretrained(name)(["the quick brown fox jumps"] * 8, return_tensors="pt").input_ids
trainer = lightning.Trainer(strategy=sm.LightningStrategy(), devices=2, max_epochs=1, default_root_dir=out)
trainer.fit(LanguageModel(), torch.utils.data.DataLoader(tokens, 2))
