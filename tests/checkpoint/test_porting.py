"""Two programs, each in its original form and as docs/from-pytorch.md ports it."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import shardmesh as sm
from tests.checkpoint.common import adamw, assert_equal, gathered, net, shard, snapshot, train


def build():
    torch.manual_seed(0)
    return nn.Sequential(*[nn.Sequential(nn.Linear(6, 7), nn.LayerNorm(7), nn.Linear(7, 6)) for _ in range(2)])


def samples():
    return TensorDataset(*torch.randn(2, 16, 6, generator=torch.Generator().manual_seed(1)))


def plain_program(world, path, epochs):
    """Without a world it is the original. The port also resumes from the original's file."""
    rank, size = (world.rank, world.size) if world else (0, 1)
    sampler = DistributedSampler(samples(), size, rank)
    loader = DataLoader(samples(), 4 // size, sampler=sampler)
    model = sm.FSDP(build()) if world else build()
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    parts = {"average": average, "scheduler": scheduler}
    saved = {"epoch": 0}
    if (path / "manifest.json").exists():
        saved = sm.load(path, model, optimizer)
    elif (path / "last.pt").exists():
        saved = torch.load(path / "last.pt")
    for name, part in {**parts, "model": model, "optimizer": optimizer}.items():
        if name in saved:
            part.load_state_dict(saved[name])
    for epoch in range(saved["epoch"], epochs):
        sampler.set_epoch(epoch)
        for index, (x, y) in enumerate(loader):
            F.mse_loss(model.train()(x), y).backward()
            if index % 2:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                average.update_parameters(model)
        extra = {"epoch": epoch + 1, "best": copy.deepcopy(model.state_dict())}
        extra |= {name: part.state_dict() for name, part in parts.items()}
        if world:
            sm.save(path, model, optimizer, extra)
        else:
            torch.save({**extra, "model": model.state_dict(), "optimizer": optimizer.state_dict()}, path / "last.pt")
    model.load_state_dict(extra["best"])
    with torch.inference_mode():
        return [each.eval()(samples()[:][0]) for each in (model, average)]


def test_a_plain_program(ranks, tmp_path_factory):
    expected, path = plain_program(None, tmp_path_factory.mktemp("original"), 3), tmp_path_factory.mktemp("port")
    plain_program(None, path, 1)
    ranks(plain_program, 2, path, 2)
    torch.testing.assert_close(ranks(plain_program, 2, path, 3), [expected] * 2)


def fsdp2_program(ported, resume, path):
    if ported:
        mesh = sm.DeviceMesh({"replicas": 1, "shards": 2})
        with sm.empty_init():
            model = build()
        model = sm.materialize(sm.FSDP(model, sm.FSDPConfig(compute_dtype=torch.bfloat16), mesh))
    else:
        model, mesh = build(), init_device_mesh("cpu", (1, 2), mesh_dim_names=("replicas", "shards"))
        for module in (*model, model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    optimizer, losses = torch.optim.AdamW(model.parameters(), 0.01), []
    if resume:
        weights, moments = get_state_dict(model, optimizer)
        dcp.load(state := {"model": weights, "optimizer": moments}, checkpoint_id=resume)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    for index, (x, y) in enumerate(DataLoader(samples(), 2, sampler=DistributedSampler(samples()))):
        if not ported:
            model.set_requires_gradient_sync(bool(index % 2))
        with model.no_sync() if ported and not index % 2 else contextlib.nullcontext():
            (loss := F.mse_loss(model(x).float(), y)).backward()
        if index % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
            dist.all_reduce(loss := loss.detach())
            losses.append(loss)
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer))), checkpoint_id=path)
    return losses, {name: x.full_tensor() for name, x in model.state_dict().items()}


@contextlib.contextmanager
def torch_job(world, path):
    dist.init_process_group("gloo", init_method=(path / "store").as_uri(), rank=world.rank, world_size=world.size)
    try:
        yield
    finally:
        dist.destroy_process_group()


def test_an_fsdp2_program_and_its_checkpoints_in_both_directions(ranks, tmp_path):
    def run(world):
        with torch_job(world, tmp_path):
            first = [fsdp2_program(ported, None, tmp_path / f"{ported}") for ported in (False, True)]
            then = [
                fsdp2_program(ported, tmp_path / f"{not ported}", tmp_path / f"{ported}2") for ported in (False, True)
            ]
        for original, port in (first, then):
            torch.testing.assert_close(port, original)
        with pytest.raises(sm.CheckpointError, match="that module's load") as caught:
            sm.load(tmp_path / "False", build())
        assert not isinstance(caught.value, FileNotFoundError)

    ranks(run, 2, backend="shm")


def test_distributed_checkpoints_take_any_placements(ranks, tmp_path):
    def run(world):
        model = shard(net(), {"dp": 2, "tp": 2})
        train(model, adamw(model), 1)
        other, expected = shard(net(1), strategy="layerwise"), gathered(model.state_dict())
        with pytest.warns(UserWarning), pytest.raises(dcp.CheckpointException, match="init_process_group"):
            dcp.save(model.state_dict(), checkpoint_id=tmp_path / "alone")
        with torch_job(world, tmp_path):
            dcp.save(model.state_dict(), checkpoint_id=tmp_path / "now")
            dcp.load(other.state_dict(), checkpoint_id=tmp_path / "now")
            assert_equal(snapshot(other)["model"], expected)
            dcp.load(state := net(2).state_dict(), checkpoint_id=tmp_path / "now")
        assert_equal(state, expected)

    ranks(run, 4, backend="shm")
