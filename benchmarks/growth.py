"""Whether time and memory grow in proportion to a model, and whether a long run leaks."""

import gc
import time

import psutil
import torch
from torch import nn

import shardmesh as sm
from benchmarks.harness import print_table, pss


def model_of(blocks: int, width: int) -> nn.Module:
    return nn.Sequential(
        *[nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width)) for _ in range(blocks)]
    )


def train(model: nn.Module, optimizer: torch.optim.Optimizer, batch: torch.Tensor) -> None:
    model(batch).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def size(world: sm.Group, blocks: int, width: int) -> tuple[float, float, float]:
    torch.optim.AdamW([torch.ones(1)])  # its first use imports a good part of PyTorch
    before, plain, start = pss(), model_of(blocks, width), time.perf_counter()
    model = sm.FSDP(plain)
    sharding = time.perf_counter() - start
    optimizer, steps = torch.optim.AdamW(model.parameters(), fused=True), []
    for _ in range(4):
        start = time.perf_counter()
        train(model, optimizer, torch.randn(16, width))
        steps.append(time.perf_counter() - start)
    return 1e3 * sharding, 1e3 * min(steps), sum(world.all_gather_object(pss() - before)) / 2**20


def long_run(world: sm.Group) -> list[tuple[int, float, int, int]]:
    mesh = sm.DeviceMesh({"dp": 2, "tp": -1})
    model = model_of(2, 32)
    model = sm.FSDP(sm.parallelize(model, mesh["tp"]) if world.size > 2 else model, mesh=mesh["dp"])
    optimizer, rows = torch.optim.AdamW(model.parameters(), fused=True), []
    for step in range(1, 2001):
        train(model, optimizer, torch.randn(1 + step % 7, 32, generator=torch.Generator().manual_seed(step)))
        if step in (200, 2000):
            gc.collect()
            process = psutil.Process()
            rows.append((step, process.memory_info().rss / 2**20, len(gc.get_objects()), process.num_fds()))
    return rows


def main() -> None:
    sizes = [(20, 512), (200, 512), (200, 8), (2000, 8)]
    rows = [(f"{4 * blocks:,}", width, *sm.spawn(size, 2, blocks, width)[0]) for blocks, width in sizes]
    print_table("FSDP on 2 ranks", ["parameters", "width", "sharding, ms", "step, ms", "memory, MiB"], rows)
    runs = {"FSDP": (2, "shm"), "FSDP over Gloo": (2, "gloo"), "FSDP and TP": (4, "shm")}
    rows = [(name, *row) for name, (n, way) in runs.items() for row in sm.spawn(long_run, n, backend=way)[0]]
    print_table("A long run, on the first rank", ["", "step", "resident MiB", "Python objects", "open files"], rows)


if __name__ == "__main__":
    main()
