"""Models, calls and sizes that nothing was tuned to, each beside PyTorch's way on Gloo. The worst ratio comes first."""

import argparse
import copy
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import shardmesh as sm
from benchmarks.harness import interleave, print_table

Case = tuple[str, Callable[[], object], Callable[[], object]]
SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 4}


class Specks(nn.Sequential):
    def __init__(self, blocks: int = 20) -> None:
        super().__init__(*[nn.Sequential(*[nn.Linear(8, 8) for _ in range(50)]) for _ in range(blocks)])


def models() -> dict[str, tuple[Callable[[], nn.Module], torch.Tensor]]:
    hf, tokens = transformers, torch.randint(1000, (2, 32))
    resnet = hf.ResNetConfig(embedding_size=32, hidden_sizes=[64, 128, 256, 512], depths=[1, 2, 2, 1])
    return {
        "BERT": (lambda: hf.BertModel(hf.BertConfig(vocab_size=8000, **SIZES), add_pooling_layer=False), tokens),
        "ViT": (lambda: hf.ViTModel(hf.ViTConfig(image_size=96, **SIZES), False), torch.randn(2, 3, 96, 96)),
        "ResNet": (lambda: hf.ResNetModel(resnet), torch.randn(4, 3, 64, 64)),
        "2,000 tiny parameters": (Specks, torch.randn(4, 8)),
        "Qwen3": (lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(vocab_size=8000, num_key_value_heads=2, **SIZES)), tokens),
    }


