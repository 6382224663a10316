"""`export`: a model or a checkpoint as a folder that transformers, PEFT or plain safetensors opens."""

import copy
import json
import logging
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh.checkpoint.folder import PathLike, as_folder
from shardmesh.checkpoint.manifest import Manifest
from shardmesh.checkpoint.models import listed, state_of, tensors_of, unwrap
from shardmesh.checkpoint.ranks import alone, holders
from shardmesh.checkpoint.tensorfile import BLOCK, Files, Source, whole_box
from shardmesh.comm import Group
from shardmesh.comm.agreement import together
from shardmesh.errors import CheckpointError
from shardmesh.integrations import hub_files
from shardmesh.integrations.hub_files import Tensors
from shardmesh.integrations.lazy import Conversion, Held, source_of

_SIMPLE_INITIALISATION: dict[str, Any] = {"init_lora_weights": True, "prompt_tuning_init": "RANDOM"}
_logger = logging.getLogger("shardmesh")

Plan = tuple[dict[str, Tensors], Callable[[Path], object]]


def export(path: PathLike, model: nn.Module, *, max_shard_size: float = 5e9, group: Group | None = None) -> None:
    """Writes whole weights into the folder `path`, gathering one tensor at a time. Every rank calls it, as for `save`.

    A transformers model gets the hub's layout with its original key names, a PEFT model its adapters only, and any
    other model its state dict in model.safetensors. Beyond `max_shard_size` bytes it is split, with an index.
    """
    folder, model = as_folder(path), unwrap(model)
    if not isinstance(max_shard_size, int | float) or not max_shard_size > 0:
        raise ValueError(f"max_shard_size is a positive number of bytes, not {max_shard_size!r}.")
    group, plans = holders(tensors_of(model).values(), group), []

    def plan() -> list[Any]:
        plans.append(_plan(model, max_shard_size))
        return [str(folder.name), [(name, tuple(x.shape)) for part in plans[0][0].values() for name, x in part.items()]]

    outlines = together(group, "export", plan)
    if any(outline != outlines[0] for outline in outlines):
        raise CheckpointError("The ranks passed different paths or models to export. They write one model together.")
    hub_files.write(folder, *plans[0], group)


def _plan(model: Any, max_bytes: float) -> Plan:
    everything, conversion = state_of(model), Conversion()
    state = {name: x for name, x in everything.items() if isinstance(x, Tensor)}
    _warn_of(everything.keys() - state.keys())
    if empty := [name for name, x in state.items() if x.is_meta]:
        raise CheckpointError(
            f"Cannot export {listed(empty)}, with no values yet. Call sm.materialize or sm.load first."
        )
    lazy = {name: conversion.tensor(source_of(x) or Held(x)) for name, x in state.items()}
    is_pretrained = isinstance(model, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))
    is_peft = isinstance(model, getattr(sys.modules.get("peft"), "PeftModel", ()))
    with conversion.opened(), torch.no_grad():
        if is_peft or (is_pretrained and getattr(model, "peft_config", None)):
            return _adapters(model, lazy, prefix="" if is_peft else "base_model.model.")
        if not is_pretrained:
            return hub_files.split(_sources(lazy), max_bytes), lambda folder: None
        from transformers.core_model_loading import revert_weight_conversion

        kept = _without_ties(model, state)
        original = revert_weight_conversion(model, {name: lazy[name] for name in lazy if name in kept})
    return hub_files.split(_sources(original), max_bytes), lambda folder: _save_configs(model, folder)


def _warn_of(skipped: set[str]) -> None:
    if skipped:
        _logger.warning("safetensors holds only dense tensors, so export leaves out %s.", listed(sorted(skipped)))


def _sources(tensors: dict[str, Any]) -> Tensors:
    return {name: source_of(x) or Held(x) for name, x in tensors.items()}


def _without_ties(model: Any, state: dict[str, Tensor]) -> set[str]:
    """Leaves out only the names that transformers will tie again."""
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    tied = {name for name, source in ties.items() if name != source and state.get(name) is state.get(source)}
    return state.keys() - tied - set(model._keys_to_ignore_on_save or ())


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


def _adapters(model: Any, lazy: dict[str, Any], prefix: str) -> Plan:
    from peft import get_peft_model_state_dict

    places = {
        name: "" if name == "default" or len(model.peft_config) == 1 else f"{name}/" for name in model.peft_config
    }
    files = {}
    for name, place in places.items():
        if Path(place).anchor or ".." in Path(place).parts:
            raise CheckpointError(f"Cannot export the adapter {name!r}: its name leads out of the folder. Rename it.")
        state = get_peft_model_state_dict(model, state_dict=dict(lazy), adapter_name=name)
        files[f"{place}adapter_model.safetensors"] = _sources({prefix + key: x for key, x in state.items()})

    def save_configs(folder: Path) -> None:
        base = model if prefix else model.get_base_model()
        origin = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
        for name, place in places.items():
            config = copy.deepcopy(model.peft_config[name])
            config.inference_mode = True
            config.base_model_name_or_path = config.base_model_name_or_path or getattr(base, "name_or_path", "") or None
            config.save_pretrained(str(folder / place), auto_mapping_dict=None if config.task_type else origin)

    return files, save_configs


def export_checkpoint(checkpoint: PathLike, path: PathLike, max_shard_size: float) -> None:
    """Does in one process what `export` would have done with the model that was saved."""
    with Files() as files:
        manifest = Manifest.open(as_folder(checkpoint), files)
        manifest.check_files()
        nodes = manifest.state("model", 0).items()
        saved = {name: manifest.tensor(n["$tensor"], 0) for name, n in nodes if isinstance(n, dict) and "$tensor" in n}
        _warn_of(dict(nodes).keys() - saved.keys())
        scratch = memoryview(bytearray(BLOCK))
        for source in set(saved.values()):
            source.verify([whole_box(source.shape)], scratch)
        conversion = Conversion()
        try:
            model = _rebuild(manifest.description)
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
        hub_files.write(as_folder(path), hub_files.split(tensors, max_shard_size), add_configs, alone())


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
