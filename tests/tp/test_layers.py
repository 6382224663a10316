"""The explicit layers, and models that users write themselves."""

import copy
import weakref
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardmesh as sm
from tests.tp.parity import check_parity, close, close_gradients, counts, randomised


def sample(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(5))


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize(("hidden", "gather"), [(7, False), (7, True), (2, False)])
def test_one_seed_gives_the_plain_layers(ranks, size, hidden, gather):
    def run(world):
        torch.manual_seed(0)
        plain = nn.Sequential(nn.Embedding(3, 5, 1), nn.Linear(5, hidden), nn.GELU(), nn.Linear(hidden, 4))
        torch.manual_seed(world.rank)
        with sm.TensorParallel(world):
            embedding, column = sm.VocabParallelEmbedding(3, 5, 1), sm.ColumnParallelLinear(5, hidden, True, gather)
        split = nn.Sequential(embedding, column, nn.GELU(), sm.RowParallelLinear(hidden, 4, group=world))
        ids = torch.tensor([[2, 0, 1], [2, 2, 0]])
        actual, expected = split(ids), plain(ids)
        assert type(actual) is torch.Tensor
        assert isinstance(column(sample(5)), sm.DTensor) != gather
        close(actual, expected)
        actual.backward(sample(2, 3, 4))
        expected.backward(sample(2, 3, 4))
        close_gradients(split, plain)

    ranks(run, size)


def test_projections_of_one_input_share_an_all_reduce(ranks):
    def run(world):
        with sm.TensorParallel(world):
            q, k, v = (sm.ColumnParallelLinear(4, 6, heads=3) for _ in range(3))
            out = sm.RowParallelLinear(6, 4, heads=3)
        x = sample(5, 4).requires_grad_()
        with sm.comm.record() as forward:
            heads = (layer(x).view(5, 3, 2).transpose(0, 1) for layer in (q, k, v))
            y = out(F.scaled_dot_product_attention(*heads).transpose(0, 1).reshape(5, 6))
        with sm.comm.record() as backward:
            y.sum().backward()
        assert counts(forward)["all_reduce"] == 1
        assert max(call.bytes for call in forward if call.name != "all_reduce") <= 48  # checksums of the input
        assert counts(backward) == {"all_reduce": 1}

    ranks(run, 2)


def test_a_tied_head(ranks):
    def run(world):
        losses = []
        for embed, head, options in (
            (nn.Embedding, nn.Linear, {}),
            (sm.VocabParallelEmbedding, sm.ColumnParallelLinear, {"group": world}),
        ):
            torch.manual_seed(0)
            model = nn.Sequential(embed(7, 4, **options), head(4, 7, **options))
            model[1].weight = model[0].weight
            F.cross_entropy(model(torch.tensor([6, 0, 3])), torch.tensor([1, 6, -100])).backward()
            losses.append(model)
        close_gradients(*reversed(losses))

    ranks(run, 3)


def test_bad_input_raises_on_every_rank(ranks):
    def run(world):
        with sm.TensorParallel(world):
            embedding, row = sm.VocabParallelEmbedding(5, 3), sm.RowParallelLinear(5, 3)
            with pytest.raises(ValueError, match="heads=2"):
                sm.ColumnParallelLinear(3, 5, heads=2)
            with pytest.raises(sm.RankMismatchError, match="out_features=4"):
                sm.ColumnParallelLinear(3, 3 + world.rank)
        for index in (5, -1):
            with pytest.raises(IndexError):
                embedding(torch.tensor([0, index]))
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            row(sample(2, 6))
        with pytest.raises(sm.RankMismatchError, match="different inputs"):
            row(sample(2, 5) + world.rank)
        with pytest.raises(sm.RankMismatchError, match="For a shard, pass a DTensor"):
            row(sample(2, 3 - world.rank))

    ranks(run, 2)


