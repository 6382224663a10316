"""Meshes, placements, and which global indices a rank owns. Nothing here touches tensor data."""

from shardmesh.layout.geometry import Box, Layout
from shardmesh.layout.mesh import DeviceMesh
from shardmesh.layout.placements import Partial, Placement, Replicate, Shard

__all__ = ["Box", "DeviceMesh", "Layout", "Partial", "Placement", "Replicate", "Shard"]
