"""What a steady training step of a Llama costs on a GPU: host waits, NCCL launches and memory."""

import gc

import pytest
import torch
import torch.distributed as dist

import shardmesh as sm
from tests import models
from tests.emulated_cuda import watch

pytestmark = pytest.mark.cuda

LAYERS = 4
EVEN = {"hidden_size": 96, "intermediate_size": 256, "vocab_size": 128}
UNEVEN = {"hidden_size": 96, "intermediate_size": 255, "vocab_size": 127}
A_BUCKET_FOR_EACH_UNIT = sm.FSDPConfig(bucket_mb=0)


def llama(sizes):
    torch.manual_seed(0)
    return models.llama(num_hidden_layers=LAYERS, **sizes).cuda()


def steady_step(model, seed=0):
    """The activity of a step after the first ones, which connect and make the optimizer's state."""
    optimizer, batch = torch.optim.AdamW(model.parameters(), fused=True), models.tokens(seed).cuda()
    mask = torch.ones(2, 1, 7, 7, dtype=torch.bool, device="cuda").tril()  # To make one, transformers would wait.
    for _ in range(3):
        with watch() as activity:
            model(batch, attention_mask=mask, labels=batch, use_cache=False).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return activity


@pytest.mark.parametrize("axes", [{"dp": 2}, {"replica": 2, "dp": 2}, {"tp": 2}, {"dp": 2, "tp": 2}], ids="-".join)
def test_a_step_makes_no_host_wait(gpus, axes):
    def run(world):
        model = sm.shard(llama(UNEVEN), axes, A_BUCKET_FOR_EACH_UNIT)
        assert steady_step(model, model.sharding_mesh.data_rank).host_waits == []

    gpus(run, 2 ** len(axes))


@pytest.mark.parametrize("sizes", [EVEN, UNEVEN], ids=["even", "uneven"])
def test_a_unit_takes_one_launch_each_way(gpus, sizes):
    def run(world):
        model = sm.shard(llama(sizes), config=sm.FSDPConfig(bucket_mb=0, reshard_after_forward=False))
        calls, units = (
            steady_step(model, world.rank).nccl_calls,
            len({each.layer for each in model.sharding_plan.fsdp.values()}),
        )
        assert sorted(calls) == ["all_gather"] * (units + 1) + ["reduce_scatter"] * units  # One gather is the clip's.

    gpus(run, 2)


def test_blocks_are_joined_only_on_request(gpus):
    def run(world):
        def buckets(model, config=None):
            plan = sm.shard(model, config=config).sharding_plan.fsdp
            return len({entry.bucket for name, entry in plan.items() if ".layers." in name})

        with sm.empty_init():
            empty = models.llama(num_hidden_layers=LAYERS, **EVEN)
        assert buckets(llama(EVEN)) == buckets(empty) == LAYERS
        assert buckets(llama(EVEN), sm.FSDPConfig(bucket_mb=25)) == buckets(llama(EVEN).cpu()) == 1

    gpus(run, 2)


def peak_of(shard, sizes):
    gc.collect()
    before = torch.cuda.memory_allocated()
    return steady_step(shard(llama(sizes))).peak_memory - before


def fsdp2(model):
    from torch.distributed.fsdp import fully_shard

    for module in (*model.model.layers, model):
        fully_shard(module)
    return model


@pytest.mark.parametrize("sizes", [EVEN, UNEVEN], ids=["even", "uneven"])
def test_peak_memory_is_no_more_than_fsdp2s(gpus, sizes):
    def run(world):
        ours = peak_of(sm.shard, sizes)
        dist.init_process_group("nccl")
        # FSDP2 frees gradients with no `record_stream`, trusting that their stream always waits before it allocates.
        with watch(expect_faults=True):
            theirs = peak_of(fsdp2, sizes)
            dist.destroy_process_group()
            gc.collect()
        return ours, theirs

    peaks = gpus(run, 2)
    assert all(ours <= theirs for ours, theirs in peaks), peaks
