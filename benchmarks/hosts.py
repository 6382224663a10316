"""How soon failures are reported, and calls across two hosts beside Gloo. Needs root: python -m benchmarks.hosts"""

import argparse
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

import shardmesh as sm
from benchmarks import harness, namespaces

SIZES = (16, 1 << 10, 16 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20)
OPERATIONS = ("all_reduce", "all_gather", "reduce_scatter", "broadcast")


def torch_call(operation: str, whole: Tensor, part: Tensor, group: dist.ProcessGroup | None) -> Callable[[], object]:
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    return {
        "all_reduce": lambda: dist.all_reduce(whole, group=group),
        "all_gather": lambda: gather(whole, part, group=group),
        "reduce_scatter": lambda: scatter(part, whole, group=group),
        "broadcast": lambda: dist.broadcast(whole, 0, group=group),
    }[operation]


def contenders(world: sm.Group, operation: str, nbytes: int) -> dict[str, Callable[[], object]]:
    """`nbytes` is the size of the whole tensor. Both sides write in place, or to an output that exists."""
    whole, part = torch.zeros(nbytes // 4), torch.zeros(nbytes // 4 // world.size)
    ours = {
        "all_reduce": lambda: world.all_reduce_(whole),
        "all_gather": lambda: world.all_gather(part, out=whole),
        "reduce_scatter": lambda: world.reduce_scatter(whole, out=part),
        "broadcast": lambda: world.broadcast_(whole),
    }[operation]
    return {"ours": ours, "gloo": torch_call(operation, whole, part, None)}


def measure(options: argparse.Namespace) -> None:
    dist.init_process_group("gloo")
    world = sm.init(options.backend)
    rows = []
    for operation in options.operations:
        for nbytes in options.sizes:
            calls = max(1, min(20, (16 << 20) // nbytes))
            times = harness.interleave(
                contenders(world, operation, nbytes), rounds=options.rounds, calls=calls, sync=world.barrier
            )
            ours, gloo = world.all_reduce(torch.tensor([times["ours"], times["gloo"]]), "max").tolist()
            rows.append([operation, f"{nbytes:,}", ours * 1e6, gloo * 1e6, gloo / ours])
    if world.rank == 0:
        link = f"a {options.rate} link" if options.rate else "veth"
        title = f'{world.size} ranks on 2 hosts joined by {link}, backend "{world.backend}"; the slowest rank\'s median'
        harness.print_table(title, ["operation", "bytes", "shardmesh, µs", "Gloo, µs", "speed-up"], rows)
        ratios = [row[-1] for row in rows]
        print(f"\nGeometric mean {harness.geometric_mean(ratios):.2f}×, worst {min(ratios):.2f}×")
    replies(world, options.rounds)
    dist.destroy_process_group()


def replies(world: sm.Group, rounds: int) -> None:
    ends, rows = (0, world.size - 1), []

    def echo(send: Callable[..., object], recv: Callable[..., object], x: Tensor) -> None:
        for source, target in (ends, ends[::-1]) if world.rank in ends else ():
            send(x, target) if world.rank == source else recv(x, source)

    for x in (torch.zeros(4), torch.zeros(1 << 20)):
        pair = {"ours": partial(echo, world.send, lambda x, source: world.recv(source, out=x), x)}
        pair["gloo"] = partial(echo, dist.send, dist.recv, x)
        ours, gloo = harness.interleave(pair, rounds=rounds, calls=5, sync=world.barrier).values()
        rows.append([f"{x.nbytes:,}", ours * 1e6, gloo * 1e6, gloo / ours])
    if world.rank == 0:
        harness.print_table("A message and its reply", ["bytes", "shardmesh, µs", "Gloo, µs", "speed-up"], rows)


def kill_one(world: sm.Group, folder: Path) -> None:
    """Rank 2 dies in the middle of a large call. Each rank notes when it died, or when it heard."""

    def die() -> None:
        (folder / "death").write_text(repr(time.monotonic()))
        os.kill(os.getpid(), signal.SIGKILL)

    x = world.all_gather(torch.ones(1 << 20))
    if world.rank == 2:
        threading.Timer(0.1, die).start()
    with suppress(sm.PeerLostError):
        while True:
            world.all_gather(x)
    (folder / f"heard {world.rank}").write_text(repr(time.monotonic()))


def deadlock(world: sm.Group) -> float:
    groups, start = [world.duplicate(name) for name in "ab"], time.monotonic()
    with suppress(sm.RankMismatchError):
        groups[world.rank].barrier()
    return time.monotonic() - start


def failures() -> None:
    rows = [["a deadlock across groups", "shm", max(sm.spawn(deadlock, 2))]]
    for backend in ("shm", "gloo"):
        with tempfile.TemporaryDirectory() as name:
            with suppress(sm.PeerLostError):
                sm.spawn(kill_one, 4, folder := Path(name), backend=backend)
            death, *heard = (float((folder / file).read_text()) for file in ("death", "heard 0", "heard 1", "heard 3"))
        rows.append(["a killed rank", backend, max(heard) - death])
    harness.print_table("Seconds until the last rank has raised; the bound is 1", ["failure", "backend", "s"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks-per-host", type=int, default=2)
    parser.add_argument("--rate", help="limit the link, as tc spells it: 1gbit")
    parser.add_argument("--backend")
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES)
    parser.add_argument("--operations", nargs="+", choices=OPERATIONS, default=OPERATIONS)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if "RANK" in os.environ:
        return measure(options)
    failures()
    if why := namespaces.obstacle():
        sys.exit(why)
    env = os.environ | {"GLOO_SOCKET_IFNAME": namespaces.INTERFACE, "OMP_NUM_THREADS": "1"}
    with namespaces.two_hosts(options.rate) as hosts:
        namespaces.torchrun(hosts, options.ranks_per_host, ["-m", "benchmarks.hosts", *sys.argv[1:]], env)


if __name__ == "__main__":
    main()
