"""A forward that writes a weight: one process's answer if all ranks write the same, and otherwise an error on all."""

import copy

import pytest
import torch
from torch import nn

import shardmesh as sm
from tests.fsdp.parity import assert_same, data, device, everywhere, on_both, pair, plain_loss, stack, train


def swap_and_restore(layer):
    kept = layer.weight.data
    layer.weight.data = torch.zeros_like(kept)
    layer.weight.data = kept.clamp(-0.1, 0.1)


# Running one of these twice changes nothing more, so the reference may run it for each rank's batch.
WRITES = {
    "method": lambda layer: layer.weight.clamp_(-0.2, 0.2),
    "data": lambda layer: layer.weight.data.clamp_(min=-0.1),
    "function of data": lambda layer: torch.relu_(layer.weight.data),
    "out": lambda layer: torch.clamp(layer.weight, max=0.1, out=layer.weight.data),
    "data assignment": lambda layer: setattr(layer.weight, "data", layer.weight.clamp(max=0.1)),
    "item": lambda layer: layer.weight.__setitem__((slice(None), 0), 1.0),
    "row": lambda layer: layer.weight[-1].zero_(),
    "view of data": lambda layer: layer.weight.data.view(-1)[3:20].fill_(0.5),
    "swap": swap_and_restore,
}


def writing(model, write, inside=True):
    """Makes the model write its second block's first layer: inside that block, or from the one before."""
    hooked = model[int(inside)][0]
    hooked.register_forward_pre_hook(torch.no_grad()(lambda *_: (write(model[1][0]), None)[1]))


@everywhere
@pytest.mark.parametrize("inside", [True, False])
def test_writes_that_do_not_depend_on_the_batch(ranks, inside, backend):
    def run(world):
        for name, write in WRITES.items():
            model, reference = pair(stack, activation_checkpointing=name == "data")
            for each in (model, reference):
                writing(each, write, inside)
            train(model, reference, steps=3)

    ranks(run, 3, backend=backend)


class Rescaling(nn.Module):
    """Divides its weights for evaluation, and multiplies them again for training."""

    def __init__(self):
        super().__init__()
        self.blocks, self.rescaled = stack(), False

    def forward(self, x):
        if self.rescaled == self.training:
            with torch.no_grad():
                for block in self.blocks:
                    block[2].weight.mul_(3) if self.training else block[2].weight.div_(3)
            self.rescaled = not self.training
        return self.blocks(x)


@everywhere
@pytest.mark.parametrize("strategy", ["full", "replicate"])
def test_under_compute_dtype_the_master_weight_is_written_unrounded(ranks, strategy, backend):
    def run(world):
        model, reference = pair(Rescaling, dtype=torch.float32, compute_dtype=torch.bfloat16, strategy=strategy)
        for each in (model, reference):
            writing(each.blocks, WRITES["data"])
        x = data(world.rank, 0, dtype=torch.float32)
        for training in (True, False, False, True):
            with torch.set_grad_enabled(training):
                output = model.train(training)(x)
                reference.train(training)(x)
            assert_same(model, reference, rtol=0, atol=0)
            low = copy.deepcopy(reference.blocks).bfloat16()
            low[1][0]._forward_pre_hooks.clear()
            assert torch.equal(output, low(x.bfloat16()))

    ranks(run, 2, backend=backend)


@on_both
def test_a_write_to_a_weight_that_tensor_parallelism_has_split(ranks, backend):
    def run(world):
        torch.manual_seed(0)
        model, mesh = stack().double(), sm.DeviceMesh({"dp": 2, "tp": 2})
        reference = copy.deepcopy(model)
        sm.parallelize(model, mesh["tp"], {"*.0": "colwise", "*.2": "rowwise"})
        sharded = sm.FSDP(model, mesh=mesh["dp"])
        for each in (model, reference):
            writing(each, WRITES["data"])
            writing(each, WRITES["method"], inside=False)
        train(sharded, reference)

    ranks(run, 4, backend=backend)


@everywhere
@pytest.mark.parametrize("alone", [False, True])
def test_a_write_that_differs_between_ranks_raises_on_all_and_changes_nothing(ranks, alone, backend):
    def run(world):
        model, reference = pair(stack)
        train(model, reference)
        amount = world.rank if alone else world.rank + 1
        handle = model[1][0].register_forward_pre_hook(lambda layer, _: (layer.weight.data.add_(amount), None)[1])
        with pytest.raises(sm.RankMismatchError, match=r"writes to the parameter '1\.0\.weight'"):
            plain_loss(model, world.rank, 0).backward()
        handle.remove()
        model.zero_grad()
        train(model, reference)

    ranks(run, 2, backend=backend)


@on_both
def test_a_write_that_cannot_be_followed_raises(ranks, backend):
    def run(world):
        for write in (lambda layer: torch.relu_(layer.weight), lambda layer: layer.weight.t_()):
            model, _ = pair(stack)
            writing(model, write)
            with pytest.raises(RuntimeError, match=r"writes to the parameter '1\.0\.weight'"):
                plain_loss(model, world.rank, 0)

    ranks(run, 2, backend=backend)


@on_both
def test_a_write_after_the_weight_was_used_fails_in_backward_as_in_one_process(ranks, backend):
    def run(world):
        for each in pair(stack):
            each[2].register_forward_hook(torch.no_grad()(lambda *_, each=each: (each[1][0].weight.mul_(2), None)[1]))
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                each(torch.ones(2, 5, dtype=torch.float64, device=device())).sum().backward()

    ranks(run, 2, backend=backend)
