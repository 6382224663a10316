"""Collectives of random kinds and sizes, with random delays, checked byte for byte: python -m benchmarks.stress"""

import argparse
import functools
import random
import time
from collections.abc import Callable
from typing import NamedTuple

import psutil
import torch

import shardmesh as sm

LONGEST = 2**19
DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.uint8]
COMBINE = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}
KINDS = ["all_reduce", "all_reduce_", "broadcast", "all_gather", "reduce_scatter"] * 3
KINDS += ["reduce", "scatter", "gather", "all_to_all", "list", "columns", "ring", "barrier"]


class Signature(NamedTuple):
    kind: str
    group: int
    dtype: torch.dtype
    op: str
    length: int
    root: int
    step: int


class Data:
    """A row of values for each rank of a group, and their reductions. Each call takes another window of them."""

    def __init__(self, group: sm.Group, dtype: torch.dtype) -> None:
        generator = torch.Generator().manual_seed(0)
        rows = torch.randint(-15, 16, (group.size, 3 * LONGEST), generator=generator, dtype=torch.int8).to(dtype)
        self.rows = rows.unbind()
        self.reduced = {op: functools.reduce(combine, self.rows) for op, combine in COMBINE.items()}


def draw(shared: random.Random) -> Signature:
    length = int(2 ** shared.uniform(-1, 19 if shared.random() < 0.05 else 11))
    choices = (KINDS, [0, 0, 0, 1], DTYPES, list(COMBINE), [length], range(64), [1, 1, 1, 2])
    return Signature(*map(shared.choice, choices))


def issue(group: sm.Group, data: Data, signature: Signature, start: int, async_op: bool) -> tuple[object, object]:
    """Makes one call, and returns its result or handle, and what one process would have computed."""
    kind, _, _, op, length, root, step = signature
    rank, size, root, window = group.rank, group.size, root % group.size, slice(start, start + step * length, step)
    x, total = data.rows[rank][window], data.reduced[op][window]
    call: Callable[..., object] = functools.partial(getattr(group, kind, group.all_reduce), async_op=async_op)
    match kind:
        case "all_reduce":
            return call(x, op), total
        case "all_reduce_":
            return call(torch.empty(length, step, dtype=x.dtype)[:, 0].copy_(x), op), total
        case "list":
            return call([x, x[:3], x[1:]], op), [total, total[:3], total[1:]]
        case "reduce":
            return call(x, op, root), total if rank == root else None
        case "reduce_scatter":
            return call(x, op), total.tensor_split(size)[rank]
        case "broadcast":
            return call(x, root), data.rows[root][window]
        case "scatter":
            return call(x, root), data.rows[root][window].tensor_split(size)[rank]
        case "barrier":
            return call(), None
        case "ring" if size > 1:
            group.send(x, (rank + 1) % size)
            return group.recv((rank - 1) % size, async_op=async_op), data.rows[rank - 1][window]
    parts = [row[window] for row in data.rows]
    match kind:
        case "all_gather":
            return call(x), torch.cat(parts)
        case "gather":
            return call(x, root), torch.cat(parts) if rank == root else None
        case "all_to_all":
            return call(x), torch.cat([part.tensor_split(size)[rank] for part in parts])
    return group.all_gather(x[:, None], 1, async_op=async_op), torch.stack(parts, 1)


def equal(actual: object, expected: object) -> bool:
    if isinstance(expected, list):
        return all(map(equal, actual, expected))
    return actual is None if expected is None else actual.dtype == expected.dtype and torch.equal(actual, expected)


def run(world: sm.Group, calls: int, seed: int) -> list[int]:
    """One rank's part. Returns its resident bytes after each tenth of the calls."""
    shared, own = random.Random(seed), random.Random(f"{seed} {world.rank}")
    groups = [world, world.split([range(0, world.size, 2), range(1, world.size, 2)])]
    data = {(index, dtype): Data(group, dtype) for index, group in enumerate(groups) for dtype in DTYPES}
    signatures, pending, memory = [draw(shared) for _ in range(200)], [], []
    for number in range(1, calls + 1):
        index = shared.randrange(len(signatures))
        if shared.random() < 0.1:  # Most calls repeat an earlier signature, as in training, and so take its shortcut.
            signatures[index] = draw(shared)
        signature, start = signatures[index], shared.randrange(LONGEST)
        if own.random() < 0.002:
            time.sleep(own.choice([0.06] + [1e-4, 1e-3] * 100))
        async_op, group = own.random() < 0.03 and number < calls, groups[signature.group]
        result, expected = issue(group, data[signature.group, signature.dtype], signature, start, async_op)
        pending.append((result, expected, number, signature))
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
