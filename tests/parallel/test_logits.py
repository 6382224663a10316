"""Large logits are deferred. A cross-entropy never has them whole, and any other use gets one process's values."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardmesh as sm
from shardmesh._torch.dispatch import OperatorMode, leaves
from shardmesh.parallel import head
from shardmesh.tensor import tiled_loss
from shardmesh.tensor.logits import DeferredLogits
from tests import models
from tests.tp.parity import close, close_gradients, whole

WORDS, LENGTH = 1031, 19
MESHES = [{"dp": 1}, {"cp": 2}, {"tp": 2}, {"cp": 2, "tp": 2}]


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    monkeypatch.setattr(head, "_LARGE", 0)
    monkeypatch.setattr(tiled_loss, "_TOKENS", {"cpu": 7, "cuda": 7})
    monkeypatch.setattr(tiled_loss, "_PIECE", 3 * WORDS)


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, 6), nn.Linear(6, WORDS)

    def forward(self, ids):
        return self.head(self.embed(ids).sin())


def sharded(model, sizes, config=None):
    return sm.shard(copy.deepcopy(model), sizes, config, tp_plan={"head": "colwise"} if "tp" in sizes else None)


def batch(device="cpu"):
    ids = models.tokens(0, length=LENGTH).to(device)
    return ids, (ids * 17).masked_fill(ids % 3 == 0, -100)


class Squares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square().mean()

    @staticmethod
    def backward(ctx, grad):
        return grad * 2 * ctx.saved_tensors[0] / ctx.saved_tensors[0].numel()


def written_through_a_view(x, y):
    doubled, flat = 2 * x, x.view(-1, WORDS)
    x.mul_(0.5)
    return F.cross_entropy(flat, y.flatten()) + F.cross_entropy(doubled.transpose(1, 2), y)


TILED = [
    lambda x, y: F.cross_entropy(x.float().view(-1, WORDS), y.view(-1)),
    lambda x, y: F.cross_entropy(x[..., :-1, :].contiguous().flatten(0, 1), y[:, 1:].flatten(), reduction="sum") / 7,
    lambda x, y: nn.CrossEntropyLoss(label_smoothing=0.1)(torch.tanh(x / 3).transpose(1, 2) * 3, y),
    lambda x, y: F.cross_entropy(x.permute(0, 2, 1), y, reduction="none").square().mean(),
    lambda x, y: F.cross_entropy(x[1], y[1].abs(), ignore_index=100),
    lambda x, y: F.cross_entropy(x[0], y[0] * 0 - 100).nan_to_num(),
]
WHOLE = [
    lambda x, y: x.log_softmax(-1)[..., :5].mean() + F.cross_entropy(x.transpose(1, 2), y),
    lambda x, y: F.cross_entropy(x[y >= 0], y[y >= 0]),
    lambda x, y: F.cross_entropy(x[..., :1030].flatten(0, 1), y.flatten(), torch.linspace(1, 2, 1030, device=x.device)),
    lambda x, y: Squares.apply(x),
    written_through_a_view,
]


def losses_match(world, plain, sizes, device="cpu"):
    model, reference, (ids, labels) = sharded(plain.to(device), sizes), plain, batch(device)
    for loss_of in TILED + WHOLE:
        logits = model(ids)
        assert type(logits) is DeferredLogits
        loss, expected = loss_of(logits, labels), loss_of(reference(ids), labels)
        assert (type(logits) is DeferredLogits) == (loss_of in TILED)
        for each in (loss, expected):
            each.backward(retain_graph=True)
            each.backward()
        close(loss, expected)
        close_gradients(model, reference)
        model.zero_grad()
        reference.zero_grad()


@pytest.mark.parametrize("sizes", MESHES, ids=str)
def test_losses_and_gradients_are_those_of_one_process(ranks, sizes):
    ranks(losses_match, torch.Size(sizes.values()).numel(), Tiny(), sizes)


@pytest.mark.cuda
@pytest.mark.parametrize("sizes", [MESHES[0], MESHES[-1]], ids=str)
def test_on_gpus(gpus, sizes):
    gpus(losses_match, torch.Size(sizes.values()).numel(), Tiny(), sizes, "cuda", backend="simulated")


class Largest(OperatorMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        sizes = [x.numel() for x in leaves(result) if type(x) is torch.Tensor and not x.is_meta]
        self.elements = max([self.elements, *sizes])
        return result


@pytest.mark.parametrize("sizes", [{"dp": 2}, {"cp": 2}, {"tp": 2}], ids=str)
def test_a_language_model_never_holds_its_logits_until_they_are_read(ranks, sizes):
    plain, ids = models.llama(vocab_size=WORDS, tie_word_embeddings=True), models.tokens(0, length=64)
    reference = copy.deepcopy(plain)
    (expected := reference(ids, labels=ids)).loss.backward()

    def run(world):
        model = sm.shard(copy.deepcopy(plain), sizes, sm.FSDPConfig(activation_checkpointing=True))
        with Largest() as largest:
            output = model(ids, labels=ids)
            output.loss.backward()
        assert largest.elements < expected.logits.numel() // 2
        close(output.loss, expected.loss)
        close_gradients(model, reference)
        with torch.inference_mode():
            close(model(ids, labels=ids).loss, expected.loss)
        torch.optim.SGD(model.parameters(), 1.0).step()
        close(whole(output.logits.detach()), expected.logits)
        assert "forward" not in vars(sm.unshard(model).lm_head)

    ranks(run, 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(ranks, dtype):
    plain, (ids, labels) = Tiny(), batch()

    def run(world):
        models = sharded(plain, {"dp": 1}), copy.deepcopy(plain)
        with torch.autocast("cpu", dtype):
            losses = [F.cross_entropy(model(ids).flatten(0, 1), labels.flatten()) for model in models]
        (1024 * sum(losses)).backward()
        torch.testing.assert_close(*losses)
        for ours, theirs in zip(*(model.parameters() for model in models)):
            assert (whole(ours.grad) - theirs.grad).norm() < 0.02 * theirs.grad.norm()

    ranks(run, 1)


def test_a_penalty_on_the_gradient(ranks):
    plain, x, (_, labels) = nn.Sequential(nn.Linear(6, WORDS)), torch.randn(2, LENGTH, 6), batch()

    def run(world):
        models = sm.shard(copy.deepcopy(plain), {"dp": 1}), copy.deepcopy(plain)
        for model in models:
            loss = F.cross_entropy(model(own := x.clone().requires_grad_()).transpose(1, 2), labels)
            torch.autograd.grad(loss, own, create_graph=True)[0].square().sum().backward()
        close_gradients(*models)

    ranks(run, 1)


def test_as_an_operand_of_a_dtensor_and_with_other_labels(ranks):
    plain, (ids, labels) = Tiny(), batch()

    def run(world):
        model = sharded(plain, {"cp": 2})
        close(model(ids).sin() + model(ids), (expected := plain(ids)).sin() + expected)
        close(model(ids).full_tensor(), expected)
        with pytest.raises(sm.RankMismatchError, match="same batch"):
            F.cross_entropy(model(ids).transpose(1, 2), labels.roll(world.rank))

    ranks(run, 2)


def test_only_a_head_defers_and_a_loaded_model_has_one(ranks, tmp_path):
    plain, ids = models.llama(vocab_size=WORDS, intermediate_size=2 * WORDS), models.tokens(0, length=32)
    plain.save_pretrained(tmp_path)
    assert head.find_head(plain.model, list(plain.model.layers)) is None

    def run(world):
        logits = sm.from_pretrained(type(plain), tmp_path, {"cp": 2})(ids).logits
        assert type(logits) is DeferredLogits
        close(logits.full_tensor(), plain(ids).logits)

    ranks(run, 2)
