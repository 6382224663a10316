"""`export`: a model or a checkpoint as a folder that transformers, PEFT or plain safetensors opens."""

import copy
import dataclasses
import json
import logging
import sys
import tempfile
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from shardmesh.checkpoint.folder import PathLike, as_folder
from shardmesh.checkpoint.interrupts import uninterrupted
from shardmesh.checkpoint.manifest import Manifest
from shardmesh.checkpoint.models import state_of
from shardmesh.checkpoint.tensorfile import BLOCK, Files, digest
from shardmesh.comm import Group
from shardmesh.comm.agreement import all_gather_json, raising_together
from shardmesh.deferred.lazy import Conversion, source_of
from shardmesh.deferred.models import listed, plain_name, tensors_of, unwrap
from shardmesh.deferred.ranks import alone, holders
from shardmesh.deferred.sources import Held, Source, whole_box
from shardmesh.errors import CheckpointError, CommunicationError
from shardmesh.integrations import hub_files
from shardmesh.integrations.hub_files import Contents, Tensors
from shardmesh.integrations.quantised_saving import as_stored, quantise_as_saved
from shardmesh.tensor import DTensor, histories_of

_SIMPLE_INITIALISATION: dict[str, Any] = {"init_lora_weights": True, "prompt_tuning_init": "RANDOM"}
_UNSUPPORTED = {
    "push_to_hub": False,
    "variant": None,
    "safe_serialization": True,
    "save_peft_format": True,
    "distributed_checkpoint": False,
    "path_initial_model_for_weight_conversion": None,
}
_logger = logging.getLogger("shardmesh")


class SavesPretrained(Protocol):
    """A tokenizer or a processor."""

    def save_pretrained(self, folder: str, /) -> object: ...


@dataclasses.dataclass(frozen=True)
class _Options:
    """What to export, and how. The defaults are `export`'s, and `save_pretrained` may choose otherwise."""

    max_shard_size: float
    tokenizer: SavesPretrained | None = None
    state_dict: Mapping[str, object] | None = None
    adapter_folders: Mapping[str, str] | None = None
    save_embedding_layers: bool | str = "auto"
    save_original_format: bool = True


def export(
    path: PathLike,
    model: nn.Module,
    *,
    tokenizer: SavesPretrained | None = None,
    max_shard_size: float = 5e9,
    group: Group | None = None,
) -> None:
    """Writes whole weights into the folder `path`, gathering one tensor at a time. Every rank calls it, as for `save`.

    A transformers model gets the hub's layout with its original key names, a PEFT model its adapters only, and any
    other model its state dict in model.safetensors. Beyond `max_shard_size` bytes it is split, with an index.
    A `tokenizer` is saved too, in place of the one that the folder held.
    """
    folder, model = as_folder(path), unwrap(model)
    _export(folder, model, holders(tensors_of(model).values(), group), _Options(max_shard_size, tokenizer))


def save_pretrained(
    model: nn.Module,
    save_directory: PathLike,
    *,
    is_main_process: bool = True,
    state_dict: Mapping[str, object] | None = None,
    max_shard_size: int | str = "50GB",
    selected_adapters: Sequence[str] | None = None,
    save_embedding_layers: bool | str = "auto",
    save_original_format: bool = True,
    **others: object,
) -> None:
    """`export` with the keywords of transformers and PEFT. A sharded model has it in place of its class's method.

    Every rank calls it, and the first writes. With a `state_dict` of whole tensors, any rank may call it alone.
    """
    from transformers.utils.hub import convert_file_size_to_int

    # transformers itself ignores keywords that it does not know, but these would change the result.
    if refused := [name for name, default in _UNSUPPORTED.items() if others.get(name, default) != default]:
        raise ValueError(
            f"save_pretrained of a sharded model does not take {listed(refused)}. "
            "Save without it, or call sm.unshard(model) first."
        )
    folder, places = as_folder(save_directory), None
    if _is_peft(model) and selected_adapters is not None:
        places = _adapter_folders(selected_adapters)
    elif not _is_peft(model) and getattr(model, "peft_config", None):
        (active,) = model.active_adapters()  # type: ignore[operator]
        places = {active: ""}
    size = convert_file_size_to_int(max_shard_size)
    options = _Options(size, None, state_dict, places, save_embedding_layers, save_original_format)
    tensors = (tensors_of(model) if state_dict is None else state_dict).values()
    if is_main_process or any(isinstance(x, DTensor) for x in tensors):
        _export(folder, model, holders(tensors, None, alone), options)


