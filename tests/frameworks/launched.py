"""A script that Lightning forks, and then runs a second time as the other rank."""

import os

import lightning
import torch

import shardmesh as sm


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.ReLU(), torch.nn.Linear(5, 1))

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(strategy, devices):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", strategy=strategy, devices=devices, max_epochs=2, **quiet)
    trainer.fit(model := Model(), torch.utils.data.DataLoader(torch.arange(24.0).view(8, 3) / 9, 4 // devices))
    return model


if "LOCAL_RANK" not in os.environ:
    forked = fit(sm.LightningStrategy(start_method="fork"), 2).state_dict()
    expected = fit("auto", 1).state_dict()
    torch.testing.assert_close(forked, expected)
model = fit(sm.LightningStrategy(), 2)
assert isinstance(model.net[0].weight, sm.DTensor)
if sm.unshard(model).global_rank == 0:
    torch.testing.assert_close(model.state_dict(), expected)
