import logging
import os
import warnings

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import shardmesh as sm
from tests import models
from tests.frameworks.programs.common import assert_sharded, per_device, weights
from tests.frameworks.programs.trainer import llama

logging.getLogger("lightning").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="lightning")


def placement(mesh):
    devices = torch.tensor(list((mesh or {"dp": 1}).values())).prod().item()
    return {"accelerator": "cuda" if torch.cuda.is_available() else "cpu", "devices": devices}


def next_token_loss(logits, batch):
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), batch[:, 1:].flatten())


class Model(lightning.LightningModule):
    def __init__(self, build="constructor"):
        super().__init__()
        self.save_hyperparameters()
        self.net = llama() if build == "constructor" else None
        self.rows, self.seen = torchmetrics.SumMetric(), []

    def configure_model(self):
        if self.net is None and self.hparams.build == "empty":
            with sm.empty_init():
                self.net = llama()
        elif self.net is None:
            self.net = llama()
            if self.hparams.build == "sharded":
                sm.shard(self.net, self.trainer.strategy.mesh)

    def training_step(self, batch):
        logits = self.net(batch).logits
        loss = next_token_loss(logits, batch)
        self.seen.append([str(logits.dtype), self.all_gather(loss.detach()).mean().cpu()])
        return loss

    def validation_step(self, batch):
        logits = self.net(batch).logits
        self.rows.update(len(batch))
        self.log_dict({"loss": next_token_loss(logits, batch), "size": logits.abs().mean()}, sync_dist=True)
        self.log("tokens", float(batch.numel()), reduce_fx="sum", sync_dist=True)
        self.log("rows", self.rows)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2, eps=1e-3)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def fit(mesh, folder, build="constructor", precision="32-true", checkpoint=None):
    saver = ModelCheckpoint(folder, monitor="loss", save_top_k=2, save_last=True)
    trainer = lightning.Trainer(
        strategy=sm.LightningStrategy(mesh) if mesh else "auto",
        **placement(mesh),
        precision=precision,
        max_epochs=3,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
    )
    model, loader = Model(build if mesh else "constructor"), DataLoader(models.tokens(0, 8), per_device(mesh))
    trainer.fit(model, loader, loader, ckpt_path=checkpoint)
    assert_sharded(model, mesh)
    trained = weights(model)
    return {
        "seen": model.seen,
        "weights": trained,
        "files": sorted(os.listdir(folder)),
        "metrics": trainer.validate(model, loader, ckpt_path=saver.kth_best_model_path, verbose=False),
        "opened": weights(Model.load_from_checkpoint(saver.best_model_path, build="constructor")),
    }


def fabric(mesh, folder, precision="32-true", checkpoint=None):
    strategy = sm.FabricStrategy(mesh) if mesh else "auto"
    fabric = lightning.Fabric(strategy=strategy, **placement(mesh), precision=precision)
    fabric.launch()
    with fabric.init_module(empty_init=True) if mesh else torch.device("cpu"):
        model = llama()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3))
    assert_sharded(model, mesh)
    state, log = {"model": model, "optimizer": optimizer, "batches": 0}, []
    if checkpoint:
        fabric.load(checkpoint, state)
    batches = list(fabric.setup_dataloaders(DataLoader(models.tokens(0, 16), per_device(mesh))))
    for index in range(state["batches"], len(batches)):
        with fabric.no_backward_sync(model, enabled=index % 2 == 0):
            loss = next_token_loss(model(batches[index]).logits, batches[index])
            fabric.backward(loss)
        if index % 2:
            norm = fabric.clip_gradients(model, optimizer, max_norm=0.5)
            optimizer.step()
            optimizer.zero_grad()
            rows = fabric.all_reduce(torch.tensor(len(batches[index])), reduce_op="sum")
            log.append([x.cpu() for x in (fabric.all_reduce(loss.detach()), norm, rows)])
        if index == 1:
            fabric.save(folder / "state.ckpt", state | {"batches": 2})
    return {"log": log, "weights": weights(model.module)}


def refusals(mesh):
    with pytest.raises(TypeError, match="find_unused_parameters"):
        sm.LightningStrategy(find_unused_parameters=True)
    with pytest.raises(RuntimeError, match="only after the launch"):
        sm.FabricStrategy(mesh).mesh  # noqa: B018
