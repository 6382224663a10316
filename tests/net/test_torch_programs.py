"""Unchanged PyTorch programs on our backend, against one process that sees every rank's batch."""

import copy
import tempfile

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import shardmesh as sm
from tests.net.test_torch_backend import torch_job


def build(seed=0, sparse=False):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Embedding(11, 8, sparse=sparse), nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 7))


def loss_of(model, rank, step):
    tokens = torch.randint(11, (4, 5), generator=torch.Generator().manual_seed(10 * step + rank), device="cpu")
    return model(tokens.to(torch.get_default_device())).square().mean()


def whole(x):
    return x.full_tensor() if hasattr(x, "full_tensor") else x.to_dense()


def train_alongside(model, reference, rank, size):
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, reference)]
    for step in range(3):
        loss_of(model, rank, step).backward()
        (sum(loss_of(reference, peer, step) for peer in range(size)) / size).backward()
        assert_close([whole(p.grad) for p in model.parameters()], [whole(p.grad) for p in reference.parameters()])
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@torch_job(3, transports=("shm", "gloo"))
def test_ddp(world):
    for sparse, options in [
        (False, {"bucket_cap_mb": 1e-4, "gradient_as_bucket_view": True}),
        (False, {"find_unused_parameters": True}),
        (False, {"static_graph": True}),
        (True, {}),
    ]:
        model = DistributedDataParallel(build(world.rank, sparse), **options)
        train_alongside(model, build(0, sparse), world.rank, world.size)


@pytest.mark.cuda
@torch_job(2, transports=(None,))
def test_ddp_on_gpus(world):
    with torch.device(sm.comm.device()):
        train_alongside(DistributedDataParallel(build()), build(), world.rank, world.size)


@torch_job(2)
def test_ddp_hook_that_communicates_in_a_callback(world):
    def twice(_, bucket):
        def again(future):
            return dist.all_reduce(future.value()[0].div_(4), async_op=True).get_future().wait()[0]

        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(again)

    model = DistributedDataParallel(build(), bucket_cap_mb=1e-4)
    model.register_comm_hook(None, twice)
    train_alongside(model, build(), world.rank, world.size)


@torch_job(2)
def test_ddp_reports_a_rank_that_went_another_way(world):
    model = DistributedDataParallel(build())
    with pytest.raises(RuntimeError, match=r"(?s)ranks disagree.*rank 1 +barrier"):
        dist.barrier() if world.rank else loss_of(model, 0, 0).backward()


@torch_job(2)
def test_functional_and_differentiable_collectives(world):
    import torch.distributed._functional_collectives as functional
    import torch.distributed.nn.functional as differentiable

    group, parts = dist.group.WORLD, [torch.arange(4.0), torch.arange(4.0) * -3]
    x, halves = parts[world.rank], [part.chunk(2)[world.rank] for part in parts]
    assert_close(functional.all_reduce(x, "avg", group) + 0, sum(parts) / 2)
    assert_close(functional.broadcast(x, 1, group) + 0, parts[1])
    assert_close(functional.all_to_all_single(x, None, None, group) + 0, torch.cat(halves))
    assert_close(torch.cat(functional.all_reduce_coalesced([x[:1], x[1:]], "sum", group)), sum(parts))
    x = x.clone().requires_grad_()
    (torch.cat(differentiable.all_gather(x, group)) * torch.arange(8)).sum().backward()
    assert_close(x.grad, 2 * torch.arange(8.0).chunk(2)[world.rank])


@torch_job(2)
def test_ddp_with_a_sharded_optimizer_and_uneven_inputs(world):
    from torch.distributed.algorithms.join import Join
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model, reference = DistributedDataParallel(build()), build()
    loss_of(model, world.rank, 0).backward()
    ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1).step()
    with Join([model]):
        for step in range(1, 2 + world.rank):
            model.zero_grad()
            loss_of(model, world.rank, step).backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
    for step, active in enumerate([(0, 1), (0, 1), (1,)]):
        reference.zero_grad()
        (sum(loss_of(reference, rank, step) for rank in active) / 2).backward()
        torch.optim.SGD(reference.parameters(), lr=0.1).step()
    assert_close(list(model.parameters()), list(reference.parameters()))


@torch_job(4)
def test_fsdp2_dtensor_and_checkpoints(world):
    """One test, since each rank takes seconds to import these."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, parallel

    line = dist.init_device_mesh("cpu", (4,))
    square = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

    def sharded(model, mesh):
        for module in (model[1], model[3], model):
            fully_shard(module, mesh=mesh)
        return model

    with sm.comm.record() as calls:
        train_alongside(model := sharded(build(), line), reference := build(), world.rank, 4)
    assert {"all_gather", "reduce_scatter"} <= {call.name for call in calls}
    train_alongside(sharded(build(), square), build(), world.rank, 4)
    plan = {"1": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
    both = sharded(parallel.parallelize_module(build(), square["tp"], plan), square["dp"])
    train_alongside(both, build(), square["dp"].get_local_rank(), 2)

    full = torch.randn(7, 5)
    for placements in ([Shard(0), Shard(1)], [Replicate(), Shard(0)]):
        x = distribute_tensor(full + world.rank, square, placements)
        assert_close(x.redistribute(square, [Shard(1), Replicate()]).full_tensor(), full)
        assert_close((x @ x.t()).full_tensor(), full @ full.t())
    x = DTensor.from_local(full * world.rank, line, [Partial()])
    assert_close(x.redistribute(line, [Shard(0)]).full_tensor(), 6 * full)
    dist.all_reduce(pending := x.redistribute(line, [Replicate()], async_op=True).to_local())
    assert_close(pending + 0, 24 * full)

    with tempfile.TemporaryDirectory() as own:
        folder = world.broadcast_object(own)
        dcp.save(get_model_state_dict(model), checkpoint_id=f"{folder}/now")
        dcp.async_save(get_model_state_dict(model), checkpoint_id=f"{folder}/later").result()
        for name in ("now", "later"):
            state = get_model_state_dict(sharded(build(1), square))
            dcp.load(state, checkpoint_id=f"{folder}/{name}")
            assert_close({key: whole(value) for key, value in state.items()}, dict(reference.state_dict()))
        world.barrier()
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, {} if world.rank else copy.deepcopy(build(2).state_dict()), options=options)
    assert_close(list(map(whole, model.parameters())), list(build(2).parameters()))
