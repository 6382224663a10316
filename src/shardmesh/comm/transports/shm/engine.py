"""The compiled loop that runs a program, and the waiting.

A collective is a number of steps. In each a rank fills its slot, raises the slot's flag to the step's number, waits for
every other flag, and reads the other slots. A rank has two slots and uses them in turn: nobody can fill a slot again
before all have raised the next flag, which they do only after reading.

A slot starts with the flag and the call's digest, so the check costs no further cache line.
"""

from enum import IntEnum

from shardmesh.comm.transports.shm import native
from shardmesh.comm.transports.shm.native import compiled, inline, load_acquire, scratch, store_release, words
from shardmesh.comm.transports.shm.views import transfer

# The shared segment starts with a futex, whose lowest bit says that someone sleeps. Then come the time until
# which the cores count as contested, the end of the last slow yield, and each rank's last core.
CONTESTED_UNTIL, LAST_DELAY, CORES = 64, 72, 128
SLOT_HEADER = 16
SLOT_BYTES = 2**20
SLOT_STRIDE = SLOT_BYTES + 4096 + 256

# The words of a rank's private state. OPERANDS points to two words for each tensor: its address, and its view or 0.
(RANK, SIZE, SEGMENT, SLOTS, SOURCES, SPARE, STEP, SEQUENCE, RUNNING, PROGRAM, OPERANDS, ROUND, POSTED, FIRST_PUT,
 FIRST_TAKE, STATE_WORDS) = range(16)  # fmt: skip

# The words of a program: a header, then the rows to run before each flag, then those to run after. A row's
# ARGUMENT is the rank to get from, or the address of the kernel to reduce with.
DIGEST, ROUNDS, CHUNK, PUTS, ROWS, HEADER_WORDS = range(6)
OP, START, LENGTH, SOURCE, SOURCE_OFFSET, TARGET, TARGET_OFFSET, LANE, ARGUMENT, FORWARD, ROW_WORDS = range(11)
PUT, GET, COPY, REDUCE = range(4)


class Status(IntEnum):
    """Why `run` returned."""

    DONE = 0
    WAITING = 1  # Some rank has not come yet. Run again to go on.
    MISMATCH = 2  # The ranks' digests differ.
    ABANDONED = 3  # The last program was interrupted, so this one did not start.


class WaitMode(IntEnum):
    """How to wait for other ranks: for how long to spin, and whether to sleep after that."""

    HOLDING_GIL = 0  # Never sleeps.
    FOREGROUND = 1
    BACKGROUND = 2  # Soon leaves the core to the computation.
    ASLEEP = 3


_SPIN_NS = (50_000, 300_000, 20_000, 0)  # For each WaitMode.
_YIELD_AFTER_NS = 10_000
_SLOW_YIELD_NS, _CONTESTED_NS = 1_500_000, 20_000_000
_NAP_NS = 50_000_000
_FUTEX_WAIT, _FUTEX_WAKE, _CLOCK_MONOTONIC = 0, 1, 1
_SYS_FUTEX = 202 if native.IS_X86 else 98

_syscall = native.c_function("syscall", variadic_after=1)
_sched_yield = native.c_function("sched_yield", native.I32)
_sched_getcpu = native.c_function("sched_getcpu", native.I32)
_clock_gettime = native.c_function("clock_gettime", native.I32)


@inline
def _now() -> int:
    time = scratch()
    _clock_gettime(_CLOCK_MONOTONIC, time)
    return words(time)[0] * 1_000_000_000 + words(time)[1]


@inline
def _wake_sleepers(futex: int) -> None:
    """Either this sees a sleeper's mark, or that sleeper sees what was stored before."""
    native.fence()
    if load_acquire(futex) & 1:
        native.fetch_add(futex, 1)
        _syscall(_SYS_FUTEX, futex, _FUTEX_WAKE, 2**31 - 1, 0, 0, 0)


