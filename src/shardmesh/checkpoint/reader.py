"""From references in a manifest to tensors. New ones are read at once; live ones only after everything is checked."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardmesh.checkpoint.manifest import Manifest, Saved
from shardmesh.checkpoint.tensorfile import BLOCK
from shardmesh.checkpoint.values import decode
from shardmesh.comm import Group
from shardmesh.deferred.models import fill, shard_of
from shardmesh.deferred.sources import read_whole, whole_box
from shardmesh.layout import DeviceMesh, Layout, Replicate, Shard
from shardmesh.tensor import DTensor, wrap


def encode_layout(layout: Layout) -> dict[str, Any]:
    placements = [[p.dim, p.sizes, p.segments, p.depth] if isinstance(p, Shard) else None for p in layout.placements]
    return {"mesh": dict(zip(layout.mesh.names, layout.mesh.shape)), "placements": placements}


def _decode_layout(entry: dict[str, Any], mesh: DeviceMesh, shape: Sequence[int]) -> Layout | None:
    """The saved layout, if the mesh that `mesh` is part of has its axes."""
    root, axes = mesh.root, list(entry["mesh"].items())
    if [axis for axis in zip(root.names, root.shape) if axis in axes] != axes:
        return None
    placements = [Shard(p[0], p[1], p[2], depth=p[3]) if p else Replicate() for p in entry["placements"]]
    return Layout(root[tuple(entry["mesh"])], placements, shape)


class Reader:
    """One rank's view of a checkpoint. `mesh` is one of the model's, if it has any."""

    def __init__(self, manifest: Manifest, group: Group, mesh: DeviceMesh | None) -> None:
        self.manifest = manifest
        self.writes: list[tuple[Tensor, Saved]] = []
        self._group, self._mesh = group, mesh
        self._made: dict[str, Tensor] = {}
        self._taken: set[int] = set()
        self._scratch = memoryview(bytearray(BLOCK))

    def section(self, name: str) -> Any:
        return self.manifest.state(name, self._group.rank)

    def weights(self, names: set[str]) -> dict[str, Any]:
        """The saved state dict. If ranks held different layers, a model with these names may be any of their parts."""
        everything = self.manifest.weights(self._group.rank)
        parts = [part for part in self.manifest.states("model", 0) if part.keys() <= names]
        if names != set().union(*parts) or not parts:
            return everything
        return {name: node for name, node in everything.items() if name in names}

    def are_equal(self, first: Saved, second: Saved) -> bool:
        """Whether two saved tensors have the same values, as a tied weight has that two ranks held apart."""
        if first is second:
            return True
        for saved in (first, second):
            saved.verify([whole_box(saved.shape)], self._scratch)
        return first.dtype == second.dtype and torch.equal(read_whole(first), read_whole(second))

    def saved(self, reference: dict[str, Any], target: Tensor | None = None) -> Saved:
        """The ranks of a mesh hold one value, so they all take the variant of its first rank."""
        key, rank = reference["$tensor"], self._group.rank
        if isinstance(target, DTensor) and self.manifest.varies(key):
            rank = self._group.ranks.index(target.mesh.ranks[0])
        return self.manifest.tensor(key, rank)

    def plan_write(self, tensor: Tensor, saved: Saved) -> None:
        local, pieces = shard_of(tensor)
        saved.verify([box for box, _ in pieces], self._scratch)
        self.writes.append((tensor, saved))
        self._taken.add(local.untyped_storage().data_ptr())

    def _is_free(self, tensor: Tensor) -> bool:
        """Whether each element has memory of its own, which no weight or other state shares."""
        local = shard_of(tensor)[0]
        if local.is_meta or local.layout is not torch.strided or 0 in local.stride():
            return False
        return local.untyped_storage().data_ptr() not in self._taken

    def is_stranded(self, reference: dict[str, Any]) -> bool:
        """Whether each rank saved a plain tensor of its own, and there are now more or fewer ranks."""
        differs = self.manifest.varies(reference["$tensor"]) and "layout" not in reference
        return differs and self.manifest.ranks != self._group.size and len(self.saved(reference).shape) > 0

    def value(self, node: Any) -> Any:
        return decode(node, self.tensor)

    def tensor(
        self, reference: dict[str, Any], parameter: Tensor | None = None, device: Any = "cpu", old: Any = None
    ) -> Tensor:
        """The tensor for a reference, which may follow a parameter. `old` is used again if it fits."""
        key, hint = reference["$tensor"], reference.get("layout")
        if key in self._made:
            return self._made[key]
        saved = self.saved(reference, parameter if hint else None)
        dtype = parameter.dtype if parameter is not None and "dtype" in reference else saved.dtype
        mesh = self._mesh if parameter is None else parameter.mesh if isinstance(parameter, DTensor) else None
        layout = _decode_layout(hint, mesh, saved.shape) if mesh and isinstance(hint, dict) else None
        if layout is None and hint and isinstance(parameter, DTensor):
            follows = hint == "parameter" and saved.shape == parameter.shape
            layout = (
                parameter.sharding
                if follows
                else Layout(parameter.mesh, [Replicate()] * parameter.mesh.ndim, saved.shape)
            )
        facts = (old.shape, old.dtype, getattr(old, "sharding", None)) if isinstance(old, Tensor) else None
        if facts == (saved.shape, dtype, layout) and old.ndim and self._is_free(old):
            # Only its memory: another rank may need a new tensor here, and both must start with no history of writes.
            reused = wrap(shard_of(old)[0], layout) if layout else old
            self.plan_write(reused, saved)
            return self._made.setdefault(key, reused)
        x = torch.empty(layout.local_shape if layout else saved.shape, dtype=dtype, device=device)
        x = wrap(x, layout) if layout else x
        saved.verify([box for box, _ in shard_of(x)[1]], self._scratch)
        fill(x, saved)
        return self._made.setdefault(key, x)

    def verify_the_rest(self, sections: Sequence[str], readers: Sequence[int]) -> None:
        """Checks the variants that belong to none of `readers`, so that damage shows on any number of ranks."""
        for saved in self.manifest.unread_variants(sections, readers):
            saved.verify([whole_box(saved.shape)], self._scratch)
