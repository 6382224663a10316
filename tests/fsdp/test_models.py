"""Any nn.Module."""

import copy
import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import shardmesh as sm
from tests.fsdp.parity import (
    assert_same,
    backward_both,
    block,
    check,
    data,
    device,
    everywhere,
    on_both,
    pair,
    plain_loss,
    stack,
    train,
)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.body, self.head = nn.Embedding(11, 5), stack(2), nn.Linear(5, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, x):
        return self.head(self.body(self.embed(x.abs().mul(3).long() % 11)))


@everywhere
@pytest.mark.parametrize("settings", [{}, {"units": [Tied]}, {"always_gathered": None}])
def test_an_embedding_tied_to_the_head(ranks, settings, backend):
    def run(world):
        model, reference = pair(Tied, **settings)
        train(model, reference)
        assert model.head.weight is model.embed.weight

    ranks(run, 3, backend=backend)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight, (gradient * x).sum(0)


class Nosy(nn.Module):
    """Reads weights that belong to other units, in each way there is."""

    def __init__(self):
        super().__init__()
        self.layers = stack(2)
        self.extra = nn.ParameterList([torch.randn(5), torch.randn(())])
        self.cached = [self.layers[1][0].weight]

    def forward(self, x):
        x = F.linear(self.layers[0].forward(x), self.cached[0]) @ self.layers[0][2].weight.T
        x = self.layers[1][2](self.layers[1][0](x)) * self.extra[1] + self.extra[0].data + self.extra[0].detach()
        return Scale.apply(x, self.extra[0])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.cell = nn.LSTM(5, 3, 2, bidirectional=True), nn.GRUCell(6, 4)

    def forward(self, x):
        self.lstm.flatten_parameters()
        state = None
        for row in self.lstm(x)[0]:
            state = self.cell(row, state)
        return state


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.scalar, self.row, self.nothing = (nn.Parameter(torch.randn(shape)) for shape in [(), (1, 5), (0, 5)])
        self.steps = nn.Parameter(torch.arange(5), requires_grad=False)

    def forward(self, x):
        return x * self.scalar + self.row * self.steps + self.nothing.sum()


class Sparse(nn.Embedding):
    def forward(self, x):
        return super().forward(x.abs().long())


def convolutional():
    layers = [nn.Unflatten(1, (1, 5, 1)), nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Conv2d(4, 2, 1)).to(memory_format=torch.channels_last)


MODELS = {
    "weights read from outside": Nosy,
    "recurrent": Recurrent,
    "scalars and fewer rows than ranks": Tiny,
    "convolutional": convolutional,
    "attention": lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(5, 1, 7, 0.0), 2, enable_nested_tensor=False),
    "parametrized": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(5, 3)),
}


@everywhere
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("size", [1, 3])
def test_models(ranks, name, size, backend):
    ranks(check, size, MODELS[name], backend=backend)


def test_sparse_gradients(ranks):
    ranks(lambda world: backward_both(*pair(lambda: Sparse(9, 3, sparse=True)), plain_loss, 0), 2)


@on_both
def test_a_model_with_no_parameters(ranks, backend):
    def run(world):
        x = data(world.rank, 0).requires_grad_()
        with sm.FSDP(nn.Tanh()) as model:
            model(x).sum().backward()
        torch.testing.assert_close(x.grad, 1 - x.tanh() ** 2)

    ranks(run, 2, backend=backend)


@everywhere
def test_freezing_and_unfreezing_between_steps(ranks, backend):
    def loss(model, rank, step):
        for index, parameter in enumerate(model.parameters()):
            parameter.requires_grad_((index // 4 + step) % 3 > 0)
        return plain_loss(model, rank, step)

    ranks(lambda world: check(world, stack, loss, steps=4), 2, backend=backend)


@on_both
@pytest.mark.parametrize("shape", [(4,), (2, 2)])
@pytest.mark.parametrize("strategy", ["full", "replicate"])
def test_all_start_from_the_first_ranks_weights_and_buffers(ranks, shape, strategy, backend):
    def build(seed):
        torch.manual_seed(seed)
        model = block()
        model.register_buffer("noise", torch.randn(3))
        model.register_buffer("positions", torch.arange(3).expand(2, -1))
        return model

    def run(world):
        model = sm.FSDP(build(world.rank), sm.FSDPConfig(strategy), sm.DeviceMesh(shape))
        assert_same(model, build(0), rtol=0, atol=0)
        assert torch.equal(model.noise, build(0).noise)

    ranks(run, 4, backend=backend)


@pytest.mark.parametrize("recompute", [False, True])
def test_each_rank_updates_its_own_buffers_once(ranks, recompute):
    def run(world):
        model, reference = pair(convolutional, activation_checkpointing=recompute)
        for each in (model, reference):
            plain_loss(each, world.rank, 0).backward()
        torch.testing.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()))

    ranks(run, 2)