@inline
def _note_core(segment: int, rank: int) -> int:
    core = _sched_getcpu()
    if words(segment + CORES)[rank] != core:
        words(segment + CORES)[rank] = core
    return core


@inline
def _reached(flags: int, count: int, value: int) -> bool:
    rank = 0
    while rank < count and load_acquire(flags + rank * 2 * SLOT_STRIDE) >= value:
        rank += 1
    return rank == count


@inline
def _yield(segment: int, now: int) -> None:
    """Gives way. One slow return may be a hiccup; a second right after it shows that other programs want the cores."""
    _sched_yield()
    end, last_delay = _now(), words(segment + LAST_DELAY)
    if end - now > _SLOW_YIELD_NS:
        if 0 <= now - last_delay[0] < _SLOW_YIELD_NS:
            end += _CONTESTED_NS
            words(segment + CONTESTED_UNTIL)[0] = end
        last_delay[0] = max(last_delay[0], end)


@inline
def _nap(futex: int, flags: int, count: int, value: int) -> None:
    """Sleeps until the flags are reached, or it is time to look for lost peers and signals."""
    deadline, timeout = _now() + _NAP_NS, scratch()
    while not _reached(flags, count, value):
        marked, left = native.fetch_or(futex, 1) | 1, deadline - _now()
        native.fence()
        if left <= 0 or _reached(flags, count, value):
            return
        words(timeout)[0], words(timeout)[1] = 0, left
        _syscall(_SYS_FUTEX, futex, _FUTEX_WAIT, marked & 0xFFFFFFFF, timeout, 0, 0)


@inline
def _wait(segment: int, flags: int, count: int, value: int, mode: int, first: int, core: int) -> bool:
    """Whether the flags of `count` ranks from `first` reached `value`, within the mode's spinning and one nap."""
    start = spins = 0
    while not _reached(flags, count, value):
        in_the_way = False  # Spinning is pointless while a rank that we wait for needs this very core.
        for rank in range(count):
            if words(segment + CORES)[first + rank] == core and load_acquire(flags + rank * 2 * SLOT_STRIDE) < value:
                in_the_way = True
        spins += 1
        if in_the_way or spins % 32 == 0:
            now = _now()
            start = start or now
            give_way = in_the_way or (mode != WaitMode.BACKGROUND and now - start > _YIELD_AFTER_NS)
            # A yield hands another program a whole time slice. A sleeper gets the core back when it is woken.
            if now - start >= _SPIN_NS[mode] or (give_way and now < words(segment + CONTESTED_UNTIL)[0]):
                if mode != WaitMode.HOLDING_GIL:
                    _nap(segment, flags, count, value)
                return _reached(flags, count, value)
            if give_way:
                _yield(segment, now)
        else:
            native.pause()
    return True


@inline
def _move(operand: int, offset: int, buffer: int, nbytes: int, into_tensor: bool) -> None:
    address, view = words(operand)[0], words(operand)[1]
    if view:
        transfer(address, view, offset, buffer, nbytes, into_tensor)
    elif address + offset != buffer:
        native.memcpy(address + offset if into_tensor else buffer, buffer if into_tensor else address + offset, nbytes)


