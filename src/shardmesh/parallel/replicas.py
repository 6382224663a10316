"""Holds a model's ranks to one invariant: all have made the same writes to it, from the same inputs.

DTensor keeps the digest of the writes (see Note [Provenance]), and notes stand for the inputs (see Note [Notes]).
Ranks compare both in every call that communicates, and wherever the state leaves the job. Those that take one batch
compare first and pass on what they found, so that all ranks raise together.

They also compare, without raising, at the end of an optimizer's step and of a write to shared memory. What is found
there is raised by the next use of the model, even by one that a rank may make alone, such as `state_dict`.
"""

import copy
import itertools
import weakref
import zlib
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardmesh._nested import tensors_in
from shardmesh._torch.autograd import in_transform, is_batched
from shardmesh._torch.optim import after_step, forget_unfinished_step, unfinished_step
from shardmesh._torch.patches import Patch
from shardmesh._torch.tensor import version
from shardmesh.comm import Group
from shardmesh.comm.agreement import all_gather_json, extremes
from shardmesh.errors import RankMismatchError
from shardmesh.layout import DeviceMesh
from shardmesh.parallel.peers import SAME_WRITES, Harm, Outcome, Peers, Report, Subject, hash_of, writes_differ
from shardmesh.tensor import DTensor, History, Provenance
from shardmesh.tensor.fingerprints import dense_parts, host_checksum
from shardmesh.tensor.owner import AveragedLater
from shardmesh.tensor.registry import Op, Role

_ADDING = {"addmm", "addbmm", "baddbmm", "addmv", "addr"}
_NUMBERS = {int, float, bool, slice}
# Tensors of up to this many elements are noted together.
_SMALL = 2**16
_serials = itertools.count(1)


