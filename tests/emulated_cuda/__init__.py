"""Eight emulated "cuda" devices and NCCL, for a CPU-only build of PyTorch. docs/gpus.md tells how to test on them.

native/         The device, in C++. Start at streams.h; library.cpp registers all of it with PyTorch.
library.py      Compiles that, once.
activation.py   Loads it as PyTorch is imported, in this process and its children.
bindings.py     Connects `torch.cuda` to it, and nccl.py connects `torch.distributed`.
recurrent.py    Two kernels that the CPU lacks.
reports.py      Faults, host waits, NCCL calls and memory, for tests to assert on.
plugin.py       Makes `pytest -m cuda` use it.
"""

from tests.emulated_cuda.reports import open_communicators, watch

__all__ = ["open_communicators", "watch"]
