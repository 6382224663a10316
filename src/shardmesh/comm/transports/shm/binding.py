"""Makes built-in Python functions of `shortcut`'s compiled ones, on the builds of Python and PyTorch that they fit."""

import ctypes
import sysconfig
from array import array
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from shardmesh._torch.versions import bump_versions
from shardmesh.comm.handle import Order
from shardmesh.comm.transports.shm import engine, loader, shortcut
from shardmesh.comm.transports.shm.native import address_of
from shardmesh.comm.transports.shm.shortcut import (
    BYTE_OFFSET,
    DATA,
    DEVICE,
    DL_CPU,
    NDIM_AND_DTYPE,
    SHAPE,
    STRIDES,
    TYPE,
)

_METH_FASTCALL = 0x80


class Shortcut(NamedTuple):
    address: int
    """Where its words are."""
    call: Any
    owned: object
    """Whatever the words point to."""


def _tensor_reader() -> int:
    """The address of PyTorch's `dltensor_from_py_object_no_sync`, or 0 where shortcuts cannot be used."""
    if any(map(sysconfig.get_config_var, ("Py_GIL_DISABLED", "Py_DEBUG", "Py_TRACE_REFS"))):
        return 0
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    try:
        table = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")
        reader = _words(table, 6)[5] if ctypes.c_uint32.from_address(table).value == 1 else 0
        return reader if reader and _reads_as_assumed(reader) else 0
    except Exception:  # This build has no such table, or another one.
        return 0


def _words(address: int, count: int) -> list[int]:
    return list((ctypes.c_int64 * count).from_address(address))


def _reads_as_assumed(reader: int) -> bool:
    """Whether a sample tensor's type, address, dtype, shape and strides lie where the compiled code looks for them."""
    x, fields = torch.empty(3, 7, dtype=torch.int16, device="cpu")[1:, 2::2], array("q", [0] * 8)
    if ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(reader)(x, address_of(fields)):
        return False
    return (
        _words(id(x), TYPE + 1)[TYPE] == id(torch.Tensor)
        and fields[DATA] + fields[BYTE_OFFSET] == x.data_ptr()
        and fields[DEVICE] & 0xFFFFFFFF == DL_CPU
        and fields[NDIM_AND_DTYPE] == 2 | 16 << 40 | 1 << 48
        and bool(fields[SHAPE] and fields[STRIDES])
        and _words(fields[SHAPE], 2) + _words(fields[STRIDES], 2) == [2, 3, 7, 2]
    )


def _lowest_mapping() -> int:
    with suppress(OSError, ValueError), open("/proc/self/maps", "rb") as maps:
        return int(maps.readline().split(b"-")[0], 16)
    return 1


_READER, _LOWEST = _tensor_reader(), _lowest_mapping()
_NAME = array("b", b"collective\0")
_DEFINITIONS = [
    array("q", (address_of(_NAME), loader.address(fn), _METH_FASTCALL, 0))
    for fn in (shortcut.collective, shortcut.key_of)
]
for _definition in (_NAME, *_DEFINITIONS):  # A built-in function reads its definition even as the interpreter ends.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_definition))
_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def bind(
    state: "array[int]",
    order: Order,
    known: dict[int, Shortcut],
    fallback: Callable[..., Any],
    finish: Callable[[Shortcut, int], None],
) -> list[Callable[..., Any]] | None:
    """Two functions of `fallback`'s arguments: one that stands in for it, and one that gives the key into `known`."""
    if not _READER:
        return None
    turn = order.turn
    objects = (None, False, int, torch.Tensor, torch.nn.Parameter, torch.Tensor.is_neg, bump_versions, known, fallback,
               finish, turn.locked, turn.acquire, turn.release, order.queue, order.resume)  # fmt: skip
    context = array("q", (address_of(state), loader.address(engine.run), _READER, _LOWEST, *map(id, objects)))
    owner = (address_of(context), context, state, objects)
    return [_builtin(address_of(definition), owner, None) for definition in _DEFINITIONS]