def with_fsdp2(model: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
    """FSDP2 at its fastest: the same units, never resharded."""
    lists = [model] if isinstance(model, Specks) else [m for m in model.modules() if isinstance(m, nn.ModuleList)]
    for module in [*(block for blocks in lists for block in blocks), model]:
        fully_shard(module, reshard_after_forward=False, mp_policy=MixedPrecisionPolicy(dtype))
    return model


def backward(model: nn.Module, batch: torch.Tensor) -> None:
    output = model(batch)
    (output if isinstance(output, torch.Tensor) else output[0]).float().square().mean().backward()


def stepper(model: nn.Module, batch: torch.Tensor) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

    def step() -> None:
        backward(model, batch)
        optimizer.step()
        optimizer.zero_grad()

    return step


def training(world: sm.Group) -> Iterator[Case]:
    for name, (build, batch) in models().items():
        for dtype in (None, torch.bfloat16) if name == "Qwen3" else (None,):
            pair = sm.FSDP(build(), sm.FSDPConfig(compute_dtype=dtype)), with_fsdp2(build(), dtype)
            yield f"step, {name}{', bfloat16' * bool(dtype)}", *(stepper(model, batch) for model in pair)


def updates(world: sm.Group) -> Iterator[Case]:
    build, batch = models()["Qwen3"]
    plain = build()
    yield "sharding a model", lambda: sm.FSDP(copy.deepcopy(plain)), lambda: with_fsdp2(copy.deepcopy(plain))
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
        yield name, *(make(list(model.parameters()), lr=1e-6).step for model in pair)
    yield "clip_grad_norm_", *(partial(nn.utils.clip_grad_norm_, list(m.parameters()), 1.0) for m in pair)
    yield "state_dict", *(model.state_dict for model in pair)
    yield "generate, 16 tokens", *(partial(m.generate, batch, min_new_tokens=16, max_new_tokens=16) for m in pair)


def collectives(world: sm.Group) -> Iterator[Case]:
    ours, theirs = world.subgroup([1, 0]), dist.new_group([0, 1])
    for size, count in (("40 B", 10), ("12 MB", 3_000_000)):
        x, parts = torch.zeros(count), [torch.zeros(count // 10) for _ in range(10)]
        out = [torch.empty_like(x) for _ in range(world.size)]

        def flattened(parts: list[torch.Tensor] = parts) -> None:
            dist.all_reduce(flat := torch.cat(parts))
            torch._foreach_copy_(parts, flat.chunk(10))

        yield (
            f"asynchronous all-reduce, {size}",
            lambda x=x: world.all_reduce_(x, async_op=True).wait(),
            lambda x=x: dist.all_reduce(x, async_op=True).wait(),
        )
        yield f"all-reduce of a list, {size}", partial(world.all_reduce_, parts), flattened
        yield (
            f"all-reduce in a subgroup, {size}",
            partial(ours.all_reduce_, x),
            partial(dist.all_reduce, x, group=theirs),
        )
        yield f"all_gather_list, {size}", partial(world.all_gather_list, x), partial(dist.all_gather, out, x)
        even = torch.zeros(count // world.size * world.size)
        exchange = partial(dist.all_to_all_single, torch.empty_like(even), even)
        yield f"all_to_all, {size}", partial(world.all_to_all, even), exchange
        root = world.rank == 0
        yield f"gather, {size}", partial(world.gather, x), partial(dist.gather, x, out if root else None)
        scatter = partial(dist.scatter, x, out if root else None)
        yield f"scatter, {size}", partial(world.scatter, torch.cat(out)), scatter

        def echo(send: Any, recv: Any, x: torch.Tensor = x) -> None:
            for source in range(2 * (world.rank < 2)):
                send(x, 1 - source) if world.rank == source else recv(x, source)

        mail = partial(echo, world.send, lambda _, source: world.recv(source))
        yield f"send and reply, {size}", mail, partial(echo, dist.send, dist.recv)
    yield "barrier", world.barrier, dist.barrier
    yield "all_gather_object", partial(world.all_gather_object, {}), partial(dist.all_gather_object, out, {})


def measure(world: sm.Group, families: list[str], rounds: int) -> list[tuple[str, float, float]]:
    dist.init_process_group("gloo")
    rows = []
    for family in families:
        for name, ours, theirs in FAMILIES[family](world):
            calls = 10 if family == "collectives" and "MB" not in name else 1
            warmup = 10 if family == "collectives" else 1  # glibc gives the first few large results fresh pages
            pair = {"ours": ours, "theirs": theirs}
            seconds = interleave(pair, rounds=rounds, calls=calls, warmup=warmup, sync=world.barrier)
            slowest = world.all_reduce(torch.tensor(list(seconds.values())), "max").tolist()
            rows.append((name + f", {world.size} ranks" * (world.size != 2), *slowest))
    dist.destroy_process_group()
    return rows


START = """
import sys, torch, torch.distributed as dist, torch.multiprocessing as mp
def theirs(rank, path):
    dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=2)
    dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()
if __name__ == "__main__" and sys.argv[1] == "theirs":
    mp.spawn(theirs, (sys.argv[2],), 2)
elif __name__ == "__main__":
    import shardmesh as sm
    sm.spawn(lambda world: world.all_reduce(torch.ones(1)), 2)
"""


def start_up() -> Iterator[tuple[str, float, float]]:
    def python(*arguments: str, cache: bool = True) -> None:
        with tempfile.TemporaryDirectory() as folder:
            extra = {"GLOO_SOCKET_IFNAME": "lo"} | ({} if cache else {"NUMBA_CACHE_DIR": folder})
            subprocess.run([sys.executable, *arguments, f"{folder}/store"], check=True, env=os.environ | extra)

    with tempfile.NamedTemporaryFile("w", suffix=".py") as script:
        print(START, file=script, flush=True)
        runs = {
            "import": partial(python, "-c", "from shardmesh import FSDP"),
            "their import": partial(python, "-c", "from torch.distributed.fsdp import fully_shard"),
            "warm": partial(python, script.name, "ours"),
            "cold": partial(python, script.name, "ours", cache=False),
            "theirs": partial(python, script.name, "theirs"),
        }
        seconds = interleave(runs, rounds=3, warmup=0)
    yield "import", seconds["import"], seconds["their import"]
    yield "starting 2 ranks", seconds["warm"], seconds["theirs"]
    yield "starting 2 ranks, empty Numba cache", seconds["cold"], seconds["theirs"]


FAMILIES = {"training": training, "updates": updates, "collectives": collectives}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*FAMILIES, "3-ranks", "start-up"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    chosen = args.only or [*FAMILIES, "3-ranks", "start-up"]
    rows = sm.spawn(measure, 2, [family for family in chosen if family in FAMILIES], args.rounds)[0]
    rows += sm.spawn(measure, 3, ["training"], 3)[0] if "3-ranks" in chosen else []
    rows += start_up() if "start-up" in chosen else []
    table = sorted(((name, 1e3 * a, 1e3 * b, b / a) for name, a, b in rows), key=lambda row: row[-1])
    print_table("On 2 ranks unless stated", ["", "shardmesh, ms", "PyTorch, ms", "speed-up"], table, "transformers")


if __name__ == "__main__":
    main()
