"""Puts the cuts into a model, and makes the ranks that share a sequence compare what they are given."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from shardmesh._nested import map_tensors
from shardmesh.layout import DeviceMesh
from shardmesh.layout.mesh import SAME_BATCH_AXES
from shardmesh.parallel.check import Check, SharedForward, entry_for
from shardmesh.parallel.context.cuts import CutIds, CutStream
from shardmesh.parallel.entry import Call, Stage, Step, generating_modules
from shardmesh.parallel.peers import Peers
from shardmesh.tensor import DTensor


class PlainResults(Step):
    """A result that is not cut, such as a loss, leaves the model as a plain tensor."""

    stage = Stage.INPUTS

    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh = mesh

    def leave(self, call: Call, result: Any) -> Any:
        return map_tensors(self._plain, result)

    def _plain(self, x: Tensor) -> Tensor:
        is_ours = type(x) is DTensor and x.mesh.root is self._mesh.root and not isinstance(x, nn.Parameter)
        return x.full_tensor() if is_ours and not x.sharding.cutters else x  # type: ignore[attr-defined]


def cut_sequences(model: nn.Module, mesh: DeviceMesh, blocks: Sequence[nn.Module], head: nn.Module | None) -> None:
    """Divides the model's sequences over the axis "cp" of `mesh`. `blocks` are its repeated blocks."""
    entry, axis = entry_for(model), mesh["cp"]
    same_batch = mesh.group(*(name for name in mesh.names if name in SAME_BATCH_AXES))
    entry.replicas.same_batch = Peers(same_batch, "context-parallel ranks")
    Check.of(entry).agree(type(model).__name__, {}, next((p.device for p in model.parameters()), None))
    entry.add(PlainResults(axis))
    entry.undoers.append(_join_sequences)

    # An embedding inside a block looks up something else, such as the distances between positions.
    inside = {part for block in blocks if block is not model for part in block.modules() if part is not block}
    generating = generating_modules(model)
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding) and module not in inside:
            CutIds(module, entry, axis, name)
        elif module in blocks or module is head:  # Picking the tokens that count may have gathered them.
            CutStream(module, entry, axis, name)
        elif SharedForward.of(module) is not None or type(module).forward is nn.Module.forward:
            continue
        elif module is model or module in generating:
            SharedForward(module, entry, f"{type(module).__name__}.forward", compares_arguments=True)
        elif any(part in blocks for part in module.modules()):
            SharedForward(module, entry, name, compares_arguments=False)


def _join_sequences(model: nn.Module) -> None:
    entry = entry_for(model)
    entry.remove(*(step for step in entry.steps if isinstance(step, PlainResults)))
    for module in model.modules():
        point = SharedForward.of(module)
        if point is not None and point.entry is entry and type(point) in (CutIds, CutStream, SharedForward):
            point.remove_alone()
