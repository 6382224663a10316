"""A step of transformers' Trainer on shardmesh, beside its own FSDP2, DDP, and a hand-written loop on shardmesh.

All train the same float32 model on the same batches, with fused AdamW and clipping, and their losses are compared.
In each round every contender runs a few steps, and the time from the end of one step to the end of the next counts.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import transformers

import shardmesh as sm
from benchmarks.harness import headline, print_table
from benchmarks.training import SMOLLM2

CONTENDERS = ["shardmesh", "shardmesh-same-kernels", "loop", "fsdp2", "ddp"]
Run = Callable[[], tuple[list[float], float]]
"""Trains for a round, and returns the moment at which each step ended, and the mean loss."""


def arguments(folder: str, steps: int) -> "transformers.TrainingArguments":
    batches = {"per_device_train_batch_size": 1, "max_steps": steps, "train_sampling_strategy": "sequential"}
    optimizer = {"optim": "adamw_torch_fused", "learning_rate": 1e-5, "lr_scheduler_type": "constant"}
    quiet = {"save_strategy": "no", "logging_strategy": "no", "report_to": [], "disable_tqdm": True}
    return transformers.TrainingArguments(
        folder, use_cpu=True, ddp_find_unused_parameters=False, **batches, **optimizer, **quiet
    )


def with_trainer(
    name: str, model: torch.nn.Module, args: "transformers.TrainingArguments", tokens: torch.Tensor
) -> Run:
    cls = sm.trainer(transformers.Trainer) if name.startswith("shardmesh") else transformers.Trainer
    clock = transformers.TrainerCallback()
    trainer = cls(model, args, train_dataset=[{"input_ids": x, "labels": x} for x in tokens], callbacks=[clock])
    trainer.remove_callback(transformers.PrinterCallback)

    def run() -> tuple[list[float], float]:
        ends: list[float] = []
        clock.on_step_end = lambda *args, **kwargs: ends.append(time.perf_counter())
        return ends, trainer.train().training_loss

    return run


def by_hand(world: sm.Group, model: torch.nn.Module, tokens: torch.Tensor) -> Run:
    sm.shard(model.train())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=0, fused=True)

    def run() -> tuple[list[float], float]:
        ends, losses = [], []
        for batch in tokens[world.rank :: world.size, None]:
            loss = model(batch, labels=batch, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
            ends.append(time.perf_counter())
        return ends, torch.stack(losses).mean().item()

    return run


def time_steps(world: sm.Group, options: argparse.Namespace, folder: str) -> dict[str, float]:
    from transformers.distributed import DistributedConfig  # Only the ranks pay for importing these.

    transformers.logging.disable_progress_bar()
    names = options.contenders
    args = {name: arguments(folder, options.steps) for name in names}  # first, as each resets accelerate's state
    runs = {}
    for name in names:
        fsdp2 = {"distributed_config": DistributedConfig(fsdp_size=world.size)} if name == "fsdp2" else {}
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, **fsdp2)
        shape = (options.steps * world.size, options.tokens)
        tokens = torch.randint(model.config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
        runs[name] = by_hand(world, model, tokens) if name == "loop" else with_trainer(name, model, args[name], tokens)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(options.rounds):
        losses = []
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            torch.backends.mkldnn.enabled = not name.endswith("same-kernels")
            world.barrier()
            ends, loss = runs[name]()
            seconds[name] += [after - before for before, after in itertools.pairwise(ends)]
            losses.append(loss)
        torch.testing.assert_close(losses, losses[:1] * len(losses), rtol=1e-3, atol=0)
    return {name: statistics.median(times) for name, times in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--tokens", type=int, default=128, help="for each rank")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=4, help="in each round, of which the first is not timed")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        seconds = sm.spawn(time_steps, options.ranks, options, folder)[0]
    ours = seconds.get("shardmesh", torch.nan)
    title = f"Trainer step: {options.model}, {options.tokens} tokens on each of {options.ranks} CPU ranks"
    rows = [(name, 1e3 * t, t / ours) for name, t in seconds.items()]
    print_table(title, ["contender", "ms", "time / shardmesh"], rows, "transformers", "accelerate")
    if {"shardmesh", "fsdp2"} <= seconds.keys():
        headline(f"Trainer step, {options.tokens} tokens / FSDP2", seconds["fsdp2"] / ours)


if __name__ == "__main__":
    main()
