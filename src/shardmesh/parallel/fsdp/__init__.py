"""Fully sharded data parallelism. docs/architecture.md has a map of these files."""

from shardmesh.parallel.fsdp.config import FSDPConfig, ShardingStrategy
from shardmesh.parallel.fsdp.wrapper import FSDP

__all__ = ["FSDP", "FSDPConfig", "ShardingStrategy"]
