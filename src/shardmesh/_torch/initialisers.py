"""What happens to a meta parameter with no operator to tell of it."""

import functools
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def in_module_conversion() -> bool:
    """Whether this thread is inside `Module.to`, `Module.float` or the like."""
    return any(frame.f_code is torch.nn.Module._apply.__code__ for frame, _ in traceback.walk_stack(None))


def report_skipped_initialisers(report: Callable[[Tensor], None]) -> None:
    """Some functions of `torch.nn.init` return at once for a meta tensor. From now on they call `report` with it."""

    def reporting(initialise: Any) -> Any:
        @functools.wraps(initialise)
        def wrapper(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if tensor.device.type == "meta":
                report(tensor)
            return initialise(tensor, *args, **kwargs)

        return wrapper

    for name in ("_no_grad_trunc_normal_", "dirac_", "orthogonal_", "sparse_"):
        setattr(torch.nn.init, name, reporting(getattr(torch.nn.init, name)))
