"""`from_pretrained`: transformers loads lazy tensors, the model is sharded empty, and each rank reads its part."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from shardmesh.checkpoint.folder import PathLike
from shardmesh.checkpoint.tensorfile import Files
from shardmesh.comm import Group
from shardmesh.comm.agreement import raising_together, together
from shardmesh.deferred.empty import initial_values
from shardmesh.deferred.lazy import Conversion, realise, release, source_of
from shardmesh.deferred.models import allocate, fill_all, tensors_of
from shardmesh.deferred.ranks import alone, everyone
from shardmesh.deferred.sources import Held, Source
from shardmesh.errors import CheckpointError
from shardmesh.integrations.quantised_loading import quantising_lazily
from shardmesh.layout import DeviceMesh
from shardmesh.parallel.apply import as_mesh, shard
from shardmesh.parallel.fsdp import FSDPConfig
from shardmesh.quantised import put_together

_REFUSED = {
    "device_map": "Choose the device with FSDPConfig(device=...).",
    "gguf_file": "Convert it to safetensors first.",
    "device_mesh": "Pass an sm.DeviceMesh as the third argument.",
    "distributed_config": "Pass an sm.DeviceMesh as the third argument.",
    "tp_size": 'Give the mesh an axis "tp".',
    "output_loading_info": "transformers logs the keys that are missing or unexpected.",
}
_patching = threading.RLock()


def from_pretrained(
    cls: Any,
    name: PathLike,
    mesh: DeviceMesh | Group | Mapping[str, int] | None = None,
    config: FSDPConfig | None = None,
    *,
    prepare: Callable[[Any], nn.Module | None] | None = None,
    tp_plan: Any = None,
    **kwargs: Any,
) -> Any:
    """Opens a transformers model from the hub or a folder, sharded, with each rank reading only its part.

    Every rank of the mesh calls it, and gets the model itself. As in transformers, the model is in evaluation mode.

    Args:
        cls: A model class or an Auto class.
        mesh: As for `shard`. The default is FSDP over the world, or a plain model outside a job.
        config: As for `shard`.
        prepare: Changes or wraps the model before it is sharded, as with LoRA. Weights that it uses are read whole.
        tp_plan: The plan for `parallelize`.
        kwargs: For `cls.from_pretrained`, such as `dtype`, `revision` and `quantization_config`.
    """
    if not callable(getattr(cls, "from_pretrained", None)):
        raise TypeError(f"The first argument is a transformers class, such as AutoModelForCausalLM, not {cls!r:.60}.")
    for option, remedy in _REFUSED.items():
        if kwargs.get(option):
            raise ValueError(f"sm.from_pretrained does not take {option}. {remedy}")
    if hasattr(config, "model_type"):  # What `config=` means to transformers.
        kwargs["config"], config = config, None
    if not isinstance(config, FSDPConfig | None):
        raise TypeError(f"config must be an sm.FSDPConfig, not {type(config).__name__}.")
    if mesh is None and (config is not None or everyone() is not alone()):
        mesh = everyone()
    mesh = None if mesh is None else as_mesh(mesh)
    group = mesh.group() if mesh else alone()
    built: list[nn.Module] = []
    with Files() as files:
        together(group, "from_pretrained", lambda: built.append(_build(cls, name, files, prepare, kwargs)))
        shard_and_read(built[0], mesh, config, None if tp_plan == "auto" else tp_plan)
    return built[0]


def shard_and_read(
    model: nn.Module, mesh: DeviceMesh | None, config: FSDPConfig | None, tp_plan: Mapping[str, str] | None = None
) -> None:
    """Shards a model whose parameters may be lazy or empty, and gives this rank's part of those its values."""
    group = mesh.group() if mesh else alone()
    device = torch.device((config and config.device) or torch.get_default_device())
    with raising_together(group, "from_pretrained: buffers"):
        pairs = _take_sources(model)
    if mesh is not None:
        # Tensor parallelism alone needs no FSDP just to name the device, which `allocate` is told.
        only_splits = not mesh.data_axes and config in (None, FSDPConfig(device=device))
        config = None if only_splits else dataclasses.replace(config or FSDPConfig(), device=device)
        shard(model, mesh, config, tp_plan=tp_plan)
    read = {id(x) for x, _ in pairs}
    pairs += initial_values(
        model, {k: x for k, x in tensors_of(model).items() if x.is_meta and id(x) not in read}, group
    )
    allocate(model, device)
    fill_all(pairs, group, "from_pretrained: read")
    if mesh is None:
        put_together(model)


def _build(cls: Any, name: PathLike, files: Files, prepare: Any, kwargs: dict[str, Any]) -> nn.Module:
    on_cpu = contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    with on_cpu:
        with loading_lazily(files):
            model = cls.from_pretrained(name, **kwargs)
        if prepare is not None:
            prepared = prepare(model)
            model = model if prepared is None else prepared
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected an nn.Module from {'prepare' if prepare else cls}, but got {type(model).__name__}.")
    return model


def _take_sources(model: nn.Module) -> list[tuple[Tensor, Source]]:
    """Leaves the model's unread parameters on the meta device, and returns each with its source."""
    for module in model.modules():
        for x in (*module.buffers(recurse=False), *vars(module).values()):
            realise(x)
    pairs: list[tuple[Tensor, Source]] = [(p, source) for p in model.parameters() if (source := source_of(p))]
    for p, _ in pairs:
        release(p, torch.empty(p.shape, dtype=p.dtype, device="meta"))
    return pairs


@contextlib.contextmanager
def loading_lazily(files: Files) -> Iterator[None]:
    """Hands transformers lazy tensors at the point where it has found the files and is about to read them."""
    from transformers import PreTrainedModel

    def load(model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *args: Any, **kwargs: Any) -> Any:
        if state_dict is not None or not checkpoint_files or threading.get_ident() != caller:
            return inner(model, state_dict, checkpoint_files, load_config, *args, **kwargs)
        conversion = Conversion()
        lazy = {
            key: conversion.tensor(source) for path in checkpoint_files for key, source in _sources(Path(path), files)
        }
        with conversion.opened(), quantising_lazily(model, load_config, conversion):
            return inner(model, lazy, checkpoint_files, load_config, *args, **kwargs)

    with _patching:
        original, inner = vars(PreTrainedModel)["_load_pretrained_model"], PreTrainedModel._load_pretrained_model
        caller = threading.get_ident()
        PreTrainedModel._load_pretrained_model = staticmethod(load)
        try:
            yield
        finally:
            PreTrainedModel._load_pretrained_model = original


def _sources(path: Path, files: Files) -> list[tuple[str, Source]]:
    if path.suffix != ".safetensors":  # PyTorch's own format, which transformers maps without running its pickle.
        from transformers.modeling_utils import load_state_dict

        return [(key, Held(x)) for key, x in load_state_dict(str(path)).items() if isinstance(x, Tensor)]
    try:
        with safe_open(path, "pt"):
            return list(files.tensors(path))
    except SafetensorError as error:
        raise CheckpointError(f"{path} is damaged: {error}. Download or copy it again.") from None
