"""Expert parallelism on a small model whose ranks can take any path, against one process."""

import copy
import gc
import math
import random

import pytest
import torch
from torch.autograd import forward_ad

import shardmesh as sm
from shardmesh.parallel.experts.share import Graph
from tests.experts.mixtures import Model, assert_same_gradients, batch, seeded, train_alongside
from tests.tp.parity import whole

# What the first data rank does. The others run every block on seven tokens.
PATHS = {
    "the same": {},
    "skips a layer": {"path": (0, 2)},
    "skips all": {"path": ()},
    "another order": {"path": (2, 1, 0, 1)},
    "drops a result": {"unused": (1,)},
    "uses a weight by name": {"penalty": True},
    "chooses no expert": {"only": 5},
}


def on_path(case, device="cpu"):
    return lambda model, index, step: model(batch(index + 9 * step).to(device), **(PATHS[case] if index == 0 else {}))


def size_of(mesh):
    return math.prod(mesh.values())


def every_path(world, mesh, config, device="cpu"):
    for case in PATHS:
        train_alongside(seeded(Model).to(device), mesh, on_path(case, device), config, steps=2)


@pytest.mark.parametrize(
    ("mesh", "config", "backend"),
    [
        ({"ep": 3}, {}, "simulated"),
        ({"ep": 2}, {"activation_checkpointing": True}, "shm"),
        ({"dp": 2, "ep": 2}, {"bucket_mb": 0}, "gloo"),
    ],
)
def test_ranks_take_paths_of_their_own(ranks, mesh, config, backend):
    ranks(every_path, size_of(mesh), mesh, sm.FSDPConfig(**config), backend=backend)


@pytest.mark.parametrize(
    ("mesh", "config", "backend"),
    [
        ({"dp": 2, "ep": 2}, {}, "shm"),
        ({"ep": 2, "dp": 2}, {"strategy": "layerwise"}, "simulated"),
        ({"dp": 2, "ep": 2}, {"strategy": "replicate"}, "simulated"),
        ({"replica": 2, "ep": 2}, {}, "simulated"),
        ({"ep": 2, "tp": 2}, {"activation_checkpointing": True}, "simulated"),
        ({"dp": 2, "ep": 2, "tp": 2}, {}, "simulated"),
    ],
)
def test_with_other_axes(ranks, mesh, config, backend):
    def run(world):
        model = train_alongside(seeded(Model), mesh, on_path("skips a layer"), sm.FSDPConfig(**config), steps=2)
        name, coords = "blocks.0.experts.up_proj", dict(zip(mesh, model.sharding_mesh.coords))
        assert model.sharding_plan[name].computed["ep"] == sm.Shard(0)
        assert model.get_parameter(name).to_local().shape == model.sharding_plan.stored_shape(name, coords)

    ranks(run, size_of(mesh), backend=backend)


