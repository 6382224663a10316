"""Checkpoints, pretrained models and the tools, beside what PyTorch and transformers offer for the same job.

python -m benchmarks.checkpoints [--only TEXT] [--folder DIR]   calls, on three models
python -m benchmarks.checkpoints --commands                     whole commands, from start to exit
python -m benchmarks.checkpoints --memory --ranks 4             the memory that from_pretrained needs on each rank
"""

import argparse
import contextlib
import functools
import gc
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, logging

import shardmesh as sm
from benchmarks import harness
from shardmesh.checkpoint.folder import finish_freeing, sync
from shardmesh.checkpoint.tensorfile import memory

MIB = 2**20
LAYERS = {"tiny": 2, "many": 64}  # of 16 small parameters each
LARGE_ONLY = ("save, to an empty folder", "load, files on disk")


def small_llama(layers):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 64}
    config = LlamaConfig(num_hidden_layers=layers, attention_bias=True, mlp_bias=True, **sizes)
    return AutoModelForCausalLM.from_config(config)


def adamw(model):
    parameters = list(model.parameters())
    # On PyTorch's DTensors, the first fused step takes time that grows with the square of their number.
    return torch.optim.AdamW(parameters, fused=len(parameters) < 1000, foreach=False)


def stepped(model):
    optimizer = adamw(model)
    for p in model.parameters():
        p.grad = p.detach().clone()
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


class Bench:
    """One model, sharded both ways. A row maps each contender to (untimed preparation, timed call)."""

    def __init__(self, world, name, root):
        self.world, self.name, self.root, self.pending = world, name, root, []
        self.mesh = init_device_mesh("cpu", (world.size,))
        self.models = {"ours": self.our_open(), "theirs": self.their_open()}
        self.optimizers = {who: stepped(model) for who, model in self.models.items()}
        moments = [x for state in self.optimizers["ours"].state.values() for x in state.values() if x.ndim]
        self.shards = [x.detach().to_local() for x in (*self.models["ours"].parameters(), *moments)]
        self.nbytes = sum(x.nbytes for x in self.shards)

    def rows(self):
        def each(prepare, **calls):
            return {who: (functools.partial(prepare, who), call) for who, call in calls.items()}

        saves = {"ours": self.our_save, "theirs": self.their_save, "plain": self.plain_write}
        loads = {"ours": self.our_load, "theirs": self.their_load}
        before_load = lambda cold: lambda who: self.before_load(who, saves[who], cold)  # noqa: E731
        return {
            "save, to an empty folder": each(self.clear, **saves),
            "save, over the last one": each(lambda who: self.saved(who, saves[who]), **saves),
            "pause for an asynchronous save": each(
                self.clear,
                ours=lambda: self.pending.append(self.our_save(async_op=True).wait),
                theirs=lambda: self.pending.append(self.their_save(dcp.async_save).result),
            ),
            "load, files in cache": each(before_load(False), **loads),
            "load, files on disk": each(before_load(True), **loads),
            "export": each(
                self.clear, ours=lambda: sm.export(self.root / "ours", self.models["ours"]), theirs=self.their_export
            ),
            "from_pretrained": each(str, ours=self.our_open, theirs=self.their_open),
            "build empty, shard, initialise": each(str, ours=self.our_build, theirs=self.their_build),
        }

    def measure(self, cases, rounds):
        """Median seconds of each case. Every round runs all of them."""
        samples, names = {who: [] for who in cases}, list(cases)
        for step in range(rounds + 1):
            for who in names[step % len(names) :] + names[: step % len(names)]:
                prepare, call = cases[who]
                prepare()
                gc.collect()
                # A virtual machine may hand idle memory back to its host, and whoever touches it first pays seconds.
                np.ones(self.nbytes, np.uint8)
                self.world.barrier()
                start = time.perf_counter()
                result = call()
                self.world.barrier()
                samples[who].append(time.perf_counter() - start)
                del result
                finish_freeing()  # Work in the background must not slow the next contender.
                while self.pending:
                    self.pending.pop()()
        return {who: statistics.median(times[1:]) for who, times in samples.items()}

    def clear(self, who):
        self.world.barrier()
        if self.world.rank == 0:
            shutil.rmtree(self.root / who, ignore_errors=True)
            (self.root / who).mkdir()
            os.sync()
        self.world.barrier()

    def saved(self, who, save):
        if self.world.broadcast_object(not any((self.root / who).glob("*"))):
            self.clear(who)
            save()

    def before_load(self, who, save, cold):
        self.saved(who, save)
        self.optimizers[who] = adamw(self.models[who])
        for file in sorted((self.root / who).iterdir())[self.world.rank :: self.world.size]:
            with file.open("rb") as opened:
                if cold:
                    os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                while not cold and opened.read(MIB):
                    pass

    def our_save(self, async_op=False):
        return sm.save(self.root / "ours", self.models["ours"], self.optimizers["ours"], async_op=async_op)

    def our_load(self):
        sm.load(self.root / "ours", self.models["ours"], self.optimizers["ours"])

    def our_open(self):
        return sm.from_pretrained(AutoModelForCausalLM, self.name, dtype=torch.float32)

    def our_build(self):
        with sm.empty_init():
            model = AutoModelForCausalLM.from_config(self.models["ours"].config)
        return sm.materialize(sm.FSDP(model))

    def their_state(self):
        return dict(zip(("model", "optimizer"), get_state_dict(self.models["theirs"], self.optimizers["theirs"])))

    def their_save(self, save=dcp.save):
        return save(self.their_state(), checkpoint_id=self.root / "theirs")

    def their_load(self):
        model, optimizer, state = self.models["theirs"], self.optimizers["theirs"], self.their_state()
        dcp.load(state, checkpoint_id=self.root / "theirs")
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    def their_export(self):
        model, folder = self.models["theirs"], self.root / "theirs"
        state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        if self.world.rank == 0:
            if model.config.tie_word_embeddings:
                del state["lm_head.weight"]
            model.save_pretrained(folder, state_dict=state)
            for file in folder.iterdir():  # Ours are durable too.
                sync(file)

    def their_shard(self, model):
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=self.mesh)
        return model

    def their_open(self):
        return self.their_shard(AutoModelForCausalLM.from_pretrained(self.name, dtype=torch.float32))

    def their_build(self):
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(self.models["ours"].config)
        self.their_shard(model).to_empty(device="cpu").init_weights()
        return model

    def plain_write(self):
        with open(self.root / "plain" / str(self.world.rank), "wb", buffering=0) as file:
            for x in self.shards:
                file.write(memory(x))
            os.fsync(file.fileno())


