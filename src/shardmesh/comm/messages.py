"""Point-to-point messages: a header that describes the tensor, then its bytes.

GPU tensors pass through host memory. A send on the GPU's own transport would hold up its stream until the receiver
came, and so could deadlock against a collective, unseen by any check.
"""

import json
import time

import torch
from torch import Tensor

from shardmesh.comm.channel import Channel
from shardmesh.comm.packing import fresh, pack
from shardmesh.comm.transports.base import Transport
from shardmesh.comm.transports.staged import Staged

_HEADER_BYTES = 512


def _transport(channel: Channel, x: Tensor) -> Transport:
    return channel.host if x.is_cpu else Staged(channel.host)


def send(channel: Channel, x: Tensor, to: int, label: str) -> None:
    start = time.perf_counter()
    header = json.dumps([str(x.dtype).removeprefix("torch."), x.shape, x.device.type]).encode()
    if len(header) > _HEADER_BYTES:
        raise ValueError(f"cannot send a tensor of {x.ndim} dimensions: flatten it first")
    payload = pack(x.detach())
    with channel.sending:
        channel.guard(
            channel.host.send, torch.frombuffer(bytearray(header.ljust(_HEADER_BYTES)), dtype=torch.uint8), to
        )
        if x.numel() and not x.is_meta:
            channel.guard(_transport(channel, x).send, payload, to)
    channel.report("send", label, payload.nbytes, start)


def recv(channel: Channel, source: int, label: str) -> Tensor:
    start = time.perf_counter()
    header = bytearray(_HEADER_BYTES)
    channel.guard(channel.host.recv, torch.frombuffer(header, dtype=torch.uint8), source)
    dtype, shape, device = json.loads(header)

    def receive() -> Tensor:
        x = fresh(torch.empty(0, dtype=getattr(torch, dtype), device=device), shape)
        if x.numel() and not x.is_meta:
            _transport(channel, x).recv(x, source)
        return x

    x = channel.guard(receive)
    channel.report("recv", label, x.nbytes, start)
    return x
