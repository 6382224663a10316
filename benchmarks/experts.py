"""A training step of a small Qwen3-MoE, beside transformers' expert parallelism.

python -m benchmarks.experts [--ranks 2] [--tokens 256]
"""

import argparse
import functools
import os
import tempfile
from collections.abc import Callable

import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor
from transformers.distributed import DistributedConfig

import shardmesh as sm
from benchmarks.harness import headline, interleave, print_table
from benchmarks.tensor_parallel import without_onednn

CONTENDERS = {
    "shardmesh": 'shardmesh, "ep"',
    "shardmesh-same-kernels": 'shardmesh, "ep", with oneDNN switched off',
    "gloo": 'shardmesh, "ep" over Gloo',
    "gloo-same-kernels": 'shardmesh, "ep" over Gloo, with oneDNN switched off',
    "fsdp": 'shardmesh, "dp"',
    "transformers": "transformers, ep_size = fsdp_size = ranks",
}
VOCABULARY = 4096
transformers.logging.disable_progress_bar()


def save_model(folder: str) -> None:
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 512, "num_hidden_layers": 4, "num_attention_heads": 8}
    experts = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
    transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes, **experts)).save_pretrained(folder)


def load_model(name: str, world: sm.Group, folder: str, device: torch.device) -> torch.nn.Module:
    if name == "transformers":
        config = DistributedConfig(fsdp_size=world.size, ep_size=world.size)
        return transformers.Qwen3MoeForCausalLM.from_pretrained(folder, distributed_config=config).train()
    model = transformers.Qwen3MoeForCausalLM.from_pretrained(folder).to(device).train()
    group = world.subgroup(range(world.size), backend="gloo") if name == "gloo" else world
    return sm.shard(model, sm.DeviceMesh({"dp" if name == "fsdp" else "ep": -1}, group))


def trainer(model: torch.nn.Module, ids: torch.Tensor, losses: list[float]) -> Callable[[], None]:
    # PyTorch's fused AdamW cannot mix DTensors of different meshes in one group.
    groups: dict[object, list[torch.Tensor]] = {}
    for parameter in model.parameters():
        groups.setdefault(parameter.device_mesh if isinstance(parameter, DTensor) else None, []).append(parameter)
    optimizer = torch.optim.AdamW([{"params": group} for group in groups.values()], lr=1e-5, fused=True)

    def step() -> None:
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    return step


def measure(world: sm.Group, args: argparse.Namespace, folder: str) -> dict[str, float]:
    device = sm.device() if torch.cuda.device_count() >= world.size else torch.device("cpu")
    os.environ.update(RANK=str(world.rank), LOCAL_RANK=str(world.rank), WORLD_SIZE=str(world.size))
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", rank=world.rank, world_size=world.size)
    ids = torch.randint(VOCABULARY, (1, args.tokens), generator=torch.Generator().manual_seed(world.rank)).to(device)
    steps, trainers, losses = {}, {}, {}
    for name in args.contenders:
        base = name.removesuffix("-same-kernels")  # which takes turns with it on one model
        if base not in trainers:
            trainers[base] = trainer(load_model(base, world, folder, device), ids, losses.setdefault(base, []))
        steps[name] = trainers[base] if name == base else functools.partial(without_onednn, trainers[base])
    seconds = interleave(steps, rounds=args.rounds, sync=world.barrier)
    first, *others = losses.values()
    for other in others:
        torch.testing.assert_close(other[:2], first[:2], rtol=1e-3, atol=0)
    dist.destroy_process_group()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--contenders", nargs="+", choices=list(CONTENDERS), default=list(CONTENDERS))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=256, help="for each rank")
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder)
        seconds = sm.spawn(measure, args.ranks, args, folder)[0]
    peer = seconds.get("transformers", max(seconds.values()))
    rows = [(CONTENDERS[name], time * 1e3, peer / time) for name, time in seconds.items()]
    title = f"Qwen3-MoE, {args.tokens} tokens on each of {args.ranks} ranks"
    print_table(title, ["", "ms a step", "times as fast"], rows, "transformers")
    if {"shardmesh", "transformers"} <= seconds.keys():
        headline("Expert-parallel step / transformers'", peer / seconds["shardmesh"])


if __name__ == "__main__":
    main()
