"""Models, calls and sizes that nothing was tuned to, each beside PyTorch's way on Gloo. The worst ratio comes first."""

import argparse

import torch
import torch.distributed as dist

import shardmesh as sm
from benchmarks.harness import interleave, print_table
from benchmarks.wide import calls, models
from benchmarks.wide.start_up import start_up

FAMILIES = {
    "steps": models.steps,
    "settings": models.settings,
    "updates": models.updates,
    "collectives": calls.collectives,
    "tensors": calls.tensors,
}


def measure(world: sm.Group, families: list[str]) -> list[tuple[str, float, float]]:
    dist.init_process_group("gloo")
    rows = []
    for family in families:
        for case in FAMILIES[family](world):
            pair = {"ours": case.ours, "theirs": case.theirs}
            seconds = interleave(pair, rounds=case.rounds, calls=case.calls, warmup=case.warmup, sync=world.barrier)
            slowest = world.all_reduce(torch.tensor(list(seconds.values())), "max").tolist()
            rows.append((case.name + f", {world.size} ranks" * (world.size != 2), *slowest))
    dist.destroy_process_group()
    return rows


def main() -> None:
    parser, everything = argparse.ArgumentParser(description=__doc__), [*FAMILIES, "3-ranks", "start-up"]
    parser.add_argument("--only", nargs="+", choices=everything, default=everything)
    chosen = parser.parse_args().only
    families = [family for family in chosen if family in FAMILIES]
    rows = sm.spawn(measure, 2, families)[0] if families else []
    rows += sm.spawn(measure, 3, ["steps"])[0] if "3-ranks" in chosen else []
    rows += start_up() if "start-up" in chosen else []
    table = sorted(((name, 1e3 * a, 1e3 * b, b / a) for name, a, b in rows), key=lambda row: row[-1])
    print_table("On 2 ranks unless stated", ["", "shardmesh, ms", "PyTorch, ms", "speed-up"], table, "transformers")


if __name__ == "__main__":
    main()
