"""Times collectives on float32 tensors beside Gloo and Open MPI: python -m benchmarks.collectives

All three run in the same processes, which mpirun starts and which are pinned to cores, on the same preallocated
memory. Open MPI is handed NumPy views that were made beforehand. A size is that of the whole tensor.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.harness import geometric_mean, headline, interleave, print_table

OPERATIONS = ["all_reduce", "all_gather", "reduce_scatter", "broadcast"]
SIZES = [4**power for power in range(2, 14)]
PEERS = ["Open MPI", "Gloo"]
SAMPLE_SECONDS = 0.01


def contenders(world, operation: str, nbytes: int, fixed_root: bool) -> dict[str, Callable[[], object]]:
    """The same call in each library, after checking that they give the same result."""
    import torch
    import torch.distributed as dist
    from mpi4py import MPI

    mpi, whole, part = MPI.COMM_WORLD, torch.empty(nbytes // 4), torch.empty(nbytes // 4 // world.size)
    whole_array, part_array, in_place = whole.numpy(), part.numpy(), MPI.IN_PLACE
    # With one root, a library that does not wait for the receivers is timed on queueing messages, not delivering them.
    roots = [itertools.cycle([0] if fixed_root else range(world.size)) for _ in range(3)]
    calls = {
        "all_reduce": (
            lambda: world.all_reduce_(whole),
            lambda: mpi.Allreduce(in_place, whole_array),
            lambda: dist.all_reduce(whole),
        ),
        "all_gather": (
            lambda: world.all_gather(part, out=whole),
            lambda: mpi.Allgather(part_array, whole_array),
            lambda: dist.all_gather_single(whole, part),
        ),
        "reduce_scatter": (
            lambda: world.reduce_scatter(whole, out=part),
            lambda: mpi.Reduce_scatter_block(whole_array, part_array),
            lambda: dist.reduce_scatter_single(part, whole),
        ),
        "broadcast": (
            lambda: world.broadcast_(whole, next(roots[0])),
            lambda: mpi.Bcast(whole_array, next(roots[1])),
            lambda: dist.broadcast(whole, next(roots[2])),
        ),
    }[operation]
    values, results = (torch.arange(len(whole)) % 251 - 100.0) * (world.rank + 1), []
    for call in calls:
        whole.copy_(values)
        part.copy_(values[: len(part)])
        call()
        results.append((part if operation == "reduce_scatter" else whole).clone())
    assert all(torch.equal(result, results[0]) for result in results), f"{operation} of {nbytes} bytes differs"
    source, target = memoryview(whole_array), memoryview(values.numpy())
    return dict(zip(["shardmesh", *PEERS], calls)) | {"one copy": lambda: target.__setitem__(slice(None), source)}


def measure(arguments: argparse.Namespace) -> None:
    """One rank's part."""
    rank, size = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[rank % len(cores)]})

    import torch.distributed as dist
    from mpi4py import MPI

    import shardmesh as sm

    dist.init_process_group("gloo", f"file://{arguments.folder}/store", rank=rank, world_size=size)
    world, mpi, cells = sm.init("shm"), MPI.COMM_WORLD, []
    for operation, nbytes in itertools.product(arguments.operations, arguments.sizes):
        timed, counts = contenders(world, operation, nbytes, arguments.fixed_root), {}
        if arguments.no_gloo:
            del timed["Gloo"]
        for name, call in timed.items():
            counts[name] = 1
            for _ in range(1 if nbytes > 2**22 else 3):  # A first estimate is mostly the ranks' skew, so refine it.
                elapsed = interleave({name: call}, rounds=1, warmup=0, calls=counts, sync=mpi.Barrier)[name]
                counts[name] = max(1, int(SAMPLE_SECONDS / mpi.allreduce(elapsed, MPI.MAX)))
        # The copy is timed apart: it never yields, and on shared cores the scheduler makes up for that in what follows.
        copy = {"one copy": timed.pop("one copy")}
        seconds = interleave(timed, rounds=arguments.rounds, calls=counts, sync=mpi.Barrier)
        seconds |= interleave(copy, rounds=3, calls=counts, sync=mpi.Barrier)
        cells.append([operation, nbytes, {name: mpi.allreduce(value, MPI.MAX) for name, value in seconds.items()}])
    if rank == 0:
        Path(arguments.folder, "cells.json").write_text(json.dumps(cells))
    sm.shutdown()
    dist.destroy_process_group()


def launch(size: int) -> list:
    crowded = size > len(os.sched_getaffinity(0))
    command = [str(Path(sys.executable).with_name("mpirun")), "-n", str(size), "--oversubscribe", "--bind-to", "none"]
    command += ["--allow-run-as-root", "--mca", "pml", "ob1"]
    command += ["--mca", "btl", "self,sm", "--mca", "mpi_yield_when_idle", str(int(crowded))]
    with tempfile.TemporaryDirectory() as folder:
        command += [sys.executable, "-m", "benchmarks.collectives", *sys.argv[1:], "--folder", folder]
        subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"})
        return json.loads(Path(folder, "cells.json").read_text())


def in_units(nbytes: int) -> str:
    power = min((nbytes.bit_length() - 1) // 10, 2)
    return f"{nbytes / 1024**power:g} {('B', 'KiB', 'MiB')[power]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--operations", nargs="+", choices=OPERATIONS, default=OPERATIONS)
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, help="in bytes")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--fixed-root", action="store_true", help="broadcast from rank 0, not from each in turn")
    parser.add_argument("--no-gloo", action="store_true", help="leave out Gloo, which takes most of the time")
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.folder:
        return measure(arguments)
    peers, ratios = PEERS[:1] if arguments.no_gloo else PEERS, {}
    for size in arguments.ranks:
        cells = launch(size)
        ratios[str(size)] = own = [[times[peer] / times["shardmesh"] for peer in peers] for _, _, times in cells]
        rows = [
            [operation, in_units(nbytes), *(seconds * 1e6 for seconds in times.values()), *row]
            for (operation, nbytes, times), row in zip(cells, own)
        ]
        header = ["operation", "size", *cells[0][2], *(f"× {peer}" for peer in peers)]
        print_table(f"Microseconds a call on {size} ranks, for the slowest rank", header, rows, "openmpi", "mpi4py")
    ratios["all"] = [row for rows in ratios.values() for row in rows]
    rows = [[name, *map(geometric_mean, zip(*own)), min(row[0] for row in own)] for name, own in ratios.items()]
    header = ["ranks", *(f"× {peer}" for peer in peers), "worst cell, × Open MPI"]
    print_table("How many times as fast shardmesh is, by geometric mean", header, rows, "openmpi", "mpi4py")
    headline("Collectives, geometric mean / Open MPI", rows[-1][1])


if __name__ == "__main__":
    main()
