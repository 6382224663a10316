"""Differentiable collectives, against one process that holds every rank's tensor and sums the ranks' losses."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardmesh as sm

SIZES = [2, 0, 3]
TABLE = [[1, 0, 2], [2, 2, 0], [0, 3, 1]]
REDUCE = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin, "product": torch.prod}


def reduced(xs, op):
    return REDUCE[op](torch.stack(xs), 0)


# For each case: rank r's shape, the call on group g, and rank r's result from all ranks' tensors.
CASES = {
    "broadcast": (lambda r: (2, 3), lambda g, x, **k: g.broadcast(x, 1, **k), lambda xs, r: xs[1]),
    "gather": (lambda r: (2, 3), lambda g, x, **k: g.all_gather(x, -1, **k), lambda xs, r: torch.cat(xs, -1)),
    "gather scalars": (lambda r: (), lambda g, x, **k: g.all_gather(x, **k), lambda xs, r: torch.stack(xs)),
    "gather uneven": (
        lambda r: (2, SIZES[r]),
        lambda g, x, **k: g.all_gather(x, 1, sizes=SIZES, **k),
        lambda xs, r: torch.cat(xs, 1),
    ),
    "scatter sizes": (
        lambda r: (2, 5),
        lambda g, x, **k: g.reduce_scatter(x, dim=1, sizes=SIZES, **k),
        lambda xs, r: sum(xs).split(SIZES, 1)[r],
    ),
    "scatter scalars": (lambda r: (), lambda g, x, **k: g.reduce_scatter(x, **k), lambda xs, r: sum(xs)[None][r:]),
    "exchange": (
        lambda r: (4, 2),
        lambda g, x, **k: g.all_to_all(x, **k),
        lambda xs, r: torch.cat([x.tensor_split(3)[r] for x in xs]),
    ),
    "exchange dims": (
        lambda r: (4, [3, 2, 2][r]),
        lambda g, x, **k: g.all_to_all(x, 0, 1, **k),
        lambda xs, r: torch.cat(xs, 1).tensor_split(3)[r],
    ),
    "exchange dims uneven": (
        lambda r: (SIZES[r], 5),
        lambda g, x, **k: g.all_to_all(x, 1, 0, split_sizes=SIZES[::-1], concat_sizes=SIZES, **k),
        lambda xs, r: torch.cat(xs).split(SIZES[::-1], 1)[r],
    ),
    "exchange ragged": (
        lambda r: (sum(TABLE[r]), 2),
        lambda g, x, **k: g.all_to_all(x, split_sizes=TABLE[g.rank], **k),
        lambda xs, r: torch.cat([x.split(row)[r] for x, row in zip(xs, TABLE)]),
    ),
}
for op in REDUCE:
    CASES[f"reduce {op}"] = (
        lambda r: (2, 3),
        lambda g, x, op=op, **k: g.all_reduce(x, op, **k),
        lambda xs, r, op=op: reduced(xs, op),
    )
    CASES[f"scatter {op}"] = (
        lambda r: (2, 4),
        lambda g, x, op=op, **k: g.reduce_scatter(x, op, 1, **k),
        lambda xs, r, op=op: reduced(xs, op).tensor_split(3, 1)[r],
    )


def inputs(shape_of, dtype=torch.float64):
    """Few distinct values, so that there are ties and zeros."""
    generator = torch.Generator().manual_seed(0)
    draws = [torch.randn(shape_of(rank), generator=generator, dtype=dtype) for rank in range(3)]
    return [(x if x.is_complex() else (2 * x).round() / 2).requires_grad_() for x in draws]


def loss_of(result, rank):
    return (result * (rank + 1) + 0.3).sin().real.sum()


def two_derivatives(loss, xs):
    firsts = torch.autograd.grad(loss, xs, create_graph=True, materialize_grads=True)
    return firsts, torch.autograd.grad(sum(g.abs().square().sum() for g in firsts), xs, materialize_grads=True)


@pytest.mark.parametrize("backend", ["simulated", "shm", "gloo"])
def test_first_and_second_derivatives(ranks, backend):
    def run(world):
        for name, (shape_of, call, reference) in CASES.items():
            for dtype in [torch.float64] if name.endswith(("max", "min")) else [torch.float64, torch.complex128]:
                xs, rank = inputs(shape_of, dtype), world.rank
                firsts, seconds = two_derivatives(sum(loss_of(reference(xs, r), r) for r in range(3)), xs)
                for result in (call(world, xs[rank]), call(world, xs[rank], async_op=True).wait()):
                    assert_close(result, reference(xs, rank), msg=name)
                    (first,), (second,) = two_derivatives(loss_of(result, rank), [xs[rank]])
                    assert_close((first, second), (firsts[rank], seconds[rank]), msg=name)
                with torch.no_grad():
                    assert not call(world, xs[rank]).requires_grad

    ranks(run, 3, backend=backend)


def test_lists_and_shapes_that_differ(ranks):
    def run(world):
        rank, xs = world.rank, inputs(lambda r: (SIZES[r], r + 1))
        for parts in (world.all_gather_list(xs[rank]), world.all_gather_list(xs[rank], async_op=True).wait()):
            assert_close(parts, xs)
            (grad,) = torch.autograd.grad(sum(part.square().sum() for part in parts), xs[rank])
            assert_close(grad, 6 * xs[rank])
        a, b = torch.ones(SIZES[rank], requires_grad=True), torch.ones(1, requires_grad=True)
        whole, count, unused = world.all_gather([a, torch.tensor([rank]), b], sizes=[SIZES, None, None])
        assert count.tolist() == [0, 1, 2] and unused.requires_grad
        whole.mul_(rank).sum().backward()
        assert a.grad.tolist() == [3] * SIZES[rank] and b.grad is None

    ranks(run, 3)


@pytest.mark.parametrize("backend", ["simulated", "shm"])
def test_ranks_may_wait_in_any_order_and_recompute(ranks, backend):
    def run(world):
        x = torch.ones(2, requires_grad=True)
        handles = [world.all_reduce(x * factor, async_op=True) for factor in (1, 10)]
        with torch.no_grad():
            handles[world.rank].wait()
        sum(handle.wait() for handle in handles).sum().backward()
        for reentrant in (False, True):
            checkpoint(lambda x: world.all_gather(x).square(), x, use_reentrant=reentrant).sum().backward()
        return x.grad.tolist()

    assert ranks(run, 2, backend=backend) == [[22 + 4 + 4] * 2] * 2


@pytest.mark.parametrize("backend", ["simulated", "shm", "gloo"])
@pytest.mark.parametrize("fault", ["one input", "one input, asynchronous", "one backward", "other results"])
def test_graphs_that_differ_raise_on_every_rank(ranks, backend, fault):
    def run(world):
        x = torch.ones(2, requires_grad=world.rank == 0 or not fault.startswith("one input"))
        with pytest.raises(sm.RankMismatchError, match="on every rank or on none"):
            if fault.endswith("asynchronous"):
                world.all_gather(x, async_op=True).wait()
            results = [world.all_gather(x), world.all_gather(x)]
            if fault == "other results" or world.rank == 0:
                results[world.rank].sum().backward()
            world.barrier()

    ranks(run, 2, backend=backend)


def test_writes_are_never_differentiated_wrongly(ranks):
    def run(world):
        weight = nn.Parameter(torch.full((2,), world.rank + 1.0))
        for call in (world.all_gather, world.all_to_all, world.reduce_scatter):
            with pytest.raises(ValueError, match="cannot differentiate through out="):
                call(weight, out=torch.empty(4))
        world.broadcast_([weight[:1], weight])
        logged = weight.sum()
        loss = 2 * logged
        assert world.all_reduce_(logged).item() == 4
        loss.backward()
        assert weight.grad.tolist() == [2, 2]
        with pytest.raises(RuntimeError, match=r"write x = group.all_reduce\(x\)"):
            world.all_reduce_(weight.sum()).backward()

    ranks(run, 2, backend="shm")


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.text = (nn.Sequential(nn.Linear(n, 7), nn.Tanh(), nn.Linear(7, 5)) for n in (6, 3))
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, images, texts, gather, first):
        images, texts = F.normalize(self.image(images)) * self.scale, F.normalize(self.text(texts))
        targets = torch.arange(len(images)) + first
        return F.cross_entropy(images @ gather(texts).T, targets) + F.cross_entropy(texts @ gather(images).T, targets)


@pytest.mark.parametrize("backend", ["simulated", "shm"])
@pytest.mark.parametrize("inside", [True, False])
def test_a_contrastive_loss_under_fsdp(ranks, backend, inside):
    def run(world):
        torch.manual_seed(0)
        plain, images, texts = Towers(), torch.randn(12, 6), torch.randn(12, 3)
        model, own = copy.deepcopy(plain), slice(4 * world.rank, 4 * world.rank + 4)
        plain(images, texts, lambda x: x, 0).backward()
        if inside:
            sm.FSDP(model)(images[own], texts[own], world.all_gather, own.start).backward()
        else:  # The towers are sharded, and the loss is outside them.
            model.image, model.text = sm.FSDP(model.image), sm.FSDP(model.text)
            model.scale.requires_grad_(False)
            model(images[own], texts[own], world.all_gather, own.start).backward()
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            if ours.requires_grad:
                assert_close(ours.grad.full_tensor(), theirs.grad)

    ranks(run, 3, backend=backend)


@pytest.mark.cuda
def test_gradients_on_gpus(gpus):
    def run(world):
        for name, (shape_of, call, reference) in CASES.items():
            xs, rank = inputs(shape_of), world.rank
            expected = torch.autograd.grad(
                sum(loss_of(reference(xs, r), r) for r in range(3)), xs, materialize_grads=True
            )
            x = xs[rank].detach().cuda().requires_grad_()
            for result in (call(world, x), call(world, x, async_op=True).wait()):
                assert_close(torch.autograd.grad(loss_of(result, rank), x)[0].cpu(), expected[rank], msg=name)

    gpus(run, 3)
