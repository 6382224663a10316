"""FSDP's settings, checked when they are made."""

import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardmesh.parallel import patterns

Selector = type[nn.Module] | str


class ShardingStrategy(enum.StrEnum):
    FULL = "full"
    LAYERWISE = "layerwise"
    REPLICATE = "replicate"


@dataclass(frozen=True)
class FSDPConfig:
    """How a model is stored and computed, on any mesh. Name patterns are shell-style, such as `"model.layers.*"`.

    strategy: `"full"` splits every parameter, `"layerwise"` gives each layer to one owner, and `"replicate"` keeps
        copies. In a mapping from patterns to these, the first pattern that matches a parameter, or a module above
        it, decides; the rest is split fully.
    units: classes or patterns of the modules that gather together. `None` finds the repeated blocks.
    always_gathered: classes or patterns that stay gathered for the whole step.
    reshard_after_forward: free gathered weights until backward needs them.
    compute_dtype: the dtype of floating weights and inputs during forward and backward.
    reduce_dtype: the dtype in which gradients are averaged. `None` is each parameter's own.
    activation_checkpointing: recompute each unit during backward.
    offload: keep shards, their gradients and their optimizer state in host memory.
    bucket_mb: neighbouring units travel together while they fit in this many MiB. `None` is 25, and on a GPU no more
        than the largest block.
    prefetch: how many buckets are gathered ahead of their use.
    device: where the model computes. `None` is where its parameters are.
    """

    strategy: ShardingStrategy | str | Mapping[str, ShardingStrategy | str] = ShardingStrategy.FULL
    units: Selector | Sequence[Selector] | None = None
    always_gathered: Selector | Sequence[Selector] | None = (nn.Embedding, nn.EmbeddingBag)
    reshard_after_forward: bool = True
    compute_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    activation_checkpointing: bool = False
    offload: bool = False
    bucket_mb: float | None = None
    prefetch: int = 1
    device: torch.device | str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.strategy, Mapping):
            for pattern in self.strategy:
                _require(isinstance(pattern, str), "strategy", pattern, "keyed by name patterns")
            object.__setattr__(self, "strategy", {key: _strategy(value) for key, value in self.strategy.items()})
        else:
            object.__setattr__(self, "strategy", _strategy(self.strategy))
        for field in ("units", "always_gathered"):
            if getattr(self, field) is not None:
                chosen = selectors(getattr(self, field))
                for item in chosen:
                    valid = isinstance(item, str) or (isinstance(item, type) and issubclass(item, nn.Module))
                    _require(valid, field, item, "made of module classes or name patterns")
                object.__setattr__(self, field, chosen)
        for field in ("compute_dtype", "reduce_dtype"):
            dtype = getattr(self, field)
            valid = dtype in (None, torch.float16, torch.bfloat16, torch.float32, torch.float64)
            _require(valid, field, dtype, "None, torch.float16, torch.bfloat16, torch.float32 or torch.float64")
        for field in ("reshard_after_forward", "activation_checkpointing", "offload"):
            _require(isinstance(getattr(self, field), bool), field, getattr(self, field), "True or False")
        valid = self.bucket_mb is None or (isinstance(self.bucket_mb, int | float) and self.bucket_mb >= 0)
        _require(valid, "bucket_mb", self.bucket_mb, "a number of MiB, 0 or more")
        _require(isinstance(self.prefetch, int) and self.prefetch >= 0, "prefetch", self.prefetch, "a count, 0 or more")
        if self.device is not None:
            object.__setattr__(self, "device", torch.device(self.device))


def selectors(value: Any) -> tuple[Selector, ...]:
    if value is None:
        return ()
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def matches(selector: Selector, name: str, module: nn.Module | None = None) -> bool:
    return patterns.matches(selector, name) if isinstance(selector, str) else isinstance(module, selector)


def _strategy(value: Any) -> ShardingStrategy:
    name = value.lower() if isinstance(value, str) else value
    _require(name in list(ShardingStrategy), "strategy", value, "'full', 'layerwise' or 'replicate'")
    return ShardingStrategy(name)


def _require(valid: bool, field: str, value: object, expected: str) -> None:
    if not valid:
        raise ValueError(f"FSDPConfig: {field} must be {expected}, but got {value!r}.")
