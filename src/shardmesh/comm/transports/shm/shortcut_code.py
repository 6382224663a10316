"""The compiled half of `shortcuts`: a built-in function that takes a repeated call from its arguments to its result.

It reads the tensors through DLPack's C interface and hashes the whole signature. If that key is known, its program
runs, header check included. Any other call goes to the fallback. Each new reference is paired with a `_decref` here.
"""

from shardmesh.comm.transports.shm import engine
from shardmesh.comm.transports.shm.engine import Status, WaitMode
from shardmesh.comm.transports.shm.native import I32, c_function, call, compiled, inline, scratch, words

# The words of a context: addresses of data, of C functions and of Python objects.
(STATE, RUN, READ_TENSOR, LOWEST, NONE, FALSE, INT, TENSOR, PARAMETER, IS_NEG, REQUIRES_GRAD, IS_GRAD_ENABLED,
 BUMP_VERSIONS, KNOWN, FALLBACK, FINISH, LOCKED, ACQUIRE, RELEASE, QUEUE, RESUME) = range(21)  # fmt: skip

# The words of a shortcut. An input may overlap the output only if it starts ALIAS bytes into it.
PROGRAM, INPUT_VIEW, OUTPUT_VIEW, INPUT_BYTES, OUTPUT_BYTES, ALIAS, IS_SHORT, ALLOCATE = range(8)

# The arguments of `Channel.collective`, the words of a DLTensor, and the word of an object that holds its type.
_INPUT, _OUTPUT, _ASYNC_OP = 1, 2, 4
DATA, DEVICE, NDIM_AND_DTYPE, SHAPE, STRIDES, BYTE_OFFSET = range(6)
TYPE = 1
DL_CPU, DL_COMPLEX = 1, 5

_vectorcall, _hash, _size = map(c_function, ("PyObject_Vectorcall", "PyObject_Hash", "PyObject_Size"))
_to_int, _from_int = c_function("PyLong_AsLong"), c_function("PyLong_FromLong")
_dict_item, _tuple_item, _tuple_of = map(c_function, ("PyDict_GetItem", "PyTuple_GetItem", "PyTuple_New"))
_set_item, _attribute = c_function("PyTuple_SetItem", I32), c_function("PyObject_GetAttr")
_incref, _decref = c_function("Py_IncRef"), c_function("Py_DecRef")
_clear_error, _fetch_error, _restore_error = map(c_function, ("PyErr_Clear", "PyErr_Fetch", "PyErr_Restore"))
_release_gil, _take_gil = c_function("PyEval_SaveThread"), c_function("PyEval_RestoreThread")
_thread_state, _thread_id = c_function("PyThreadState_Get"), c_function("PyThreadState_GetID")


@inline
def _invoke(function: int, count: int, first: int, second: int) -> int:
    arguments = scratch()
    words(arguments)[0], words(arguments)[1] = first, second
    return _vectorcall(function, arguments, count, 0)


@inline
def _is_false(context: int, result: int) -> bool:
    """Whether a call returned False, and neither True nor an error. Takes over the reference."""
    if not result:
        _clear_error()
    _decref(result)
    return result == words(context)[FALSE]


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
    usable = fields[DEVICE] & 0xFFFFFFFF == DL_CPU and fields[DATA] >= words(context)[LOWEST]
    return fields[DATA] + fields[BYTE_OFFSET] if usable else 0


@inline
def _mix_tensor(context: int, key: int, tensor: int, data: int) -> int:
    """Stores the tensor's address at `data`: 0 unless it is a plain tensor whose memory holds its values."""
    own, described = words(context), scratch()
    words(data)[0] = 0
    if words(tensor)[TYPE] != own[TENSOR] and words(tensor)[TYPE] != own[PARAMETER]:
        return key
    if not _is_false(context, _invoke(own[IS_NEG], 1, tensor, 0)):
        return key
    address, fields = _data(context, tensor, described), words(described)
    if not address or fields[NDIM_AND_DTYPE] >> 32 & 0xFF == DL_COMPLEX:  # DLPack does not show a lazy conjugate.
        return key
    words(data)[0] = address
    key = _mix(key, fields[NDIM_AND_DTYPE])
    for dim in range(fields[NDIM_AND_DTYPE] & 0xFFFFFFFF):
        key = _mix(_mix(key, words(fields[SHAPE])[dim]), words(fields[STRIDES])[dim])
    return key


