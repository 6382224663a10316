"""A weight that meets a rank's own data is being used, inside forward or not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardmesh as sm
from tests.fsdp.parity import assert_same, block, whole
from tests.parallel.support import MESHES, assert_gradients, backward_both, batch, pair, plain_loss, size_of


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.projection = block(), nn.Parameter(torch.randn(5, 3))
        self.log_vars = nn.ParameterList(torch.randn(shape) for shape in [(), (1,), (2,), (5,)])

    def forward(self, x):
        return self.body(x)

    def encode(self, x):
        return self.body(x) @ self.projection


def weighted(at):
    def loss(model, index, step):
        log_var = model.log_vars[at]
        return (plain_loss(model, index, step) * torch.exp(-log_var)).sum() + 0.5 * log_var.sum()

    return loss


def added_in_place(model, index, step):
    total = model.projection.square().sum()
    total += plain_loss(model, index, step)
    return total * (1 + index)


def made_first(make):
    """The weight meets the rank's data only after `make` has computed something from it."""

    def loss(model, index, step):
        x = model(batch(index, step))
        return (make(model, x, index) * x).sin().mean()

    return loss


USES = {
    **{f"log_var {at}": weighted(at) for at in range(3)},
    "encode": lambda model, index, step: model.encode(batch(index)).sin().mean(),
    "transposed": lambda model, index, step: F.linear(model(batch(index)), model.projection.T).sin().mean(),
    "a split weight": lambda model, index, step: F.linear(model(batch(index)), model.body[0].weight).sin().mean(),
    "raw inputs": lambda model, index, step: (batch(index) * model.log_vars[3]).sin().mean(),
    "one row": lambda model, index, step: (batch(index)[: 1 + 2 * index] @ model.projection).sin().mean(),
    "own number": lambda model, index, step: (model.projection * torch.tensor(1.0 + index)).sin().mean(),
    "own indices": lambda model, index, step: model.projection[torch.tensor([index, 4])].sin().mean(),
    "added in place": added_in_place,
    "expanded": made_first(lambda model, x, index: model.log_vars[3].expand(len(x), -1)),
    "expanded from one": made_first(lambda model, x, index: model.log_vars[1].expand(len(x), 5)),
    "expand_as": made_first(lambda model, x, index: model.log_vars[3].expand_as(x)),
    "own length": made_first(lambda model, x, index: model.projection[: len(x)].sum(1, keepdim=True)),
    "own column": made_first(lambda model, x, index: model.projection.T[2 * index]),
    "own row": made_first(lambda model, x, index: model.body[0].weight[index]),
    "own Python number": made_first(lambda model, x, index: (model.projection.T * (1.5 + index)).chunk(3)[1]),
    "type_as": made_first(lambda model, x, index: model.log_vars[3].type_as(x.float()).to(x)),
}


@pytest.mark.parametrize("mesh", ["dp", "tp", "dp-tp"])
@pytest.mark.parametrize("name", USES)
def test_uses_outside_forward(ranks, name, mesh, tmp_path):
    def run(world):
        model, reference = pair(MESHES[mesh], Towers)
        for step in range(2):
            backward_both(model, reference, step, USES[name])
            assert_gradients(model, reference)
        with torch.no_grad():
            index = model.sharding_mesh.data_rank
            torch.testing.assert_close(whole(USES[name](model, index, 0)), USES[name](reference, index, 0))
        sm.save(tmp_path, model)

    ranks(run, size_of(MESHES[mesh]))


def test_shards_that_were_computed_with_different_numbers_are_never_put_together(ranks):
    def run(world):
        model, reference = pair({"dp": 2}, Towers)
        backward_both(model, reference, 0, USES["encode"])
        with pytest.raises(sm.RankMismatchError, match="different numbers"):
            batch(world.rank) @ (model.projection.grad * (1 + world.rank))

    ranks(run, 2)


def test_a_master_weight_takes_the_precision_of_its_data(ranks):
    def run(world):
        model, reference = pair({"dp": 2}, Towers, sm.FSDPConfig(compute_dtype=torch.bfloat16), torch.float32)
        x = batch(world.rank).float()
        assert torch.equal(model.encode(x), reference.bfloat16().encode(x.bfloat16()))

    ranks(run, 2)


def test_a_mask_made_from_a_weight_may_be_used_in_forward(ranks):
    def run(world):
        model, reference = pair({"dp": 2}, Towers)
        for each in (model, reference):
            mask = each.log_vars[3].detach() > 0
            each.body.register_forward_hook(lambda _, __, y, mask=mask: y * mask)
        backward_both(model, reference)
        assert_gradients(model, reference)

    ranks(run, 2)


@pytest.fixture(scope="module")
def operators():
    def through_a_pointer(gradient, weight, rate):
        weight.detach().numpy()[:] -= rate * gradient.numpy()

    with torch.library._scoped_library("own", "DEF") as library:
        library.define("update(Tensor gradient, Tensor(a!) weight, float rate) -> ()")
        library.impl("update", through_a_pointer, "CPU")
        yield torch.ops.own


@pytest.mark.parametrize("mesh", ["dp", "tp"])
def test_an_operator_that_declares_a_write(ranks, operators, mesh):
    def run(world):
        model, reference = pair(MESHES[mesh])
        for update in (operators.update, operators.update.default):
            backward_both(model, reference)
            for parameter in (*model.parameters(), *reference.parameters()):
                update(parameter.grad, weight=parameter, rate=0.1)
            assert_same(model, reference)

    ranks(run, 2)


def test_shards_that_were_computed_with_different_numbers_are_not_put_together(ranks):
    def run(world):
        model, reference = pair({"dp": 2})
        torch.testing.assert_close((2 * model[0][0].weight).full_tensor(), 2 * reference[0][0].weight)
        with pytest.raises(sm.RankMismatchError, match="different numbers"):
            ((2 + world.rank) * model[0][0].weight).full_tensor()

    ranks(run, 2)
