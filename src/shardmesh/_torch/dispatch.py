"""Seeing every operator that runs, and what its schema says."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["OperatorMode", "leaves", "map_only", "operator_name", "without_modes", "written_arguments"]

leaves, map_only, without_modes = tree_leaves, tree_map_only, _disable_current_modes


class OperatorMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operator imports the compiler, which takes seconds.

    def is_active(self) -> bool:
        """False outside its `with` block, inside its own handler, and under `without_modes`."""
        return self in _get_current_dispatch_mode_stack()


def operator_name(operator: Any) -> str:
    return operator._schema.name.removeprefix("aten::")


def written_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors whose values a call changes."""
    if torch.Tag.inplace_view in operator.tags:
        return []
    formals = operator._schema.arguments
    given = {**{formal.name: value for formal, value in zip(formals, args)}, **kwargs}
    written = [given.get(formal.name) for formal in formals if formal.alias_info and formal.alias_info.is_write]
    return [x for x in tree_leaves(written) if isinstance(x, torch.Tensor)]
