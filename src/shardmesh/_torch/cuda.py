"""The private parts of torch.cuda."""

from collections.abc import Callable

import torch


def when_cuda_starts(fn: Callable[[], object]) -> None:
    """Calls `fn` when this process first uses CUDA, if it ever does."""
    torch.cuda._lazy_call(fn)
