"""Tiny quantised models with LoRA, and one process that trains them with the libraries' own layers."""

import peft
import torch
import transformers
from torchao.quantization import Int8WeightOnlyConfig, PerGroup, PerTensor

import shardmesh as sm
from tests import models
from tests.fsdp.parity import whole

MESHES = {"dp": {"dp": 2}, "tp": {"tp": 2}, "dp-tp": {"dp": 2, "tp": 2}}
MODELS = {
    # Two ranks cut between blocks in the attention, and through one in the MLP.
    "even": lambda: models.llama(hidden_size=128, intermediate_size=192, num_attention_heads=4, num_hidden_layers=1),
    "odd": lambda: models.llama(num_hidden_layers=1, attention_bias=True),
    "gpt2": lambda: models.gpt2(n_layer=1),
}


def settings(name):
    if name.startswith("torchao"):
        options = {"torchao-groups": {"granularity": PerGroup(64)}, "torchao-tensor": {"granularity": PerTensor()}}
        return transformers.TorchAoConfig(Int8WeightOnlyConfig(set_inductor_config=False, **options.get(name, {})))
    if name == "llm-int8":
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=name[:3],
        bnb_4bit_use_double_quant="double" in name,
        bnb_4bit_quant_storage=torch.bfloat16 if "bf16" in name else torch.uint8,
    )


def add_lora(model, **options):
    """Both factors are random, and depend on nothing but the seed."""
    torch.manual_seed(1)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False, **options)
    )


def load_plain(folder, name=None, **options):
    options |= {"quantization_config": settings(name)} if name else {}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", **options).train()


def load_sharded(folder, mesh, name=None, config=None, prepare=add_lora, **options):
    options |= {"quantization_config": settings(name)} if name else {}
    return sm.from_pretrained(
        transformers.AutoModelForCausalLM, folder, mesh, config, prepare=prepare, **options
    ).train()


def size_of(mesh):
    return torch.Size(mesh.values()).numel()


def trainable(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def sgd(model):
    return torch.optim.SGD(trainable(model).values(), lr=0.02, momentum=0.9)


def train(model, steps=range(2), optimizer=None, batches=1, device="cpu"):
    """Returns the trained weights. A model that is not sharded takes this many `batches` at each step."""
    optimizer, mesh = optimizer or sgd(model), getattr(model, "sharding_mesh", None)
    indices = [mesh.data_rank] if mesh else range(batches)
    for step in steps:
        for index in indices:
            tokens = models.tokens(10 * step + index).to(device)
            (model(tokens, labels=tokens).loss / len(indices)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: whole(p.detach()).cpu() for name, p in trainable(model).items()}


def assert_all_close(results, expected, **tolerances):
    for result in results:
        torch.testing.assert_close(result, expected, **tolerances or {"rtol": 1e-4, "atol": 2e-5})


def assert_same_state(ours, theirs):
    """Bit for bit, in the form in which the library stores its weights."""

    def flat(model):
        return {
            f"{name}.{inner}": getattr(x, inner) if inner else x
            for name, x in model.state_dict().items()
            for inner in (["qdata", "scale", "zero_point"] if hasattr(x, "qdata") else [""])
        }

    ours, theirs = ({name: x.reshape(-1).view(torch.uint8) for name, x in flat(m).items()} for m in (ours, theirs))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
