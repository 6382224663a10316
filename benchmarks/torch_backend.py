"""The same torch.distributed calls on the backends "shardmesh" and "gloo": python -m benchmarks.torch_backend"""

from collections.abc import Callable

import torch
import torch.distributed as dist

import shardmesh as sm
from benchmarks import harness
from benchmarks.hosts import OPERATIONS, torch_call


def waited(group: dist.ProcessGroup, whole: torch.Tensor) -> Callable[[], object]:
    return lambda: dist.all_reduce(whole, group=group, async_op=True).wait()


def echo(group: dist.ProcessGroup, whole: torch.Tensor) -> Callable[[], object]:
    rank = dist.get_rank()
    return lambda: [(dist.send if rank == source else dist.recv)(whole, 1 - rank, group) for source in (0, 1)]


OTHERS = {"all_reduce, async": waited, "send and reply": echo}


def measure(world: sm.Group) -> list[list[object]]:
    dist.init_process_group("shardmesh")
    groups, rows = {"ours": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}, []
    for operation in (*OPERATIONS, *OTHERS):
        for nbytes in (16, 256 << 10, 16 << 20):
            whole, part = torch.zeros(nbytes // 4), torch.zeros(nbytes // 4 // world.size)
            contenders = {
                name: OTHERS[operation](group, whole)
                if operation in OTHERS
                else torch_call(operation, whole, part, group)
                for name, group in groups.items()
            }
            times = harness.interleave(contenders, calls=2 if nbytes > 1 << 20 else 50, sync=world.barrier)
            ours, gloo = world.all_reduce(torch.tensor([times["ours"], times["gloo"]]), "max").tolist()
            rows.append([operation, f"{nbytes:,}", ours * 1e6, gloo * 1e6, gloo / ours])
    dist.destroy_process_group()
    return rows


if __name__ == "__main__":
    header = ["operation", "bytes", "shardmesh, µs", "Gloo, µs", "speed-up"]
    harness.print_table("2 ranks on one host; the slower rank's median", header, sm.spawn(measure, 2)[0])