@everywhere
def test_a_change_between_forward_and_backward_raises_as_in_one_process(ranks, backend):
    def run(world):
        model, _ = pair(stack)
        loss = plain_loss(model, world.rank, 0)
        with torch.no_grad():
            model.module[1][0].bias.add_(1)  # not needed for backward
        loss.backward(retain_graph=True)
        with torch.no_grad():
            model.module[1][0].weight.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        squashed = sm.FSDP(nn.Sequential(block(), nn.Tanh()).to(device(), torch.float64))(data(world.rank, 0))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            squashed.mul_(2).sum().backward()

    ranks(run, 2, backend=backend)


@everywhere
def test_a_penalty_on_the_weights_outside_forward(ranks, backend):
    def loss(model, rank, step):
        return plain_loss(model, rank, step) + 0.1 * sum(p.pow(2).sum() for p in model.parameters())

    ranks(check, 3, stack, loss, backend=backend)


@everywhere
def test_hooks_see_the_averaged_total_once(ranks, backend):
    def run(world):
        model, reference = pair(lambda: nn.Sequential(*[block(), block()] * 2))
        seen = []
        for parameter in model.parameters():
            parameter.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
            parameter.register_post_accumulate_grad_hook(seen.append)
        plain_loss(model, world.rank, 0).backward()
        sum(plain_loss(reference, rank, 0) / 2 for rank in range(2)).backward()
        nn.utils.clip_grad_value_(reference.parameters(), 0.01)
        assert_same(model, reference)
        assert sorted(map(id, seen)) == sorted(map(id, model.parameters()))

    ranks(run, 2, backend=backend)


def test_dropout_differs_between_ranks_and_leaves_their_generators_alike(ranks):
    def run(world):
        def build():
            return nn.Sequential(*[nn.Sequential(nn.Linear(5, 5), nn.Dropout()) for _ in range(2)])

        results = []
        for recompute in (False, True):
            model, _ = pair(build, activation_checkpointing=recompute)
            output = model(data(0, 0, 9, 5))
            output.sum().backward()
            results.append([output.detach(), *[p.grad.full_tensor() for p in model.parameters()]])
        torch.testing.assert_close(*results)
        return output == 0, model(data(0, 0, 9, 5)) == 0, torch.rand(3)

    first, second = ranks(run, 2)
    assert not torch.equal(first[0], second[0])
    assert not torch.equal(first[0], first[1])
    assert torch.equal(first[2], second[2])


class Greedy(nn.Linear):
    def generate(self, x):
        return self(self(x))


