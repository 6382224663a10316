"""Views that cannot alias their base, such as one row of a row-sharded matrix.

Such a view aliases a gathered copy instead, and its owner holds the copy and the base in step: a write to the
view goes back to the shards, and a write to the base is fetched before the view's next use.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from shardmesh._torch.tensor import storage_id, version
from shardmesh.layout import Layout
from shardmesh.tensor.dtensor import DTensor, shard_as, wrap


class _Writes:
    count = 0


# The storages that have a snapshot. The mesh in the key keeps simulated ranks apart.
_watched: weakref.WeakValueDictionary[tuple[int, int], _Writes] = weakref.WeakValueDictionary()


def _key(x: DTensor) -> tuple[int, int]:
    return id(x.sharding.mesh.plans), storage_id(x._local)


def note_writes(tensors: Iterable[Tensor]) -> None:
    """Tells snapshots of these tensors, or of their aliases, that they are out of date."""
    if _watched:
        for x in tensors:
            if isinstance(x, DTensor) and (writes := _watched.get(_key(x))):
                writes.count += 1


def is_managed(x: DTensor) -> bool:
    """Whether `x` has an owner that owns its memory."""
    return x._owner is not None and type(x._owner) is not Snapshot


class Snapshot:
    """The owner of views of `copy`, which is `base` under another layout."""

    def __init__(self, base: DTensor, copy: Tensor, layout: Layout) -> None:
        self.base, self._copy, self._layout = base, copy, layout
        self._writes = _watched.setdefault(_key(base), _Writes())
        self._seen = self._state()
        self._tracked = torch.is_grad_enabled()

    def _state(self) -> tuple[int, int]:
        """The version shows the writes that DTensor does not make, such as autograd's adding to a gradient."""
        return self._writes.count, version(self.base._local)

    def intercept(self, *call: Any) -> Any:
        if isinstance(self.base._owner, Snapshot):
            self.base._owner.intercept()
        if self._seen != self._state():
            with torch.inference_mode(self._copy.is_inference()), torch.set_grad_enabled(self._tracked):
                self._copy.copy_(shard_as(self.base.clone(), self._layout, "view"))
            self._seen = self._state()
            note_writes([wrap(self._copy, self._layout)])
        return NotImplemented

    @contextmanager
    def writing(self) -> Iterator[None]:
        history, self._seen = self._copy.grad_fn, (-1, -1)
        yield
        with torch.set_grad_enabled(self._copy.grad_fn is not history):
            self.base.copy_(wrap(self._copy, self._layout))
        self._seen = self._state()

    def hand_out(self, x: DTensor) -> None:
        pass

    def settle(self) -> None:
        pass

    def allocate(self, device: torch.device) -> None:
        pass
