"""Weights in int8: torchao's, and those of bitsandbytes' LLM.int8()."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from shardmesh.quantised.format import CODES, SCALES, Format, Parts, Region, Stored, from_bits, on_meta, to_bits


@dataclass(frozen=True)
class _EightBit(Format):
    """A value is its code times its block's scale."""

    def empty_parts(self) -> Parts:
        return {CODES: on_meta(self.shape, torch.int8), SCALES: on_meta(self.scales_shape, torch.int32)}

    def dequantise(self, parts: Parts, region: Region, dtype: torch.dtype) -> Tensor:
        scales = self._steps(from_bits(self.scales_of(parts, region)))
        runs = parts[CODES].reshape(*scales.shape, self.run_length(region))
        return runs.float().mul_(scales[..., None]).view(region.shape).to(dtype)

    def _steps(self, scales: Tensor) -> Tensor:
        return scales

    def _parts(self, codes: Tensor, scales: Tensor) -> Parts:
        return {CODES: codes, SCALES: to_bits(scales.reshape(self.scales_shape))}


@dataclass(frozen=True)
class TorchaoInt8(_EightBit):
    """What `Int8WeightOnlyConfig` makes, with a scale for each row, each group, or the whole weight."""

    label = "int8"

    @classmethod
    def read(cls, stored: Stored, dtype: torch.dtype) -> tuple[Self, Parts]:
        codes, scales = stored["_weight_qdata"], stored["_weight_scale"]
        rows, columns = codes.shape
        format = cls((rows, columns), dtype, codes.numel() // scales.numel())
        return format, format._parts(codes, scales)

    def quantise(self, weight: Tensor) -> Parts:
        from torchao.quantization import Int8Tensor, PerGroup, PerTensor

        quantised = Int8Tensor.from_hp(
            weight, PerTensor() if self.blocksize > self.shape[1] else PerGroup(self.blocksize)
        )
        return self._parts(quantised.qdata, quantised.scale)

    def stored(self, parts: Parts) -> Stored:
        scales = from_bits(parts[SCALES]).reshape(self.shape[0] // self._block[0], -1)
        zeros = torch.zeros(scales.shape, dtype=torch.int8, device=scales.device)
        return {"_weight_qdata": parts[CODES], "_weight_scale": scales, "_weight_zero_point": zeros}

    def library_weight(self, parts: Parts) -> Tensor:
        from torchao.quantization import Int8Tensor

        codes, scales, zeros = self.stored(parts).values()
        return Int8Tensor(codes, scales, self._block, self.dtype, zero_point=zeros)

    def restore(self, layer: nn.Linear, parts: Parts) -> None:
        layer.weight = nn.Parameter(self.library_weight(parts), requires_grad=False)

    def library_attributes(self) -> Mapping[str, object]:
        from torchao.quantization import Int8Tensor

        return {"__class__": Int8Tensor}

    @property
    def _block(self) -> list[int]:
        return list(self.shape) if self.blocksize > self.shape[1] else [1, self.blocksize]


@dataclass(frozen=True)
class LLMInt8(_EightBit):
    """The weight of a `Linear8bitLt`. A scale is a row's largest magnitude.

    The layer quantises each input vector too, by its largest magnitude, so a rank must see all of one.
    """

    label = "llm_int8"
    needs_whole_inputs = True

    @classmethod
    def read(cls, stored: Stored) -> tuple[Self, Parts]:
        rows, columns = stored["weight"].shape
        format = cls((rows, columns), torch.float32, columns)
        return format, format._parts(stored["weight"], stored["SCB"])

    def quantise(self, weight: Tensor) -> Parts:
        from bitsandbytes.functional import int8_vectorwise_quant

        codes, scales, _ = int8_vectorwise_quant(weight.contiguous().half())
        return self._parts(codes, scales)

    def multiply(self, layer: nn.Linear, x: Tensor, parts: Parts, region: Region) -> Tensor:
        import bitsandbytes as bnb

        if not (x.numel() and parts[CODES].numel()):
            return super().multiply(layer, x, parts, region)
        state = bnb.MatmulLtState(CB=parts[CODES], SCB=from_bits(self.scales_of(parts, region)).flatten())
        state.threshold, state.has_fp16_weights = vars(layer)["state"].threshold, False
        state.is_training = layer.training
        return bnb.matmul(x, state.CB, state=state)

    def stored(self, parts: Parts) -> Stored:
        by_row = torch.tensor(0, dtype=torch.uint8, device="cpu")
        return {"weight": parts[CODES], "SCB": from_bits(parts[SCALES]).flatten(), "weight_format": by_row}

    def restore(self, layer: nn.Linear, parts: Parts) -> None:
        from bitsandbytes.nn import Int8Params

        stored = self.stored(parts)
        layer.weight = Int8Params(stored["weight"], requires_grad=False, CB=stored["weight"], SCB=stored["SCB"])

    def release(self, layer: nn.Linear) -> None:
        vars(layer)["state"].reset_grads()  # Despite its name, this forgets the codes and the scales.

    def _steps(self, scales: Tensor) -> Tensor:
        return scales * (1 / 127)
