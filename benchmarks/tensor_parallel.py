"""Tensor parallelism beside torch.distributed.tensor.parallel: a training step, and decoding with a KV cache.

python -m benchmarks.tensor_parallel [--tasks train decode] [--ranks 2] [--tokens 128]
"""

import argparse
import contextlib
import copy
import functools
import tempfile
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import parallel as theirs

import shardmesh as sm
from benchmarks.harness import headline, interleave, print_table
from benchmarks.training import small_llama

CONTENDERS = {
    "shardmesh": "shardmesh",
    "shardmesh-mkl": "shardmesh, with oneDNN switched off",
    "pytorch": "PyTorch, column and row layers",
    "pytorch-tuned": "PyTorch, also shared inputs and a split vocabulary",
    "alone": "a rank's share of the arithmetic alone, on PyTorch's kernels",
    "threads": "one process, a thread for each rank",
}
PROMPT = 16


def pytorch_plan(tuned: bool, training: bool) -> dict[str, theirs.ParallelStyle]:
    """Tuned, a block's projections share one backward all-reduce, and the loss does not gather the logits."""
    plan = {f"model.layers.*.self_attn.{x}_proj": theirs.ColwiseParallel() for x in "qkv"}
    plan |= {f"model.layers.*.mlp.{x}_proj": theirs.ColwiseParallel() for x in ("gate", "up")}
    plan |= {f"model.layers.*.{x}_proj": theirs.RowwiseParallel() for x in ("self_attn.o", "mlp.down")}
    if tuned:
        hidden = {"hidden_states": Replicate()}
        plan["model.layers.*.self_attn"] = theirs.PrepareModuleInput(
            input_kwarg_layouts=hidden, desired_input_kwarg_layouts=hidden
        )
        plan["model.layers.*.mlp"] = theirs.PrepareModuleInput(
            input_layouts=Replicate(), desired_input_layouts=Replicate()
        )
        logits = Shard(-1) if training else Replicate()
        plan["lm_head"] = theirs.ColwiseParallel(output_layouts=logits, use_local_output=not training)
        if training:
            plan["model.embed_tokens"] = theirs.RowwiseParallel(input_layouts=Replicate())
    return plan


def share_of(model: torch.nn.Module, ranks: int) -> torch.nn.Module:
    """A plain model with one rank's heads, hidden features and vocabulary. Its time is the floor for these kernels."""
    config = copy.deepcopy(model.config)
    for name in ("num_attention_heads", "num_key_value_heads", "intermediate_size", "vocab_size"):
        setattr(config, name, -(-getattr(config, name) // ranks))
    return type(model)(config).to(model.device)


def trainer(name: str, model: torch.nn.Module, tokens: int, results: list) -> Callable[[], None]:
    ids = torch.randint(4096, (1, tokens)).to(model.device) % model.config.vocab_size
    # PyTorch's fused AdamW cannot mix its DTensors with plain tensors in one group.
    groups = [[p for p in model.parameters() if isinstance(p, DTensor) is kind] for kind in (True, False)]
    optimizer = torch.optim.AdamW([{"params": group} for group in groups if group], lr=1e-4, fused=True)

    def step() -> None:
        with theirs.loss_parallel() if name == "pytorch-tuned" else contextlib.nullcontext():
            loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        results.append(loss.item())

    return step


def decoder(name: str, model: torch.nn.Module, tokens: int, results: list) -> Callable[[], None]:
    ids = torch.randint(4096, (1, PROMPT)).to(model.device) % model.config.vocab_size
    options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False, "pad_token_id": 0}
    model.eval()
    return lambda: results.extend(model.generate(ids, **options)[0].tolist())


def without_onednn(fn: Callable[[], None]) -> None:
    torch.backends.mkldnn.enabled = False
    fn()
    torch.backends.mkldnn.enabled = True


def with_threads(count: int, fn: Callable[[], None]) -> None:
    before = torch.get_num_threads()
    torch.set_num_threads(count * before)
    fn()
    torch.set_num_threads(before)


def measure(world: sm.Group, args: argparse.Namespace, folder: str) -> dict[str, dict[str, float]]:
    device = sm.comm.device() if torch.cuda.device_count() >= world.size else torch.device("cpu")
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", rank=world.rank, world_size=world.size)
    mesh, seconds = init_device_mesh(device.type, (world.size,)), {}
    for task in args.tasks:
        make, tokens = (trainer, args.tokens) if task == "train" else (decoder, args.new_tokens)
        steps, results = {}, {name: [] for name in args.contenders}
        for name in args.contenders:
            model = small_llama().to(device)
            if name.startswith("shardmesh"):
                sm.parallelize(model, world)
            elif name == "alone":
                model = share_of(model, world.size)
            elif name != "threads":
                theirs.parallelize_module(model, mesh, pytorch_plan(name.endswith("tuned"), task == "train"))
            steps[name] = make(name, model, tokens, results[name])
        if "shardmesh-mkl" in steps:
            steps["shardmesh-mkl"] = functools.partial(without_onednn, steps["shardmesh-mkl"])
        if "threads" in steps:  # The other ranks sleep in the next barrier.
            steps["threads"] = functools.partial(with_threads, world.size, steps["threads"]) if not world.rank else int
        if "alone" in steps:  # It too ends with the slower rank.
            steps["alone"] = lambda step=steps["alone"]: (step(), world.barrier())
        calls = 3 if task == "train" else 1
        seconds[task] = interleave(steps, rounds=args.rounds, calls=calls, sync=world.barrier)
        for name in set(args.contenders) - {"alone"} if world.rank == 0 else ():
            torch.testing.assert_close(results[name], results[args.contenders[0]], rtol=2e-3, atol=0)
    dist.destroy_process_group()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=["train", "decode"], default=["train", "decode"])
    parser.add_argument("--contenders", nargs="+", choices=list(CONTENDERS), default=list(CONTENDERS))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=128, help="in a training step")
    parser.add_argument("--new-tokens", type=int, default=32, help=f"to decode after a prompt of {PROMPT}")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        seconds = sm.spawn(measure, args.ranks, args, folder)[0]
    for task, times in seconds.items():
        unit, scale = ("ms a step", 1e3) if task == "train" else ("ms a token", 1e3 / args.new_tokens)
        title = f"Training on {args.tokens} tokens" if task == "train" else f"Decoding {args.new_tokens} tokens"
        rows = [(CONTENDERS[name], time * scale, time / times[args.contenders[0]]) for name, time in times.items()]
        print_table(f"{title}, {args.ranks} ranks", ["", unit, "relative"], rows, "transformers")
        if {"shardmesh", "pytorch", "pytorch-tuned"} <= times.keys():
            name = "Tensor-parallel step" if task == "train" else "Tensor-parallel decoding"
            headline(f"{name} / PyTorch's", min(times["pytorch"], times["pytorch-tuned"]) / times["shardmesh"])


if __name__ == "__main__":
    main()
