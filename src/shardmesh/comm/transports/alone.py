"""The transport of a group of one."""

import torch
from torch import Tensor

from shardmesh.comm.calls import Call
from shardmesh.comm.transports.base import Tensors, Transport, copy_all
from shardmesh.errors import CommunicationError


class Alone(Transport):
    """With one rank every collective is a copy, on any device."""

    def barrier(self, call: Call) -> None:
        self.sequence += 1

    def broadcast(self, call: Call, inputs: Tensors, outputs: Tensors) -> None:
        self.barrier(call)
        copy_all(inputs, outputs)

    all_reduce = reduce_scatter = all_gather = all_to_all = broadcast

    def close(self, error: CommunicationError | None) -> None:
        pass

    def shared_buffer(self, call: Call, nbytes: int) -> Tensor:
        return torch.zeros(nbytes, dtype=torch.uint8, device="cpu")