def trace_cost(world):
    model, tokens = sm.FSDP(small_llama(LAYERS["tiny"])), torch.randint(64, (2, 16))

    def steps(block):
        with block():
            for _ in range(10):
                model(tokens, labels=tokens).loss.backward()

    blocks = {"ours": sm.trace, "theirs": torch.profiler.profile, "plain": contextlib.nullcontext}
    return harness.interleave({who: functools.partial(steps, b) for who, b in blocks.items()}, sync=world.barrier)


def calls(world, args, root):
    logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", init_method=(root / "store").as_uri(), rank=world.rank, world_size=world.size)
    results = {}
    for size in args.sizes:
        if size in LAYERS and world.rank == 0:
            small_llama(LAYERS[size]).save_pretrained(root / size)
        world.barrier()
        bench = Bench(world, root / size if size in LAYERS else args.model, root)
        for title, cases in bench.rows().items():
            if any(text in title for text in args.only) and (size == "large" or title not in LARGE_ONLY):
                for who in cases:
                    bench.clear(who)
                results[f"{size}: {title}"] = bench.measure(cases, args.rounds)
    if "tiny" in args.sizes and any(text in "traced" for text in args.only):
        results["tiny: ten steps, traced"] = trace_cost(world)
    dist.destroy_process_group()
    return results


def commands(args, root):
    logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    sm.save(root / "ours", model)
    dcp.save({"model": model.state_dict()}, checkpoint_id=root / "theirs")
    small_llama(LAYERS["tiny"]).save_pretrained(root / "tiny")
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    LlamaConfig(num_hidden_layers=80, vocab_size=128256, **sizes).save_pretrained(root / "70b")
    build = "import torch, transformers as t\nwith torch.device('meta'): m = t.AutoModelForCausalLM.from_config("
    export = (
        f"{build}t.AutoConfig.from_pretrained({args.model!r}), dtype='float32')\n"
        "import torch.distributed.checkpoint as dcp; m.to_empty(device='cpu').tie_weights()\n"
        "dcp.load({'model': m.state_dict()}, checkpoint_id='theirs'); m.save_pretrained('their-export')"
    )
    rows = {
        "--help": ("--help", ["-m", "torch.distributed.run", "--help"]),
        "export": ("export ours our-export", ["-c", export]),
        "plan, 70B on 1,024 ranks": (
            "plan --model 70b --ranks 1024",
            ["-c", f"{build}t.AutoConfig.from_pretrained('70b'))"],
        ),
        "check, the tiny model": ("check --model tiny", None),
    }
    results = {}
    for title, (ours, theirs) in rows.items():
        lines = {"ours": ["-m", "shardmesh", *ours.split()], "theirs": theirs}
        run = functools.partial(subprocess.run, cwd=root, check=True, capture_output=True)
        runs = {who: functools.partial(run, [sys.executable, *line]) for who, line in lines.items() if line}
        if any(text in title for text in args.only):
            results[f"shardmesh {title}"] = harness.interleave(runs, rounds=args.rounds, warmup=0)
    return results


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
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the large one")
    parser.add_argument("--sizes", nargs="+", choices=["large", *LAYERS], default=["large", *LAYERS])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary folder)")
    parser.add_argument("--only", nargs="+", default=[""], help="only the rows whose titles contain one of these")
    parser.add_argument("--commands", action="store_true")
    parser.add_argument("--memory", action="store_true")
    args = parser.parse_args()
    if args.memory:
        header = ["rank", "peak growth", "its shards", "shards + largest tensor"]
        rows = sm.spawn(loading_memory, args.ranks, args)
        return harness.print_table(f"from_pretrained of {args.model} in float32, MiB", header, rows, "transformers")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        root = Path(folder).absolute()
        results = commands(args, root) if args.commands else sm.spawn(calls, args.ranks, args, root)[0]
    rows = []
    for title, t in results.items():
        peer = [t["theirs"] * 1000, t["theirs"] / t["ours"]] if "theirs" in t else ["", ""]
        rows.append([title, t["ours"] * 1000, *peer, t["plain"] * 1000 if "plain" in t else ""])
    header = ["ms", "shardmesh", "peer", "speed-up", "plain"]
    harness.print_table(f"Large is {args.model}; {args.ranks} ranks", header, rows, "transformers")
    for title in ("save, over the last one", "load, files on disk"):
        if t := results.get(f"large: {title}"):
            harness.headline(f"Checkpoint {title} / PyTorch's", t["theirs"] / t["ours"])


if __name__ == "__main__":
    main()