def test_a_layer_does_not_keep_its_input_alive(ranks):
    def run(world):
        column, x = sm.ColumnParallelLinear(3, 4, group=world), sample(2, 3).requires_grad_().exp()
        storage = weakref.ref(x.untyped_storage())
        column(x)
        del x
        assert storage() is None

    ranks(run, 2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputed_dropout_after_ranks_were_seeded_differently(ranks, reentrant):
    def step(column, row, seed):
        torch.manual_seed(0)
        model = nn.Sequential(column(4, 7), nn.GELU(), row(7, 4), nn.Dropout(0.5))
        torch.manual_seed(seed)
        checkpoint(model, sample(6, 4).requires_grad_(), use_reentrant=reentrant).square().sum().backward()
        return model

    def run(world):
        with sm.TensorParallel(world):
            close_gradients(step(sm.ColumnParallelLinear, sm.RowParallelLinear, world.rank), reference)

    reference = step(nn.Linear, nn.Linear, 0)
    ranks(run, 2)


@pytest.mark.parametrize("between", [2, 5])
def test_activations_that_only_one_rank_keeps(ranks, between):
    def gradient(column, keep):
        torch.manual_seed(0)
        first, middle, unused, last = (column(4, 4) for _ in range(4))
        x, kept = sample(3, 4).requires_grad_(), []
        if keep:
            middle.register_forward_pre_hook(lambda _, args: kept.append(args))
        y = first(x)
        unused(x)
        for index in range(between):
            y = y * middle(x + index)
        return torch.autograd.grad((y * last(x)).sum(), x)[0]

    def run(world):
        with sm.TensorParallel(world):
            close(gradient(sm.ColumnParallelLinear, world.rank == 0), expected)

    expected = gradient(nn.Linear, False)
    ranks(run, 2)


class Attention(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.n_heads = 5
        self.inputs = nn.ModuleList([nn.Linear(10, 30)] if fused else [nn.Linear(10, 10) for _ in range(3)])
        self.mix = nn.Linear(10, 10)

    def forward(self, x):
        if len(self.inputs) == 1:
            q, k, v = self.inputs[0](x).reshape(*x.shape[:2], 3, 5, 2).permute(2, 0, 3, 1, 4)
        else:
            q, k, v = (layer(x).unflatten(-1, (5, 2)).transpose(1, 2) for layer in self.inputs)
        return self.mix(((q @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w2, self.w3 = nn.Linear(10, 17), nn.Linear(17, 10), nn.Linear(10, 17)

    def forward(self, x):
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Rewriting(Gated):
    def forward(self, x):
        x = x.clone()
        gate = self.w1(x)
        return self.w2(gate * self.w3(x.mul_(2)))


class DownFirst(Gated):
    def __init__(self):
        nn.Module.__init__(self)
        self.w2, self.w1, self.w3 = nn.Linear(17, 10), nn.Linear(10, 17), nn.Linear(10, 17)


class Halves(nn.Module):
    def forward(self, x):
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x).tanh()


def squares(model):
    return model(sample(2, 3, 10).requires_grad_()).square().mean()


BLOCKS = {
    "attention": lambda: Attention(fused=False),
    "fused attention": lambda: Attention(fused=True),
    "gated": Gated,
    "down first": DownFirst,
    "bottleneck": lambda: nn.Sequential(OrderedDict(down=nn.Linear(10, 4), act=nn.ReLU(), up=nn.Linear(4, 10))),
    "fused gate": lambda: nn.Sequential(nn.Linear(10, 14), Halves(), nn.Linear(7, 10)),
    "sequential": lambda: nn.Sequential(nn.Linear(10, 7), nn.ReLU(inplace=True), nn.Linear(7, 3)),
    "encoder layer": lambda: nn.TransformerEncoderLayer(10, 2, 17, dropout=0, batch_first=True),
}


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_costs_one_all_reduce_each_way(ranks, name, size):
    _, forward, backward = check_parity(ranks, size, randomised(BLOCKS[name]()), squares)
    assert counts(forward) == {"all_gather": 1, "all_reduce": 1}  # the first is of the inputs' checksums
    assert counts(backward) == {"all_reduce": 1}


AWKWARD = {
    "norm inside": lambda: nn.Sequential(nn.Linear(10, 7), nn.LayerNorm(7), nn.Softmax(-1), nn.Linear(7, 10)),
    "dropout inside": lambda: nn.Sequential(nn.Linear(10, 14), nn.GLU(), nn.Dropout(0.3), nn.Linear(7, 10)),
    "input rewritten": lambda: Rewriting().requires_grad_(False),
    "subclasses": lambda: nn.Sequential(Doubled(10, 7), Doubled(7, 10)),
    "used twice": lambda: nn.Sequential(*[Gated()] * 2),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_blocks(ranks, name):
    check_parity(ranks, 3, randomised(nn.Sequential(nn.LayerNorm(10), AWKWARD[name]())), squares)


@pytest.mark.parametrize(
    "first", ["colwise", "rowwise", "packed_colwise", "colwise_gather_output", "sequence_parallel"]
)
@pytest.mark.parametrize("second", ["colwise", "rowwise", "packed_rowwise", "replicate"])
def test_any_plan_gives_the_right_answer(ranks, first, second):
    check_parity(ranks, 3, Gated(), squares, {"w1": first, "w2": second, "w3": "colwise"})


def test_second_derivatives(ranks):
    def penalty(model):
        x = sample(4, 10).requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0].square().sum()

    check_parity(ranks, 2, Gated(), penalty)


def test_a_copy_has_its_own_weights(ranks):
    def run(world):
        model = sm.parallelize(Gated(), world)
        expected, twin = model(sample(10)), copy.deepcopy(model)
        nn.init.zeros_(model.w2.weight)
        close(twin(sample(10)), expected)
        close(model(sample(10)), model.w2.bias)
        close(twin.double()(sample(10).double()).float(), expected)

    ranks(run, 2)


def test_an_input_that_changes_without_a_trace(ranks):
    def ascend(model):
        x = sample(3, 10).requires_grad_()
        for _ in range(3):
            x.data = x.data + torch.autograd.grad(model(x).sum(), x)[0]
        return x

    model = Gated()
    for x in ranks(lambda world: ascend(sm.parallelize(copy.deepcopy(model), world)), 2):
        close(x, ascend(model))


def test_layers_on_the_meta_device(ranks):
    def run(world):
        with torch.device("meta"), sm.TensorParallel(world):
            model = nn.Sequential(sm.ColumnParallelLinear(3, 5), sm.RowParallelLinear(5, 3))
        torch.manual_seed(0)
        plain = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 3))
        torch.manual_seed(0)
        sm.materialize(model)
        close(model(sample(2, 3)), plain(sample(2, 3)))

    ranks(run, 2)
