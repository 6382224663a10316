"""8-bit optimizers give one process's weights and state on any mesh, wherever shards end."""

import copy
from functools import partial

import bitsandbytes as bnb
import pytest
import torch
import torchao.optim
from torch import nn

import shardmesh as sm
from shardmesh.tensor import local_of
from tests.fsdp.parity import whole
from tests.quantised.support import MESHES, size_of

OPTIMIZERS = {
    "bitsandbytes": partial(bnb.optim.AdamW8bit, lr=1e-2),
    "torchao": partial(torchao.optim.AdamW8bit, lr=1e-2),
    "paged": partial(bnb.optim.PagedAdamW32bit, lr=1e-2),
    "lion": partial(bnb.optim.Lion8bit, lr=1e-2),
    "lamb": partial(bnb.optim.LAMB, lr=1e-2),
    "ademamix": partial(bnb.optim.AdEMAMix8bit, lr=1e-2),
    "decay": partial(torchao.optim.Adam8bit, lr=1e-2, weight_decay=0.1, block_size=64),
}
CASES = [(name, mesh, "full") for name in ("bitsandbytes", "torchao") for mesh in MESHES.values()] + [
    *[(name, MESHES["dp-tp"], "full") for name in ("paged", "lion", "lamb", "ademamix", "decay")],
    ("bitsandbytes", {"dp": 3}, "layerwise"),
    ("bitsandbytes", {"dp": 2}, "replicate"),
    ("torchao", {"replica": 2, "dp": 3}, "full"),
]


def build():
    """Weights whose shards end on a block's edge, inside a block, and that end inside a block themselves."""
    torch.manual_seed(0)
    mlps = [nn.Sequential(nn.Linear(64, n), nn.Tanh(), nn.Linear(n, 64)) for n in (128, 76, 67)]
    return nn.Sequential(*mlps, nn.LayerNorm(64), nn.Linear(64, 1))


def step(model, optimizer, steps):
    """Every mesh gets the very same gradients, so that no rounding hides a block that was cut differently."""
    for number in steps:
        generator = torch.Generator().manual_seed(number)
        for p in model.parameters():
            p.grad = torch.randn(p.shape, generator=generator) * torch.rand(p.shape, generator=generator) ** 4
        optimizer.step()
    return [whole(p.detach()) for p in model.parameters()]


def assert_equal(results, expected):
    for result in results:
        torch.testing.assert_close(result, expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(("name", "mesh", "strategy"), CASES, ids=str)
def test_steps(ranks, name, mesh, strategy):
    def run(world):
        model = sm.shard(build(), mesh, sm.FSDPConfig(strategy=strategy))
        return step(model, OPTIMIZERS[name](model.parameters()), range(3))

    reference = build()
    assert_equal(ranks(run, size_of(mesh)), step(reference, OPTIMIZERS[name](reference.parameters()), range(3)))


@pytest.mark.parametrize("name", ["bitsandbytes", "torchao"])
def test_state_is_sharded_and_resumes_on_another_mesh(ranks, tmp_path, name):
    def begin(world):
        model = sm.shard(build(), MESHES["dp-tp"])
        step(model, optimizer := OPTIMIZERS[name](model.parameters()), range(2))
        weight = model[0][0].weight
        state = [x for key, x in optimizer.state[weight].items() if not key.startswith(("step", "qmap"))]
        assert sum(local_of(x).nbytes for x in state) == 2 * (weight.numel() + weight.numel() // 256 * 4) / 4
        sm.save(tmp_path, model, optimizer)
        again = OPTIMIZERS[name](model.parameters())
        again.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        return step(model, again, range(2, 4))

    def resume(world):
        model = sm.shard(build(), {"dp": 3})
        sm.load(tmp_path, model, optimizer := OPTIMIZERS[name](model.parameters()))
        return step(model, optimizer, range(2, 4))

    reference = build()
    expected = step(reference, OPTIMIZERS[name](reference.parameters()), range(4))
    assert_equal([*ranks(begin, 4), *ranks(resume, 3)], expected)


@pytest.mark.parametrize("name", ["bitsandbytes", "torchao"])
def test_training_in_shared_memory_with_a_closure(ranks, name):
    def run(world=None):
        model = sm.shard(build(), {"dp": 2}) if world else build()
        optimizer, x = OPTIMIZERS[name](model.parameters()), torch.randn(5, 64)

        def closure():
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            return loss.detach()

        with torch.compiler.set_stance("force_eager"):
            return [optimizer.step(closure) for _ in range(3)]

    for losses in ranks(run, 2, backend="shm"):
        torch.testing.assert_close(losses, run(), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["bitsandbytes", "torchao"])
def test_different_learning_rates_are_found(ranks, name):
    def run(world):
        model = sm.shard(build(), {"dp": 2})
        with pytest.raises(sm.RankMismatchError, match="writes"):
            step(model, OPTIMIZERS[name](model.parameters(), lr=0.1 + world.rank), range(1))

    ranks(run, 2)


def test_what_torchao_cannot_do_is_refused(ranks):
    def run(world):
        model = sm.shard(build().bfloat16(), {"tp": 2})
        model(torch.ones(64).bfloat16()).sum().backward()
        with pytest.raises(TypeError, match="AdamW4bit cannot step"):
            torchao.optim.AdamW4bit(model.parameters()).step()
        with pytest.raises(ValueError, match="bf16_stochastic_round"):
            torchao.optim.AdamW8bit(model.parameters(), bf16_stochastic_round=True).step()

    ranks(run, 2)
