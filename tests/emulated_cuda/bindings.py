"""The bindings that a CUDA build of PyTorch has under `torch.cuda`, whose own Python code then runs unchanged."""

import ctypes
import os
import time
import types

import torch

from tests.emulated_cuda.library import native

_CUDA = torch._C._autograd.DeviceType.CUDA.value
_started_in = None
"""The process that initialised CUDA."""


class Stream(torch.Stream):
    """`torch.cuda.Stream`."""

    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        torch.cuda.init()
        index = torch.cuda._get_device_index(device, optional=True)
        return super().__new__(cls, torch.device("cuda", index), priority=priority)

    @property
    def cuda_stream(self):
        return self.stream_id

    @staticmethod
    def priority_range():
        return 0, -3

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)


class Event(torch.Event):
    """`torch.cuda.Event`."""

    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        return super().__new__(cls, "cuda")

    def record(self, stream=None):
        super().record(stream or torch.cuda.current_stream())
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end):
        return 1e3 * (end._recorded_at - self._recorded_at)


def _device_count():
    """CUDA_VISIBLE_DEVICES can lower the number. It does not change which devices they are."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = native().device_count()
    return count if visible is None else min(count, len(list(filter(None, visible.split(",")))))


def _init():
    global _started_in
    _started_in = os.getpid()
    generators = map(torch.ops.emulated_cuda.default_generator, range(_device_count()))
    torch.cuda.default_generators = tuple(generators)


def _is_in_bad_fork():
    return _started_in not in (None, os.getpid())


def _get_device():
    torch.cuda.init()
    return native().current_device()


def _set_device(index):
    torch.cuda.init()
    if index >= _device_count():
        raise torch.AcceleratorError("CUDA error: invalid device ordinal")
    native().set_device(index)


def _exchange_device(index):
    if index < 0:
        return -1
    previous = _get_device()
    _set_device(index)
    return previous


def _set_stream(stream_id, device_index, device_type):
    _set_device(device_index)
    native().set_stream_id(device_index, stream_id)


def _properties(index):
    return types.SimpleNamespace(
        name="Emulated GPU",
        major=9,
        minor=0,
        total_memory=torch.accelerator.get_memory_info(index)[1],
        multi_processor_count=1,
        uuid=f"GPU-emulated-{index}",
        pci_domain_id=0,
        pci_bus_id=index,
        pci_device_id=0,
    )


def _nothing(*args):
    pass


def _new_storage(cls, *args, device=None, **kwargs):
    if device is None or torch.device(device).type != "cuda":
        return torch._C.StorageBase.__new__(cls, *args, **kwargs, **({} if device is None else {"device": device}))
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()


def _resize_storage(storage, size):
    if storage.device.type != "cuda":
        return torch._C.StorageBase.resize_(storage, size)
    native().resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))
    return storage


def install():
    core = torch._C
    vars(core).update(
        _has_cuda=True,
        _cuda_init=_init,
        _cuda_getDeviceCount=_device_count,
        _cuda_getDevice=_get_device,
        _cuda_setDevice=_set_device,
        _cuda_getCurrentStream=lambda index: (native().current_stream_id(index), index, _CUDA),
        _cuda_getCurrentRawStream=lambda index: native().current_stream_id(index),
        _cuda_getDefaultStream=lambda index: (0, index, _CUDA),
        _cuda_setStream=_set_stream,
        _cuda_synchronize=lambda: core._accelerator_synchronizeDevice(_get_device()),
        _cuda_set_sync_debug_mode=lambda mode: native().set_waits_are_errors(mode == 2),
        _cuda_memoryStats=core._accelerator_getDeviceStats,
        _cuda_resetPeakMemoryStats=core._accelerator_resetPeakStats,
        _cuda_resetAccumulatedMemoryStats=_nothing,
        _cuda_emptyCache=_nothing,
        _cuda_clearCublasWorkspaces=_nothing,
        _cuda_sleep=_nothing,  # The device always lags as far as it may.
        _cuda_getArchFlags=lambda: "sm_90",
        _cuda_hasPrimaryContext=lambda index: torch.cuda.is_initialized(),
        _cuda_canDeviceAccessPeer=lambda index, peer: True,
    )
    vars(torch.cuda).update(
        Stream=Stream,
        Event=Event,
        _cudart=types.SimpleNamespace(cudaMemGetInfo=torch.accelerator.get_memory_info),
        _device_count_nvml=lambda: -1,
        _exchange_device=_exchange_device,
        _maybe_exchange_device=_exchange_device,
        _get_device_properties=_properties,
        _is_in_bad_fork=_is_in_bad_fork,
    )
    vars(torch.cuda.streams).update(Stream=Stream, Event=Event)
    torch.cuda.nvtx._nvtx = types.SimpleNamespace(rangePushA=_nothing, rangePop=_nothing, markA=_nothing)
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = lambda: False
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)
    torch.UntypedStorage.resize_ = _resize_storage
