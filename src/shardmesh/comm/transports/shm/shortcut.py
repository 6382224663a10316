"""A repeated call on one tensor, from its arguments to its result, in compiled code.

Reading a tensor's attributes from Python takes longer than a small collective does. So a group calls a built-in
function that reads them through DLPack's C interface and hashes the whole signature. If an earlier call with that
signature was validated and planned, its program runs, header check included. Anything else takes the ordinary way.
"""

import ctypes
import sysconfig
from array import array
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from shardmesh._torch.versions import bump_versions
from shardmesh.comm.handle import Order
from shardmesh.comm.transports.shm import engine
from shardmesh.comm.transports.shm.native import (
    I32,
    address_of,
    c_function,
    call,
    compiled,
    inline,
    scratch,
    words,
)

# The words of a context: addresses of data, of C functions and of Python objects.
(STATE, RUN, READ_TENSOR, LOWEST, NONE, FALSE, INT, TENSOR, PARAMETER, IS_NEG, BUMP_VERSIONS, KNOWN, FALLBACK, FINISH,
 LOCKED, ACQUIRE, RELEASE, QUEUE, RESUME) = range(19)  # fmt: skip

# The words of a shortcut. An input may overlap the output only if it starts ALIAS bytes into it.
PROGRAM, INPUT_VIEW, OUTPUT_VIEW, INPUT_BYTES, OUTPUT_BYTES, ALIAS, IS_SHORT, ALLOCATE = range(8)

# The arguments of `Channel.collective`, the words of a DLTensor, and the word of an object that holds its type.
_INPUT, _OUTPUT, _ASYNC_OP = 1, 2, 4
_DATA, _DEVICE, _NDIM_AND_DTYPE, _SHAPE, _STRIDES, _BYTE_OFFSET = range(6)
_TYPE = 1
_DL_CPU, _DL_COMPLEX, _METH_FASTCALL = 1, 5, 0x80

_vectorcall, _hash, _size = map(c_function, ("PyObject_Vectorcall", "PyObject_Hash", "PyObject_Size"))
_to_int, _from_int = c_function("PyLong_AsLong"), c_function("PyLong_FromLong")
_dict_item, _tuple_item, _tuple_of = map(c_function, ("PyDict_GetItem", "PyTuple_GetItem", "PyTuple_New"))
_set_item = c_function("PyTuple_SetItem", I32)
_keep, _drop = c_function("Py_IncRef"), c_function("Py_DecRef")
_clear_error, _fetch_error, _restore_error = map(c_function, ("PyErr_Clear", "PyErr_Fetch", "PyErr_Restore"))
_release_gil, _take_gil = c_function("PyEval_SaveThread"), c_function("PyEval_RestoreThread")


class Shortcut(NamedTuple):
    address: int
    """Where its words are."""
    call: Any
    owned: object
    """Whatever the words point to."""


@inline
def _invoke(function: int, count: int, first: int, second: int) -> int:
    arguments = scratch(0)
    words(arguments)[0], words(arguments)[1] = first, second
    return _vectorcall(function, arguments, count, 0)


@inline
def _mix(key: int, value: int) -> int:
    key = (key ^ value) * 0x2545F4914F6CDD1D
    key = (key ^ (key >> 32 & 0xFFFFFFFF)) * 0x5851F42D4C957F2D
    return (key ^ (key >> 29 & 0x7FFFFFFFF)) + 1


@inline
def _data(context: int, tensor: int, described: int) -> int:
    """The address of a CPU tensor's data, or 0. Fills the DLTensor at `described`."""
    if call(words(context)[READ_TENSOR], tensor, described) & 0xFFFFFFFF:
        _clear_error()
        return 0
    fields = words(described)
    # A view of a freed storage gives its offset as its address, so an address below all mappings is none.
    usable = fields[_DEVICE] & 0xFFFFFFFF == _DL_CPU and fields[_DATA] >= words(context)[LOWEST]
    return fields[_DATA] + fields[_BYTE_OFFSET] if usable else 0


@inline
def _mix_tensor(context: int, key: int, tensor: int, data: int) -> int:
    """Stores the tensor's address at `data`: 0 unless it is a plain tensor whose memory holds its values."""
    own, described = words(context), scratch(0)
    words(data)[0] = 0
    if words(tensor)[_TYPE] != own[TENSOR] and words(tensor)[_TYPE] != own[PARAMETER]:
        return key
    negated = _invoke(own[IS_NEG], 1, tensor, 0)
    _drop(negated)
    if negated != own[FALSE]:
        _clear_error()
        return key
    address, fields = _data(context, tensor, described), words(described)
    if not address or fields[_NDIM_AND_DTYPE] >> 32 & 0xFF == _DL_COMPLEX:  # DLPack does not show a lazy conjugate.
        return key
    words(data)[0] = address
    key = _mix(key, fields[_NDIM_AND_DTYPE])
    for dim in range(fields[_NDIM_AND_DTYPE] & 0xFFFFFFFF):
        key = _mix(_mix(key, words(fields[_SHAPE])[dim]), words(fields[_STRIDES])[dim])
    return key


@inline
def _signature(context: int, arguments: int, count: int, operands: int) -> int:
    """A 64-bit hash of the call, or 0 if no shortcut can serve it. Fills in the addresses of the operands."""
    own, given = words(context), words(arguments)
    x, out = given[_INPUT], given[_OUTPUT]
    if given[_ASYNC_OP] != own[FALSE]:
        return 0
    key = _mix_tensor(context, 1 if out == x else 2 if out == own[NONE] else 3, x, operands)
    words(operands)[2] = words(operands)[0]
    if out != x and out != own[NONE]:
        key = _mix_tensor(context, key, out, operands + 16)
    if not words(operands)[0] or not words(operands)[2]:
        return 0
    for index in range(count):
        if index != _INPUT and index != _OUTPUT and index != _ASYNC_OP:
            kind, value = words(given[index])[_TYPE], _hash(given[index])
            if value == -2 and kind == own[INT]:  # Python gives -1 and -2 one hash.
                value = _to_int(given[index])
                _clear_error()
            elif value == -1:
                _clear_error()
                return 0
            key = _mix(key + kind, value)
    return key


