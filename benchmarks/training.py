"""A training step beside FSDP2, DDP and the same step with no communication; with --memory, the peak memory.

Every contender trains the same float32 model on the same batches with fused AdamW, and their losses are compared.
On an AMD processor with AVX-512 our layers multiply with oneDNN, which PyTorch's do not. The "same-kernels" contenders
turn that off, so they show what the sharding alone costs.
"""

import argparse
import os
import time
from collections.abc import Callable

import psutil
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import shardmesh as sm
from benchmarks.harness import PeakMemory, headline, interleave, print_table

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTENDERS = [
    *("compute", "ddp", "fsdp2", "fsdp2-keep", "fsdp2-on-shardmesh"),
    *("shardmesh", "shardmesh-same-kernels", "gloo", "gloo-same-kernels", "gloo-keep-same-kernels"),
]


def small_llama() -> torch.nn.Module:
    torch.manual_seed(0)
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
    sizes = {"num_hidden_layers": 6, "hidden_size": 512, "intermediate_size": 1408, "vocab_size": 4096}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**heads, **sizes))


def build(name: str) -> torch.nn.Module:
    transformers.logging.disable_progress_bar()
    if name == "llama":
        return small_llama()
    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32).train()


def trainer(name: str, world: sm.Group, args: argparse.Namespace, losses: list[float]) -> Callable[[], None]:
    """Sets a contender up, and returns its step."""
    device = sm.device() if args.device == "cuda" else torch.device("cpu")
    model = build(args.model).to(device)
    vocabulary, reshard = model.config.vocab_size, "keep" not in name and name != "fsdp2-on-shardmesh"
    if name.startswith(("fsdp2", "ddp")) and not dist.is_initialized():
        dist.init_process_group("nccl" if torch.cuda.device_count() >= world.size and device.type == "cuda" else "gloo")
    if name.startswith("fsdp2"):
        group = dist.new_group(backend="shardmesh") if name.endswith("shardmesh") else dist.group.WORLD
        mesh = DeviceMesh.from_group(group, device.type)
        for layer in model.model.layers:
            fully_shard(layer, mesh=mesh, reshard_after_forward=reshard)
        fully_shard(model, mesh=mesh)
    elif name == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    elif name != "compute":
        group = world.subgroup(range(world.size), backend="gloo") if name.startswith("gloo") else world
        model = sm.FSDP(model, sm.FSDPConfig(reshard_after_forward=reshard), group)
    parameters = list(model.parameters())
    updated = [p.detach().tensor_split(world.size)[world.rank] for p in parameters] if name == "compute" else parameters
    optimizer = torch.optim.AdamW(updated, lr=1e-5, fused=True)
    batches = torch.Generator().manual_seed(world.rank)

    def step() -> None:
        torch.backends.mkldnn.enabled = not name.endswith("same-kernels")
        batch = torch.randint(vocabulary, (max(1, args.tokens // 128), min(128, args.tokens)), generator=batches).to(
            device
        )
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        if name == "compute":
            for part, parameter in zip(updated, parameters):
                part.grad, parameter.grad = parameter.grad.tensor_split(world.size)[world.rank], None
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        world.barrier()  # a step takes as long as its slowest rank

    return step


def time_steps(world: sm.Group, args: argparse.Namespace) -> dict[str, float]:
    losses: dict[str, list[float]] = {name: [] for name in args.contenders}
    steps = {name: trainer(name, world, args, losses[name]) for name in args.contenders}
    seconds = interleave(steps, rounds=args.rounds, warmup=args.warmup, sync=world.barrier)
    trained = [losses[name] for name in args.contenders if name != "compute"]
    for other in trained[1:]:
        torch.testing.assert_close(other, trained[0], rtol=1e-4, atol=0)
    return seconds


def peak_memory(world: sm.Group, name: str, args: argparse.Namespace) -> tuple[int, int]:
    """The peak over loading and three steps, summed over ranks, and the bytes of weights, gradients and moments."""
    pids = [*world.all_gather_object(os.getpid()), psutil.Process().ppid()]  # ranks share pages with their launcher
    with PeakMemory(pids if world.rank == 0 and args.device == "cpu" else [], interval=0.05) as memory:
        step = trainer(name, world, args, [])
        for _ in range(3):
            step()
        time.sleep(0.1)
    peak = sum(world.all_gather_object(torch.cuda.max_memory_allocated())) if args.device == "cuda" else memory.peak
    return peak, 16 * sum(p.numel() for p in build(args.model).parameters())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["llama", "smollm2"], default="llama")
    parser.add_argument("--tokens", type=int, default=128, help="for each rank, in sequences of 128")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--warmup", type=int, default=2)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--memory", action="store_true")
    args = parser.parse_args()
    title = f"{args.model}, {args.tokens} tokens on each of {args.ranks} {args.device} ranks"
    if args.memory:
        peaks = {name: sm.spawn(peak_memory, args.ranks, name, args)[0] for name in args.contenders}
        rows = [(name, peak / 2**30, (peak - state) / 2**30) for name, (peak, state) in peaks.items()]
        print_table(f"Peak memory: {title}", ["contender", "GiB", "above the training state"], rows, "transformers")
        return
    seconds = sm.spawn(time_steps, args.ranks, args)[0]
    fsdp2 = min((seconds[name] for name in ("fsdp2", "fsdp2-keep") if name in seconds), default=torch.nan)
    rows = [(name, 1e3 * t, t / seconds.get("compute", torch.nan), fsdp2 / t) for name, t in seconds.items()]
    header = ["contender", "ms", "time / compute", "better FSDP2 / time"]
    print_table(f"Step time: {title}", header, rows, "transformers")
    if "shardmesh" in seconds and fsdp2 > 0:
        name = {"llama": "small Llama", "smollm2": "SmolLM2"}[args.model]
        headline(f"FSDP step, {name}, {args.tokens:,} tokens / FSDP2", fsdp2 / seconds["shardmesh"])


if __name__ == "__main__":
    main()
