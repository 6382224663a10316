"""A few numbers that stand for a plain tensor, so that ranks can compare it cheaply. None waits for a GPU."""

import ctypes
import functools

import torch
import xxhash
from torch import Tensor

from shardmesh._torch.tensor import inner_tensors

# A GPU hashes a tensor in up to this many pieces, of at least this many words, which bounds its scratch memory.
_PIECES, _PIECE = 32, 2**15
# Up to this many elements, a tensor is projected as one vector.
_SHORT = 2**16


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """Ordinary strided tensors that hold the values of `tensor`, which may be sparse, nested or quantised."""
    if tensor.is_meta:
        return []
    if tensor.is_nested:
        return list(tensor.detach().unbind())
    if (inner := inner_tensors(tensor)) is not None:
        return [part for each in inner for part in dense_parts(each)]
    if tensor.is_quantized:
        return [tensor.dequantize()]
    if tensor.is_mkldnn:
        return [tensor.detach().to_dense()]
    if tensor.layout is not torch.strided:
        entries = tensor.detach().to_sparse_coo().coalesce()
        return [entries.indices(), entries.values()]
    return [tensor]


def checksum(tensor: Tensor) -> Tensor:
    """A 0-dim int64 hash of a strided tensor's values and their order, on its device."""
    if tensor.is_cpu:
        return torch.tensor(host_checksum(tensor), device="cpu")
    data = _in_order(tensor).detach()
    word = {1: torch.uint8, 2: torch.int16}.get(data.element_size(), torch.int32)
    words = data.as_strided((data.numel(),), (1,)).view(word)
    total, start = torch.zeros((), dtype=torch.int64, device=data.device), 0
    for piece in words.split(max(_PIECE, -(-len(words) // _PIECES))):
        weights = torch.arange(start, start + len(piece), device=data.device).mul_(0x2545F4914F6CDD1D)
        total += weights.bitwise_xor_(weights >> 29).bitwise_or_(1).mul_(piece).sum()
        start += len(piece)
    return total


def host_checksum(tensor: Tensor) -> int:
    """`checksum` of a tensor on the CPU, as a number."""
    data = _in_order(tensor)
    # By address, because `numpy()` would make the storage unresizable for good.
    memory = (ctypes.c_char * data.nbytes).from_address(data.data_ptr()) if data.nbytes else b""
    return xxhash.xxh3_64_intdigest(memory) >> 1  # type: ignore[arg-type]


def host_bytes(tensor: Tensor) -> bytes:
    """A copy of the values of a strided tensor on the CPU."""
    data = _in_order(tensor)
    return ctypes.string_at(data.data_ptr(), data.nbytes)


def _in_order(tensor: Tensor) -> Tensor:
    """A tensor whose memory holds these values, one after the other."""
    if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return tensor
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def projection(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """A floating tensor's component along a fixed direction, and its norm.

    Rounding moves the first by a tiny share of the second, where it would change a checksum altogether.
    """
    values = tensor.detach()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    values = values if values.itemsize > 1 else values.float()
    if values.numel() <= _SHORT:
        along = values.reshape(-1).dot(_direction(values.numel(), values.dtype, values.device))
    else:
        rows = values.reshape(-1, values.shape[-1])
        down, across = (_direction(length, rows.dtype, rows.device) for length in rows.shape)
        along = down.to(rows.dtype).dot(rows.mv(across).to(rows.dtype))  # autocast may have changed the dtype
    return along, torch.linalg.vector_norm(values)


def _direction(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    make = _short_direction if length <= _SHORT and device.type == "cpu" else _new_direction
    return make(length, dtype, device)


def _new_direction(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.arange(1, length + 1, dtype=torch.float32, device=device).pow_(1.5).cos_().to(dtype)


_short_direction = functools.lru_cache(32)(_new_direction)
