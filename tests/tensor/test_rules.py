"""Each rule gives the one-process values and gradients, with no more collectives than it needs."""

import pytest
import torch
import torch.nn.functional as F

import shardmesh as sm
from tests.tensor.parity import P, R, S, compare, values

GATHER, REDUCE, EXCHANGE = "all_gather", "all_reduce", "all_to_all"
IDS = torch.tensor([[0, 6, 3, 3], [5, 1, 6, 2]])
LABELS = torch.tensor([6, -100, 0, 3, 3])
QKV = S(-1, sizes=((4, 2, 0), (2, 1, 0), (2, 1, 0)), segments=(2, 1, 1))
attend = F.scaled_dot_product_attention


def case(fn, *operands, forward=(), backward=()):
    """Operands are (shape, placement) pairs, with None as the placement of a plain tensor."""
    return fn, operands, list(forward), list(backward)


def fused_attention(qkv):
    q, k, v = (x.view(2, 5, -1, 4).transpose(1, 2) for x in qkv.split([24, 12, 12], -1))
    k, v = (x[:, :, None].expand(2, 3, 2, 5, 4).reshape(2, 6, 5, 4) for x in (k, v))
    q = torch.cat([-q[..., 2:], q[..., :2]], -1)
    return attend(q, k, v, is_causal=True).transpose(1, 2).contiguous().view(2, 5, -1)


def eager_attention(q, k, v):
    scores = torch.bmm(q.reshape(8, 5, 3), k.reshape(8, 5, 3).mT).view(2, 4, 5, 5)
    return (scores + torch.ones(5, 5).tril().log().to(q.device)).softmax(-1) @ v


def assigned(x, y):
    x = x.clone()
    x[1:4, 2] = y[1:4, 0]
    x[y > 0] = 3
    return x


def tied(x):
    return x + (x.round().clamp(-1, 1) - x).detach()


def entropy(**options):
    return lambda x, *weight: F.cross_entropy(x, LABELS.to(x.device), *(w.detach().abs() for w in weight), **options)


