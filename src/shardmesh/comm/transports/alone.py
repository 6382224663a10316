"""The transport of a group of one."""

import torch
from torch import Tensor

from shardmesh.comm.calls import Call
from shardmesh.comm.transports.base import Tensors, Transport
from shardmesh.errors import CommunicationError


class Alone(Transport):
    """With one rank every collective is a copy, on any device."""

    def barrier(self, call: Call) -> None:
        self.sequence += 1

    def broadcast(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        self.barrier(call)
        for source, target in zip(inputs, outputs):
            if source.data_ptr() != target.data_ptr():
                target.view(-1).copy_(source.view(-1))

    all_reduce = reduce_scatter = all_gather = all_to_all = broadcast

    def send(self, tensor: Tensor, to: int) -> None:
        raise AssertionError("a group of one has no peers")

    def recv(self, tensor: Tensor, source: int) -> None:
        raise AssertionError("a group of one has no peers")

    def close(self, error: CommunicationError | None) -> None:
        pass

    def shared_buffer(self, call: Call, nbytes: int) -> Tensor:
        return torch.zeros(nbytes, dtype=torch.uint8, device="cpu")
