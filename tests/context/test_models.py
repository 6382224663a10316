"""Models under the axis "cp", against one process."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import shardmesh as sm
from tests import models
from tests.tp.parity import close, close_gradients, randomised, whole
from tests.zoo.shrinking import build

pytestmark = pytest.mark.filterwarnings("ignore")


def labelled(index, length=11):
    ids = models.tokens(index, length=length)
    return {"input_ids": ids, "labels": ids}


def padded(index):
    batch = labelled(index)
    mask = torch.ones_like(batch["input_ids"])
    mask[0, 4:] = mask[1, :3] = 0
    return batch | {"attention_mask": mask, "labels": batch["labels"].masked_fill(mask == 0, -100)}


def packed(index):
    positions = torch.cat([torch.arange(3), torch.arange(8)]).expand(2, -1)
    return labelled(index) | {"position_ids": positions, "use_cache": False}


def embedded(index):
    values = torch.randn(2, 11, 24, generator=torch.Generator().manual_seed(index))
    return {"inputs_embeds": values, "labels": labelled(index)["labels"]}


def translated(index):
    return padded(index) | {"labels": models.tokens(index + 9, length=5)}


def t5():
    sizes = {"d_model": 12, "d_kv": 4, "d_ff": 17, "num_layers": 2, "num_heads": 3, "vocab_size": models.VOCABULARY}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    )


def bert():
    sizes = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 17}
    config = transformers.BertConfig(**sizes, vocab_size=models.VOCABULARY)
    return transformers.BertForMaskedLM(config).eval()


def lora():
    return peft.get_peft_model(models.llama(), peft.LoraConfig(r=2, target_modules="all-linear"))


def recomputing(reentrant):
    model = models.llama()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def train(world, model, sizes, batch_of, config=None, device="cpu"):
    """Two steps of SGD, with the loss and every gradient compared."""
    mesh = sm.DeviceMesh(sizes)
    reference, model = copy.deepcopy(model).to(device), sm.shard(copy.deepcopy(model).to(device), mesh, config)
    optimizers = [torch.optim.SGD(each.parameters(), 0.02) for each in (model, reference)]
    for step in range(2):
        batches = [transformers.BatchEncoding(batch_of(9 * step + at)).to(device) for at in range(mesh.data_size)]
        expected = [reference(**batch).loss for batch in batches]
        (sum(expected) / len(expected)).backward()
        loss = model(**batches[mesh.data_rank]).loss
        loss.backward()
        assert type(loss) is torch.Tensor
        close(loss, expected[mesh.data_rank], "loss")
        close_gradients(model, reference)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def check(ranks, make, sizes, batch_of=labelled, config=None, **options):
    torch.manual_seed(0)
    ranks(train, torch.Size(sizes.values()).numel(), randomised(make()), sizes, batch_of, config, **options)


CASES = {
    "padding": (models.llama, padded),
    "packed rows": (models.llama, packed),
    "embeddings given": (models.llama, embedded),
    "fewer tokens than ranks": (models.llama, lambda index: {k: x[:1] for k, x in labelled(index, 2).items()}),
    "eager attention": (lambda: models.llama(attn_implementation="eager"), padded),
    "fewer heads than ranks": (lambda: models.llama(num_attention_heads=1, num_key_value_heads=1), labelled),
    "sliding window": (lambda: build("mistral"), labelled),
    "ALiBi": (lambda: build("bloom"), padded),
    "recurrent state": (lambda: build("mamba"), labelled),
    "encoder": (bert, padded),
    "encoder-decoder": (t5, translated),
    "checkpointing": (lambda: recomputing(False), labelled),
    "reentrant checkpointing": (lambda: recomputing(True), labelled),
}


@pytest.mark.parametrize("case", CASES)
def test_loss_and_gradients_are_those_of_one_process(ranks, case):
    make, batch_of = CASES[case]
    check(ranks, make, {"cp": 3}, batch_of)


@pytest.mark.parametrize(
    ("make", "sizes"),
    [(lora, {"cp": 2, "dp": 2}), (models.llama, {"replica": 2, "cp": 2}), (lora, {"dp": 2, "cp": 2, "tp": 2})],
)
def test_with_other_axes_and_recomputation(ranks, make, sizes):
    check(ranks, make, sizes, config=sm.FSDPConfig(activation_checkpointing=make is lora))


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_between_processes(ranks, backend):
    check(ranks, models.llama, {"dp": 2, "cp": 2}, backend=backend)


@pytest.mark.cuda
@pytest.mark.parametrize("sizes", [{"dp": 2, "cp": 2}, {"cp": 2, "tp": 2}], ids=str)
def test_on_gpus(gpus, sizes):
    gpus(train, 4, randomised(models.llama()), sizes, padded, sm.FSDPConfig(activation_checkpointing=True), "cuda")


@pytest.mark.parametrize("sizes", [{"cp": 2}, {"cp": 2, "tp": 2}], ids=str)
def test_only_attention_communicates_and_nothing_whole_is_kept(ranks, sizes):
    plain, length = models.llama(), 46

    def run(world):
        model, kept = sm.shard(copy.deepcopy(plain), sizes), []
        model(**labelled(0, length))
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x)
        with sm.comm.record() as calls:
            with hooks:
                loss = model(**labelled(0, length)).loss
            loss.backward()
        long = [shape for shape in kept if length in shape[1:] or 2 * length in shape]
        assert long and max(shape.numel() for shape in long) < 2 * length * 24
        among = [call for call in calls if call.ranks == model.sharding_mesh["cp"].ranks and call.group != "fsdp"]
        assert {call.name for call in among if call.bytes > 256} == {"all_to_all"}

    ranks(run, torch.Size(sizes.values()).numel())


def test_dropout_is_that_of_one_process(ranks):
    plain = models.gpt2(resid_pdrop=0.2, embd_pdrop=0.2, attn_pdrop=0.2)
    torch.manual_seed(5)
    (expected := (reference := copy.deepcopy(plain))(**labelled(0)).loss).backward()

    def run(world):
        model = sm.shard(copy.deepcopy(plain), {"cp": 2}, sm.FSDPConfig(activation_checkpointing=True))
        torch.manual_seed(5 + world.rank)
        (loss := model(**labelled(0)).loss).backward()
        close(loss, expected)
        close_gradients(model, reference)

    ranks(run, 2)


def test_mixed_precision(ranks):
    plain = models.llama(initializer_range=0.05)
    reference = copy.deepcopy(plain)
    (expected := reference(**labelled(0)).loss).backward()

    def run(world):
        model = sm.shard(copy.deepcopy(plain), {"cp": 2}, sm.FSDPConfig(compute_dtype=torch.bfloat16))
        output = model(**labelled(0))
        output.loss.backward()
        assert output.logits.dtype is torch.bfloat16
        torch.testing.assert_close(output.loss, expected, rtol=1e-2, atol=0)
        for ours, theirs in zip(model.parameters(), reference.parameters()):
            assert (whole(ours.grad) - theirs.grad).norm() < 0.05 * theirs.grad.norm()

    ranks(run, 2)


def test_generate_checkpoints_copies_and_unshard(ranks, tmp_path):
    plain, other, ids = models.llama().eval(), models.llama().eval(), models.tokens(0)
    options = {"do_sample": False, "max_new_tokens": 4}
    tokens, logits = plain.generate(ids, **options), plain(ids).logits

    def run(world):
        model = sm.shard(copy.deepcopy(plain), {"cp": 2, "tp": 2})
        assert torch.equal(model.generate(ids, **options), tokens)
        close(copy.deepcopy(model)(ids).logits, logits)
        sm.save(tmp_path / "saved", model)
        loaded = sm.shard(copy.deepcopy(other), {"dp": 2, "cp": 2})
        sm.load(tmp_path / "saved", loaded)
        close(loaded(ids).logits, logits)
        assert torch.equal(sm.unshard(model)(ids).logits, logits)

    ranks(run, 4)


@pytest.mark.parametrize("what", ["ids", "ids of a part", "labels"])
def test_ranks_with_other_batches_are_refused(ranks, what):
    plain = models.llama()

    def run(world):
        model = sm.shard(copy.deepcopy(plain), {"cp": 2, "tp": 2})
        same, own = models.tokens(0), models.tokens(model.sharding_mesh.coords[0])
        with pytest.raises(sm.RankMismatchError, match="same batch"):
            if what == "labels":
                F.cross_entropy(model(same).logits.flatten(0, 1), own.flatten())
            (model if what == "ids" else model.model)(own)

    ranks(run, 4)


class Doubling(nn.Linear):
    def forward(self, x):
        return super().forward(x.mul_(2))


class Mixed(nn.Module):
    """A block that writes its argument, PyTorch's own layers, and weights that are used in more than one way."""

    def __init__(self):
        super().__init__()
        attention = nn.TransformerEncoderLayer(6, 2, 7, dropout=0.0, batch_first=True)
        self.blocks, self.memory = nn.ModuleList([Doubling(6, 6), attention]), nn.GRU(6, 6, batch_first=True)
        self.head = nn.Linear(6, 6)

    def forward(self, x):
        x = x.sin()
        y = self.memory(self.blocks[1](self.blocks[0](x)) + x)[0]
        return (self.head(y + self.blocks[0](y.clone())).square().mean() + self.head(x[:, 0]).sum()) / 9


def test_a_model_of_ones_own(ranks):
    plain, x = Mixed(), torch.randn(2, 7, 6)
    (expected := (reference := copy.deepcopy(plain))(x)).backward()

    def run(world):
        model = sm.shard(copy.deepcopy(plain), {"cp": 2})
        (loss := model(x)).backward()
        close(loss, expected)
        close_gradients(model, reference)

    ranks(run, 2)