@inline
def _signature(context: int, arguments: int, count: int, operands: int) -> int:
    """A 64-bit hash of the call, or 0 if no shortcut can serve it. Fills in the addresses of the operands."""
    own, given = words(context), words(arguments)
    x, out = given[_INPUT], given[_OUTPUT]
    if given[_ASYNC_OP] != own[FALSE]:
        return 0
    # Each thread's first call goes to the fallback, which notes that the thread uses the group.
    key = _mix(_thread_id(_thread_state()) << 2, 1 if out == x else 2 if out == own[NONE] else 3)
    key = _mix_tensor(context, key, x, operands)
    words(operands)[2] = words(operands)[0]
    if out != x and out != own[NONE]:
        key = _mix_tensor(context, key, out, operands + 16)
    if not words(operands)[0] or not words(operands)[2]:
        return 0
    requires_grad = not _is_false(context, _attribute(x, own[REQUIRES_GRAD]))
    if requires_grad and not _is_false(context, _invoke(own[IS_GRAD_ENABLED], 0, 0, 0)):
        return 0
    for index in range(count):
        if index != _INPUT and index != _OUTPUT and index != _ASYNC_OP:
            kind, value = words(given[index])[TYPE], _hash(given[index])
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
    own, fields = words(context), words(_to_int(_tuple_item(shortcut, 0)))
    words(operands)[1], words(operands)[3] = fields[INPUT_VIEW], fields[OUTPUT_VIEW]
    words(own[STATE])[engine.OPERANDS] = operands
    status, program = Status.WAITING.value, fields[PROGRAM]
    if fields[IS_SHORT]:
        status, program = call(own[RUN], own[STATE], program, WaitMode.HOLDING_GIL.value), 0
        if status == Status.DONE:
            return True
    _decref(_invoke(own[ACQUIRE], 0, 0, 0))
    if status == Status.WAITING:
        thread = _release_gil()
        status = call(own[RUN], own[STATE], program, WaitMode.FOREGROUND.value)
        _take_gil(thread)
    error, result = scratch(), 1
    if status != Status.DONE:
        number = _from_int(status)
        result = _invoke(own[FINISH], 2, shortcut, number)
        _decref(number)
        _decref(result)
        if not result:
            _fetch_error(error, error + 8, error + 16)
    _decref(_invoke(own[RELEASE], 0, 0, 0))
    if _size(own[QUEUE]):
        resumed = _invoke(own[RESUME], 0, 0, 0)
        _decref(resumed)
        if result and not resumed:
            return False
    if not result:
        _restore_error(words(error)[0], words(error)[1], words(error)[2])
    return result != 0


@inline
def _prepare(context: int, fields: int, x: int, out: int, operands: int) -> int:
    """A new reference to the output, made if need be, or 0 with a Python exception set."""
    if out == words(context)[NONE]:
        out = _invoke(words(fields)[ALLOCATE], 1, x, 0)
        if out:
            words(operands)[2] = _data(context, out, scratch())
        return out
    written = _tuple_of(1)
    _incref(out)
    _set_item(written, 0, out)
    result = _invoke(words(context)[BUMP_VERSIONS], 1, written, 0)
    _decref(written)
    _decref(result)
    if not result:
        return 0
    _incref(out)
    return out


@inline
def _is_idle(context: int) -> bool:
    return _is_false(context, _invoke(words(context)[LOCKED], 0, 0, 0)) and not _size(words(context)[QUEUE])


@compiled
def collective(bound: int, arguments: int, count: int) -> int:
    """Stands in for `Channel.collective`. `bound` is a tuple that starts with the context's address."""
    context, operands = _to_int(_tuple_item(bound, 0)), scratch()
    own, x, out = words(context), words(arguments)[_INPUT], words(arguments)[_OUTPUT]
    shortcut = key = _signature(context, arguments, count, operands)
    if key:
        number = _from_int(key)
        shortcut = _dict_item(own[KNOWN], number)
        _decref(number)
    if not shortcut:
        return _vectorcall(own[FALLBACK], arguments, count, 0)
    fields, gap = _to_int(_tuple_item(shortcut, 0)), words(operands)[0] - words(operands)[2]
    overlap = -words(fields)[INPUT_BYTES] < gap < words(fields)[OUTPUT_BYTES]
    if out != own[NONE] and overlap and gap != words(fields)[ALIAS]:
        return _vectorcall(own[FALLBACK], arguments, count, 0)
    _incref(shortcut)  # Another thread may close the group, and forget its shortcuts.
    out, result = _prepare(context, fields, x, out, operands), 0
    if out and not (words(operands)[2] and _is_idle(context)):
        result = _vectorcall(own[FALLBACK], arguments, count, 0)
    elif out and _execute(context, shortcut, operands):
        result, out = out, 0
    _decref(out)
    _decref(shortcut)
    return result


@compiled
def key_of(bound: int, arguments: int, count: int) -> int:
    """The key under which `collective` would look for this call."""
    return _from_int(_signature(_to_int(_tuple_item(bound, 0)), arguments, count, scratch()))
