import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import shardmesh as sm
from shardmesh.parallel.replicas import Replicas
from shardmesh.tensor import become, shard_as, unbecome
from tests.tensor.parity import R, S, values, whole

SHAPES = [(7, 5), (2, 9), (5,), (), (4, 3, 2), (3, 3)]


class MemoryOwner:
    def __init__(self):
        self.used, self.writes = [], 0

    def intercept(self, func, args, kwargs):
        self.used.append(func)
        return NotImplemented

    @contextlib.contextmanager
    def writing(self):
        self.writes += 1
        yield

    def hand_out(self, x):
        pass

    def settle(self):
        pass


def parameters(shapes=SHAPES, owner=None, plain=1):
    """Reference parameters, and copies of which all but the last `plain` are sharded as FSDP would."""
    mesh = sm.DeviceMesh()
    theirs = [nn.Parameter(values(*shape, seed=i)) for i, shape in enumerate(shapes)]
    ours = copy.deepcopy(theirs)
    for p in ours[: len(ours) - plain]:
        layout = sm.Layout(mesh, [S(0) if p.ndim else R], p.shape)
        become(p, shard_as(p.detach(), layout, "test").clone(), layout)
        p._owner = owner
    replicas = Replicas()
    replicas.track(ours)
    replicas.set_data_ranks(mesh, mesh.group())
    return ours, theirs


def give_gradients(params, step):
    for i, p in enumerate(params):
        p.grad = values(*p.shape, seed=100 * step + i + 50)


def assert_same(ours, theirs):
    assert_close([whole(p) for p in ours], list(theirs))


NAMES = ["ASGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop"]
OPTIMIZERS = [(name, {"foreach": foreach}) for name in [*NAMES, "SGD"] for foreach in (False, True)]
OPTIMIZERS += [(name, {"fused": True}) for name in ("Adam", "AdamW", "Adagrad", "SGD")]
OPTIMIZERS += [("Adam", {"amsgrad": True, "maximize": True, kind: True}) for kind in ("foreach", "fused")]
OPTIMIZERS += [("SGD", {"momentum": 0.9, "nesterov": True, kind: True}) for kind in ("foreach", "fused")]
OPTIMIZERS += [("RMSprop", {"centered": True, "momentum": 0.5}), ("Muon", {})]


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS, ids=str)
def test_optimizers_match_one_process(ranks, name, options):
    def run(world):
        ours, theirs = parameters([s for s in SHAPES if name != "Muon" or len(s) == 2], MemoryOwner())
        for params in (theirs, ours):
            optimizer = getattr(torch.optim, name)(params, lr=0.1, **options)
            with sm.comm.record() as calls:
                for step in range(3):
                    give_gradients(params, step)
                    optimizer.step()
                    optimizer.zero_grad()
        assert_same(ours, theirs)
        assert sum(call.label == "the end of a write to the weights" for call in calls) == 3  # one digest a step
        return [call.name for call in calls if call.label != "the end of a write to the weights"]

    calls = ranks(run, 3)[0]
    if name != "Adafactor":
        assert calls == ["all_gather"] * (2 * 3 if name == "Muon" else 0)


def test_lbfgs_matches_one_process(ranks):
    def run(world):
        ours, theirs = parameters(plain=0)
        for params in (theirs, ours):
            optimizer = torch.optim.LBFGS(params, max_iter=3, line_search_fn="strong_wolfe")

            def closure(params=params, optimizer=optimizer):
                optimizer.zero_grad()
                loss = sum((p - 1).pow(4).sum() for p in params)
                loss.backward()
                return loss

            optimizer.step(closure)
        assert_same(ours, theirs)

    ranks(run, 3)


@pytest.mark.parametrize("fused", [False, True])
def test_state_made_before_sharding_still_works(ranks, fused):
    def run(world):
        ours, theirs = parameters(plain=len(SHAPES))
        optimizers = [torch.optim.Adagrad(params, lr=0.1, fused=fused) for params in (ours, theirs)]
        layout = sm.Layout(sm.DeviceMesh(), [S(0)], ours[0].shape)
        become(ours[0], shard_as(ours[0].detach(), layout, "test").clone(), layout)
        for step in range(2):
            for params, optimizer in zip((ours, theirs), optimizers):
                give_gradients(params, step)
                optimizer.step()
        assert_same(ours, theirs)

    ranks(run, 2)


@pytest.mark.parametrize("order", [2.0, 1.0, float("inf")])
@pytest.mark.parametrize("foreach", [None, False])
def test_clipping_mixes_sharded_and_plain_parameters(ranks, order, foreach):
    def run(world):
        ours, theirs = parameters(owner=MemoryOwner())
        give_gradients(ours, 0)
        give_gradients(theirs, 0)
        with sm.comm.record() as calls:
            norm = float(nn.utils.clip_grad_norm_(ours, 0.5, order, foreach=foreach))
        assert norm == pytest.approx(float(nn.utils.clip_grad_norm_(theirs, 0.5, order)))
        assert_same([p.grad for p in ours], [p.grad for p in theirs])
        assert foreach is False or len(calls) == 1

    ranks(run, 3)