@inline
def _run_rows(address: int, cursor: int, stop: int) -> None:
    """Runs the part of each row that falls in this round's chunk. Rows are sorted by where they start."""
    state = words(address)
    program = words(state[PROGRAM])
    low = state[ROUND] * program[CHUNK]
    high = low + program[CHUNK]
    slots = state[SLOTS] + (state[STEP] & 1) * SLOT_STRIDE
    own = state[RANK] * 2 * SLOT_STRIDE
    for index in range(state[cursor], stop):
        row = words(state[PROGRAM] + 8 * (HEADER_WORDS + index * ROW_WORDS))
        if row[START] >= high:
            break
        end = row[START] + row[LENGTH]
        if end <= high and index == state[cursor]:
            state[cursor] += 1
        begin = max(row[START], low)
        nbytes = min(end, high) - begin
        if nbytes <= 0:
            continue
        source, read_at = state[OPERANDS] + 16 * row[SOURCE], row[SOURCE_OFFSET] + begin - row[START]
        target, write_at = state[OPERANDS] + 16 * row[TARGET], row[TARGET_OFFSET] + begin - row[START]
        lane = slots + row[LANE] + begin - low
        if row[OP] == PUT:
            _move(source, read_at, lane + own, nbytes, False)
            continue
        if row[OP] == GET:
            result = lane + row[ARGUMENT] * 2 * SLOT_STRIDE
        else:
            result = words(source)[0] + read_at
            if words(source)[1]:
                result = state[SPARE]
                _move(source, read_at, result, nbytes, False)
        if row[OP] == REDUCE:
            sources = words(state[SOURCES])
            for rank in range(state[SIZE]):
                sources[rank] = lane + rank * 2 * SLOT_STRIDE
            sources[state[RANK]] = result
            result, forward = state[SPARE] if words(target)[1] else words(target)[0] + write_at, 0
            if row[FORWARD]:  # The other slot is free: all have raised this step's flag.
                forward = state[SLOTS] + (~state[STEP] & 1) * SLOT_STRIDE + own + row[FORWARD] + begin - low
            native.call(row[ARGUMENT], result, forward, state[SOURCES], state[SIZE], nbytes)
        _move(target, write_at, result, nbytes, True)


@compiled
def run(address: int, program_address: int, mode: int) -> int:
    """Starts a program, or goes on with the last one if `program_address` is 0, until it is done or must wait."""
    state = words(address)
    if program_address:
        if state[RUNNING]:
            return Status.ABANDONED
        state[PROGRAM], state[ROUND], state[POSTED], state[RUNNING] = program_address, 0, 0, 1
        state[FIRST_PUT], state[FIRST_TAKE] = 0, words(program_address)[PUTS]
        state[SEQUENCE] += 1
    program, segment = words(state[PROGRAM]), state[SEGMENT]
    while state[ROUND] < program[ROUNDS]:
        core = _note_core(segment, state[RANK])
        if not state[POSTED]:
            state[STEP] += 1
            _run_rows(address, FIRST_PUT, program[PUTS])
        flags = state[SLOTS] + (state[STEP] & 1) * SLOT_STRIDE
        if not state[POSTED]:
            flag = flags + state[RANK] * 2 * SLOT_STRIDE
            words(flag)[1] = program[DIGEST]
            store_release(flag, state[STEP])
            state[POSTED] = 1
        if not _wait(segment, flags, state[SIZE], state[STEP], mode, 0, core):
            return Status.WAITING
        _wake_sleepers(segment)
        # This changes nothing, but claims the next flag's cache line while nobody is looking at it.
        store_release(state[SLOTS] + (2 * state[RANK] + (~state[STEP] & 1)) * SLOT_STRIDE, state[STEP] - 1)
        for rank in range(state[SIZE]):
            if words(flags + rank * 2 * SLOT_STRIDE)[1] != program[DIGEST]:
                state[RUNNING] = 0
                return Status.MISMATCH
        _run_rows(address, FIRST_TAKE, program[ROWS])
        state[POSTED] = 0
        state[ROUND] += 1
        mode = WaitMode.FOREGROUND.value if mode == WaitMode.ASLEEP else mode
    state[RUNNING] = 0
    return Status.DONE


@compiled
def await_word(segment: int, rank: int, peer: int, address: int, value: int, mode: int) -> int:
    """Whether the word of `peer` at `address` reached `value`. If so, what was stored before it can be read."""
    return _wait(segment, address, 1, value, mode, peer, _note_core(segment, rank))


@compiled
def publish(segment: int, address: int, value: int) -> int:
    """Stores a word after everything that was stored before, and wakes the sleepers."""
    store_release(address, value)
    _wake_sleepers(segment)
    return 0
