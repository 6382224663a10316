"""Copies between a GPU and the host memory where offloaded shards live, beside the computation."""

from collections import deque
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from shardmesh.comm import Handle
from shardmesh.comm.streams import CommunicationStream
from shardmesh.parallel.fsdp.buckets import Bucket


class Offload:
    """A stream for each direction. A remote bucket's shards go up as part of its gather, on that one's stream."""

    def __init__(self, device: torch.device, pinned: bool) -> None:
        self._device = device
        self._pinned = pinned
        self._up, self._down = CommunicationStream(device), CommunicationStream(device)
        self._downloads: deque[Handle[None]] = deque()

    def upload(self, bucket: Bucket) -> Callable[[], list[Tensor]]:
        """Starts to fetch a bucket that this rank holds whole, and returns the function that waits for its weights."""
        return self._up.launch(partial(bucket.gather, bucket.reserve())).wait

    def download(self, parts: list[Tensor]) -> list[Tensor]:
        """Starts to copy `parts` to the host, where they must not be read before `wait`."""
        copies = [torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=self._pinned) for x in parts]
        if self._downloads:  # a handle keeps its parts on the GPU until it is waited for
            self._downloads.popleft().wait()
        self._downloads.append(self._down.launch(partial(_copy, parts, copies)))
        return copies

    def wait(self) -> None:
        """After this, the host may read and write the memory of all copies."""
        self._downloads.clear()
        torch.cuda.synchronize(self._device)
        self._up.join()
        self._down.join()


def _copy(parts: list[Tensor], copies: list[Tensor]) -> None:
    for part, copy in zip(parts, copies):
        copy.copy_(part, non_blocking=True)
        part.record_stream(torch.cuda.current_stream(part.device))  # it belongs to the stream that reduced it
