"""Loads a model that transformers quantises, or that is stored quantised, into parts that are read when needed.

transformers builds the library's layers and finds each one's tensors. Its operations that would then make the
library's weight are replaced by `_Note`, and the layer gets lazy parts instead.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh.deferred.lazy import Conversion, source_of
from shardmesh.deferred.sources import Held, Source, read_whole
from shardmesh.layout import Box
from shardmesh.quantised.eight_bit import LLMInt8, TorchaoInt8
from shardmesh.quantised.format import Format, Parts, Stored
from shardmesh.quantised.four_bit import FourBit
from shardmesh.quantised.layers import install


@contextlib.contextmanager
def quantising_lazily(model: Any, load_config: Any, conversion: Conversion) -> Iterator[None]:
    """Encloses transformers' loading of the lazy tensors of `conversion`, which is open."""
    quantizer = load_config.hf_quantizer
    if quantizer is None:
        yield
        return
    settings = quantizer.quantization_config
    _check_supported(settings)
    if load_config.device_map:  # bitsandbytes' default is this rank's GPU, to which every weight would be read.
        load_config.device_map.update(dict.fromkeys(load_config.device_map, "cpu"))
    note = _Note(quantizer)
    with contextlib.ExitStack() as stack:
        quantizer.get_quantize_ops = lambda: note
        stack.callback(delattr, quantizer, "get_quantize_ops")
        for converter in load_config.weight_mapping or ():
            if reads_quantised(converter):
                stack.callback(setattr, converter, "operations", converter.operations)
                converter.operations = [note]
        yield

    quantiser = _Quantiser()
    for name, tensors in note.layers.items():
        layer = model.get_submodule(name)
        if quantizer.pre_quantized:
            format, parts = _read(settings, tensors, load_config.dtype)
        else:
            weight = tensors["weight"]
            if not issubclass(getattr(layer, "source_cls", nn.Linear), nn.Linear):  # GPT-2's Conv1D
                weight = weight.T
            format = format_for(settings, weight)
            whole = source_of(weight) or Held(weight)
            parts = {key: conversion.tensor(_Part(quantiser, format, whole, key)) for key in format.empty_parts()}
        install(layer, format, parts)
        for initialised in (layer, layer.weight, *layer.weight.parts.values()):
            initialised._is_hf_initialized = True


def reads_quantised(converter: object) -> bool:
    """Whether this step of transformers' loading makes a library's weight from the tensors in a file."""
    return any(hasattr(operation, "hf_quantizer") for operation in getattr(converter, "operations", ()))


def _check_supported(settings: Any) -> None:
    if settings.quant_method == "bitsandbytes":
        problem = "llm_int8_has_fp16_weight" if settings.load_in_8bit and settings.llm_int8_has_fp16_weight else None
    elif settings.quant_method == "torchao":
        kind = type(settings.quant_type).__name__
        problem = "quantised embeddings" if settings.include_input_output_embeddings else None
        problem = problem if kind == "Int8WeightOnlyConfig" else f"torchao's {kind}"
        if getattr(getattr(settings.quant_type, "granularity", None), "dim", 1) not in (1, -1):
            problem = "a scale for each column"
    else:
        problem = type(settings).__name__
    if problem:
        raise ValueError(
            f"A model that is quantised with {problem} cannot be sharded. Load its unquantised version, with a "
            "BitsAndBytesConfig of 4 or 8 bits, with TorchAoConfig(Int8WeightOnlyConfig()), or with neither."
        )


def format_for(settings: Any, weight: Tensor) -> Format:
    """The format that these settings give to a weight."""
    rows, columns = weight.shape
    if settings.quant_method == "torchao":
        granularity = settings.quant_type.granularity
        blocksize = getattr(granularity, "group_size", columns if hasattr(granularity, "dim") else rows * columns)
        if blocksize < rows * columns and columns % blocksize:
            raise ValueError(f"Groups of {blocksize} do not divide a layer's {columns} inputs. Choose another size.")
        return TorchaoInt8((rows, columns), weight.dtype, blocksize)
    if settings.load_in_8bit:
        return LLMInt8((rows, columns), torch.float32, columns)
    from bitsandbytes.nn import Params4bit

    kind, is_nested = settings.bnb_4bit_quant_type, settings.bnb_4bit_use_double_quant
    blocksize = Params4bit().blocksize  # The default depends on the GPU.
    return FourBit((rows, columns), weight.dtype, blocksize, kind, is_nested, settings.bnb_4bit_quant_storage)


def _read(settings: Any, stored: Stored, dtype: torch.dtype) -> tuple[Format, Parts]:
    if settings.quant_method == "torchao":
        return TorchaoInt8.read(stored, dtype)
    return LLMInt8.read(stored) if settings.load_in_8bit else FourBit.read(stored)


class _Note:
    """An operation of transformers' loading that only notes the tensors of each quantised layer."""

    def __init__(self, quantizer: Any) -> None:
        self.hf_quantizer = quantizer  # transformers does not cast the inputs of an operation that has one
        self.layers: dict[str, Stored] = {}

    def __deepcopy__(self, memo: dict[int, object]) -> "_Note":
        return self

    def convert(
        self, given: dict[str, Any], *, full_layer_name: str, missing_keys: set[str], **_: object
    ) -> dict[str, Tensor]:
        tensors = {key: value[0] if isinstance(value, list) else value for key, value in given.items()}
        if not self.hf_quantizer.pre_quantized:
            weights = {name: {"weight": weight} for name, weight in tensors.items()}
        elif len(tensors) > 1:
            weights = {full_layer_name: tensors}
        else:  # It is stored unquantised.
            return tensors
        for name, stored in weights.items():
            self.layers[name.removesuffix(".weight")] = stored
            missing_keys.discard(name)
        return {}


class _Quantiser:
    """Quantises whole weights, and keeps the parts of the last one only."""

    def __init__(self) -> None:
        self._weight: Source | None = None
        self._parts: Parts = {}

    def parts_of(self, weight: Source, format: Format, device: torch.device) -> Parts:
        if weight is not self._weight:
            self._weight, self._parts = None, {}
            self._weight, self._parts = weight, format.quantise(read_whole(weight).to(device))
        return self._parts


class _Part:
    """One part of a weight that is yet to be quantised, as a source."""

    def __init__(self, quantiser: _Quantiser, format: Format, weight: Source, name: str) -> None:
        self._quantiser, self._format, self._weight, self._name = quantiser, format, weight, name
        empty = format.empty_parts()[name]
        self.dtype, self.shape = empty.dtype, empty.shape

    def read(self, box: Box, out: Tensor) -> None:
        out.copy_(self._quantiser.parts_of(self._weight, self._format, out.device)[self._name][box])
