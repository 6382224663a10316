"""The step that compares the ranks in a call, and keeps those that take one batch alike."""

from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from shardmesh._nested import map_tensors, tensors_in
from shardmesh._torch.autograd import own_children, own_parameters
from shardmesh._torch.tensor import hide_from_compiler
from shardmesh.comm import Group
from shardmesh.errors import RankMismatchError
from shardmesh.layout.mesh import SAME_BATCH_AXES
from shardmesh.parallel.arguments import OPAQUE, leaves
from shardmesh.parallel.entry import Call, Entry, EntryPoint, Stage, Step
from shardmesh.parallel.equal import adopt_first, names_that_differ
from shardmesh.parallel.peers import Report, Subject
from shardmesh.parallel.random import RandomState
from shardmesh.parallel.replicas import Replicas
from shardmesh.tensor import DTensor, local_of
from shardmesh.tensor.fingerprints import dense_parts, host_checksum
from shardmesh.tensor.history import this_thread
from shardmesh.tensor.logits import DeferredLogits

_SHARED_FORWARD = "_shardmesh_forward"
# Plain weights with more elements are compared only while they train. Otherwise their effect on activations shows them.
_LARGE = 2**18


class SharedForward(EntryPoint):
    """The `forward` of a module whose work is shared among the ranks that take one batch.

    The arguments of a model or a single layer are compared. Those of the modules in between may differ harmlessly, so
    there the first layer compares what reaches it.
    """

    def __init__(self, module: nn.Module, entry: Entry, name: str, compares_arguments: bool) -> None:
        super().__init__(module, "forward", entry)
        self.name, self.compares_arguments = name or type(module).__name__, compares_arguments
        self.check = Check.of(entry)
        self._inner = SharedForward.of(module)  # A model may be a single layer.
        vars(module)[_SHARED_FORWARD] = self

    @staticmethod
    def of(module: nn.Module) -> "SharedForward | None":
        """The module's own, even if something else has wrapped its `forward` since."""
        return vars(module).get(_SHARED_FORWARD)

    def remove(self) -> None:
        super().remove()
        vars(self.module).pop(_SHARED_FORWARD, None)
        if self._inner is not None:
            self._inner.remove()

    def remove_alone(self) -> None:
        """Leaves in place the one that this was put over."""
        inner, self._inner = self._inner, None
        self.remove()
        if inner is not None:
            vars(self.module)[_SHARED_FORWARD] = inner

    def reinstall(self) -> None:
        """Libraries that swap kernels delete an instance's `forward`, or bind another function in its place."""
        attributes = vars(self.module)
        found = attributes.get("forward")
        is_lost = found is None or (type(found) is MethodType and found.__func__.__closure__ is None)
        # A function that wraps this one keeps it in its closure, or in another attribute.
        if is_lost and not any(value is self for name, value in attributes.items() if name != _SHARED_FORWARD):
            self.own, attributes["forward"] = self.module.forward, self