def test_random_paths_that_change_between_steps(ranks):
    def loss_of(model, index, step):
        draw = random.Random(index + 10 * (step // 3))  # Three steps in a row are alike, so that ranks replay them.
        return model(batch(step, draw.randrange(4)), draw.choices(range(3), k=draw.randrange(4)))

    ranks(lambda world: train_alongside(seeded(Model), {"dp": 2, "ep": 2}, loss_of, steps=8) and None, 4)


@pytest.mark.parametrize("only", [None, 0])
def test_ranks_without_experts_or_tokens(ranks, only):
    def loss_of(model, index, step):
        return model(batch(index, tokens=2 * index), only=only)

    ranks(lambda world: train_alongside(seeded(Model, 2), {"ep": 3}, loss_of) and None, 3)


@pytest.mark.parametrize("recompute", [False, True])
def test_only_tokens_travel_and_no_graph_is_left(ranks, recompute):
    def graphs():
        return sum(type(x) is Graph for x in gc.get_objects())

    def run(world):
        model = sm.shard(seeded(Model), {"ep": 2}, sm.FSDPConfig(activation_checkpointing=recompute))
        with sm.comm.record() as calls:
            loss = model(batch(world.rank))
            kept = graphs()
            loss.backward()
        return kept, graphs(), [call.name for call in calls if "experts" in call.label]

    for kept, left, operations in ranks(run, 2, backend="gloo"):
        assert (kept, left) == (0 if recompute else 3, 0)
        assert operations.count("all_to_all") == 3 * 3 * (3 if recompute else 2)
        assert "reduce_scatter" not in operations


def test_accumulating_clipping_and_a_fused_optimizer(ranks):
    def run(world):
        reference = seeded(Model)
        model = sm.shard(copy.deepcopy(reference), {"dp": 2, "ep": 2})
        (sum(reference(batch(index)) for index in range(16)) / 4).backward()
        with model.no_sync():
            model(batch(world.rank)).backward()
        model(batch(4 + world.rank)).backward()
        sm.accumulate(model, model, [batch(8 + world.rank), batch(12 + world.rank)])
        assert_same_gradients(model, reference)
        norms = [torch.nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in (model, reference)]
        torch.testing.assert_close(whole(norms[0]), norms[1])
        for each in (model, reference):
            torch.optim.AdamW(each.parameters(), eps=1e-4, fused=True).step()
        torch.testing.assert_close(copy.deepcopy(model)(batch(0)), reference(batch(0)))
        torch.testing.assert_close(sm.unshard(model).state_dict(), reference.state_dict())
        torch.testing.assert_close(model(batch(0)), reference(batch(0)))

    ranks(run, 4)


def test_other_ways_to_differentiate(ranks):
    def run(world):
        reference = seeded(Model)
        model = sm.shard(copy.deepcopy(reference), {"ep": 2})
        losses = [model(batch(world.rank)), (reference(batch(0)) + reference(batch(1))) / 2]
        found = []
        for each, loss in zip((model, reference), losses):
            stack = each.blocks[0].experts.down_proj
            found += torch.autograd.grad(loss, [stack], retain_graph=True)
            loss.backward(inputs=[each.blocks[1].experts.up_proj, each.first.bias], retain_graph=True)
        torch.testing.assert_close(whole(found[0]), found[1])
        assert_same_gradients(model, reference)
        with torch.no_grad():
            model.blocks[2].experts.up_proj.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            losses[0].backward()
        x = batch(0).requires_grad_()
        with pytest.raises(RuntimeError, match="second derivatives"):
            torch.autograd.grad(model(x), x, create_graph=True)

    ranks(run, 2)


def test_forward_mode_derivatives_gather_the_experts(ranks):
    def run(world):
        reference = seeded(Model)
        model = sm.shard(copy.deepcopy(reference), {"ep": 2})
        with torch.no_grad(), forward_ad.dual_level():
            x = forward_ad.make_dual(batch(world.rank), batch(2))
            torch.testing.assert_close(*(forward_ad.unpack_dual(each(x)).tangent for each in (model, reference)))

    ranks(run, 2, backend="shm")  # Simulated ranks would share one dual level.


def test_each_rank_keeps_its_own_autocast(ranks):
    def loss_of(model, index, step):
        with torch.autocast("cpu", enabled=index == 0):
            return model(batch(index), path=(0,))

    ranks(lambda world: train_alongside(seeded(Model), {"ep": 2}, loss_of, tolerance=2e-2) and None, 2)


def test_mixed_precision_in_shared_memory(ranks):
    def run(world):
        config = sm.FSDPConfig(compute_dtype=torch.float64)
        train_alongside(seeded(Model), {"ep": 2}, on_path("skips a layer"), config, steps=2)

    ranks(run, 2, backend="shm")


def test_an_error_in_the_experts_reaches_every_caller(ranks):
    def run(world):
        reference = seeded(Model)
        model = sm.shard(copy.deepcopy(reference), {"ep": 2})
        x = batch(0).fill_(math.inf) if world.rank == 0 else batch(0)
        with pytest.raises(OverflowError, match="a token is infinite"):
            model.blocks[0](x, only=4)
        torch.testing.assert_close(model(batch(world.rank)), reference(batch(world.rank)))

    ranks(run, 2)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("mesh", "config"), [({"ep": 2}, {"activation_checkpointing": True}), ({"dp": 2, "ep": 2}, {})]
)
def test_on_gpus(gpus, mesh, config):
    def run(world):
        for case in ("the same", "skips a layer", "drops a result"):
            train_alongside(seeded(Model).cuda(), mesh, on_path(case, "cuda"), sm.FSDPConfig(**config), steps=2)

    gpus(run, size_of(mesh))