def _export(folder: Path, model: nn.Module, group: Group, options: _Options) -> None:
    if not isinstance(options.max_shard_size, int | float) or not options.max_shard_size > 0:
        raise ValueError(f"max_shard_size is a positive number of bytes, not {options.max_shard_size!r}.")
    with uninterrupted("sm.export", group):
        try:
            for history in histories_of(tensors_of(model).values()) if options.state_dict is None else ():
                history.compare("sm.export")
            with raising_together(group, "export"):
                contents = _plan(model, options)
        except CommunicationError as error:
            error.add_note("Every rank of a sharded model must call sm.export or save_pretrained. No file has changed.")
            raise
        shapes = [(name, tuple(x.shape)) for part in contents.files.values() for name, x in part.items()]
        if len(set(all_gather_json(group, "export", digest(repr((folder.name, shapes)).encode())))) > 1:
            raise CheckpointError(
                "The ranks passed different paths or models to export. They write one model together. "
                "If they hold different layers, use sm.save and then `shardmesh export`."
            )

        def add_configs(staging: Path) -> None:
            contents.add_configs(staging)
            if options.tokenizer is not None:
                options.tokenizer.save_pretrained(str(staging))

        hub_files.write(folder, dataclasses.replace(contents, add_configs=add_configs), group)


def _is_peft(model: nn.Module) -> bool:
    return isinstance(model, getattr(sys.modules.get("peft"), "PeftModel", ()))


