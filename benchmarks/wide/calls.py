"""The collectives that have no benchmark of their own, and DTensor's calls that communicate."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import tensor as their
from torch.distributed.tensor.experimental import local_map

import shardmesh as sm
from benchmarks.wide import Case


def collectives(world: sm.Group) -> Iterator[Case]:
    lengths = itertools.count(3_000_000, 1000)  # no earlier call has had the size
    inputs = [[torch.zeros(next(lengths)) for _ in range(5)] for _ in range(2)]
    results: list[object] = []

    def theirs_first() -> None:
        results.append(out := [torch.empty_like(inputs[1][-1]) for _ in range(world.size)])
        dist.all_gather(out, inputs[1].pop())

    def ours_first() -> None:
        results.append(world.all_gather_list(inputs[0].pop()))

    yield Case("all_gather_list, 12 MB, into new memory", ours_first, theirs_first, rounds=5, warmup=0)
    results.clear()
    for size, count, calls in (("40 B", 10, 10), ("12 MB", 3_000_000, 1)):
        for name, ours, theirs in _of_size(world, count):
            yield Case(f"{name}, {size}", ours, theirs, calls=calls, warmup=3)
    yield Case("barrier", world.barrier, dist.barrier, calls=10)
    yield Case("all_gather_object", partial(world.all_gather_object, {}), partial(dist.all_gather_object, [0, 0], {}))
    yield Case("broadcast_object", partial(world.broadcast_object, {}), partial(dist.broadcast_object_list, [{}], 0))
    yield Case("making a subgroup", lambda: results.append(world.subgroup([0, 1])), partial(dist.new_group, [0, 1]))


def _of_size(world: sm.Group, count: int) -> Iterator[tuple[str, Any, Any]]:
    """Where ours returns a new tensor, PyTorch's writes into one that exists."""
    x, parts = torch.zeros(count), [torch.zeros(count // 10) for _ in range(10)]
    out = [torch.zeros_like(x) for _ in range(world.size)]
    on_root = out if world.rank == 0 else None

    def flattened() -> None:
        dist.all_reduce(flat := torch.cat(parts))
        torch._foreach_copy_(parts, flat.chunk(10))

    def echo(send: Any, recv: Any) -> None:
        for source in range(2):
            send(x, 1 - source) if world.rank == source else recv(x, source)

    yield (
        "asynchronous all-reduce",
        lambda: world.all_reduce_(x, async_op=True).wait(),
        lambda: dist.all_reduce(x, async_op=True).wait(),
    )
    yield "all-reduce of a list", partial(world.all_reduce_, parts), flattened
    ours, theirs = world.subgroup([1, 0]), dist.new_group([0, 1])
    yield "all-reduce in a subgroup", partial(ours.all_reduce_, x), partial(dist.all_reduce, x, group=theirs)
    yield (
        "all-reduce of bfloat16",
        *(partial(fn, x.view(torch.bfloat16)) for fn in (world.all_reduce_, dist.all_reduce)),
    )
    yield "reduce", partial(world.reduce, x), partial(dist.reduce, x, 0)
    yield "all_gather_list", partial(world.all_gather_list, x), partial(dist.all_gather, out, x)
    yield "all_to_all", partial(world.all_to_all, x), partial(dist.all_to_all_single, out[0], x)
    yield "gather", partial(world.gather, x), partial(dist.gather, x, on_root)
    yield "scatter", partial(world.scatter, torch.cat(out)), partial(dist.scatter, x, on_root)
    mail = partial(echo, world.send, lambda _, source: world.recv(source))
    yield "send and reply", mail, partial(echo, dist.send, dist.recv)


def tensors(world: sm.Group) -> Iterator[Case]:
    sides = [(sm, sm.distribute, sm.DeviceMesh()), (their, their.distribute_tensor, dist.init_device_mesh("cpu", (2,)))]
    for size, width, calls in (("8×8", 8, 10), ("9 MB", 1500, 1)):
        ours, theirs = (_calls(torch.randn(width, width), *side) for side in sides)
        for name in ours:
            yield Case(f"DTensor, {name}, {size}", ours[name], theirs[name], calls=calls, warmup=3)
    meshes: list[object] = []
    yield Case(
        "making a mesh of two axes",
        lambda: meshes.append([(mesh := sm.DeviceMesh((1, 2))).group(0), mesh.group(1)]),
        partial(dist.init_device_mesh, "cpu", (1, 2)),
    )


def _calls(full: torch.Tensor, library: Any, distribute: Any, mesh: Any) -> dict[str, Any]:
    rows, columns = [library.Shard(0)], [library.Shard(1)]
    x, vector = distribute(full, mesh, rows), distribute(full[0], mesh, rows)
    pending = library.DTensor.from_local(full, mesh, [library.Partial()])
    mapped = sm.local_map(torch.neg, [rows], rows) if library is sm else local_map(torch.neg, rows, (rows,))

    def read(y: Any) -> Any:
        """PyTorch's collectives end when their result is used."""
        return y.to_local().view(-1)[0].item() if isinstance(y, library.DTensor) else y.view(-1)[0].item()

    return {
        "distribute": lambda: read(distribute(full, mesh, rows)),
        "full_tensor": lambda: read(x.full_tensor()),
        "rows to columns": lambda: read(x.redistribute(placements=columns)),
        "reducing a partial sum": lambda: read(pending.redistribute(placements=[library.Replicate()])),
        "from_local": partial(library.DTensor.from_local, x.to_local(), mesh, rows),
        "local_map": partial(mapped, x),
        "the norm as a number": lambda: x.norm().full_tensor().item(),
        "matrix times vector": lambda: read(x @ vector),
        "normal_": x.clone().normal_,
    }
