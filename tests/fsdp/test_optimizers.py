import copy

import pytest
import torch
from torch import nn, optim

import shardmesh as sm
from tests.fsdp.parity import (
    assert_same,
    backward_both,
    check,
    data,
    device,
    everywhere,
    on_both,
    pair,
    plain_loss,
    sgd,
    stack,
    train,
)


class Lamb(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            ratio = p.norm() / p.grad.norm() if p.norm() > 0 else 1.0
            p.data.add_(p.grad, alpha=-0.1 * float(ratio))


def muon(parameters):
    return optim.Muon([p for p in parameters if p.ndim == 2], lr=0.02)


NAMES = [
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "Adamax",
    "AdamW",
    "ASGD",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SGD",
]


def test_the_list_of_optimizers_is_complete():
    found = {name for name in optim.__all__ if name[0].isupper()}
    assert found - {"Optimizer", "SparseAdam", "LBFGS", "Muon"} == set(NAMES)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("foreach", [False, True])
def test_optimizers(ranks, name, foreach):
    settings = {"strategy": {"0": "layerwise", "1.0": "replicate"}}
    ranks(check, 3, stack, plain_loss, settings, lambda ps: getattr(optim, name)(ps, lr=0.01, foreach=foreach))


@everywhere
@pytest.mark.parametrize("name", ["Adagrad", "Adam", "AdamW", "SGD"])
def test_fused_optimizers(ranks, name, backend):
    settings = {"strategy": {"0": "layerwise", "1.0": "replicate"}}
    ranks(check, 3, stack, plain_loss, settings, lambda ps: getattr(optim, name)(ps, fused=True), backend=backend)


@everywhere
@pytest.mark.parametrize("optimizer", [Lamb, optim.Adafactor])
def test_optimizers_that_need_whole_tensor_norms(ranks, optimizer, backend):
    ranks(check, 3, stack, plain_loss, {}, optimizer, backend=backend)


@everywhere
def test_muon_communicates_once_or_twice_a_matrix(ranks, backend):
    def run(world):
        model, reference = pair(stack)
        backward_both(model, reference, plain_loss, 0)
        with sm.comm.record() as calls:
            muon(model.parameters()).step()
        muon(reference.parameters()).step()
        assert_same(model, reference, rtol=0, atol=1e-3)  # Muon iterates in bfloat16
        assert 0 < len([call for call in calls if "write" not in call.label]) <= 2 * 6

    ranks(run, 2, backend=backend)


@on_both
def test_ranks_that_update_with_different_learning_rates_get_an_error(ranks, backend):
    def run(world):
        model, _ = pair(stack)
        for options in ({}, {"foreach": True}, {"fused": True}, {"fused": True, "lr": torch.tensor(0.1)}):
            optimizer = optim.AdamW(model.parameters(), **options)
            for factor in (1, 1 + (world.rank == 2)):
                plain_loss(model, world.rank, 0).backward()
                optimizer.param_groups[0]["lr"] *= factor
                optimizer.step()
            with pytest.raises(sm.RankMismatchError, match=r"ranks \[2\].*learning rate"):
                plain_loss(model, world.rank, 0)

    ranks(run, 3, backend=backend)


@everywhere
def test_lbfgs(ranks, backend):
    def run(world):
        model, reference = pair(lambda: stack(1))

        def ours():
            model.zero_grad()
            loss = plain_loss(model, world.rank, 0)
            loss.backward()
            return world.all_reduce(loss.detach(), "avg")

        def theirs():
            reference.zero_grad()
            loss = sum(plain_loss(reference, rank, 0) / 2 for rank in range(2))
            loss.backward()
            return loss

        for each, closure in ((model, ours), (reference, theirs)):
            optim.LBFGS(each.parameters(), max_iter=3, line_search_fn="strong_wolfe").step(closure)
        assert_same(model, reference)

    ranks(run, 2, backend=backend)


@on_both
@pytest.mark.parametrize("when", ["before sharding", "after a backward before sharding", "after a forward"])
def test_the_optimizer_may_be_built_at_any_time(ranks, when, backend):
    def run(world):
        torch.manual_seed(0)
        inner = stack().double()
        reference = copy.deepcopy(inner)
        optimizer = sgd(inner.parameters())
        if "backward" in when:
            plain_loss(inner, world.rank, 5).backward()
            sum(plain_loss(reference, rank, 5) / 2 for rank in range(2)).backward()
        model = sm.FSDP(inner)
        if when == "after a forward":
            plain_loss(model, world.rank, 0)
            optimizer = sgd(model.parameters())
        optimizers = iter([optimizer, sgd(reference.parameters())])
        train(model, reference, optimizer=lambda _: next(optimizers))

    ranks(run, 2, backend=backend)


@everywhere
def test_clipping(ranks, backend):
    def run(world):
        model, reference = pair(stack, strategy={"0": "layerwise", "1.0": "replicate"})
        backward_both(model, reference, plain_loss, 0)
        ours, theirs = (nn.utils.clip_grad_norm_(each.parameters(), 0.01) for each in (model, reference))
        assert float(ours) == pytest.approx(float(theirs))
        assert_same(model, reference)

    ranks(run, 3, backend=backend)


@everywhere
def test_accumulation_with_and_without_no_sync(ranks, backend):
    def run(world):
        model, reference = pair(stack)
        for step in range(2):
            backward_both(model, reference, plain_loss, step)
        for ending in ("a synced backward", "reading the gradients"):
            with model.no_sync(), sm.comm.record() as calls:
                for step in range(2):
                    plain_loss(model, world.rank, step).backward()
            assert not [call for call in calls if "reduce" in call.name]
            sum(plain_loss(reference, rank, step) / 2 for rank in range(2) for step in range(2)).backward()
            if ending == "a synced backward":
                backward_both(model, reference, plain_loss, 2)
            assert_same(model, reference)
        with model.no_sync():
            plain_loss(model, world.rank, 0).backward()
        model.zero_grad()
        reference.zero_grad()
        backward_both(model, reference, plain_loss, 3)

    ranks(run, 2, backend=backend)


@everywhere
@pytest.mark.parametrize("strategy", ["full", "replicate"])
def test_mixed_precision_is_the_low_precision_model_with_master_weights(ranks, strategy, backend):
    def build():
        return nn.Sequential(*stack(2), nn.BatchNorm1d(5))

    def run(world):
        model, master = pair(build, dtype=torch.float32, compute_dtype=torch.bfloat16, strategy=strategy)
        optimizers = sgd(model.parameters()), sgd(master.parameters())

        def low():
            copied = copy.deepcopy(master)
            copied[:2].bfloat16()
            return copied

        for step in range(3):
            model(data(world.rank, step)).float().sin().mean().backward()
            copies = [low() for _ in range(2)]
            for rank, each in enumerate(copies):
                each(data(rank, step).bfloat16()).float().sin().mean().backward()
            for parameter, *parts in zip(master.parameters(), *(each.parameters() for each in copies)):
                parameter.grad = sum(part.grad.float() for part in parts) / 2
            assert_same(model, master)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            with torch.no_grad():
                assert torch.equal(model(data(0, 9)), low()(data(0, 9).bfloat16()))
        assert all(each.dtype == torch.float32 for each in [*model.parameters(), model.module[2].running_mean])

    ranks(run, 2, backend=backend)


@everywhere
@pytest.mark.parametrize("fused", [False, True])
def test_all_ranks_skip_a_float16_step_together(ranks, fused, backend):
    def run(world):
        model, reference = pair(stack, dtype=torch.float32, compute_dtype=torch.float16)
        optimizer = optim.AdamW(model.parameters(), fused=fused)
        scaler = torch.amp.GradScaler(device().type, init_scale=64.0)
        for overflow in (True, False):
            scaler.scale(model(data(world.rank, 0)).float().sin().mean()).backward()
            if overflow and world.rank == 1:
                model.module[0][0].weight.grad.to_local()[0, 0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            assert scaler.get_scale() == 32
            assert torch.equal(model.module[2][0].weight.full_tensor(), reference[2][0].weight) == overflow

    ranks(run, 2, backend=backend)
