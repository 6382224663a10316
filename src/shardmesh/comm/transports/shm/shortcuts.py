"""Repeated calls on one tensor, which skip Python: reading a tensor's attributes there outlasts a small collective.

Note [Shortcuts are optional]
They are no part of the `Transport` contract. A call gets one only after the ordinary way has validated and served it,
and runs the same program. So they may be forgotten at any time, and ranks need not agree on having them.
"""

import ctypes
import operator
import sysconfig
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardmesh._torch.versions import bump_versions
from shardmesh.comm.calls import Call
from shardmesh.comm.handle import Order
from shardmesh.comm.packing import alias, extent
from shardmesh.comm.pages import LARGE, fresh
from shardmesh.comm.plans import CollectivePlan
from shardmesh.comm.transports.shm import engine, shortcut_code
from shardmesh.comm.transports.shm.native import address_of
from shardmesh.comm.transports.shm.transport import ShmTransport

_METH_FASTCALL = 0x80
_MOST_SHORTCUTS = 4096
_SHORT = 2**16
"""A call on up to this many bytes keeps the GIL for a moment: getting it back could take far longer than the call."""


def _tensor_reader() -> int:
    """The address of `dltensor_from_py_object_no_sync` in version 1 of DLPack's C interface, or 0 if it is unusable."""
    capsule = getattr(Tensor, "__dlpack_c_exchange_api__", None)
    if capsule is None or any(map(sysconfig.get_config_var, ("Py_GIL_DISABLED", "Py_DEBUG", "Py_TRACE_REFS"))):
        return 0
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    table = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")
    major_version = ctypes.c_uint32.from_address(table).value
    return (ctypes.c_int64 * 6).from_address(table)[5] if major_version == 1 else 0


def _builtin(address: int) -> Callable[[object], Callable[..., Any]]:
    """A factory of built-in functions, which call the C function at `address` with the object that they are given."""
    name = array("b", b"collective\0")
    definition = array("q", (address_of(name), address, _METH_FASTCALL, 0))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((name, definition)))  # They are read even as the interpreter ends.
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return lambda bound: new(("PyCFunction_NewEx", ctypes.pythonapi))(address_of(definition), bound, None)


TENSOR_READER = _tensor_reader()
_new_collective, _new_key_of = _builtin(shortcut_code.collective.address), _builtin(shortcut_code.key_of.address)
with open("/proc/self/maps", "rb") as _maps:
    _LOWEST_ADDRESS = int(_maps.readline().split(b"-")[0], 16)


class _Shortcut(NamedTuple):
    """One known call: the address of its words, its header, and the objects that those words point to."""

    address: int
    call: Call
    kept_alive: object


class Shortcuts:
    """One group's known calls. `collective` stands in for `fallback`, to which it passes every other call."""

    def __init__(
        self, transport: ShmTransport, order: Order, fallback: Callable[..., Any], close_on_error: Callable[..., Any]
    ) -> None:
        def finish(shortcut: _Shortcut, status: int) -> None:
            order.adopt(partial(close_on_error, transport.finish, shortcut.call, status))

        self._transport = transport
        self._known: dict[int, _Shortcut] = {}
        # The context, in the order of `shortcut_code`'s words.
        addresses = (address_of(transport.state), engine.run.address, TENSOR_READER, _LOWEST_ADDRESS)
        objects = (
            *(None, False, int, Tensor, torch.nn.Parameter),
            *(Tensor.is_neg, "requires_grad", torch.is_grad_enabled, bump_versions),
            *(self._known, fallback, finish),
            *(order.turn.locked, order.turn.acquire, order.turn.release, order.queue, order.resume),
        )
        context = array("q", (*addresses, *map(id, objects)))
        bound = (address_of(context), context, objects)
        self.collective = _new_collective(bound) if TENSOR_READER else fallback
        self._key_of = _new_key_of(bound)

    def learn(self, arguments: Sequence[object], plan: CollectivePlan, x: Tensor, out: Tensor) -> None:
        """Notes that the transport has served a valid call of `fallback` with these arguments, with no packing."""
        if not TENSOR_READER or not (key := self._key_of(*arguments)) or key in self._known:
            return
        if len(self._known) >= _MOST_SHORTCUTS:
            self.forget()
        transport, call = self._transport, plan.call
        program = transport.program(plan.method, call, [x])
        views = transport.view(call, 0, x, plan.splits[0]), transport.view(call, 1, out, plan.joins[0])
        allocate = _allocator(x, out)
        fields = address_of(program), *views, extent(x), extent(out), alias(plan, transport.rank, 0, x, out)
        words = array("q", (*fields, call.nbytes <= _SHORT, id(allocate)))
        if (segment := transport.segment) is not None:
            self._known[key] = _Shortcut(address_of(words), call, (words, allocate, segment))

    def forget(self) -> None:
        """Sends every call the ordinary way, until it is learned again."""
        self._known.clear()


def _allocator(x: Tensor, out: Tensor) -> Callable[[Tensor], Tensor]:
    """The quickest way to make a tensor like `out` from one like `x`."""
    if out.nbytes >= LARGE:
        return partial(fresh, shape=out.shape)
    if out.shape == x.shape and x.is_contiguous():
        return torch.empty_like
    return operator.methodcaller("new_empty", *out.shape or [()])
