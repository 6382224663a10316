"""The way into and out of a parallelized model: its `forward` and its `generate`."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh._nested import map_tensors
from shardmesh._torch.tensor import hide_from_compiler
from shardmesh.layout import DeviceMesh
from shardmesh.tensor.checksum import watch_gradient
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
        mesh, outer = self.mesh, thread.checked
        if outer is mesh:
            return map_tensors(self._leave, self.own(*args, **kwargs))
        verdict = self.agree(args, kwargs)
        mesh.doubt_operands(verdict.doubtful)
        # If the batch is hidden from us, or may differ, the layers check their own inputs.
        if verdict.found and not verdict.doubtful:
            thread.checked, mesh.doubts_targets = mesh, False
        try:
            result = self.own(*args, **kwargs)
        finally:
            thread.checked, mesh.doubts_targets = outer, True
        return self._finish(result, verdict.doubtful)

    @hide_from_compiler
    def agree(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> replicas.Verdict:
        count, training = _registrations().count, self.module.training
        inputs = {f"args[{index}]": x for index, x in enumerate(args)} | kwargs | {"model.training": training}
        device = replicas.device_of(self.module)
        verdict = replicas.check_call(self.mesh, self.name, inputs, device, training, count != self.registrations)
        if verdict.flagged:
            replicas.equalise(self.module, self.mesh)
            adapters.adopt(self.module, self.mesh)
            self.registrations = count
        return verdict

    @hide_from_compiler
    def _finish(self, result: Any, doubtful: bool) -> Any:
        result = map_tensors(self._leave, result)
        if doubtful:
            replicas.check_call(self.mesh, self.name, {"result": result}, replicas.device_of(self.module))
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
        verdict = self.agree(args, kwargs)
        outer, thread.generating = thread.generating, True
        try:
            return self._finish(self.own(*args, **kwargs), verdict.doubtful)
        finally:
            thread.generating = outer