class Check(Step):
    """See replicas.py for what is compared. Ranks that take one batch also get one random state here.

    Attributes:
        on_new_weights: Called with a model that has gained parameters, once those are equal on the ranks.
    """

    stage = Stage.CHECK

    def __init__(self, replicas: Replicas) -> None:
        self.replicas = replicas
        self.on_new_weights: list[Callable[[nn.Module], None]] = []
        self._known: dict[int, list[int]] = {}  # the identities of each model's parameters at its last call
        self._opaque: Call | None = None  # the running call, if it has an argument that could not be compared
        self._awaits_first_input = False

    @staticmethod
    def of(entry: Entry) -> "Check":
        return next(step for step in entry.steps if isinstance(step, Check))

    def enter(self, call: Call) -> None:
        module, replicas = call.module, self.replicas
        shared = SharedForward.of(module)
        if shared is None or shared.check is not self:
            if call.outer is None:
                replicas.check_call(call.label, None, call.meets_data_ranks, call.summaries_agree)
            return
        inputs = {"model.training": module.training}
        if shared.compares_arguments:
            inputs |= {f"args[{index}]": x for index, x in enumerate(call.args)} | call.kwargs
        has_new_weights = call.outer is None and self._inspect(module)
        random = RandomState(_device_of(call), python=module.training)
        report = self._describe(inputs)._replace(random=random.hash(), has_new_weights=has_new_weights)
        label = f"{shared.name}.generate" if call.is_generate else shared.name
        outcome = replicas.check_call(label, report, call.meets_data_ranks)
        assert replicas.same_batch is not None
        if outcome.random_differs:
            random.adopt_first(replicas.same_batch.group)
        if outcome.has_new_weights:
            self.equalise(module)
        call.callback(self._end, self._opaque, this_thread.listener)
        call.push(self._discard_notes_on_error)
        self._opaque = call if outcome.is_opaque else None
        self._awaits_first_input = outcome.is_opaque and not call.is_generate
        this_thread.listener = replicas.note_call

    def leave(self, call: Call, result: Any) -> Any:
        shared = SharedForward.of(call.module)
        if shared is not None and shared.check is self:
            if self._opaque is call:
                for name, x in leaves("result", result):
                    if isinstance(x, Tensor) and not isinstance(x, DTensor | DeferredLogits):
                        self.replicas.note_activation(name, x)
                self.replicas.compare_inputs(f"the end of {shared.name}")
            map_tensors(self._hand_out, result)
        return result

    @hide_from_compiler
    def note_input(self, layer: str, x: Any) -> None:
        """Hears of the input of a layer that is about to communicate."""
        if self._awaits_first_input:  # Batches of other shapes must be refused before a collective gets them.
            self._awaits_first_input = False
            self.replicas.compare_inputs(layer, self._describe({"input": x}))
        elif this_thread.listener is not None:
            for tensor in tensors_in([x]):
                if type(tensor) is not DTensor:
                    self.replicas.note_activation(f"input of {layer}", tensor)

    def agree(self, label: str, facts: Mapping[str, str], device: torch.device | None) -> None:
        """For work outside a call that draws random numbers: compares `facts`, and shares the first rank's state."""
        assert self.replicas.same_batch is not None
        random = RandomState(device)
        if self.replicas.compare_inputs(label, Report(facts, random.hash())).random_differs:
            random.adopt_first(self.replicas.same_batch.group)

    def equalise(self, model: nn.Module, is_final: bool = True) -> None:
        """Gives the ranks that take one batch the first one's values of what they do not split.

        Unless that `is_final`, the model's next call does so again, since it may be initialised in between.
        """
        assert self.replicas.same_batch is not None
        group = self.replicas.same_batch.group
        tensors = dict((*model.named_parameters(), *model.named_buffers()))
        shards: dict[Group, dict[str, Tensor]] = {group: {}}
        for name, x in tensors.items():
            if not nn.parameter.is_lazy(x) and (holders := _holders_of_copies(x, group)) is not None:
                shards.setdefault(holders, {})[name] = local_of(x)
        label = type(model).__name__
        for name in [name for holders, alike in shards.items() for name in names_that_differ(holders, label, alike)]:
            if isinstance(tensors[name], DTensor):
                raise RankMismatchError(
                    f"{name} differs between tensor-parallel ranks, and FSDP has sharded it already. Add adapters and "
                    "other new weights before parallelize, or give these ranks the same seed when you add them.",
                    rank=group.rank,
                    backend=group.backend,
                )
            adopt_first(group, name, tensors[name])
        for callback in self.on_new_weights:
            callback(model)
        if is_final:
            self._known[id(model)] = list(map(id, _walk(model)))

    def _inspect(self, module: nn.Module) -> bool:
        """Whether the module has parameters that it lacked at its last call. If not, it notes the plain ones."""
        parameters = _walk(module)
        if self._known.get(id(module)) != list(map(id, parameters)):
            return True
        is_training = torch.is_grad_enabled()
        plain = [x for x in parameters if type(x) is not DTensor and not nn.parameter.is_lazy(x)]
        self.replicas.note_weights([x for x in plain if x.numel() <= _LARGE or (is_training and x.requires_grad)])
        return False

    def _describe(self, inputs: Mapping[str, Any]) -> Report:
        assert self.replicas.same_batch is not None
        facts, has_tensor, is_opaque = {}, False, False
        for name, value in (leaf for named in inputs.items() for leaf in leaves(*named)):
            if value is OPAQUE:
                is_opaque = True
            elif isinstance(value, np.ndarray | np.generic):
                facts[name] = (
                    f"{value.dtype}{list(value.shape)} with checksum {xxhash.xxh3_64_hexdigest(value.tobytes())}"
                )
            elif isinstance(value, Tensor):
                has_tensor = True
                facts[name] = str(value.dtype).removeprefix("torch.") + (
                    "" if value.is_nested else f"{list(value.shape)}"
                )
                for part in [] if isinstance(value, DTensor) else dense_parts(value):
                    if part.is_cpu:
                        facts[name] += f" with checksum {host_checksum(part):016x}"
                    else:
                        self.replicas.same_batch.note(Subject.INPUTS, name, part, tolerance=0)
            else:
                facts[name] = repr(value)
        return Report(facts, is_opaque=is_opaque or not has_tensor)

    def _hand_out(self, x: Tensor) -> Tensor:
        if type(x) is DeferredLogits:  # It has the model's record itself.
            return x
        if type(x) is not DTensor:
            self.replicas.watch_gradient(x)
        elif x._provenance is None:
            x._provenance = self.replicas.of_outputs
        return x

    def _discard_notes_on_error(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:  # The ranks may have come unequally far.
            self.replicas.discard_notes()

    def _end(self, opaque: Call | None, listener: Any) -> None:
        self._opaque, self._awaits_first_input, this_thread.listener = opaque, False, listener
        self.replicas.forget_activations()


def entry_for(model: nn.Module) -> Entry:
    """The model's entry, which is made if it has none."""
    if (entry := Entry.of(model)) is None:
        entry = Entry(Replicas())
        entry.add(Check(entry.replicas))
        entry.attach(model)
    return entry


def _holders_of_copies(x: Tensor, same_batch: Group) -> Group | None:
    """Those of the ranks with one batch that must hold the same part of `x` as this one, if any others must."""
    if not isinstance(x, DTensor):
        return same_batch
    cutting = set(same_batch.ranks) & set(x.mesh.ranks)
    if len(cutting) in (1, same_batch.size):
        return None if len(cutting) == same_batch.size else same_batch
    root = x.mesh.root
    return root.group(*(axis for axis in root.names if axis in SAME_BATCH_AXES and axis not in x.mesh.names))


def _walk(model: nn.Module) -> list[Tensor]:
    """Its parameters, several times quicker than `parameters()`. On the way, each lost `forward` is put back."""
    parameters: list[Tensor] = []
    modules, seen = [model], set()
    for module in modules:
        if module is not None and id(module) not in seen:
            seen.add(id(module))
            attributes = vars(module)
            if (shared := attributes.get(_SHARED_FORWARD)) is not None and attributes.get("forward") is not shared:
                shared.reinstall()
            parameters += own_parameters(module).values()
            modules += own_children(module).values()
    return [x for x in parameters if x is not None]


def _device_of(call: Call) -> torch.device | None:
    """The GPU whose generator the call may draw from. Offloaded weights do not show it, but inputs do."""
    if call.device is not None:
        return call.device
    if not torch.cuda.is_initialized():
        return None
    tensors = (*tensors_in(call.args, call.kwargs), next(call.module.parameters(), None))
    return next((x.device for x in tensors if x is not None and x.is_cuda), None)
