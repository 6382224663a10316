"""The private parts of torch.distributed: backends that belong to no process group."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist


def make_gloo(store: dist.Store, rank: int, size: int, device: Any, timeout: timedelta) -> Any:
    """Gloo connections through `device`, for `send` and `recv` only: they have no threads to run collectives."""
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices, options._timeout, options._threads = [device], timeout, 0
    return dist.ProcessGroupGloo(store, rank, size, options)
