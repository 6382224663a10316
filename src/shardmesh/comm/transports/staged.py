"""GPU tensors over a CPU transport, for ranks that share a GPU or have no GPU backend."""

import torch
from torch import Tensor

from shardmesh.comm.calls import Call
from shardmesh.comm.transports.base import Tensors, Transport, UniformTransport
from shardmesh.errors import CommunicationError


class Staged(UniformTransport):
    """Copies through host memory, on the current stream."""

    def __init__(self, host: Transport) -> None:
        super().__init__(host.members)
        self._host = host

    def _buffer(self, like: Tensor) -> Tensor:
        return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=self.members.config.pinned_memory)

    def _move(self, method: str, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        sources = [self._buffer(x).copy_(x, non_blocking=True) for x in inputs]
        targets = [self._buffer(x) for x in outputs]
        torch.cuda.current_stream(inputs[0].device).synchronize()
        getattr(self._host, method)(call, sources, targets)
        for output, target in zip(outputs, targets):
            output.copy_(target, non_blocking=True)  # The pinned allocator holds `target` until the copy ends.

    def barrier(self, call: Call) -> None:
        self._host.barrier(call)

    def send(self, tensor: Tensor, to: int) -> None:
        self._host.send(self._buffer(tensor).copy_(tensor), to)

    def recv(self, tensor: Tensor, source: int) -> None:
        buffer = self._buffer(tensor)
        self._host.recv(buffer, source)
        tensor.copy_(buffer, non_blocking=True)

    def close(self, error: CommunicationError | None) -> None:
        pass
