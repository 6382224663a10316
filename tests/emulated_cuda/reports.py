"""What the device reports, and how a test reads it."""

import atexit
import ctypes
import os
import sys
import tempfile
import traceback
import unittest
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

from tests.emulated_cuda.activation import is_active
from tests.emulated_cuda.library import native

FAULT_LOG = "EMULATED_CUDA_FAULT_LOG"
"""The environment variable that names the file to which every process adds its faults."""


class Kind(IntEnum):
    """The values of `Report` in native/reports.h."""

    FAULT = 0
    HOST_WAIT = 1
    NCCL_CALL = 2


@dataclass
class Activity:
    """What this process did on its device, on any thread.

    Attributes:
        host_waits: For each time that the host waited for the device, the cause and the lines of code.
        nccl_calls: The name of each launch, such as "all_gather". Coalesced operations are one launch.
        peak_memory: The most bytes that were allocated at once, with those from before. It is set at the end.
        faults: Races, early frees, and NCCL's hangs and mismatches, if they were expected.
    """

    host_waits: list[str] = field(default_factory=list)
    nccl_calls: list[str] = field(default_factory=list)
    peak_memory: int = 0
    faults: list[str] = field(default_factory=list)


_watching = []
"""An `Activity` for each open `watch`, and whether it expects faults."""


def _require_emulator():
    if not is_active():
        raise unittest.SkipTest("only the emulated GPU can count this")  # Unlike pytest's, it survives pickling.


@contextmanager
def watch(*, expect_faults=False):
    """Yields the `Activity` of the block. Expected faults go there, and do not fail the test."""
    import torch

    _require_emulator()
    activity = Activity()
    torch.cuda.reset_peak_memory_stats(device := torch.cuda.current_device())
    _watching.append(entry := (activity, expect_faults))
    try:
        yield activity
    finally:
        _watching[:] = [other for other in _watching if other is not entry]
        activity.peak_memory = torch.cuda.max_memory_allocated(device)


def open_communicators():
    """How many NCCL communicators this process has made, and neither destroyed nor aborted."""
    _require_emulator()
    return native().open_communicators()


def _located(text):
    """`text`, with the innermost lines of code that are not the emulator's. Of PyTorch's, one is enough."""
    places = []
    for frame, line in traceback.walk_stack(sys._getframe()):
        path = Path(frame.f_code.co_filename)
        if frame.f_globals is not globals() and not (places and "torch" in path.parts):
            places.append(f"{path.parent.name}/{path.name}:{line}")
    return f"{text}  at {' < '.join(places[:5])}"


@ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p)
def _on_report(kind, encoded):
    text = encoded.decode()
    if kind == Kind.FAULT:
        _on_fault(_located(text))
    for activity, _ in _watching:
        if kind == Kind.HOST_WAIT:
            activity.host_waits.append(_located(text))
        elif kind == Kind.NCCL_CALL:
            activity.nccl_calls.append(text)


def _on_fault(text):
    if expecting := [activity for activity, expects_faults in _watching if expects_faults]:
        expecting[-1].faults.append(text)
    else:
        with open(os.environ[FAULT_LOG], "a") as log:
            print(text, file=log)


def listen():
    native().set_listener(_on_report)
    atexit.register(native().set_listener, None)


def take_faults():
    """Empties the log, and returns its distinct faults as text."""
    with open(os.environ[FAULT_LOG], "r+") as log:
        faults = dict.fromkeys(log)
        log.truncate(0)
    return "".join(faults)


@contextmanager
def fault_log():
    """Gives this process, and those that it starts, a log of their own."""
    with tempfile.NamedTemporaryFile(prefix="emulated-cuda-faults-") as log:
        os.environ[FAULT_LOG] = log.name
        yield
