"""Sharded training for PyTorch. `_api` lists the public names.

Each loads its package on first use, since every `import torch` imports this one for its torch.distributed backend.
"""

import functools
import importlib
from typing import TYPE_CHECKING

from shardmesh import _register

_register.register()

if TYPE_CHECKING:
    from shardmesh._api import *  # noqa: F403
else:

    @functools.cache
    def _homes() -> dict[str, str]:
        """The module from which `_api` imports each name, found without running it."""
        import ast
        from importlib.util import find_spec

        spec = find_spec("shardmesh._api")
        lines = ast.parse(spec.loader.get_source(spec.name) or "").body
        return {alias.name: line.module for line in lines if isinstance(line, ast.ImportFrom) for alias in line.names}

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version(__name__)
        if (home := _homes().get(name) if not name.startswith("_") else None) == __name__:
            return importlib.import_module(f"{__name__}.{name}")
        if home:
            globals()[name] = getattr(importlib.import_module(home), name)
        elif name == "__all__" or not name.startswith("_"):
            api = importlib.import_module("shardmesh._api")
            globals().update({public: getattr(api, public) for public in ("__all__", *api.__all__)})
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted(__getattr__("__all__"))
