"""The way into and out of a parallelized model: its `forward` and its `generate`."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh._nested import map_tensors
from shardmesh._torch.tensor import hide_from_compiler
from shardmesh.layout import DeviceMesh
from shardmesh.parallel.tp import adapters, replicas
from shardmesh.parallel.tp.forwards import Forward, thread
from shardmesh.parallel.tp.witness import Witness
from shardmesh.tensor.checksum import watch_gradient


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
        mesh, outer = self.mesh, thread.checked
        if outer is mesh:
            return map_tensors(self._leave, self.own(*args, **kwargs))
        witness, earlier = self.agree(args, kwargs), mesh.witness
        thread.checked, mesh.witness, mesh.doubts_targets = mesh, witness, False
        try:
            result = self.own(*args, **kwargs)
        finally:
            thread.checked, mesh.witness, mesh.doubts_targets = outer, earlier, True
        return self._finish(result, witness)

    @hide_from_compiler
    def agree(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Witness | None:
        """Compares the arguments. A call with some that cannot be compared gets a witness."""
        count, training = _registrations().count, self.module.training
        inputs = {f"args[{index}]": x for index, x in enumerate(args)} | kwargs | {"model.training": training}
        device = replicas.device_of(self.module)
        verdict = replicas.check_call(self.mesh, self.name, inputs, device, training, count != self.registrations)
        if verdict.flagged:
            replicas.equalise(self.module, self.mesh)
            adapters.adopt(self.module, self.mesh)
            self.registrations = count
        return Witness() if verdict.hidden else None

    @hide_from_compiler
    def _finish(self, result: Any, witness: Witness | None) -> Any:
        result = map_tensors(self._leave, result)
        if witness is not None:
            witness.note("result", result)
            replicas.check_call(self.mesh, self.name, witness.notes(), replicas.device_of(self.module))
        if torch.is_grad_enabled():
            map_tensors(lambda y: watch_gradient(y, self.mesh) if type(y) is Tensor else y, result)
        return result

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
        witness = self.agree(args, kwargs)
        outer, thread.generating = thread.generating, True
        try:
            return self._finish(self.own(*args, **kwargs), witness)
        finally:
            thread.generating = outer