class Replicas(History):
    """The record of one model on this rank, and the groups with which it is compared.

    Attributes:
        same_batch: For the ranks that compute one result together.
        other_batches: For the ranks that hold batches of their own.
        parts: The records of modules inside this model that were sharded by themselves.
    """

    def __init__(self) -> None:
        super().__init__()
        self.same_batch: Peers | None = None
        self.other_batches: Peers | None = None
        self.parts: list[Replicas] = []
        self._model: Any = lambda: None
        self._tracked: list[weakref.ref[DTensor]] = []
        self._serial = next(_serials)
        self._numbers: list[object] = []  # those that have met sharded activations
        self._noted: dict[tuple[object, ...], Tensor] = {}  # the last few activations, which often come again
        self._compared: dict[Group | None, int] = {None: 0}  # the digest that a group, or all ranks, last agreed on
        self._open_writes = 0
        self._earlier_step = unfinished_step()  # One that was interrupted before this model was made did not touch it.
        self._unraised: dict[Harm, RankMismatchError] = {}  # what `compare_quietly` has found
        self._spoilt_by: RankMismatchError | None = None  # keeps the state from being saved, until training goes on
        Patch.OPTIMIZER_HOOKS.apply_while_alive(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Replicas":
        twin = memo[id(self)] = Replicas()
        twin.data_mesh, twin._earlier_step = self.data_mesh, self._earlier_step
        twin.same_batch = self.same_batch and Peers(self.same_batch.group, self.same_batch.kind)
        if id(model := self._model()) in memo:
            twin.watch(copy.deepcopy(model, memo))
        return twin

    def watch(self, model: nn.Module) -> None:
        """Names the model whose plain parameters are compared before it is saved."""
        self._model = weakref.ref(model)

    def track(self, parameters: Sequence[Tensor]) -> None:
        """Records the writes to these DTensors from now on. All ranks list them in one order."""
        self._tracked = [weakref.ref(x) for x in parameters if isinstance(x, DTensor)]
        for index, parameter in enumerate(parameters):
            if isinstance(parameter, DTensor):
                before = parameter._provenance and parameter._provenance.history
                if isinstance(before, Replicas) and before is not self and before not in self.parts:
                    self.parts.append(before)
                    if self.same_batch is None and before.same_batch is not None:
                        self.same_batch = Peers(before.same_batch.group, before.same_batch.kind)
                parameter._provenance, parameter._gradient = Provenance.new(self, hash((index, 0))), None

    def set_data_ranks(self, mesh: DeviceMesh | None, group: Group | None = None) -> None:
        """Says which ranks hold batches of their own. They compare on `group`, which no other thread may use."""
        self.data_mesh = mesh if mesh is not None and mesh.size > 1 else None
        self.other_batches = Peers(group, "data-parallel ranks") if self.data_mesh and group else None

    # Recording

    def writing(self) -> "Replicas":
        return self

    def __enter__(self) -> None:
        self._open_writes += 1
        after_step(self._end_step, self._serial)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or issubclass(kind, Exception):  # An interrupt may have come between a record and its write.
            self._open_writes -= 1

    def hash_operands(self, name: str, tensors: list[Tensor], is_write: bool) -> int:
        parts = [part for tensor in tensors for part in dense_parts(tensor)]
        # Ranks that take one batch may round apart in what they compute from it, which a hash would not allow.
        is_exact = is_write or self.data_mesh is not None
        if rest := [x for x in parts if not (is_exact and x.is_cpu)]:
            for peers in filter(None, (self.same_batch, self.other_batches)):
                _note_together(peers, Subject.WEIGHTS, f"plain operand of {name}", rest)
        return hash(tuple(_hash_tensor(x) for x in parts if is_exact and x.is_cpu))

    def note_call(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if op.role is Role.LIKE or self.same_batch is None:
            return
        values = [*args, *kwargs.values()]
        for value in values:  # This runs for every call in a forward, so the commonest kinds come first.
            kind = type(value)
            if kind is DTensor:
                continue
            if kind in _NUMBERS:
                self._numbers.append(value)
            elif kind is tuple or kind is list:
                values += value
            elif isinstance(value, AveragedLater) and value.averaged_over is not None:
                continue  # a weight, for which the digest stands
            elif isinstance(value, Tensor):
                if not any(value is x for x in _unread(op, args, kwargs)):
                    self.note_activation(f"plain operand of {op.name}", value)
            elif isinstance(value, np.number | complex):
                self._numbers.append(value)

    def note_activation(self, name: str, x: Tensor) -> None:
        """Notes a plain tensor that enters work which the ranks of one batch share."""
        if self.same_batch is None or in_transform():
            return
        if type(x) is Tensor and x.layout is torch.strided and not x.is_nested:
            key = (x.data_ptr(), x.shape, x.stride(), version(x))
            is_known = self._noted.pop(key, None) is not None
            self._noted[key] = x
            if is_known:
                return
            if len(self._noted) > 4:
                del self._noted[next(iter(self._noted))]
        self.same_batch.note(Subject.INPUTS, name, x)

    def forget_activations(self) -> None:
        self._noted.clear()

    def note_weights(self, weights: list[Tensor]) -> None:
        """Writes to plain parameters are not seen, so their values stand for them."""
        if self.same_batch is not None and weights:
            tolerance = 1e-4 if weights[0].is_cpu else None  # A GPU's atomics round gradients apart.
            _note_together(self.same_batch, Subject.WEIGHTS, "the weights that are not split", weights, tolerance)

    def discard_notes(self) -> None:
        self._numbers = []
        if self.same_batch is not None:
            self.same_batch.discard_notes()

    def watch_gradient(self, whole: Tensor) -> None:
        peers, place = self.same_batch, whole.output_nr
        if peers is None or whole.grad_fn is None or whole.is_nested or not whole.numel():
            return

        def hook(gradients: Any) -> None:
            if (gradient := gradients[place]) is not None and not is_batched(gradient):
                peers.note(Subject.LOSSES, "gradient of a result", gradient.detach().to_dense())

        whole.grad_fn.register_prehook(hook)  # Unlike a tensor's hook, it is silent if `autograd.grad` stops here.

    # Comparing

    def summary(self) -> int | None:
        """31 bits that can travel in another exchange, in place of `check_call`'s. None if there is more to tell."""
        is_plain = self.same_batch is None and not self._unraised
        return (
            self.digest % 2**31 if is_plain and self.other_batches and self.other_batches.has_nothing_to_tell else None
        )

    def check_call(self, label: str, report: Report | None, meets_data_ranks: bool, agreed: bool = False) -> Outcome:
        """Compares with the ranks that make this call too. With no `report`, those of this batch need not.

        `agreed` says that all have just shown the same `summary`.
        """
        forget_unfinished_step()
        with_all = self._is_with_all(report, meets_data_ranks)
        if agreed:
            outcome, self._compared = Outcome(), {None: self.digest}
        else:
            outcome = self._exchange(label, report, meets_data_ranks)
        if outcome.error is not None:
            if outcome.harm >= Harm.WRITES and with_all:  # Whoever catches this and goes on has been told.
                self.restart()
                self._spoilt_by = outcome.error
            raise outcome.error
        if with_all and torch.is_grad_enabled():
            self._spoilt_by, self._open_writes = None, 0
            self.advance()
        for reference in self._tracked if torch.is_grad_enabled() else ():
            # After a failed backward, ranks have had different gradients to clear.
            if type(x := reference()) is DTensor and x._provenance is not None and x._local.grad is None:
                x._provenance.cleared = self.clock
        return outcome

    def compare_inputs(self, label: str, report: Report | None = None) -> Outcome:
        outcome = Outcome() if self.same_batch is None else self._exchange(label, report or Report(), False)
        if outcome.error is not None:
            self._spoilt_by = outcome.error if outcome.harm is Harm.STATE else self._spoilt_by
            raise outcome.error
        return outcome

    def compare_quietly(self) -> None:
        """An exchange of all ranks, which is also a barrier."""
        self._unraised.pop(Harm.WRITES, None)
        outcome = self._exchange("the end of a write to the weights", Report(), True)
        if outcome.error is not None:
            self._unraised[outcome.harm] = outcome.error

    def _end_step(self) -> None:
        if self._compared[None] != self.digest:
            self.compare_quietly()
        self.advance()

    def raise_known_error(self) -> None:
        """For a use of the model that a rank may make alone."""
        for peers in filter(None, (self.same_batch, self.other_batches)):
            if error := peers.late_error():
                self._spoilt_by = error
                raise error
        for error in self._unraised.values():
            raise error

    def compare_before_unsharding(self) -> None:
        """A second try succeeds, so that whoever has been told can still take the model apart."""
        self.check_call("unshard", Report(), True)

    def compare(self, label: str) -> None:
        for part in self.parts:
            part.compare(label)
        if self.same_batch is not None and (model := self._model()) is not None:
            for name, weight in model.named_parameters():
                if not isinstance(weight, DTensor) and not nn.parameter.is_lazy(weight):
                    self.same_batch.note(Subject.WEIGHTS, name, weight, 1e-5 if weight.is_cpu else None)
        is_torn = self._open_writes or unfinished_step() not in (None, self._earlier_step)
        own = _in_mid_update(label) if is_torn else self._spoilt_by
        # An interrupt may have left the model's private group in the middle of a collective.
        group = self.data_mesh.group() if self.data_mesh else None
        outcome = self._exchange(label, Report(), True, own, group)
        if outcome.error is not None:
            if own is None and outcome.harm >= Harm.WRITES:
                self._spoilt_by = outcome.error
            raise outcome.error
        self.raise_known_error()

    def compare_digests(self, group: Group, label: str, provenance: Provenance) -> None:
        if provenance.is_computed or self.digest not in (self._compared[None], self._compared.get(group)):
            least, greatest = extremes(group, label, [self.digest % 2**31, provenance.value % 2**31])
            if least[0] != greatest[0]:
                raise writes_differ(group, label, all_gather_json(group, label, self.digest))
            if least != greatest and provenance.is_computed:
                raise RankMismatchError(
                    f"Ranks have computed the operand of {label} from the weights with different numbers, so its "
                    "shards do not belong together. To use a rank's own number, start from weight.full_tensor().",
                    expected="the same numbers",
                    actual="different numbers",
                )
            self._compared[group] = self.digest

    def restart(self) -> None:
        self.advance()
        self.digest = self.clock = self._open_writes = 0
        self._compared, self._unraised, self._spoilt_by = {None: 0}, {}, None
        forget_unfinished_step()

    def _is_with_all(self, report: Report | None, with_data_ranks: bool) -> bool:
        return (report is not None or self.same_batch is None) and (with_data_ranks or self.other_batches is None)

    def _exchange(
        self,
        label: str,
        report: Report | None,
        with_data_ranks: bool,
        error: RankMismatchError | None = None,
        data_group: Group | None = None,
    ) -> Outcome:
        """Compares with one group after the other. `error` is harm to the state that this rank knows of."""
        error = error or next(iter(self._unraised.values()), None)
        outcome = Outcome(Harm.NONE if error is None else Harm.STATE, error)
        if report is not None and self.same_batch is not None:
            if self._numbers:
                self.same_batch.note_text("each number that is an argument of a function", f"{hash_of(self._numbers)}")
            self._numbers, self._noted = [], {}
            outcome = self.same_batch.exchange(label, self.digest, outcome.harm, report)
            error = outcome.error or error
        harm = outcome.harm
        if with_data_ranks and self.other_batches is not None:
            second = self.other_batches.exchange(label, self.digest, harm, Report(), data_group)
            harm, error = second.harm, error or second.error
        if not harm and self._is_with_all(report, with_data_ranks):
            self._compared = {None: self.digest}
        return outcome._replace(harm=harm, error=(error or _found_elsewhere(label)) if harm else None)


def _unread(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """These may come from `torch.empty`: what is written, and the addend that `addmm` and its kind leave out."""
    written = tensors_in(op.written(args, kwargs))
    if op.name in _ADDING and kwargs.get("beta") == 0:
        return [*written, args[0] if args else kwargs["input"]]
    return written


def _hash_tensor(x: Tensor) -> int:
    if not x.ndim and x.is_floating_point():  # in float32, since hosts may round the last bits apart
        return zlib.crc32(array("f", [x.item()]))
    return host_checksum(x)


def _note_together(
    peers: Peers, subject: Subject, name: str, tensors: list[Tensor], share: float | None = None
) -> None:
    """Small floating tensors take one note between them, which on a GPU saves many kernels."""
    small: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for x in (part for tensor in tensors for part in dense_parts(tensor)):
        if x.is_floating_point() and x.numel() <= _SMALL:
            small.setdefault((x.device, x.dtype), []).append(x)
        else:
            peers.note(subject, name, x, share)
    with torch.no_grad():
        for alike in small.values():
            peers.note(subject, name, torch.cat([x if x.ndim == 1 else x.reshape(-1) for x in alike]).float(), share)


def _in_mid_update(label: str) -> RankMismatchError:
    return RankMismatchError(
        f"{label} came in the middle of an update of the weights, so they belong to two steps. Nothing was written.\n"
        "To save on a signal, ask sm.stop_requested() between steps.",
        expected="a whole step",
        actual="part of a step",
    )


def _found_elsewhere(label: str) -> RankMismatchError:
    return RankMismatchError(
        f"In {label}, other ranks of this model found that they differ in their inputs or writes, or were in the "
        f"middle of an update. Their error has the cause.\n{SAME_WRITES}",
        expected="equal ranks",
        actual="ranks that differ",
    )