X, W = (5, 7), (4, 7)
CASES = {
    "pointwise": case(lambda x, y: F.silu(x) * y.exp() - 2 / x, (X, S(0)), (X, S(0))),
    "broadcast": case(torch.mul, (X, S(0)), ((7,), None), backward=[REDUCE]),
    "plain operand": case(torch.mul, (X, None), (X, S(1)), backward=[GATHER]),
    "other shards": case(torch.add, (X, S(0)), (X, S(1)), forward=[EXCHANGE], backward=[EXCHANGE]),
    "linear in partials": case(lambda x, y: (2 * x - y / 3).t().sum(0), (X, P), (X, P)),
    "partial and scalar": case(lambda x: x + 1, (X, P), forward=[REDUCE]),
    "partial times infinity": case(lambda x: (x.detach() * torch.inf, x.detach() / 0), (X, P), forward=[REDUCE] * 2),
    "casts": case(lambda x: (x.float(), x.to(torch.int32), x.type(torch.float16), x > 0), (X, S(1))),
    "creation": case(lambda x: (torch.ones_like(x), x.new_zeros(2, 3), x.new_full(X, 2.0)), (X, P)),
    "columns": case(F.linear, ((2, 5, 7), None), (W, S(0)), ((4,), S(0)), backward=[REDUCE]),
    "rows": case(F.linear, ((2, 5, 7), S(2)), (W, S(1)), ((4,), R)),
    "empty rows": case(F.linear, ((5, 2), S(1)), ((4, 2), S(1)), ((4,), None)),
    "addmm": case(lambda b, x, w: torch.addmm(b, x, w, beta=2), ((4,), R), (X, S(1)), ((7, 4), S(0))),
    "matmul": case(torch.matmul, ((4, 1, 5, 7), S(0)), ((2, 7, 3), R), backward=[REDUCE]),
    "einsum": case(lambda x, y: torch.einsum("b...k,bkj->j...b", x, y), ((4, 2, 7), S(0)), ((4, 7, 3), S(0))),
    "sum and mean": case(lambda x: (x.sum(), x.mean(0), x.mean(1, keepdim=True)), (X, S(0))),
    "norm": case(lambda x: x.norm(), (X, S(0)), forward=[GATHER]),
    "variance": case(lambda x: x.var(0), (X, S(0)), forward=[REDUCE] * 2, backward=[REDUCE]),
    "tied amax": case(lambda x: tied(x).amax(0), (X, S(0)), forward=[GATHER] * 2),
    "tied max": case(lambda x: tied(x).max(1), (X, S(1, segments=(3, 4))), forward=[GATHER] * 2),
    "argmin": case(lambda x: tied(x).argmin(), ((5, 2), S(1)), forward=[GATHER] * 2),
    "softmax": case(lambda x: x.softmax(1), (X, S(0))),
    "split softmax": case(lambda x: F.log_softmax(x, 1), ((5, 2), S(1)), forward=[GATHER], backward=[REDUCE]),
    "scans": case(lambda x: (x.cumsum(1), x.sort(), x.topk(2), x.flip(1), x.roll(2, 1)), ((2, 7), S(0))),
    "reshape": case(lambda x: x.reshape(12, 8).view(4, 24).flatten(), ((4, 6, 4), S(1))),
    "reshape within a head": case(lambda x: x.view(2, 4, 3), ((2, 12), S(1)), forward=[EXCHANGE], backward=[EXCHANGE]),
    "slices": case(lambda x: (x[1:4], x[::2, 3], x[None, ..., 2:], x.narrow(0, -2, 2), x[:0]), (X, S(0))),
    "one row": case(lambda x: x[3], (X, S(0)), forward=[GATHER]),
    "cat and stack": case(lambda x, y: (torch.cat([x, y]), torch.stack([x, y], -1)), (X, S(0)), (X, S(0))),
    "gate and up": case(lambda x: torch.mul(*x.chunk(2, -1)) + x[:, 7:], ((5, 14), S(1, segments=(1, 1)))),
    "repeats": case(lambda x: (x.repeat(2, 1, 3), x.repeat_interleave(2, 0), F.pad(x, (1, 2))), (X, S(0))),
    "indexing": case(lambda x: (x[:, IDS], x.index_select(1, IDS[0].to(x.device))), ((2, 7), S(0))),
    "embedding": case(lambda w: F.embedding(IDS.to(w.device), w, padding_idx=3), ((7, 4), S(0, sizes=(1, 0, 1)))),
    "cross-entropy": case(entropy(), (X, S(1)), forward=[GATHER, REDUCE]),
    "cross-entropy by sample": case(entropy(reduction="sum"), (X, S(0))),
    "smoothed cross-entropy": case(
        entropy(label_smoothing=0.1), (X, S(1)), ((7,), None), forward=[GATHER, REDUCE, REDUCE], backward=[REDUCE]
    ),
    "mse": case(F.mse_loss, (X, S(0)), (X, S(0))),
    "layer norm": case(lambda x, w: F.layer_norm(x, [7], w), (X, S(0)), ((7,), None), backward=[REDUCE]),
    "split rms norm": case(
        lambda x, w: F.rms_norm(x, [7], w), (X, S(1)), ((7,), S(0)), forward=[REDUCE], backward=[REDUCE]
    ),
    "attention over batch": case(attend, *[((2, 4, 5, 3), S(0))] * 3),
    "eager attention": case(eager_attention, *[((2, 4, 5, 3), S(1))] * 3),
    "fused attention": case(fused_attention, ((2, 5, 48), QKV)),
    "grouped heads": case(
        lambda *qkv: attend(*qkv, enable_gqa=True), ((2, 6, 5, 3), S(1, sizes=(1, 1, 0))), *[((2, 2, 5, 3), S(1))] * 2
    ),
    "shared KV heads": case(
        lambda *qkv: attend(*qkv, enable_gqa=True),
        ((2, 8, 5, 3), S(1)),
        *[((2, 2, 5, 3), R)] * 2,
        backward=[REDUCE] * 2,
    ),
    "convolution": case(F.conv2d, ((2, 3, 5, 5), S(0)), ((4, 3, 2, 2), None), backward=[REDUCE]),
    "output channels": case(F.conv1d, ((2, 3, 5), R), ((2, 3, 2), S(0)), ((2,), S(0)), backward=[REDUCE]),
    "depthwise": case(lambda *xs: F.conv1d(*xs, padding=2, groups=2), ((2, 2, 5), S(1)), ((2, 1, 3), S(0))),
    "glu": case(F.glu, ((5, 14), S(1, segments=(1, 1)))),
    "keywords": case(lambda x, y: x[..., :1].baddbmm(batch2=y.mT, batch1=x, beta=2), *[((4, 2, 3), S(0))] * 2),
    "filled": case(lambda x: x.new_zeros(5, 9)[:, :7].copy_(x), (X, S(0))),
    "group norm": case(lambda x, w: F.group_norm(x, 2, w, eps=0), ((2, 4, 3), S(0)), ((4,), R), backward=[REDUCE]),
    "pixel shuffle": case(lambda x: F.pixel_shuffle(x, 2), ((1, 4, 2, 2), S(0))),
    "pooling": case(lambda x: (F.max_pool2d(x, 2), F.adaptive_avg_pool2d(x, 2)), ((2, 3, 5, 5), S(0))),
    "foreach": case(lambda x, y: torch._foreach_mul([x, y], [x, y]), (X, S(0)), (W, S(1))),
    "assignment": case(assigned, (X, S(0)), (X, S(0))),
    "one-hot": case(lambda x: F.one_hot(x.argmax(1), 7), (X, S(0))),
    "sharded ids": case(lambda x, w: F.embedding(x.argmax(1), w), (X, S(0)), ((7, 4), R), backward=[REDUCE]),
    "fallback": case(torch.linalg.inv, ((4, 4), S(0)), forward=[GATHER]),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", CASES)
def test_rule(ranks, name, device):
    fn, operands, *collectives = CASES[name]

    def run(world):
        mesh = sm.DeviceMesh()
        tensors = [(values(*shape, seed=i, device=device), p) for i, (shape, p) in enumerate(operands)]
        for _ in range(2):  # The second call finds its plan in the cache.
            assert list(compare(fn, mesh, *tensors)[1:]) == collectives

    ranks(run, 3)
