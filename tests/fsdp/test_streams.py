"""What a step costs on a GPU: waits of the host, and calls of NCCL. The emulated device counts them."""

import pytest
import torch
from torch import nn

import shardmesh as sm
from tests.emulated_cuda import watch

pytestmark = pytest.mark.cuda
DEPTH = 6


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.down = nn.RMSNorm(width), nn.Linear(3 * width, width, bias=False)
        self.up, self.gate = (nn.Linear(width, 3 * width, bias=False) for _ in range(2))

    def forward(self, x):
        normed = self.norm(x)
        return x + self.down(self.up(normed) * self.gate(normed).sigmoid())


def language_model(width):
    torch.manual_seed(0)
    blocks = nn.Sequential(*(Block(width) for _ in range(DEPTH)))
    return nn.Sequential(nn.Embedding(8 * width, width), blocks, nn.Linear(width, 8 * width, bias=False)).cuda()


def steady_step(model):
    optimizer, tokens = torch.optim.AdamW(model.parameters(), fused=True), torch.arange(16).cuda()
    for _ in range(3):
        with watch() as activity:
            model(tokens).float().logsumexp(-1).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return activity


@pytest.mark.parametrize(("mesh", "width"), [({"dp": 2}, 8), ({"dp": 3}, 7), ({"replica": 2, "dp": 2}, 8)])
def test_a_steady_step_has_no_host_wait_and_one_call_each_way_for_a_unit(gpus, mesh, width):
    def run(world):
        activity = steady_step(sm.shard(language_model(width), mesh, sm.FSDPConfig(bucket_mb=0)))
        assert activity.host_waits == []
        # The embedding stays gathered, and the head is the first that backward needs.
        gathers, reductions = 2 + 2 * DEPTH, (2 + DEPTH) * len(mesh)
        assert len(activity.nccl_calls) == gathers + reductions, activity.nccl_calls

    gpus(run, 4 if len(mesh) > 1 else mesh["dp"])


def test_a_failed_forward_frees_no_buffer_that_is_being_gathered(gpus):
    def run(world):
        model = sm.shard(language_model(8), config=sm.FSDPConfig(bucket_mb=0, prefetch=2))
        for _ in range(2):
            with model[1][1].register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
                model(torch.arange(16).cuda())
            steady_step(model)

    gpus(run, 2)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("pinned", [False, True])
def test_offloaded_shards_are_pinned_only_if_asked(gpus, pinned, size):
    def run(world):
        model, reference = (language_model(8) for _ in range(2))
        sm.shard(model, config=sm.FSDPConfig(bucket_mb=0, offload=True))
        assert {(p.device.type, p.to_local().is_pinned()) for p in model.parameters()} == {("cpu", pinned)}
        for each in (model, reference):
            steady_step(each)
        for ours, theirs in zip(model.parameters(), reference.parameters()):
            torch.testing.assert_close(ours.full_tensor(), theirs.cpu(), rtol=1e-4, atol=1e-4)

    gpus(run, size, config=sm.CommunicationConfig(timeout=60, pinned_memory=pinned))
