"""Collectives of random kinds and sizes, with random delays, checked byte for byte: python -m benchmarks.stress"""

import argparse
import random
import time
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import psutil
import torch

import shardmesh as sm

LONGEST = 2**19
DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.uint8]
COMBINE = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}
KINDS = ["all_reduce", "all_reduce_", "broadcast", "all_gather", "reduce_scatter"] * 6
KINDS += ["reduce", "scatter", "gather", "all_to_all", "list", "columns", "ring", "barrier"]


class Signature(NamedTuple):
    kind: str
    group: int
    dtype: torch.dtype
    op: str
    length: int
    root: int
    step: int
    start: int


class Data:
    """A row of values for each rank of a group, and their reductions. Each signature takes another window of them."""

    def __init__(self, group: sm.Group, dtype: torch.dtype) -> None:
        generator = torch.Generator().manual_seed(0)
        rows = torch.randint(-15, 16, (group.size, 3 * LONGEST), generator=generator, dtype=torch.int8).to(dtype)
        self.rows = rows.unbind()
        self.reduced = {op: reduce(combine, self.rows) for op, combine in COMBINE.items()}


def draw(shared: random.Random) -> Signature:
    length = int(2 ** shared.uniform(-1, 19 if shared.random() < 0.03 else 11))
    choices = (KINDS, [0, 0, 0, 1], DTYPES, list(COMBINE), [length], range(64), [1, 1, 1, 2], range(LONGEST))
    return Signature(*map(shared.choice, choices))


def prepare(group: sm.Group, data: Data, signature: Signature) -> tuple[Callable[..., object], object]:
    """A call that still takes `async_op`, and what one process would have computed."""
    kind, _, _, op, length, root, step, start = signature
    rank, size, root, window = group.rank, group.size, root % group.size, slice(start, start + step * length, step)
    parts, total = [row[window] for row in data.rows], data.reduced[op][window]
    x = parts[rank]

    def in_place(async_op: bool) -> object:
        return group.all_reduce_(x.new_empty_strided([length], [step]).copy_(x), op, async_op=async_op)

    def ring(async_op: bool) -> object:
        group.send(x, (rank + 1) % size)
        return group.recv((rank - 1) % size, async_op=async_op)

    match kind:
        case "all_reduce":
            return partial(group.all_reduce, x, op), total
        case "all_reduce_":
            return in_place, total
        case "list":
            return partial(group.all_reduce, [x, x[:3], x[1:]], op), [total, total[:3], total[1:]]
        case "reduce":
            return partial(group.reduce, x, op, root), total if rank == root else None
        case "reduce_scatter":
            return partial(group.reduce_scatter, x, op), total.tensor_split(size)[rank]
        case "broadcast":
            return partial(group.broadcast, x, root), parts[root]
        case "scatter":
            return partial(group.scatter, x, root), parts[root].tensor_split(size)[rank]
        case "all_gather":
            return partial(group.all_gather, x), torch.cat(parts)
        case "columns":
            return partial(group.all_gather, x[:, None], 1), torch.stack(parts, 1)
        case "gather":
            return partial(group.gather, x, root), torch.cat(parts) if rank == root else None
        case "all_to_all":
            return partial(group.all_to_all, x), torch.cat([part.tensor_split(size)[rank] for part in parts])
        case "ring" if size > 1:
            return ring, parts[rank - 1]
    return group.barrier, None


def equal(actual: object, expected: object) -> bool:
    if isinstance(expected, list):
        return all(map(equal, actual, expected))
    return actual is None if expected is None else actual.dtype == expected.dtype and torch.equal(actual, expected)


def run(world: sm.Group, calls: int, seed: int) -> list[int]:
    """One rank's part. Returns its resident bytes after each tenth of the calls."""
    shared, own = random.Random(seed), random.Random(f"{seed} {world.rank}")
    groups = [world, world.split([range(0, world.size, 2), range(1, world.size, 2)])]
    data = {(index, dtype): Data(group, dtype) for index, group in enumerate(groups) for dtype in DTYPES}

    def fresh() -> tuple[Signature, Callable[..., object], object]:
        signature = draw(shared)
        return signature, *prepare(groups[signature.group], data[signature.group, signature.dtype], signature)

    repertoire, pending, memory = [fresh() for _ in range(200)], [], []
    for number in range(1, calls + 1):
        index = shared.randrange(len(repertoire))
        if shared.random() < 0.01:  # Most calls repeat an earlier signature, as in training, and so take its shortcut.
            repertoire[index] = fresh()
        signature, call, expected = repertoire[index]
        if own.random() < 0.001:
            time.sleep(own.choice([0.06] + [1e-4, 1e-3] * 200))
        async_op = own.random() < 0.01 and number < calls
        pending.append((call(async_op=async_op), expected, number, signature))
        while pending and not async_op:  # Handles are awaited in reverse, after the next blocking call.
            result, expected, issued, signature = pending.pop()
            if not equal(result.wait() if isinstance(result, sm.Handle) else result, expected):
                raise AssertionError(f"call {issued} of seed {seed} is wrong on rank {world.rank}: {signature}")
        if number % (calls // 10) == 0:
            memory.append(psutil.Process().memory_info().rss)
    return memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 3, 8])
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", default="shm")
    arguments = parser.parse_args()
    for size in arguments.ranks:
        start, config = time.perf_counter(), sm.CommunicationConfig(timeout=60)
        memory = sm.spawn(run, size, arguments.calls, arguments.seed, backend=arguments.backend, config=config)
        tenths = [max(column) / 2**20 for column in zip(*memory)]
        print(f"{size} ranks: {arguments.calls:,} calls, all right, in {time.perf_counter() - start:.0f} s")
        print("  the largest rank's MiB after each tenth:", *(f"{value:.0f}" for value in tenths), flush=True)
        if min(tenths[-3:]) > max(tenths[2:6]) + 32:
            raise SystemExit("memory kept growing")


if __name__ == "__main__":
    main()
