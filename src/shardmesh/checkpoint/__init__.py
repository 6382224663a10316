"""Checkpoints. docs/checkpoint-format.md describes the files."""

from shardmesh.checkpoint.loading import load
from shardmesh.checkpoint.saving import save

__all__ = ["load", "save"]
