"""Saving and loading a model with AdamW state, beside torch.distributed.checkpoint and a plain write.

python -m benchmarks.checkpoints [--ranks 2] [--folder DIR]   times
python -m benchmarks.checkpoints --memory --ranks 4           the memory that from_pretrained needs on each rank
"""

import argparse
import gc
import os
import shutil
import statistics
import tempfile
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, logging

import shardmesh as sm
from benchmarks import harness
from shardmesh.checkpoint.tensorfile import memory

MIB = 2**20


def adamw(model):
    return torch.optim.AdamW(model.parameters(), fused=True)


def stepped(model):
    optimizer = adamw(model)
    for p in model.parameters():
        p.grad = p.detach().clone()
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def evict(folder):
    for file in folder.iterdir():
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(world, cases, rounds, nbytes):
    """Median seconds of each case, which is (untimed preparation, timed call). Every round runs all of them."""
    samples, names = {name: [] for name in cases}, list(cases)
    for step in range(rounds + 1):
        for name in names[step % len(names) :] + names[: step % len(names)]:
            prepare, call = cases[name]
            prepare()
            gc.collect()
            # A virtual machine may hand idle memory back to its host, and then whoever touches it first pays seconds.
            np.ones(nbytes, np.uint8)
            world.barrier()
            start = time.perf_counter()
            call()
            world.barrier()
            samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def times(world, args, root):
    logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")
    dist.init_process_group("gloo", init_method=(root / "store").as_uri(), rank=world.rank, world_size=world.size)
    ours = sm.from_pretrained(AutoModelForCausalLM, args.model, dtype=torch.float32)
    theirs, mesh = (
        AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32),
        init_device_mesh("cpu", (world.size,)),
    )
    for module in (*theirs.model.layers, theirs):
        fully_shard(module, mesh=mesh)
    optimizers = {"ours": stepped(ours), "theirs": stepped(theirs)}
    moments = [x for state in optimizers["ours"].state.values() for x in state.values() if x.ndim]
    shards = [x.detach().to_local() for x in (*ours.parameters(), *moments)]
    pending, nbytes = [], sum(x.nbytes for x in shards)

    def their_state():
        return dict(zip(("model", "optimizer"), get_state_dict(theirs, optimizers["theirs"])))

    def their_load():
        state = their_state()
        dcp.load(state, checkpoint_id=root / "theirs")
        set_state_dict(
            theirs, optimizers["theirs"], model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )

    def plain_write():
        with open(root / "plain" / str(world.rank), "wb", buffering=0) as file:
            for x in shards:
                file.write(memory(x))
            os.fsync(file.fileno())

    def clear(name):
        while pending:
            pending.pop()()
        world.barrier()
        if world.rank == 0:
            shutil.rmtree(root / name, ignore_errors=True)
            (root / name).mkdir()
            os.sync()

    def before_load(name, model, cold):
        optimizers[name] = adamw(model)
        if cold:
            evict(root / name)
        else:
            for file in sorted((root / name).iterdir())[world.rank :: world.size]:
                with file.open("rb") as opened:
                    while opened.read(MIB):
                        pass

    saves = {
        "ours": lambda: sm.save(root / "ours", ours, optimizers["ours"]),
        "theirs": lambda: dcp.save(their_state(), checkpoint_id=root / "theirs"),
        "plain": plain_write,
    }
    loads = {"ours": (ours, lambda: sm.load(root / "ours", ours, optimizers["ours"])), "theirs": (theirs, their_load)}
    pauses = {
        "ours": lambda: pending.append(sm.save(root / "ours", ours, optimizers["ours"], async_op=True).wait),
        "theirs": lambda: pending.append(dcp.async_save(their_state(), checkpoint_id=root / "theirs").result),
    }
    rows = {
        "save, to an empty folder": {n: (lambda n=n: clear(n), call) for n, call in saves.items()},
        "save, over the last one": {n: (lambda: None, call) for n, call in saves.items()},
        "load, files in cache": {
            n: (lambda n=n, m=m: before_load(n, m, False), call) for n, (m, call) in loads.items()
        },
        "load, files on disk": {n: (lambda n=n, m=m: before_load(n, m, True), call) for n, (m, call) in loads.items()},
        "pause for an asynchronous save": {n: (lambda n=n: clear(n), call) for n, call in pauses.items()},
    }
    for name, call in saves.items():
        clear(name)
        world.barrier()
        call()
    results = {title: measure(world, cases, args.rounds, nbytes) for title, cases in rows.items() if args.only in title}
    clear("plain")
    dist.destroy_process_group()
    return results, nbytes


def resident():
    """Private and shared memory that this process has touched, without mapped files."""
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return sum(int(fields[name].split()[0]) for name in ("RssAnon", "RssShmem")) * 1024


def loading_memory(world, args):
    logging.disable_progress_bar()
    with torch.device("meta"):  # Imports the model's code, which is no part of loading.
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model))
    peak, done = [resident()], threading.Event()

    def watch():
        while not done.wait(0.001):
            peak.append(resident())

    watcher = threading.Thread(target=watch)
    watcher.start()
    model = sm.from_pretrained(AutoModelForCausalLM, args.model, dtype=torch.float32)
    done.set()
    watcher.join()
    shards, largest = (
        sum(p.to_local().nbytes for p in model.parameters()),
        max(4 * p.numel() for p in model.parameters()),
    )
    return [world.rank, *(size / MIB for size in (max(*peak, resident()) - peak[0], shards, shards + largest))]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary folder)")
    parser.add_argument("--only", default="", help="only the rows whose titles contain this")
    parser.add_argument("--memory", action="store_true")
    args = parser.parse_args()
    if args.memory:
        header = ["rank", "peak growth", "its shards", "shards + largest tensor"]
        rows = sm.spawn(loading_memory, args.ranks, args)
        return harness.print_table(f"from_pretrained of {args.model} in float32, MiB", header, rows, "transformers")
    with tempfile.TemporaryDirectory(dir=args.folder) as root:
        results = sm.spawn(times, args.ranks, args, Path(root).absolute())
    rows = []
    for title, t in results[0][0].items():
        plain = [t["plain"] * 1000, t["ours"] / t["plain"]] if "plain" in t else ["", ""]
        rows.append([title, t["ours"] * 1000, t["theirs"] * 1000, t["theirs"] / t["ours"], *plain])
    header = ["ms", "shardmesh", "torch.distributed.checkpoint", "speed-up", "write and fsync", "shardmesh / write"]
    size = sum(nbytes for _, nbytes in results) / MIB
    harness.print_table(f"{args.model} with AdamW state, {size:,.0f} MiB, on {args.ranks} ranks", header, rows)
    for title, _, _, ratio, *_ in rows:
        if title in ("save, over the last one", "load, files on disk"):
            harness.headline(f"Checkpoint {title} / PyTorch's", ratio)


if __name__ == "__main__":
    main()
