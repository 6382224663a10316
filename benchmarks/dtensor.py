"""The cost of a call on small tensors that needs no communication, beside PyTorch's DTensor."""

import itertools
import statistics
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import tensor as theirs
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardmesh as sm
from benchmarks.harness import geometric_mean, headline, interleave, print_table
from shardmesh.tensor import wrap

# x and y are sharded by rows; the matrix w and the vector b are replicated.
FUNCTIONS = {
    "add": lambda x, y, w, b: x + y,
    "scale": lambda x, y, w, b: x * 2.0,
    "add in place": lambda x, y, w, b: y.add_(x),
    "relu": lambda x, y, w, b: torch.relu(x),
    "gelu": lambda x, y, w, b: F.gelu(x),
    "cast": lambda x, y, w, b: x.to(torch.float64),
    "matmul": lambda x, y, w, b: x @ w,
    "linear": lambda x, y, w, b: F.linear(x, w, b),
    "sum": lambda x, y, w, b: x.sum(1),
    "softmax": lambda x, y, w, b: torch.softmax(x, -1),
    "layer norm": lambda x, y, w, b: F.layer_norm(x, (8,), b, b),
    "view": lambda x, y, w, b: x.view(-1, 2, 4),
    "transpose": lambda x, y, w, b: x.transpose(0, 1),
    "slice": lambda x, y, w, b: x[:, 2:6],
    "cat": lambda x, y, w, b: torch.cat([x, y], 1),
}


def chain(x, y, w, b):
    """Sixteen calls, then backward."""
    for _ in range(4):
        x = torch.tanh(x * y + x) * 0.5
    x.backward(x.detach())


def layers(x, y, w, b):
    """Sixteen calls with frozen weights, then backward."""
    for _ in range(4):
        x = F.gelu(F.linear(F.layer_norm(x, (8,), b, b), w, b)) + x
    x.backward(x.detach())


def measure(world):
    ours_mesh = sm.DeviceMesh()
    if world.rank:
        return
    # Nothing here communicates, so PyTorch's second rank need not exist.
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    their_mesh = dist.init_device_mesh("cpu", (2,))

    def ours(local, sharded):
        shape = (len(local) * (1 + sharded), *local.shape[1:])
        return wrap(local, sm.Layout(ours_mesh, [sm.Shard(0) if sharded else sm.Replicate()], shape))

    makers = {
        "plain": lambda local, sharded: local,
        "PyTorch": lambda local, sharded: theirs.DTensor.from_local(
            local, their_mesh, [theirs.Shard(0) if sharded else theirs.Replicate()]
        ),
        "shardmesh": ours,
    }

    def operands(name, rows=8, grad=False):
        sharded = [makers[name](torch.randn(rows, 8), True).requires_grad_(grad) for _ in range(2)]
        return *sharded, makers[name](torch.randn(8, 8), False), makers[name](torch.randn(8), False)

    def once(fn, name, rows):
        arguments, start = operands(name, rows), time.perf_counter()
        fn(*arguments)
        return time.perf_counter() - start

    def row(title, times):
        return [title, *(times[name] * 1e6 for name in makers), times["PyTorch"] / times["shardmesh"]]

    def steady(fn, calls, grad=False):
        bound = {name: (lambda arguments=operands(name, grad=grad): fn(*arguments)) for name in makers}  # noqa: B008
        return interleave(bound, rounds=15, calls=calls)

    def table(title, rows):
        mean = ["geometric mean", "", "", "", geometric_mean(row[-1] for row in rows)]
        print_table(title, ["", *makers, "speed-up"], [*rows, mean])

    for name in makers:  # Whatever is imported on first use is not a function's cost.
        once(lambda x, y, w, b: x.cos(), name, 8)
    first = [row(title, {name: once(fn, name, 8) for name in makers}) for title, fn in FUNCTIONS.items()]
    lengths = itertools.count(9)
    fresh = [
        row(title, {name: statistics.median(once(fn, name, next(lengths)) for _ in range(9)) for name in makers})
        for title, fn in FUNCTIONS.items()
    ]
    table("A function's first call, µs", first)
    table("The first call with a new shape, µs", fresh)
    table("Later calls, µs", later := [row(title, steady(fn, 200)) for title, fn in FUNCTIONS.items()])
    headline("A DTensor call, geometric mean / PyTorch's", geometric_mean(row[-1] for row in later))
    table("Forward and backward, µs", [row(fn.__name__, steady(fn, 10, grad=True)) for fn in (chain, layers)])
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    sm.spawn(measure, 2, backend="simulated")
