"""Bridges to other libraries. None of them imports transformers or PEFT before a call needs it."""

from shardmesh.integrations.exporting import export
from shardmesh.integrations.pretrained import from_pretrained

__all__ = ["export", "from_pretrained"]
