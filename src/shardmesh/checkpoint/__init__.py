"""Checkpoints, and models that are built with no memory. docs/checkpoint-format.md describes the files."""

from shardmesh.checkpoint.empty import empty_init, materialize
from shardmesh.checkpoint.loading import load
from shardmesh.checkpoint.saving import save

__all__ = ["empty_init", "load", "materialize", "save"]