def test_inference_that_draws_nothing_leaves_the_generator_alone(ranks):
    def run(world):
        model, _ = pair(lambda: Greedy(5, 5))
        x, before = data(0, 0), torch.get_rng_state()
        model.generate(x)
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                model(x)
        assert torch.equal(torch.get_rng_state(), before)

    ranks(run, 2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_after_a_checkpointed_call_of_the_model_is_recomputed_alike(ranks, reentrant):
    def run(world):
        model, _ = pair(block)

        def noisy(x):
            with torch.no_grad():
                model(x)
            return F.dropout(model(x).detach() * 0 + x)

        x = data(0, 0, 9, 5).requires_grad_()
        output = checkpoint(noisy, x, use_reentrant=reentrant)
        output.sum().backward()
        assert torch.equal(x.grad == 0, output == 0)

    ranks(run, 2)


class Noisy(nn.Module):
    """Its parts are called from inside it and from outside."""

    def __init__(self, wrap):
        super().__init__()
        self.wrap = wrap
        self.parts = nn.ModuleList(nn.Sequential(nn.Linear(5, 5), nn.Dropout(), nn.Linear(5, 5)) for _ in range(2))

    def forward(self, x):
        return self.parts[1](self.wrap(self.parts[0], x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_in_calls_of_a_part_differs_between_ranks_and_is_recomputed_alike(ranks, reentrant):
    def run(world):
        results = []
        for wrap in (lambda module, x: module(x), functools.partial(checkpoint, use_reentrant=reentrant)):
            model, _ = pair(functools.partial(Noisy, wrap))
            x = data(0, 0, 9, 5).requires_grad_()
            outputs = [wrap(model.parts[0], x), model(x), wrap(model.parts[1], x), wrap(model.parts[0], x)]
            model.eval().parts[0].train()
            outputs.append(model(x))
            model.train()
            sum(outputs).sin().sum().backward()
            results.append([*outputs, x.grad, *[p.grad.full_tensor() for p in model.parameters()], torch.rand(3)])
        torch.testing.assert_close(*results)
        before = torch.get_rng_state()
        model.parts[0][0](x)
        assert torch.equal(torch.get_rng_state(), before)
        return [output.detach() for output in outputs], results[0][-1]

    (first, after), (second, other_after) = ranks(run, 2)
    assert not any(map(torch.equal, first, second)) and not torch.equal(first[0], first[3])
    assert torch.equal(after, other_after)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(5, 2048), nn.Linear(2048, 5, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def test_torch_compile(ranks):
    def run(world):
        model, reference = pair(lambda: nn.Sequential(Residual(), Residual()), dtype=torch.float32)
        compiled = torch.compile(model, backend="aot_eager")

        def loss(each, rank, step):
            return (compiled if each is model else each)(data(rank, step).float()).sin().mean()

        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Dynamo does not know how to trace")
            train(model, reference, loss, rtol=1e-3, atol=1e-3)
        model.module[0].compile(backend="aot_eager")
        compiled = model
        train(model, reference, loss, steps=1, rtol=1e-3, atol=1e-3)

    ranks(run, 2, backend="gloo")


def test_models_that_cannot_be_sharded_are_refused_unchanged(ranks):
    def run(world):
        aliased = stack(2)
        aliased[1][0].weight.data = aliased[0][0].weight.data
        sharded = sm.FSDP(stack())
        with pytest.raises(ValueError, match="max_norm"):
            sm.FSDP(nn.Embedding(3, 2, max_norm=1))
        for model, message in [(aliased, "share memory"), (nn.LazyLinear(3), "no shape yet"), (sharded, "already")]:
            with pytest.raises(ValueError, match=message):
                sm.FSDP(model)
        with pytest.raises(TypeError, match="cannot be copied"):
            copy.deepcopy(sharded.module[0])
        different = nn.Linear(3, 4 + world.rank)
        with pytest.raises(sm.RankMismatchError, match=r"\[4, 3\](.|\n)*\[5, 3\]"):
            sm.FSDP(different)
        assert not isinstance(different.weight, sm.DTensor)

    ranks(run, 2)


class Wide(nn.Module):
    """Has products that are large enough for oneDNN, in every spelling."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(128, 128) for _ in range(3))
        self.attention = nn.MultiheadAttention(128, 2)

    def forward(self, x):
        first, second, third = self.layers
        x = torch.addmm(second.bias, first(x).relu_(), second.weight).tanh()
        x = x + torch.func.vmap(first)(x[None])[0] + F.linear(x, third.weight, third.bias[:1])
        x = x + F.linear(x, third.weight, first.weight[:, 0])
        return self.attention(x, x, x)[0] @ third.weight


@everywhere
@pytest.mark.parametrize("recompute", [False, True])
def test_large_float32_products(ranks, recompute, backend):
    def loss(model, rank, step):
        return model(data(rank, step, 150, 128, dtype=torch.float32)).sin().sum()

    def run(world):
        model, reference = pair(Wide, dtype=torch.float32, activation_checkpointing=recompute)
        backward_both(model, reference, loss, 0, rtol=1e-4, atol=1e-3)

    ranks(run, 2, backend=backend)


def with_hooks():
    model = nn.Sequential(nn.Linear(5, 5), block())
    prune.l1_unstructured(model[0], "weight", 0.5)
    prune.l1_unstructured(model[1][2], "weight", 0.5)
    return model


@everywhere
def test_pre_hooks_that_compute_the_weight(ranks, backend):
    def run(world):
        models = []
        for _ in range(2):  # a pruned model cannot be copied
            torch.manual_seed(0)
            models.append(with_hooks().to(device(), torch.float64))
        model, reference = sm.FSDP(models[0]), models[1]
        train(model, reference)
        train(model, reference, lambda each, rank, step: plain_loss(next(each.children()), rank, step))

    ranks(run, 2, backend=backend)


def test_averaging_and_swapping_weights(ranks):
    def run(world):
        (model, reference), (average, reference_average) = pair(stack), pair(stack)
        train(model, reference)
        for source, target in ((model, average), (reference, reference_average)):
            for p, q in zip(source.parameters(), target.parameters()):
                q.detach().lerp_(p.detach(), 0.3)
                p.data, q.data = q.data, p.data
        assert_same(average, reference_average)
        train(model, reference, steps=1)

    ranks(run, 2)
