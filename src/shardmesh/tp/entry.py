"""The way into and out of a parallelized model: its `forward` and its `generate`."""

import functools
from collections.abc import MutableMapping
from typing import Any

from torch import Tensor, nn

from shardmesh._nested import map_tensors
from shardmesh._torch.tensor import hide_from_compiler
from shardmesh.layout import DeviceMesh
from shardmesh.tp import adapters, replicas
from shardmesh.tp.forwards import Forward, thread


class _Registrations:
    """Counts the parameters that any module has been given, so that a forward need not search for new ones."""

    def __init__(self) -> None:
        self.count = 0
        nn.modules.module.register_module_parameter_registration_hook(self._note)

    def _note(self, *_: object) -> None:
        self.count += 1


_registrations = functools.cache(_Registrations)


class Entry(Forward):
    """Checks that the ranks have the same inputs, and returns plain tensors wherever that needs no gathering."""

    def __init__(self, module: nn.Module, mesh: DeviceMesh, sequence: bool, method: str = "forward") -> None:
        super().__init__(module, mesh, f"{type(module).__name__}.{method}", method)
        self.sequence = sequence
        self.registrations = -1

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        outer = thread.checked
        if outer is not self.mesh and self.agree(args, kwargs):
            thread.checked = self.mesh
        try:
            result = self.own(*args, **kwargs)
        finally:
            thread.checked = outer
        if isinstance(result, MutableMapping):  # transformers' outputs
            for key, value in list(result.items()):
                if (changed := map_tensors(self._leave, value)) is not value:
                    result[key] = changed
            return result
        return map_tensors(self._leave, result)

    @hide_from_compiler
    def agree(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether the batch was compared. If it is hidden from us, even in part, the layers must check."""
        count, training = _registrations().count, self.module.training
        inputs = {f"args[{index}]": x for index, x in enumerate(args)} | kwargs | {"model.training": training}
        group, device = self.mesh.group(), replicas.device_of(self.module)
        found, grown = replicas.check_call(group, self.name, inputs, device, training, count != self.registrations)
        if grown:
            replicas.equalise(self.module, self.mesh)
            adapters.adopt(self.module, self.mesh)
            self.registrations = count
        return found

    @hide_from_compiler
    def _leave(self, x: Any) -> Tensor:
        if not self.is_local(x):
            return x
        cut = x.sharding.cutters
        by_sequence = self.sequence and x.ndim <= 3 and x.ndim - 2 in cut
        # Sampling wants all of one row of logits. Heads in a KV cache, which has four dimensions, stay where they are.
        return self.whole(x) if not cut or by_sequence or (thread.generating and x.ndim - 1 in cut) else x


class Generate(Entry):
    """While this runs, the model's logits are gathered, so that choosing a token is ordinary PyTorch."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.agree(args, kwargs)
        outer, thread.generating = thread.generating, True
        try:
            return map_tensors(self._leave, self.own(*args, **kwargs))
        finally:
            thread.generating = outer
