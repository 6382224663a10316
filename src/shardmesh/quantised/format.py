"""What all formats share: a matrix of small integer codes, with one scale for each block of consecutive elements."""

import abc
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from shardmesh._torch.linear import linear

CODES, SCALES = "codes", "scales"

Parts = Mapping[str, Tensor]
"""A weight's parts by name. Floats are kept as their int32 bits, so that no cast of the model rounds them."""

Stored = dict[str, Tensor]
"""What transformers writes to a file for a weight, by name within the layer."""


@dataclass(frozen=True)
class Region:
    """The rows and columns of a weight whose codes a rank holds, as (start, stop) pairs.

    Attributes:
        has_own_scales: Whether the rank holds the scales of just these, in their order. Otherwise it holds all scales.
    """

    rows: tuple[tuple[int, int], ...]
    columns: tuple[tuple[int, int], ...]
    has_own_scales: bool

    @property
    def shape(self) -> tuple[int, int]:
        return sum(stop - start for start, stop in self.rows), sum(stop - start for start, stop in self.columns)


@dataclass(frozen=True)
class Format(abc.ABC):
    """How one weight is quantised.

    Attributes:
        shape: (outputs, inputs).
        dtype: That of the weight before it was quantised.
        blocksize: How many elements, counted row after row, share a scale.
        codes_per_byte: Each row of codes begins on a byte of its own.
        needs_whole_inputs: Whether the layer's result would change if ranks multiplied parts of an input.
    """

    shape: tuple[int, int]
    dtype: torch.dtype
    blocksize: int
    codes_per_byte: ClassVar[int] = 1
    needs_whole_inputs: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def label(self) -> str:
        """Goes into the names of the parameters, so that no checkpoint loads into a model of another format."""

    @abc.abstractmethod
    def empty_parts(self) -> Parts:
        """The parts on the meta device."""

    @abc.abstractmethod
    def quantise(self, weight: Tensor) -> Parts:
        """The parts that the library makes of a whole weight."""

    @abc.abstractmethod
    def dequantise(self, parts: Parts, region: Region, dtype: torch.dtype) -> Tensor:
        """The values of a region, from what a rank holds for it."""

    @abc.abstractmethod
    def stored(self, parts: Parts) -> Stored:
        """The whole weight in the layout of the library's files."""

    @abc.abstractmethod
    def restore(self, layer: nn.Linear, parts: Parts) -> None:
        """Gives the layer the library's own weight."""

    def release(self, layer: nn.Linear) -> None:  # noqa: B027
        """Drops what the layer keeps of the library's weight, other than `layer.weight`."""

    def compute_dtype(self, layer: nn.Linear, x: Tensor) -> torch.dtype:
        return x.dtype

    def multiply(self, layer: nn.Linear, x: Tensor, parts: Parts, region: Region) -> Tensor:
        return linear(x, self.dequantise(parts, region, x.dtype))

    def library_attributes(self) -> Mapping[str, object]:
        """What PEFT reads from the library's weight when it adds an adapter."""
        return {}

    @property
    def scales_shape(self) -> tuple[int, ...]:
        """A row of scales for each row of the weight, or one flat list if blocks run across rows."""
        rows, columns = self.shape
        if columns % self.blocksize:
            return (math.ceil(rows * columns / self.blocksize),)
        return rows, columns // self.blocksize

    def whole(self) -> Region:
        return Region(((0, self.shape[0]),), ((0, self.shape[1]),), len(self.scales_shape) == 2)

    def run_length(self, region: Region) -> int:
        """The longest runs into which the region's rows divide, such that each lies within one block."""
        return math.gcd(self.blocksize, self.shape[1], *(edge for span in region.columns for edge in span))

    def blocks_of(self, region: Region, device: torch.device) -> Tensor:
        """For each run of the region, the number of its block."""

        def indices(spans: tuple[tuple[int, int], ...], step: int) -> Tensor:
            return torch.cat([torch.arange(start, stop, step, device=device) for start, stop in spans or [(0, 0)]])

        firsts = indices(region.rows, 1)[:, None] * self.shape[1] + indices(region.columns, self.run_length(region))
        return firsts // self.blocksize

    def scales_of(self, parts: Parts, region: Region) -> Tensor:
        """For each run of the region, its entry of the scales."""
        scales = parts[SCALES]
        return scales if region.has_own_scales else scales.flatten()[self.blocks_of(region, scales.device)]


def to_bits(x: Tensor) -> Tensor:
    return x.float().view(torch.int32)


def from_bits(x: Tensor) -> Tensor:
    return x.view(torch.float32)


def on_meta(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")
