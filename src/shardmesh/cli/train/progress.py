"""How far a run has come, and saving and resuming it."""

import argparse
import dataclasses
import os
from collections.abc import Mapping

import torch
from torch import nn

import shardmesh as sm
from shardmesh.cli.common import Refusal
from shardmesh.comm.agreement import all_gather_json

Identity = Mapping[str, object]
"""By flag, what must stay the same for a checkpoint's weights and place in the data to keep their meaning."""


@dataclasses.dataclass
class Progress:
    """Steps done, sequences taken and seconds spent, since the run's first start."""

    step: int = 0
    position: int = 0
    seconds: float = 0.0


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """All that a run needs to go on, and the folder for it."""

    folder: os.PathLike[str]
    identity: Identity
    model: nn.Module
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler

    def save(self, progress: Progress) -> None:
        extra = {**dataclasses.asdict(progress), "scaler": self.scaler.state_dict(), "run": self.identity}
        sm.save(self.folder, self.model, self.optimizer, extra)

    def load(self) -> Progress:
        """Where the folder has no checkpoint, the run is at its start."""
        try:
            saved = sm.load(self.folder, self.model, self.optimizer)
        except FileNotFoundError:
            return Progress()
        if not isinstance(saved, dict) or not saved.keys() >= {"step", "position", "scaler", "run"}:
            raise Refusal(f"{self.folder} was not saved by shardmesh train. Give --checkpoint another folder.")
        if changes := _changes(saved["run"], self.identity, "there", "here"):
            raise Refusal(
                f"{self.folder} is the checkpoint of another run: {changes}.\n"
                "Resume with what that run had, or give --checkpoint another folder to start anew."
            )
        self.scaler.load_state_dict(saved["scaler"] or self.scaler.state_dict())
        return Progress(saved["step"], saved["position"], saved.get("seconds", 0.0))


def identify(world: sm.Group, args: argparse.Namespace, facts: Mapping[str, Mapping[str, object]]) -> Identity:
    """`facts` has those of each data flag. Ranks must agree on all, but --eval-data may change on resuming."""
    data: dict[str, object] = {flag: f"{of['tokens']:,} tokens (hash {of['hash']})" for flag, of in facts.items()}
    data |= {"--seq-len": args.seq_len, "--seed": args.seed}
    first, *others = all_gather_json(world, "train", data)
    for rank, theirs in enumerate(others, 1):
        if changes := _changes(first, theirs, "on rank 0", f"on rank {rank}"):
            raise Refusal(f"the ranks would read different data: {changes}. Give every host the same files and flags.")
    model = os.path.abspath(args.model) if args.model and os.path.isdir(args.model) else args.model
    flags = {"--model": model, "--lora": args.lora, "--dtype": args.dtype, **data, "--eval-data": None}
    flags["--load-in-4bit"] = "given" if args.load_in_4bit else None
    if args.lora and args.base == args.model:
        flags["--lora-alpha"] = None if args.lora_alpha == 2 * args.lora else args.lora_alpha
        flags["--lora-targets"] = " ".join(sorted(args.lora_targets or ())) or None
    return {flag: value for flag, value in flags.items() if value is not None}


def _changes(old: Identity, new: Identity, there: str, here: str) -> str:
    pairs = {flag: (old.get(flag, "not given"), new.get(flag, "not given")) for flag in {**old, **new}}
    return "; ".join(f"{flag} is {was} {there}, but {now} {here}" for flag, (was, now) in pairs.items() if was != now)
