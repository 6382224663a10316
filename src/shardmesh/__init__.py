"""Sharded training for PyTorch. `_api` lists the public names.

They load on first use, because every `import torch` imports this package for its torch.distributed backend.
"""

import importlib
from typing import TYPE_CHECKING

from shardmesh import _register

_register.register()

if TYPE_CHECKING:
    from shardmesh._api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version(__name__)
        if name == "__all__" or not name.startswith("_"):
            api = importlib.import_module("shardmesh._api")
            globals().update({public: getattr(api, public) for public in ("__all__", *api.__all__)})
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted(__getattr__("__all__"))
