import pytest
import torch
from torch import nn

import shardmesh as sm
from tests import models


def build():
    return nn.Sequential(nn.Linear(5, 7), nn.Dropout(), nn.Tanh(), nn.Linear(7, 3), nn.BatchNorm1d(3))


def loss(model, batch):
    return model(torch.randn(4 + batch, 5)).sin().mean()


def fsdp(model, mesh):
    return sm.FSDP(model, mesh=mesh)


def by_hand(op="avg", skip=None):
    """Data parallelism from gradient hooks."""

    def shard(model, mesh):
        for name, parameter in model.named_parameters():
            if name != skip:
                parameter.register_hook(lambda gradient: mesh.group().all_reduce(gradient, op))

    return shard


@pytest.mark.parametrize("shard", [fsdp, by_hand()])
@pytest.mark.parametrize("mesh", [1, (3,), {"a": 2, "b": 2}])
def test_right_sharding_passes(shard, mesh):
    sm.testing.assert_parity(build, shard, loss, mesh, optimizer=torch.optim.AdamW)


@pytest.mark.parametrize(("mesh", "backend"), [({"dp": 2, "tp": 2}, "simulated"), ((1, 2), None)])
def test_tensor_parallel_ranks_get_the_same_batch(mesh, backend):
    def shard(model, mesh):
        return sm.FSDP(sm.parallelize(model, mesh[1]), mesh=mesh[0])

    def language_loss(model, batch):
        return model(models.tokens(batch), labels=models.tokens(batch)).loss

    sm.testing.assert_parity(lambda: models.gpt2(resid_pdrop=0.5), shard, language_loss, mesh, backend=backend)


def test_a_missing_gradient_sum_is_named():
    with pytest.raises(AssertionError, match=r"in step 1, the gradient of '3\.weight' on rank 0 is off by") as caught:
        sm.testing.assert_parity(build, by_hand(skip="3.weight"), loss, (2,))
    assert "more differ" not in str(caught.value)


def test_a_wrong_scale_is_named_even_under_adam():
    with pytest.raises(AssertionError, match=r"the gradient of '4\.bias' on rank 0 is 3 times.*\n4 more differ"):
        sm.testing.assert_parity(build, by_hand("sum"), loss, (3,), optimizer=torch.optim.Adam)


def test_a_fault_on_one_rank_is_found():
    def shard(model, mesh):
        by_hand()(model, mesh)
        model[0].bias.register_hook(lambda gradient: gradient * (1 + 0.01 * mesh.coords[0]))

    with pytest.raises(AssertionError, match=r"'0\.bias' on rank 1 is 1\.01 times"):
        sm.testing.assert_parity(build, shard, loss, (2,))


def test_a_wrong_update_is_named():
    class NormalisedByShard(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"][:1]:
                p.sub_(1e-3 * p.grad / (p.grad.to_local() if isinstance(p, sm.DTensor) else p.grad).norm().item())

    with pytest.raises(AssertionError, match=r"after step 1, the weight '0\.weight'"):
        sm.testing.assert_parity(build, fsdp, loss, (2,), optimizer=NormalisedByShard)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda model: model[3].bias.data.zero_(), r"before training, the weight '3\.bias'"),
        (lambda model: model.__setitem__(2, nn.ReLU()), "in step 1, the loss on rank 0 is"),
        (lambda model: model[0].weight.requires_grad_(False), r"'0\.weight' on rank 0 is None only here"),
        (lambda model: model.append(nn.PReLU()), r"'5\.weight' on rank 0 is in only one"),
    ],
)
def test_other_faults(damage, message):
    with pytest.raises(AssertionError, match=message):
        sm.testing.assert_parity(build, lambda model, mesh: (damage(model), fsdp(model, mesh))[1], loss, (2,))


def test_nothing_passes_for_want_of_a_comparison():
    with pytest.raises(AssertionError, match="not finite"):
        sm.testing.assert_parity(build, fsdp, lambda model, batch: loss(model, batch) / 0, (2,))
    with pytest.raises(ValueError, match="every size"):
        sm.testing.assert_parity(build, fsdp, loss, {"dp": -1})
    with pytest.raises(ValueError, match="at least one step"):
        sm.testing.assert_parity(build, fsdp, loss, (2,), steps=0)
