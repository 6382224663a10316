"""Sharded training for PyTorch."""

import importlib
from typing import Any

from shardmesh import _register

_register.register()

_PACKAGES = ("errors", "comm", "layout", "tensor", "fsdp", "tp", "checkpoint", "integrations", "tracing", "testing")


def __getattr__(name: str) -> Any:
    for package in _PACKAGES:
        try:
            module = importlib.import_module(f"{__name__}.{package}")
        except ModuleNotFoundError as error:
            if error.name != f"{__name__}.{package}":
                raise
            continue
        if name in getattr(module, "__all__", ()):
            globals()[name] = getattr(module, name)
            return globals()[name]
        if name == package:
            return module
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
