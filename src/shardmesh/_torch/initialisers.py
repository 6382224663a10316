"""The functions of `torch.nn.init` that return at once for a meta tensor, so that no operator tells of them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def report_skipped_initialisers(report: Callable[[Tensor], None]) -> None:
    """From now on, they call `report` with each meta tensor that they get."""

    def reporting(initialise: Any) -> Any:
        @functools.wraps(initialise)
        def wrapper(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if tensor.device.type == "meta":
                report(tensor)
            return initialise(tensor, *args, **kwargs)

        return wrapper

    for name in ("_no_grad_trunc_normal_", "dirac_", "orthogonal_", "sparse_"):
        setattr(torch.nn.init, name, reporting(getattr(torch.nn.init, name)))
