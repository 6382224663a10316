"""Keeps torch.compile out of what FSDP does on leaving a block, while it still compiles the block."""

import contextlib
from typing import Any

from shardmesh._torch.tensor import hide_from_compiler


class Scope(contextlib.ExitStack):
    """Fill it in a function that is hidden too."""

    @hide_from_compiler
    def __exit__(self, *exception: Any) -> Any:
        return super().__exit__(*exception)
