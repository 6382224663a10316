"""Fully sharded data parallelism. docs/architecture.md has a map of these files."""

from shardmesh.fsdp.config import FSDPConfig, ShardingStrategy
from shardmesh.fsdp.wrapper import FSDP

__all__ = ["FSDP", "FSDPConfig", "ShardingStrategy"]
