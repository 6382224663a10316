"""Comparing a collective's headers on all hosts, and the small collectives whose data travels with them.

Headers meet within each host, then the hosts' leaders combine them in a tree, then each leader tells its host. So a
rank sends O(log hosts) messages, with one digest each. The calls' texts travel only after digests have differed.
"""

import ctypes
import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from shardmesh.comm.calls import TEXT_BYTES, Call, ReduceOp, fold, widened
from shardmesh.comm.packing import as_tensor, copy_bytes
from shardmesh.comm.transports.base import Tensors
from shardmesh.comm.transports.network.wire import Combine, Wire

_ALIGNMENT = 16


class DigestsDiffer(Exception):
    """The ranks of this host have found that they made different calls."""


class HeaderExchange(Wire):
    """Each method is one exchange within a collective. If calls differ it raises on every rank, and writes nothing."""

    def meet(self, call: Call) -> None:
        self.join_small(call, (), [0] * len(self._home), 0)

    def join_small(self, call: Call, own: Tensors, home_lengths: Sequence[int], nbytes: int) -> bytearray:
        """The `nbytes` of all ranks' tensors, host after host. The ranks of this host have `home_lengths` of them."""
        data = bytearray(sum(x.nbytes for x in own))
        pack(own, address_of(data))
        return self._exchange(call, partial(self._join_at_home, call, data, home_lengths), bytearray().join, nbytes)

    def starts(self, lengths: Sequence[int]) -> dict[int, int]:
        """Where each rank's bytes lie in the result of `join_small`, given every rank's length."""
        order = [rank for host in self._hosts for rank in host]
        return dict(zip(order, itertools.accumulate((lengths[rank] for rank in order), initial=0)))

    def share_text(self, call: Call, text: str, nbytes: int) -> list[str]:
        """Every rank's `text`, which takes at most `nbytes` in UTF-8."""
        own = as_tensor(bytearray(text.encode().ljust(nbytes, b"\0")))
        joined = self.join_small(call, [own], [nbytes] * len(self._home), nbytes * self.size)
        starts = self.starts([nbytes] * self.size)
        return [joined[starts[rank] : starts[rank] + nbytes].rstrip(b"\0").decode() for rank in range(self.size)]

    def reduce_small(self, call: Call, inputs: Tensors) -> list[Tensor]:
        """The flat reductions, with half precision still in float32, and an average still a sum."""
        key = (self.members.key, "layout")
        layout = call.cache.get(key) or call.cache.setdefault(key, _Layout(inputs))
        op = ReduceOp.SUM if call.op is ReduceOp.AVG else call.op

        def at_home() -> bytearray:
            shares = layout.tensors(data := bytearray(layout.nbytes))
            for share, x in zip(shares, inputs):
                share.copy_(x.view(-1))
            self._all_reduce_at_home(call, shares)
            return data

        def combine(parts: Sequence[bytearray]) -> bytearray:
            for tensors in zip(*map(layout.tensors, parts)):
                fold(tensors, op, out=tensors[0])
            return parts[0]

        return layout.tensors(self._exchange(call, at_home, combine, layout.nbytes))

    def _exchange(self, call: Call, at_home: Callable[[], bytearray], combine: Combine, nbytes: int) -> bytearray:
        try:
            value = at_home()
        except DigestsDiffer:
            if self._node is not None:
                self.combine_hosts(call.digest, None, combine)
        else:
            result = bytearray(nbytes) if self._node is None else self.combine_hosts(call.digest, value, combine)
            if (result := self._tell_home(call, result)) is not None:
                return result
        texts = self.share_text(Call("explain"), call.text, TEXT_BYTES)
        self._peers.finished = self.sequence  # Every rank raises this same error, and none should blame a leaver.
        raise self.mismatch(texts)

    # What the ranks of one host do among themselves. The first two compare headers, and may raise DigestsDiffer.

    def _join_at_home(self, call: Call, data: bytearray, lengths: Sequence[int]) -> bytearray:
        return data

    def _all_reduce_at_home(self, call: Call, tensors: Tensors) -> None:
        """In place."""

    def _tell_home(self, call: Call, result: bytearray | None) -> bytearray | None:
        """The leader's `result`. The other ranks pass room for it."""
        return result


class _Layout:
    """Where the shares of a reduction lie in one message."""

    def __init__(self, inputs: Tensors) -> None:
        self._places: list[tuple[torch.dtype, int, int]] = []
        self.nbytes = 0
        for x in inputs:
            dtype, start = widened(x.dtype), -(-self.nbytes // _ALIGNMENT) * _ALIGNMENT
            self._places.append((dtype, x.numel(), start))
            self.nbytes = start + x.numel() * dtype.itemsize

    def tensors(self, data: bytearray) -> list[Tensor]:
        return [
            torch.frombuffer(data, dtype=dtype, count=count, offset=start)
            if count
            else torch.empty(0, dtype=dtype, device="cpu")
            for dtype, count, start in self._places
        ]


def address_of(data: bytearray) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(data)) if data else 0


def pack(tensors: Iterable[Tensor], address: int) -> None:
    for x in tensors:
        copy_bytes(address, x.data_ptr(), x.nbytes)
        address += x.nbytes


def unpack(address: int, tensors: Iterable[Tensor]) -> None:
    for x in tensors:
        copy_bytes(x.data_ptr(), address, x.nbytes)
        address += x.nbytes
