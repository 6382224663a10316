"""Training steps of other architectures and settings, and what is done to a sharded model between steps."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import peft
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, parallel

import shardmesh as sm
from benchmarks.wide import Case

SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 4}


class Specks(nn.Sequential):
    def __init__(self, blocks: int = 20) -> None:
        super().__init__(*[nn.Sequential(*[nn.Linear(8, 8) for _ in range(50)]) for _ in range(blocks)])


def models() -> dict[str, tuple[Callable[[], nn.Module], torch.Tensor]]:
    torch.manual_seed(0)
    hf, tokens = transformers, torch.randint(1000, (2, 32))
    resnet = hf.ResNetConfig(embedding_size=32, hidden_sizes=[64, 128, 256, 512], depths=[1, 2, 2, 1])
    return {
        "BERT": (lambda: hf.BertModel(hf.BertConfig(vocab_size=8000, **SIZES), add_pooling_layer=False), tokens),
        "ViT": (lambda: hf.ViTModel(hf.ViTConfig(image_size=96, **SIZES), False), torch.randn(2, 3, 96, 96)),
        "ResNet": (lambda: hf.ResNetModel(resnet), torch.randn(4, 3, 64, 64)),
        "2,000 tiny parameters": (Specks, torch.randn(4, 8)),
        "Qwen3": (lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(vocab_size=8000, num_key_value_heads=2, **SIZES)), tokens),
    }


def with_fsdp2(model: nn.Module, dtype: torch.dtype | None = None) -> Any:
    """FSDP2 at its fastest: the same units, never resharded."""
    lists = [model] if isinstance(model, Specks) else [m for m in model.modules() if isinstance(m, nn.ModuleList)]
    for module in [*(block for blocks in lists for block in blocks), model]:
        fully_shard(module, reshard_after_forward=False, mp_policy=MixedPrecisionPolicy(dtype))
    return model


def backward(model: nn.Module, batch: torch.Tensor) -> None:
    output = model(batch)
    (output if isinstance(output, torch.Tensor) else output[0]).float().square().mean().backward()


def stepper(model: Any, batch: torch.Tensor, micro_batches: int = 1) -> Callable[[], None]:
    # PyTorch's fused AdamW cannot mix its DTensors with plain tensors in one group.
    groups = [[p for p in model.parameters() if isinstance(p, DTensor) is kind] for kind in (True, False)]
    optimizer = torch.optim.AdamW([{"params": group} for group in groups if group], lr=1e-6, fused=True)

    def step() -> None:
        for left in reversed(range(micro_batches)):
            if micro_batches > 1 and hasattr(model, "set_requires_gradient_sync"):
                model.set_requires_gradient_sync(not left)
                model.set_reshard_after_backward(not left)
            backward(model, batch)
        optimizer.step()
        optimizer.zero_grad()

    return step


def steps(world: sm.Group) -> Iterator[Case]:
    for name, (build, batch) in models().items():
        for dtype in (None, torch.bfloat16) if name == "Qwen3" else (None,):
            pair = sm.FSDP(build(), sm.FSDPConfig(compute_dtype=dtype)), with_fsdp2(build(), dtype)
            yield Case(f"step, {name}{', bfloat16' * bool(dtype)}", *(stepper(each, batch) for each in pair), rounds=7)


def settings(world: sm.Group) -> Iterator[Case]:
    build, batch = models()["Qwen3"]

    def case(name: str, ours: nn.Module, theirs: nn.Module, micro_batches: int = 1) -> Case:
        return Case(f"step, {name}", *(stepper(model, batch, micro_batches) for model in (ours, theirs)), rounds=7)

    def sharded(**fields: Any) -> nn.Module:
        return sm.FSDP(build(), sm.FSDPConfig(**fields))

    def adapted() -> nn.Module:
        return peft.get_peft_model(build(), peft.LoraConfig(target_modules=["q_proj", "v_proj"]))

    (recomputing := build()).activation_checkpointing_enable()
    replicated = nn.parallel.DistributedDataParallel(build(), gradient_as_bucket_view=True)
    yield case("activation checkpointing", sharded(activation_checkpointing=True), with_fsdp2(recomputing))
    yield case("layerwise", sharded(strategy="layerwise"), with_fsdp2(build()))
    yield case("replicated, against DDP", sharded(strategy="replicate"), replicated)
    yield case("4 micro-batches", sharded(), with_fsdp2(build()), 4)
    yield case("LoRA", sm.FSDP(adapted()), with_fsdp2(adapted()))

    build, batch = models()["BERT"]
    columns, rows = (
        ("attention.self.query", "attention.self.key", "attention.self.value", "intermediate.dense"),
        (
            "attention.output.dense",
            "output.dense",
        ),
    )
    plan: dict[str, Any] = {f"encoder.layer.*.{name}": parallel.ColwiseParallel() for name in columns}
    plan |= {f"encoder.layer.*.{name}": parallel.RowwiseParallel() for name in rows}
    splits = (
        partial(sm.parallelize, mesh=sm.DeviceMesh()),
        partial(
            parallel.parallelize_module, device_mesh=dist.init_device_mesh("cpu", (world.size,)), parallelize_plan=plan
        ),
    )
    yield case("BERT, tensor parallel", *(split(build()) for split in splits))
    yield on_copies("parallelize", build(), *splits)


def on_copies(name: str, model: nn.Module, *calls: Callable[[nn.Module], object]) -> Case:
    """For calls that use a model up. Making the copies, and freeing the results, is not timed."""
    copies, results = [copy.deepcopy(model) for _ in range(12)], []
    return Case(name, *(lambda call=call: results.append(call(copies.pop())) for call in calls), rounds=5)


def updates(world: sm.Group) -> Iterator[Case]:
    build, batch = models()["Qwen3"]
    shards = sm.FSDP, with_fsdp2
    yield on_copies("sharding a model", build(), *shards)
    starts = (lambda model, shard=shard: stepper(sharded := shard(model), batch)() or sharded for shard in shards)
    yield on_copies("sharding a model, and its first step", build(), *starts)
    yield on_copies("sharding 2,000 tiny parameters", Specks(), *shards)
    pair = sm.FSDP(build()), with_fsdp2(build())
    for model in pair:
        backward(model, batch)
    optimizers: dict[str, Any] = {
        "AdamW, default": torch.optim.AdamW,
        "AdamW, foreach": partial(torch.optim.AdamW, foreach=True),
        "AdamW, fused": partial(torch.optim.AdamW, fused=True),
        "SGD with momentum": partial(torch.optim.SGD, momentum=0.9),
        "Muon": lambda parameters, lr: torch.optim.Muon([p for p in parameters if p.ndim == 2][1:8], lr=lr),
    }
    for name, make in optimizers.items():
        yield Case(name, *(make(list(model.parameters()), lr=1e-6).step for model in pair), rounds=21)
    yield Case("clip_grad_norm_", *(partial(nn.utils.clip_grad_norm_, list(m.parameters()), 1.0) for m in pair))
    yield Case("state_dict", *(model.state_dict for model in pair), calls=10)
    states = [{name: x.clone() for name, x in model.state_dict().items()} for model in pair]
    yield Case("load_state_dict", *(partial(model.load_state_dict, state) for model, state in zip(pair, states)))
    yield Case(
        "a state dict of whole tensors",
        lambda: {name: x.full_tensor() for name, x in pair[0].state_dict().items()},
        partial(get_model_state_dict, pair[1], options=StateDictOptions(full_state_dict=True)),
    )
    generate = (partial(model.generate, batch, min_new_tokens=16, max_new_tokens=16) for model in pair)
    yield Case("generate, 16 tokens", *generate, rounds=5)