@inline
def _execute(context: int, shortcut: int, operands: int) -> bool:
    """Runs the program while the group's turn is free. False means that a Python exception is set.

    Holding the GIL keeps other threads out, so the turn is taken only before the GIL is given up.
    """
    own, plan = words(context), words(_to_int(_tuple_item(shortcut, 0)))
    words(operands)[1], words(operands)[3] = plan[INPUT_VIEW], plan[OUTPUT_VIEW]
    words(own[STATE])[engine.OPERANDS] = operands
    status, program = engine.WAITING, plan[PROGRAM]
    if plan[IS_SHORT]:
        status, program = call(own[RUN], own[STATE], program, engine.HOLDING_GIL), 0
        if status == engine.DONE:
            return True
    _drop(_invoke(own[ACQUIRE], 0, 0, 0))
    if status == engine.WAITING:
        thread = _release_gil()
        status = call(own[RUN], own[STATE], program, engine.FOREGROUND)
        _take_gil(thread)
    error, result = scratch(0), 1
    if status != engine.DONE:
        number = _from_int(status)
        result = _invoke(own[FINISH], 2, shortcut, number)
        _drop(number)
        _drop(result)
        if not result:
            _fetch_error(error, error + 8, error + 16)
    _drop(_invoke(own[RELEASE], 0, 0, 0))
    if _size(own[QUEUE]):
        resumed = _invoke(own[RESUME], 0, 0, 0)
        _drop(resumed)
        if result and not resumed:
            return False
    if not result:
        _restore_error(words(error)[0], words(error)[1], words(error)[2])
    return result != 0


@inline
def _prepare(context: int, plan: int, x: int, out: int, operands: int) -> int:
    """A new reference to the output, made if need be, or 0 with a Python exception set."""
    if out == words(context)[NONE]:
        out = _invoke(words(plan)[ALLOCATE], 1, x, 0)
        if out:
            words(operands)[2] = _data(context, out, scratch(0))
        return out
    written = _tuple_of(1)
    _keep(out)
    _set_item(written, 0, out)
    result = _invoke(words(context)[BUMP_VERSIONS], 1, written, 0)
    _drop(written)
    _drop(result)
    if not result:
        return 0
    _keep(out)
    return out


@inline
def _is_idle(context: int) -> bool:
    locked = _invoke(words(context)[LOCKED], 0, 0, 0)
    _drop(locked)
    return locked == words(context)[FALSE] and not _size(words(context)[QUEUE])


@compiled(3)
def _collective(owner: int, arguments: int, count: int) -> int:
    context, operands = _to_int(_tuple_item(owner, 0)), scratch(0)
    own, x, out = words(context), words(arguments)[_INPUT], words(arguments)[_OUTPUT]
    shortcut = key = _signature(context, arguments, count, operands)
    if key:
        number = _from_int(key)
        shortcut = _dict_item(own[KNOWN], number)
        _drop(number)
    if not shortcut:
        return _vectorcall(own[FALLBACK], arguments, count, 0)
    plan, gap = _to_int(_tuple_item(shortcut, 0)), words(operands)[0] - words(operands)[2]
    overlap = -words(plan)[INPUT_BYTES] < gap < words(plan)[OUTPUT_BYTES]
    if out != own[NONE] and overlap and gap != words(plan)[ALIAS]:
        return _vectorcall(own[FALLBACK], arguments, count, 0)
    _keep(shortcut)  # Another thread may close the group, and forget its shortcuts.
    out, result = _prepare(context, plan, x, out, operands), 0
    if out and not (words(operands)[2] and _is_idle(context)):
        result = _vectorcall(own[FALLBACK], arguments, count, 0)
    elif out and _execute(context, shortcut, operands):
        result, out = out, 0
    _drop(out)
    _drop(shortcut)
    return result


@compiled(3)
def _key(owner: int, arguments: int, count: int) -> int:
    return _from_int(_signature(_to_int(_tuple_item(owner, 0)), arguments, count, scratch(0)))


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
        _words(id(x), _TYPE + 1)[_TYPE] == id(torch.Tensor)
        and fields[_DATA] + fields[_BYTE_OFFSET] == x.data_ptr()
        and fields[_DEVICE] & 0xFFFFFFFF == _DL_CPU
        and fields[_NDIM_AND_DTYPE] == 2 | 16 << 40 | 1 << 48
        and bool(fields[_SHAPE] and fields[_STRIDES])
        and _words(fields[_SHAPE], 2) + _words(fields[_STRIDES], 2) == [2, 3, 7, 2]
    )


def _lowest_mapping() -> int:
    with suppress(OSError, ValueError), open("/proc/self/maps", "rb") as maps:
        return int(maps.readline().split(b"-")[0], 16)
    return 1


_READER, _LOWEST = _tensor_reader(), _lowest_mapping()
_NAME = array("b", b"collective\0")
_DEFINITIONS = [array("q", (address_of(_NAME), fn.address, _METH_FASTCALL, 0)) for fn in (_collective, _key)]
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
    context = array("q", (address_of(state), engine.run.address, _READER, _LOWEST, *map(id, objects)))
    owner = (address_of(context), context, state, objects)
    return [_builtin(address_of(definition), owner, None) for definition in _DEFINITIONS]
