"""bitsandbytes' NF4 and FP4, with or without double quantisation."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardmesh.quantised.format import CODES, SCALES, Format, Parts, Region, Stored, from_bits, on_meta, to_bits

if TYPE_CHECKING:
    from bitsandbytes.functional import QuantState

# Under double quantisation the scales are 8-bit codes themselves. This part has what decodes them: a table of 256
# values, an offset, and a factor for each 256 scales.
NESTED = "nested"
_TABLE = _NESTED_BLOCKSIZE = 256
# The shortest block that the library's kernels take.
_SHORTEST_BLOCK = 64


@dataclass(frozen=True)
class FourBit(Format):
    """The weight of a `Linear4bit`.

    Attributes:
        kind: "nf4" or "fp4".
        is_nested: Whether it is quantised doubly.
        storage: The dtype that the library gives its bytes.
    """

    kind: str
    is_nested: bool
    storage: torch.dtype
    codes_per_byte = 2

    @property
    def label(self) -> str:
        return self.kind

    @classmethod
    def read(cls, stored: Stored) -> tuple[Self, Parts]:
        from bitsandbytes.functional import QuantState

        packed = stored["weight"]
        statistics = {name: x for name, x in stored.items() if name.startswith("weight.")}
        state = QuantState.from_dict(statistics, packed.device)
        format = cls(tuple(state.shape), state.dtype, state.blocksize, state.quant_type, state.nested, packed.dtype)
        return format, format._parts(packed, state)

    def empty_parts(self) -> Parts:
        rows, columns = self.shape
        parts = {
            CODES: on_meta((rows, math.ceil(columns / 2)), torch.uint8),
            SCALES: on_meta(self.scales_shape, torch.uint8 if self.is_nested else torch.int32),
        }
        if self.is_nested:
            parts[NESTED] = on_meta((_TABLE + 1 + math.ceil(parts[SCALES].numel() / _NESTED_BLOCKSIZE),), torch.int32)
        return parts

    def quantise(self, weight: Tensor) -> Parts:
        from bitsandbytes.functional import quantize_4bit

        options = {"blocksize": self.blocksize, "compress_statistics": self.is_nested, "quant_type": self.kind}
        return self._parts(*quantize_4bit(weight.contiguous(), **options))

    def _parts(self, packed: Tensor, state: "QuantState") -> Parts:
        rows, columns = self.shape
        codes = packed.reshape(-1).view(torch.uint8)
        if columns % 2:  # The library begins every other row in the middle of a byte.
            codes = _pack(_unpack(codes)[: rows * columns].view(rows, columns))
        else:
            codes = codes[: rows * columns // 2].view(rows, columns // 2)
        scales = state.absmax.reshape(self.scales_shape)
        if not self.is_nested:
            return {CODES: codes, SCALES: to_bits(scales)}
        nested = torch.cat([state.state2.code, state.offset.reshape(1), state.state2.absmax])
        return {CODES: codes, SCALES: scales, NESTED: to_bits(nested)}

    def dequantise(self, parts: Parts, region: Region, dtype: torch.dtype) -> Tensor:
        from bitsandbytes.functional import QuantState, dequantize_4bit, get_4bit_type

        codes, scales, length = parts[CODES], self.scales_of(parts, region), self.run_length(region)
        if self.is_nested:
            table, offset, factors = _split(parts[NESTED])
            scales = table[scales.int()] * factors[self.blocks_of(region, codes.device) // _NESTED_BLOCKSIZE] + offset
        else:
            scales = from_bits(scales)
        if length >= _SHORTEST_BLOCK and codes.numel():
            state = QuantState(scales.flatten(), region.shape, blocksize=length, quant_type=self.kind, dtype=dtype)
            return dequantize_4bit(codes.reshape(-1, 1), state)
        values = get_4bit_type(self.kind, device=codes.device)[_unpack(codes)[:, : region.shape[1]].int()]
        return (values.view(*scales.shape, length) * scales[..., None]).view(region.shape).to(dtype)

    def stored(self, parts: Parts) -> Stored:
        from bitsandbytes.functional import QuantState, get_4bit_type

        codes, scales = parts[CODES].flatten(), parts[SCALES].flatten()
        if self.shape[1] % 2:
            codes = _pack(_unpack(parts[CODES])[:, : self.shape[1]].flatten())
        offset = second = None
        if self.is_nested:
            table, offset, factors = _split(parts[NESTED].clone())
            second = QuantState(factors.clone(), code=table, blocksize=_NESTED_BLOCKSIZE, dtype=torch.float32)
        absmax = scales if self.is_nested else from_bits(scales)
        code = get_4bit_type(self.kind, device=codes.device)
        state = QuantState(absmax, self.shape, code, self.blocksize, self.kind, self.dtype, offset, second)
        statistics = {f"weight.{name}": x for name, x in state.as_dict(packed=True).items()}
        return {"weight": codes.view(self.storage).view(-1, 1), **statistics}

    def restore(self, layer: nn.Linear, parts: Parts) -> None:
        from bitsandbytes.nn import Params4bit

        statistics = self.stored(parts)
        packed = statistics.pop("weight")
        layer.weight = Params4bit.from_prequantized(packed, statistics, device=packed.device, module=layer)

    def release(self, layer: nn.Linear) -> None:
        vars(layer)["quant_state"] = None

    def compute_dtype(self, layer: nn.Linear, x: Tensor) -> torch.dtype:
        return vars(layer)["compute_dtype"] or x.dtype

    def library_attributes(self) -> Mapping[str, object]:
        return {"compress_statistics": self.is_nested, "quant_type": self.kind, "quant_storage": self.storage}


def _split(nested: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    values = from_bits(nested)
    return values[:_TABLE], values[_TABLE], values[_TABLE + 1 :]


def _unpack(codes: Tensor) -> Tensor:
    """One code in each byte. The high half of a byte comes first."""
    return torch.stack([codes >> 4, codes & 15], -1).flatten(-2)


def _pack(codes: Tensor) -> Tensor:
    codes = F.pad(codes, (0, codes.shape[-1] % 2))
    return codes[..., ::2] << 4 | codes[..., 1::2]