def _is_pretrained(model: nn.Module) -> bool:
    return isinstance(model, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def _plan(model: Any, options: _Options) -> Contents:
    own, conversion = state_of(model), Conversion()
    everything = own if options.state_dict is None else {plain_name(k): x for k, x in options.state_dict.items()}
    state = {name: x for name, x in everything.items() if isinstance(x, Tensor)}
    _warn_of(everything.keys() - state.keys())
    if empty := [name for name, x in state.items() if x.is_meta]:
        raise CheckpointError(
            f"Cannot export {listed(empty)}, with no values yet. Call sm.materialize or sm.load first."
        )
    lazy = {name: conversion.tensor(source_of(x) or Held(x)) for name, x in state.items()}
    with conversion.opened(), torch.no_grad():
        if _is_peft(model) or (_is_pretrained(model) and getattr(model, "peft_config", None)):
            return _adapters(model, lazy, options)
        lazy, metadata = as_stored(model, lazy)
        if not _is_pretrained(model):
            return Contents(hub_files.split(_sources(lazy), options.max_shard_size), lambda folder: None, "", metadata)
        from transformers.core_model_loading import revert_weight_conversion

        left_out = _not_saved(model, own, lazy)
        lazy = {name: x for name, x in lazy.items() if name not in left_out}
        original = revert_weight_conversion(model, lazy) if options.save_original_format else lazy
    files = hub_files.split(_sources(original), options.max_shard_size)
    return Contents(files, lambda folder: _save_configs(model, folder), metadata=metadata)


def _warn_of(skipped: set[str]) -> None:
    if skipped:
        _logger.warning("safetensors holds only dense tensors, so export leaves out %s.", listed(sorted(skipped)))


def _sources(tensors: dict[str, Any]) -> Tensors:
    return {name: source_of(x) or Held(x) for name, x in tensors.items()}


def _not_saved(model: Any, state: dict[str, Tensor], given: Container[str]) -> set[str]:
    """The names that the model never saves, and those that transformers will tie again to one of `given`."""
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    tied = {name for name, source in ties.items() if name != source and state.get(name) is state.get(source)}
    return {name for name in tied if ties[name] in given} | set(model._keys_to_ignore_on_save or ())


def _save_configs(model: Any, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = model.dtype, [type(model).__name__]
    if getattr(model, "_auto_class", None):
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        # `save_pretrained` refuses settings that `generate` merely ignores, and that should not cost an export.
        model.generation_config.to_json_file(folder / "generation_config.json", use_diff=True)


def _adapter_folders(names: Iterable[str]) -> dict[str, str]:
    """Where PEFT puts each adapter."""
    return {name: "" if name == "default" else f"{name}/" for name in names}


def _adapters(model: Any, lazy: dict[str, Any], options: _Options) -> Contents:
    from peft import get_peft_model_state_dict

    base, prefix = (model.get_base_model(), "") if _is_peft(model) else (model, "base_model.model.")
    places, files = options.adapter_folders or _adapter_folders(model.peft_config), {}
    for name, place in places.items():
        if name not in model.peft_config:
            raise ValueError(f"The model has no adapter {name!r}, only {listed(model.peft_config)}.")
        if Path(place).anchor or ".." in Path(place).parts:
            raise CheckpointError(f"Cannot export the adapter {name!r}: its name leads out of the folder. Rename it.")
        state = get_peft_model_state_dict(
            model, state_dict=dict(lazy), adapter_name=name, save_embedding_layers=options.save_embedding_layers
        )
        files[f"{place}adapter_model.safetensors"] = _sources({prefix + key: x for key, x in state.items()})

    def save_configs(folder: Path) -> None:
        origin = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
        for name, place in places.items():
            config = copy.deepcopy(model.peft_config[name])
            config.inference_mode = True
            config.base_model_name_or_path = config.base_model_name_or_path or getattr(base, "name_or_path", "") or None
            config.save_pretrained(str(folder / place), auto_mapping_dict=None if config.task_type else origin)

    return Contents(files, save_configs, str(getattr(base, "name_or_path", "")))


def export_checkpoint(checkpoint: PathLike, path: PathLike, max_shard_size: float) -> None:
    """Does in one process what `export` would have done with the model that was saved."""
    with Files() as files:
        manifest = Manifest.open(as_folder(checkpoint), files)
        manifest.check_files()
        nodes = manifest.weights(0).items()
        saved = {name: manifest.tensor(n["$tensor"], 0) for name, n in nodes if isinstance(n, dict) and "$tensor" in n}
        _warn_of(dict(nodes).keys() - saved.keys())
        scratch = memoryview(bytearray(BLOCK))
        for source in set(saved.values()):
            source.verify([whole_box(source.shape)], scratch)
        conversion = Conversion()
        try:
            if model := _rebuild(manifest.description):
                quantise_as_saved(model, saved)
        except ModuleNotFoundError:
            raise
        except Exception as error:  # Another release of transformers may refuse the config, but the weights are good.
            _logger.warning("Building the saved model failed: %s", error)
            model = None
        state = state_of(model) if model else {}
        ties = {(id(x), saved.get(name)) for name, x in state.items()}
        if model and state.keys() == saved.keys() and len(ties) == len(dict(ties)):
            for name, x in state.items():
                if source_of(x) is None:
                    conversion.take_over(x, saved[name])
            return export(path, model, max_shard_size=max_shard_size, group=alone())
        if manifest.description:
            _logger.warning(
                "Cannot rebuild %s from its config, so tensors keep their names.", manifest.description["class"]
            )

        def add_configs(folder: Path) -> None:
            for name in ("config", "generation_config"):
                if text := manifest.description.get(name):
                    (folder / f"{name}.json").write_text(text, encoding="utf-8")

        tensors: dict[str, Source] = dict(saved)
        hub_files.write(as_folder(path), Contents(hub_files.split(tensors, max_shard_size), add_configs), alone())


def _rebuild(description: dict[str, Any]) -> Any:
    """The saved model on the meta device, if it is one of transformers' own. A checkpoint never chooses other code."""
    module, _, name = description.get("class", "").rpartition(".")
    if not module.startswith("transformers."):
        return None
    import transformers

    cls = getattr(transformers, name, None)
    if not isinstance(cls, type) or not issubclass(cls, transformers.PreTrainedModel):
        return None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(description["config"], encoding="utf-8")
        config = cls.config_class.from_json_file(Path(folder, "config.json"))  # type: ignore[attr-defined]
    config.name_or_path = description["name"]
    config._attn_implementation = config._experts_implementation = None  # These can name a kernel to download.
    with torch.device("meta"):
        model: Any = cls(config)
    if description["generation_config"]:
        model.generation_config = transformers.GenerationConfig.from_dict(json.loads(description["generation_config"]))
    for index, (adapter, text) in enumerate(description["adapters"].items()):
        import peft

        options = json.loads(text)
        # Only the structure is needed, and some ways to initialise read weights or fetch a tokenizer.
        simple = {key: value for key, value in _SIMPLE_INITIALISATION.items() if isinstance(options.get(key), str)}
        if options.get("megatron_config"):  # With this, PEFT imports a module that the config names.
            simple["megatron_config"] = None
        settings = peft.PeftConfig.from_peft_type(**options | simple)
        if not description["wrapped"]:
            model.add_adapter(settings, adapter)
        elif index:
            model.add_adapter(adapter, settings)
        else:
            model = peft.get_peft_model(model, settings, adapter)
        vars(model.peft_config[adapter]).update({key: options[key] for key in simple})
    return model
