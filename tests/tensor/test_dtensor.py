"""The rest of being a tensor, and the errors."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardmesh as sm
from shardmesh.tensor import routes
from tests.tensor.parity import P, R, S, compare, spread, values


def on_three(test):
    """Runs `test(mesh)` on three ranks."""

    def run(ranks):
        ranks(lambda world: test(sm.DeviceMesh({"tp": 3})), 3)

    return run


def mlp(x, up, down):
    return F.linear(F.gelu(F.linear(x, up)), down)


MLP = (values(2, 4), None), (values(7, 4, seed=1), S(0)), (values(4, 7, seed=2), S(1))


@on_three
def test_facts_are_global_and_free(mesh):
    x, empty = sm.distribute(values(2, 5), mesh, [S(-2)]), sm.distribute(values(0, 4), mesh, [S(1)])
    total = x.sum()
    with sm.comm.record() as calls:
        assert (x.shape, x.size(-1), x.numel(), len(x), x.ndim, x.nbytes) == ((2, 5), 5, 10, 2, 2, 80)
        assert (x.placements, x.mesh, x.stride(), x.T.is_contiguous()) == ((S(0),), mesh, (5, 1), False)
        assert (empty.numel(), torch.numel(x), x.type(), x.is_floating_point()) == (0, 10, "torch.DoubleTensor", True)
        assert repr(x) == str(x) == "DTensor(float64[2, 5] {tp=3: Shard(0)})"
        assert repr(total) == "DTensor(float64[] {tp=3: Partial()})"
        assert x.to("cpu") is x and x.double() is x and x.contiguous() is x
        assert (x == None) is False and x in {x}  # noqa: E711
    assert not calls


@on_three
def test_reading_gives_the_global_value(mesh):
    x = sm.distribute(torch.arange(4), mesh, [S(0)])
    assert (x.tolist(), x.numpy().tolist(), [int(y) for y in x]) == ([0, 1, 2, 3],) * 3
    assert (float(x.sum()), f"{x.sum():03d}", "abcd"[x[3]], 3 in x) == (6.0, "006", "d", True)
    assert torch.equal(x, torch.arange(4)) and torch.tensor([x[1], x.sum()]).tolist() == [1, 6]
    with pytest.raises(ValueError, match="read-only"):
        x.numpy()[0] = 1


@on_three
def test_distribute_takes_the_first_ranks_values(mesh):
    for placement in (R, P, S(1), S(0, segments=(1, 1))):
        x = sm.distribute(values(8, 2, seed=mesh.coords[0]).requires_grad_(), mesh, [placement])
        assert x.is_leaf and x.requires_grad
        assert_close(x.full_tensor(), values(8, 2))


@on_three
def test_from_local_works_out_the_shape(mesh):
    full = values(6, 2)
    mine = full.split([1, 0, 5])[mesh.coords[0]].clone().requires_grad_()
    x = sm.DTensor.from_local(mine, mesh, [S(0)])
    assert_close(x.full_tensor(), full)
    x.square().sum().backward()
    assert_close(mine.grad, 2 * mine)
    assert sm.DTensor.from_local_replicated(full, mesh).placements == (R,)


@on_three
def test_gradients_hooks_and_second_derivatives(mesh):
    results = []
    for placement in (None, S(0), P):
        x, seen = spread(values(5, 4).requires_grad_(), mesh, placement), []
        x.register_hook(lambda grad: grad / grad.norm())
        x.register_post_accumulate_grad_hook(lambda leaf, seen=seen: seen.append(leaf.grad.sum().item()))
        y = x.T @ x.sin()
        y.retain_grad()
        (slope,) = torch.autograd.grad(y.softmax(0).square().sum(), x, create_graph=True)
        (slope * values(5, 4, seed=1)).sum().backward()
        y = x.exp()
        y.retain_grad()
        y.backward(values(5, 4), inputs=[x, y])
        results.append((x.grad.tolist(), y.grad.tolist(), seen))
    assert_close(results[1], results[0])
    assert_close(results[2], results[0])


@on_three
def test_a_module_with_sharded_parameters(mesh):
    layer = nn.Linear(4, 5)
    weight = layer.weight.detach().clone()
    layer.weight = nn.Parameter(sm.distribute(weight, mesh, [S(0)]))
    layer(torch.ones(4)).sum().backward()
    twin, parameter = copy.deepcopy(layer), layer.weight
    assert layer.double().weight is parameter and parameter.dtype == parameter.grad.dtype == torch.float64
    assert isinstance(twin.weight, nn.Parameter) and twin.weight.placements == (S(0),)
    parameter.data.mul_(2)
    parameter.data = parameter.data + 1
    assert_close(twin.weight.full_tensor(), weight)
    twin.load_state_dict(layer.state_dict())
    assert_close(twin.weight.full_tensor(), 2 * weight + 1)
    twin.load_state_dict({"weight": weight, "bias": layer.bias})
    assert_close(twin.weight.full_tensor(), weight)
    layer.zero_grad()
    assert parameter.grad is None and not layer.requires_grad_(False).weight.requires_grad
    assert layer.to("meta").weight.is_meta and layer.to_empty(device="cpu").weight.placements == (S(0),)


@on_three
def test_autocast(mesh):
    def loss(*operands):
        with torch.autocast("cpu", torch.bfloat16):
            y = mlp(*operands)
            logits = F.linear(y, operands[1])
            return y, logits.softmax(-1), F.cross_entropy(logits, torch.tensor([1, 6]))

    expected = loss(*(x.float() / 2 for x, _ in MLP))
    actual = loss(*(spread(x.float() / 2, mesh, p) for x, p in MLP))
    assert_close([y.full_tensor() for y in actual], list(expected), atol=0.05, rtol=0.05)


@on_three
def test_activation_checkpointing(mesh):
    def block(x, up, down, reentrant):
        torch.manual_seed(0)
        hidden = checkpoint(lambda x: F.dropout(F.linear(x, up)).tanh(), x, use_reentrant=reentrant)
        return checkpoint(lambda hidden: F.linear(hidden.sin(), down), hidden, use_reentrant=reentrant)

    compare(lambda *operands: block(*operands, False), mesh, *MLP)
    compare(lambda *operands: block(*operands, True), mesh, *MLP)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0] ** 2


@on_three
def test_a_custom_function_never_loses_a_gradient(mesh):
    compare(lambda x: Cube.apply(x) + Cube.apply((2 * x)[1]), mesh, (values(5), S(0)))
    assert compare(sm.local_map(Cube.apply, [[S(0)]], [S(0)]), mesh, (values(5), S(0)))[1:] == (
        ["all_gather"],
        [],
    )


@on_three
def test_local_map_sums_the_gradient_of_a_replicated_argument(mesh):
    mapped = sm.local_map(lambda x, w, k: (x @ w * k, (x @ w).sum(), w * w), [[S(0)], [R], None], [[S(0)], [P], [R]])
    compare(lambda x, w: mapped(x, w, 2), mesh, (values(5, 4), S(1)), (values(4, 2), None))


@pytest.mark.parametrize("backend", ["simulated", "shm"])
def test_results_are_right_under_compile(ranks, backend):
    def run(world):
        def fn(x, up, down):
            y = mlp(x.sin(), up, down) + 1
            y[0] = up.T[:, 1] * y.shape[0]
            return y.view(-1).square(), (up * 2).sum(0)

        try:
            compiled, mesh = torch.compile(fn, backend="aot_eager"), sm.DeviceMesh()
            for _ in range(2):
                compare(lambda *xs: (compiled if isinstance(xs[1], sm.DTensor) else fn)(*xs), mesh, *MLP)
        finally:
            world.barrier()
            torch.compiler.reset()

    ranks(run, 2, backend=backend)


def test_operands_on_sub_meshes(ranks):
    def run(world):
        mesh = sm.DeviceMesh({"a": 2, "b": 3})
        x, w = values(5, 4).requires_grad_(), values(7, 4, seed=1).requires_grad_()
        rows, columns = sm.distribute(x, mesh["a"], [S(0)]), sm.distribute(w, mesh["b"], [S(0)])
        y = F.linear(rows, columns)
        assert y.mesh is mesh and y.placements == (S(0), S(1))
        for result in (y, F.linear(x, w)):
            result.sin().sum().backward()
        assert_close((rows.grad.full_tensor(), columns.grad.full_tensor()), (x.grad, w.grad))
        assert_close(rows.detach().add_(y[:, :4].detach()).full_tensor(), x + (x @ w.T)[:, :4])
        with pytest.raises(ValueError, match=r"not parts of one mesh(.|\n)*over ranks \[0, 1, 2, 3, 4, 5\]"):
            rows + sm.distribute(x, sm.DeviceMesh((3, 2)), [R, R])

    ranks(run, 6)


@on_three
def test_mistakes_get_errors_with_the_numbers(mesh):
    x = sm.distribute(values(5, 4), mesh, [S(0)])
    mistakes = {
        "Got 2 placements.* 1 axes": lambda: x.redistribute([R, R]),
        r"Shard\(2\) is out of range for shape \[5, 4\]": lambda: sm.distribute(values(5, 4), mesh, [S(2)]),
        r"Rank 2 passed a shard of shape \[2\].* has shape \[1\]": lambda: x.from_local(values(2), mesh, [S(0)], [5]),
        r"\[\[1\], \[2\], \[3\]\]": lambda: x.from_local(values(1 + mesh.coords[0]), mesh, [R]),
        "one size for each rank": lambda: x.redistribute([S(0, sizes=(1, 1))]),
        r"a \(4\) must match .* b \(5\)": lambda: x + x.T[0],
        "broadcast shape": lambda: x[:1].add_(x),
        "invalid for input of size 20": lambda: x.view(3, 7),
        "index 5 is out of bounds": lambda: x[5],
        "out of range": lambda: F.embedding(torch.tensor([5]), x),
        "Dimension out of range": lambda: x.sum(2),
        "only for real scalar outputs": lambda: x.clone().requires_grad_().backward(),
        "cannot be pickled": lambda: pickle.dumps(x),
        "no one address.*sm.export": lambda: int(x.data_ptr()),
        "torch.func cannot": lambda: torch.func.grad(lambda y: (x * y).sum())(values(4)),
        "one on each rank": lambda: x.set_(values(3)),
    }
    for message, mistake in mistakes.items():
        with pytest.raises((ValueError, RuntimeError, IndexError, TypeError), match=message):
            mistake()
    assert_close(x.full_tensor(), values(5, 4))


@on_three
def test_plans_are_bounded_and_keep_no_tensors(mesh):
    x = sm.distribute(values(5, 4), mesh, [S(0)])
    for step in range(1, 20):
        y = (x * (step / 7) + step).view(5, 2, 2)[1:]
    assert len(mesh.plans) < 8
    reference = weakref.ref(y.to_local())
    gc.disable()
    try:
        del y
        assert reference() is None
    finally:
        gc.enable()
    for step in range(routes.CACHE_SIZE + 1):
        routes.remember(mesh, step, None)
    assert len(mesh.plans) <= routes.CACHE_SIZE


def test_show_draws_the_owners(ranks, capsys):
    def run(world):
        x = sm.distribute(values(5, 3), sm.DeviceMesh({"dp": 2, "tp": 2}), [S(0), S(1)])
        if world.rank == 1:
            x.show()

    ranks(run, 4)
    rows = [[cell.strip() for cell in line.split("│")[1:-1]] for line in capsys.readouterr().out.splitlines()]
    assert [row for row in rows if row] == [
        ["", "dim 1 0:2", "dim 1 2:3"],
        ["dim 0 0:3", "rank 0", "rank 1"],
        ["dim 0 3:5", "rank 2", "rank 3"],
    ]
