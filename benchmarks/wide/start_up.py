"""Whole programs that import the library, or start two ranks and make one all-reduce."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import interleave

SCRIPT = """
import sys, torch, torch.distributed as dist, torch.multiprocessing as mp
def theirs(rank, address):
    dist.init_process_group("gloo", address, rank=rank, world_size=2)
    dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()
if __name__ == "__main__":
    if sys.argv[1] == "their spawn":
        mp.spawn(theirs, (f"file://{sys.argv[2]}/store",), 2)
    elif sys.argv[1] == "their torchrun":
        theirs(-1, "env://")
    elif sys.argv[1] == "spawn":
        import shardmesh as sm
        sm.spawn(lambda world: world.all_reduce(torch.ones(1)), 2)
    else:
        import shardmesh as sm
        sm.init().all_reduce(torch.ones(1))
"""


def start_up() -> Iterator[tuple[str, float, float]]:
    def python(*arguments: str, cache: str = "") -> None:
        with tempfile.TemporaryDirectory() as folder:
            extra = {"GLOO_SOCKET_IFNAME": "lo", "NUMBA_CACHE_DIR": cache.format(empty=folder)}
            # pip has compiled PyTorch's source, and a checkout's is compiled by its first run.
            extra |= {"TMPDIR": str(script.parent), "PYTHONDONTWRITEBYTECODE": ""}
            command = [sys.executable, *arguments, folder]
            subprocess.run(command, check=True, capture_output=True, env=os.environ | extra)

    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "start.py")).write_text(SCRIPT)
        torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
        runs = {
            "import": partial(python, "-c", "from shardmesh import FSDP"),
            "their import": partial(python, "-c", "from torch.distributed.fsdp import fully_shard"),
            **{name: partial(python, str(script), name) for name in ("spawn", "their spawn")},
            **{name: partial(python, *torchrun, str(script), name) for name in ("torchrun", "their torchrun")},
            "cold": partial(python, str(script), "spawn", cache="{empty}"),
        }
        seconds = interleave(runs, rounds=5, warmup=0)
    yield "import", seconds["import"], seconds["their import"]
    yield "starting 2 ranks", seconds["spawn"], seconds["their spawn"]
    yield "starting 2 ranks with torchrun", seconds["torchrun"], seconds["their torchrun"]
    yield "starting 2 ranks, empty cache", seconds["cold"], seconds["their spawn"]