def test_clipping_over_sub_meshes_takes_one_collective(ranks):
    def run(world):
        mesh = sm.DeviceMesh({"dp": 2, "tp": 2})
        places = [(mesh["dp"], [S(0)]), (mesh["tp"], [S(1)]), (mesh, [S(0), S(0)]), (mesh, [R, S(1)]), (mesh, [R, R])]
        theirs = [nn.Parameter(values(3, 5, seed=i)) for i in range(len(places))]
        ours = [nn.Parameter(sm.distribute(p, *place)) for p, place in zip(theirs, places)]
        for params in (theirs, ours):
            give_gradients(params, 0)
            with sm.comm.record() as calls:
                nn.utils.clip_grad_norm_(params, 0.5)
        assert_same([p.grad for p in ours], [p.grad for p in theirs])
        assert len(calls) == 1

    ranks(run, 4)


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_on_one_rank_makes_all_skip(ranks, fused):
    def run(world):
        ours, theirs = parameters(owner=MemoryOwner())
        for params in (ours, theirs):
            optimizer, scaler = torch.optim.AdamW(params, fused=fused), torch.amp.GradScaler("cpu", 4.0)
            scaler.scale(torch.ones(()))
            for step in range(3):
                give_gradients(params, step)
                if step == 1:
                    params[0].grad[6, 0] = float("inf")
                scaler.step(optimizer)
                scaler.update()
            assert scaler.get_scale() == 2.0
        assert_same(ours, theirs)

    ranks(run, 3)


def test_an_owner_hears_of_every_use_and_of_each_write_once(ranks):
    def run(world):
        owner = MemoryOwner()
        (p, q, *_), _ = parameters(owner=owner)
        uses = [lambda: p.data, lambda: p.T, p.to_local, p.full_tensor, p.detach, p.tolist, lambda: 1 + p]
        loss = (p * p).sum().full_tensor()
        uses += [lambda: torch.autograd.grad(loss, [p], retain_graph=True), lambda: loss.backward(inputs=[p])]
        for use in uses:
            owner.used.clear()
            use()
            assert owner.used
        owner.used.clear()
        assert (p.shape, p.dtype, p.numel(), len(p), torch.is_complex(p)) == ((7, 5), torch.float64, 35, 7, False)
        assert not owner.used and not owner.writes
        writes = [lambda: torch._foreach_mul_([p, q], 2), lambda: p.data.T[1].zero_(), lambda: p.__setitem__(3, 1.0)]
        writes += [lambda: nn.init.normal_(p), lambda: p.detach()[6].add_(1), lambda: torch.neg(p, out=p)]
        with torch.no_grad():
            for count, write in enumerate(writes, 1):
                write()
                assert owner.writes == count

    ranks(run, 3)


def test_assigning_data_of_an_owned_tensor_copies_and_frees_its_aliases(ranks):
    def run(world):
        (p, *_), (original, *_) = parameters(owner=MemoryOwner())
        address, backup = p.to_local().data_ptr(), p.data
        p.data = values(7, 5, seed=8)
        assert_close(p.full_tensor(), values(7, 5, seed=8))
        p.data = backup
        assert_close(p.full_tensor(), original)
        assert p.to_local().data_ptr() == address
        with pytest.raises(RuntimeError, match="before sharding"):
            p.data = p.data.float()

    ranks(run, 3)


def test_a_plain_operand_that_differs_between_data_parallel_ranks_meets_the_whole_weight(ranks):
    def run(world):
        (p, *_), (original, *_) = parameters()
        assert_close((p * values(5)).full_tensor(), original * values(5))
        own = p * values(5, seed=world.rank)
        assert type(own) is torch.Tensor
        assert_close(own, original * values(5, seed=world.rank))

    ranks(run, 3)


def test_hooks_and_their_handles_outlive_sharding(ranks):
    def run(world):
        p, layout = nn.Parameter(values(5)), sm.Layout(sm.DeviceMesh(), [S(0)], [5])
        handle = p.register_hook(lambda grad: 2 * grad)
        become(p, shard_as(p.detach(), layout, "test").clone(), layout)
        p.register_hook(lambda grad: 3 * grad)
        p.sum().backward()
        unbecome(p, p.full_tensor())
        p.sum().backward()
        handle.remove()
        p.sum().backward()
        return p.grad.tolist()

    assert ranks(run, 2) == [[6 + 6 + 3] * 5] * 2


def test_a_parameter_keeps_its_identity_and_gradient_there_and_back(ranks):
    def run(world):
        (p, *_), (original, *_) = parameters()
        assert isinstance(p, sm.DTensor) and isinstance(p, nn.Parameter) and p.is_leaf
        p.square().sum().backward()
        unbecome(p, p.full_tensor())
        assert type(p) is nn.Parameter
        assert_close((p, p.grad), (original, 2 * original))

    ranks(run, 2)
