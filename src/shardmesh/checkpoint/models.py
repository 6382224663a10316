"""What a checkpoint keeps of a model."""

import contextlib
import json
from typing import Any

from torch import nn

from shardmesh.deferred.models import plain_name


def state_of(model: nn.Module) -> dict[str, Any]:
    return {plain_name(name): value for name, value in model.state_dict(keep_vars=True).items()}


def describe(model: Any) -> dict[str, Any]:
    """What `shardmesh export` needs to rebuild a transformers or PEFT model, as JSON texts; else nothing."""
    description: dict[str, Any] = {}
    # This only adds a convenience, so a config that cannot be written must not cost the user a checkpoint.
    with contextlib.suppress(Exception):
        adapters = getattr(model, "peft_config", {})
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        generation = getattr(base, "generation_config", None)
        description = {
            "class": f"{type(base).__module__}.{type(base).__name__}",
            "name": base.name_or_path,
            "config": base.config.to_json_string(),
            "generation_config": generation and generation.to_json_string(),
            "adapters": {name: json.dumps(config.to_dict(), default=_jsonable) for name, config in adapters.items()},
            "wrapped": base is not model,
        }
    return description


def _jsonable(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)
