"""Spans in PyTorch's profiler that end in another thread."""

from collections.abc import Callable

import torch


def open_span(name: str) -> Callable[[], None]:
    """Returns what ends it. Torch 2.11 would drop a span that a thread which it does not profile merely exits."""
    ended: torch.futures.Future[None] = torch.futures.Future()
    with torch.profiler.record_function(name) as span:
        span._call_end_callbacks_on_future(ended)
    return lambda: ended.set_result(None)
