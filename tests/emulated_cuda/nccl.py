"""Makes native/process_group.h the "nccl" backend of `torch.distributed`."""

from datetime import timedelta

import torch
import torch.distributed as dist

_Backend = torch._C._distributed_c10d.Backend
_TIMEOUT = timedelta(minutes=10)


class _IsNcclBackend(type):
    def __instancecheck__(cls, instance):
        return isinstance(instance, _Backend) and instance.name() == "nccl"


class ProcessGroupNCCL(metaclass=_IsNcclBackend):
    """Makes a backend in C++. Python has no binding of its class, and so sees it as a plain `Backend`."""

    class Options(_Backend.Options):
        def __init__(self, is_high_priority_stream=False):
            super().__init__("nccl", _TIMEOUT)
            self.is_high_priority_stream = is_high_priority_stream

        def __deepcopy__(self, memo):
            return type(self)(self.is_high_priority_stream)

    def __new__(cls, store, rank, size, options=None):
        carrier, timeout = dist.ProcessGroup(store, rank, size), options._timeout if options else _TIMEOUT
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            torch.ops.emulated_cuda.attach_nccl(carrier.boxed(), timeout // timedelta(milliseconds=1))
        return carrier._get_backend(torch.device("cuda"))


def install():
    c10d = dist.distributed_c10d
    dist.ProcessGroupNCCL = c10d.ProcessGroupNCCL = torch._C._distributed_c10d.ProcessGroupNCCL = ProcessGroupNCCL
    c10d._NCCL_AVAILABLE = True
    c10d.default_pg_nccl_timeout = dist.constants.default_pg_nccl_timeout = _TIMEOUT
    # Our communicators connect through the store, so ranks outside a new group have nothing to do for it.
    _Backend.perform_nocolor_split = lambda backend, device: None
    _Backend._group_start = _Backend._group_end = lambda backend: None
    _Backend.options = property(lambda backend: ProcessGroupNCCL.Options())
    _Backend._is_initialized = lambda backend: True
    torch._C._nccl_version = lambda: 2 << 32 | 28 << 16
    torch._C._nccl_version_suffix = lambda: b""
