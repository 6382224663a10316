"""When things happen: follows forward and backward, and tells the other parts what to gather, reduce and free.

Note [Passes]
The outermost call of any part of the model is a forward pass, and the first thing that autograd asks of FSDP opens a
backward pass. A unit that is called during backward is being recomputed. Each pass ends with this rank serving the
others until all are done (see Note [Rounds]); a forward whose weights are all in reach has no rounds.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import Node, saved_tensors_hooks

from shardmesh._torch.autograd import (
    after_backward,
    has_saved_tensor_hooks,
    in_backward,
    outside_transforms,
)
from shardmesh.errors import CommunicationError
from shardmesh.parallel.fsdp.accumulation import Accumulation, Stage
from shardmesh.parallel.fsdp.buckets import Bucket
from shardmesh.parallel.fsdp.config import FSDPConfig
from shardmesh.parallel.fsdp.gathered import Gather, written_in_forward
from shardmesh.parallel.fsdp.gradients import Gradients
from shardmesh.parallel.fsdp.groups import Groups
from shardmesh.parallel.fsdp.offload import Offload
from shardmesh.parallel.fsdp.residency import Fetch, Residency, Resident
from shardmesh.parallel.fsdp.rounds import Alerts, Phase, Request, Rounds
from shardmesh.parallel.fsdp.shared import SharedWeights
from shardmesh.parallel.fsdp.storage import Storage
from shardmesh.parallel.fsdp.unsharded import Unsharded
from shardmesh.parallel.fsdp.weights import Weight
from shardmesh.parallel.fsdp.writes import ForwardWrites
from shardmesh.parallel.replicas import Replicas
from shardmesh.tensor import MemoryOwner


class Schedule:
    """The passes of one model.

    Attributes:
        phase: The pass that is running, if any.
        device: Where the model computes; "meta" until it has memory.
    """

    def __init__(
        self, buckets: Sequence[Bucket], unsharded: Unsharded, groups: Groups, config: FSDPConfig, replicas: Replicas
    ) -> None:
        self._unsharded = unsharded
        self._replicas = replicas
        self._buckets = buckets
        self._bucket_of = {weight: bucket for bucket in buckets for weight in bucket.weights}
        self.shared = SharedWeights(groups.shards, replicas.compare_quietly)
        self._storage = Storage(groups.everyone, config, self.shared)
        self._rounds = Rounds(groups.everyone, buckets)
        self._gradients = Gradients(self._rounds, buckets)
        self._residency = Residency(buckets, config, self._start_gather)
        self.phase: Phase | None = None
        self.device = torch.device("cpu")
        self._config = config
        self._pinned = groups.everyone.config.pinned_memory
        self._accumulation = Accumulation(buckets, self._residency, self._gradients)
        self._writes = ForwardWrites(self._rounds, self._gradients, self.shared)
        self._running_hooks = False
        self.closed = False
        self.ran_untracked = False  # whether this forward has used a trained weight with gradients off
        self._backward: object | None = None  # stands for the backward pass that `join` opened
        self._leaving = threading.RLock()
        unsharded.watch(self.join)

    @property
    def is_computing(self) -> bool:
        """Whether a use of a parameter, now, belongs to a forward pass or to its recomputation."""
        return self.phase is not None or (in_backward() and not self._running_hooks)

    @property
    def is_remote(self) -> bool:
        """Whether a forward needs the other ranks' help."""
        return any(bucket.is_remote or bucket.is_stationary for bucket in self._buckets)

    @property
    def is_lending(self) -> bool:
        """Whether some module holds gathered weights in place of its parameters."""
        return any(self._residency.in_use.values())

    def place(self, weights: Sequence[Weight], device: torch.device, owner: MemoryOwner) -> None:
        """Shards these parameters, which will compute on `device`."""
        self.device = self._rounds.device = device
        if self._config.offload and device.type == "cuda":
            self._gradients.offload = Offload(device, self._pinned)
        self._storage.place(weights, device, owner)
        for weight in weights:
            weight.rewrite = partial(self._rewrite, weight)

    def adopt_gradients(self, gradients: dict[Weight, Tensor], on_any_rank: bool) -> None:
        """Gradients from before sharding are those of each rank's own batch, just as under `no_sync`."""
        for weight, gradient in gradients.items():
            self._gradients.hold(weight, gradient)
        self._gradients.holding = on_any_rank

    def restore(self) -> None:
        """Makes the parameters what they were before `place`."""
        self._residency.clear()
        self._unsharded.unwatch()
        self._storage.restore(sorted(self._bucket_of, key=lambda weight: weight.index))
        self.closed = True

    def is_idle(self) -> bool:
        """Whether no pass is running. If so, this waits until the ranks are through with any that failed."""
        self.notice_failure()
        if self.phase is None:
            self._rounds.wait_until_idle()
        return self.phase is None

    def prepare_write(self) -> None:
        """Runs before a write to the shards that DTensor sees."""
        if not self.is_idle():
            raise written_in_forward(None)
        self._residency.clear()

    def join(self) -> Phase:
        """The current pass. If there is none, this is backward's first call."""
        if self.phase is None:
            self.shared.end_writing()
            self._set_context(Phase.BACKWARD)

            def finish() -> None:
                unfinished.detach()
                self._backward = None
                self._finish()

            self.phase, self._backward = Phase.BACKWARD, object()
            unfinished = weakref.finalize(finish, self._failed, self._backward)  # the engine drops `finish` then
            after_backward(finish)
        return self.phase

    def notice_failure(self) -> None:
        """A GPU's autograd thread may let go of a failed backward only after the caller has its exception."""
        if (backward := self._backward) is not None and not in_backward():
            self._failed(backward)

    def _failed(self, backward: object) -> None:
        with self._leaving:
            if self._backward is backward:
                try:
                    self._abandon()
                finally:
                    self._backward = None

    @contextlib.contextmanager
    def run(self, phase: Phase) -> Iterator[None]:
        """A whole pass that the caller brackets."""
        if phase not in (Phase.FORWARD, Phase.INFERENCE):
            self._set_context(phase)
        self.phase = phase
        try:
            yield
        except BaseException:
            self._abandon()
            raise
        self._finish()

    @contextlib.contextmanager
    def forward(self, training: bool, part: int) -> Iterator[bool]:
        """A forward pass. `part` tells apart the modules that are called from outside.

        It yields whether the ranks have met, and shown the same `Replicas.summary`.
        """
        phase = Phase.FORWARD if training and torch.is_grad_enabled() else Phase.INFERENCE
        summaries_agree = self._begin(phase, part)
        # Hooks do not nest, and those that are there already, of checkpointing or offloading, free weights too.
        frees = self._config.reshard_after_forward and torch.is_grad_enabled() and not has_saved_tensor_hooks()
        frees = frees and any(bucket.takes_memory for bucket in self._buckets)
        unpack = partial(self._residency.unpack, gather=self._gather_again)
        with self.run(phase), saved_tensors_hooks(self._residency.pack, unpack) if frees else contextlib.nullcontext():
            yield summaries_agree
            self._residency.check_unwritten()
            self.shared.check_not_overtaken()

    @contextlib.contextmanager
    def capturing(self, weights: set[Weight]) -> Iterator[dict[Weight, Tensor]]:
        """A backward pass that collects this rank's parts of the gradients of `weights`, and changes no `.grad`."""
        with self._gradients.captured(weights) as parts, self.run(Phase.BACKWARD):
            yield parts

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._gradients.syncing = self._gradients.syncing, False
        try:
            yield
        finally:
            self._gradients.syncing = before

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        """Keeps what is not resharded gathered, and its gradients whole, until `last_batch` or the end."""
        if self._accumulation.stage is not Stage.NONE:
            yield
            return
        with self._accumulation.running():
            yield
        if self._gradients.syncing:  # After an exception, which one rank may have alone, reading a `.grad` does this.
            self.settle()

    def last_batch(self) -> None:
        self._accumulation.last_batch()

    @contextlib.contextmanager
    def using(self, buckets: Collection[Bucket]) -> Iterator[None]:
        """Keeps these from being freed, while a unit has their weights."""
        self._residency.in_use.update(buckets)
        try:
            yield
        finally:
            self._residency.in_use.subtract(buckets)

    def bucket_of(self, weight: Weight) -> Bucket:
        return self._bucket_of[weight]

    def wholes(self, weights: list[Weight]) -> list[Tensor]:
        """These weights of one bucket as modules see them, connected to autograd where a gradient is wanted."""
        bucket = self._bucket_of[weights[0]]
        with outside_transforms():
            resident = self._acquire(bucket)
            wanted = {weight for weight in weights if weight.local.requires_grad}
            if not torch.is_grad_enabled():
                self.ran_untracked |= bool(wanted)
                wanted.clear()
            elif not wanted <= resident.tracked.keys():
                trained = [weight for weight in bucket.weights if weight.local.requires_grad]
                wholes, parameters = [resident.wholes[w] for w in trained], [w.parameter for w in trained]
                resident.tracked = dict(
                    zip(trained, Gather.apply(partial(self._arrived, trained), wholes, *parameters))
                )
            return [w.for_module((resident.tracked if w in wanted else resident.wholes)[w]) for w in weights]

    def reduce(self, gradients: dict[Weight, Tensor]) -> None:
        """Takes whole gradients of weights of one bucket."""
        phase = self.join()
        if gradients:
            self._gradients.reduce(phase, self._bucket_of[next(iter(gradients))], gradients)

    def compute(self, bucket: Bucket, job: object) -> list[Tensor]:
        """Has all ranks run the forward of a stationary bucket's module."""
        if not torch.is_grad_enabled():
            self.ran_untracked |= any(weight.local.requires_grad for weight in bucket.weights)
        return self._rounds.ask(self.join(), Request.COMPUTE, bucket, job, set())

    def differentiate(self, bucket: Bucket, job: object, accumulators: Mapping[Weight, Node]) -> list[Tensor]:
        """Has them run its backward, which also averages its weights' gradients."""
        wanted = {weight for weight, node in accumulators.items() if self._gradients.wants(weight, node)}
        return self._gradients.differentiate(self.join(), bucket, job, wanted)

    def settle(self) -> None:
        """Averages the gradients that `no_sync` held back."""
        if self._gradients.holding and not self.is_computing:
            with self.run(Phase.FLUSH):
                pass

    def _begin(self, phase: Phase, part: int) -> bool:
        """Brings every copy of the weights up to date, meeting the other ranks only where that is needed."""
        self.shared.end_writing()
        self._rounds.wait_until_idle()
        self.shared.check_not_overtaken()
        self._residency.release()
        self._unsharded.watch(self.join)
        self.ran_untracked = False
        self._set_context(phase, part)
        unpublished = self.shared.is_stale()
        stale = unpublished or self._residency.is_stale()
        meets = phase is Phase.FORWARD or (self._residency.keeps and self.is_remote)
        alerts = Alerts(differs=True)
        if meets:
            summary = self._replicas.summary()
            alerts = self._rounds.begin(
                phase, self._accumulation.alerts()._replace(stale=stale, differs=summary is None), summary or 0
            )
            self._accumulation.postpone(alerts)
            stale = unpublished = alerts.stale
        if unpublished:
            self.shared.refresh(met=meets)
        if stale:
            self._residency.clear()
        if phase is Phase.FORWARD:
            self.shared.convert()
        return not alerts.differs

    def _set_context(self, phase: Phase, part: int = 0) -> None:
        """Passes with another context go another way, and so get scripts of their own. See Note [Replay]."""
        facts = (phase.value, part, torch.is_grad_enabled(), self._gradients.syncing, self._gradients.holding)
        self._rounds.context = hash((*facts, self._accumulation.stage.value, self._residency.context())) % 2**63

    def _rewrite(self, weight: Weight, change: Callable[[Tensor], None], is_tracked: bool) -> Tensor | None:
        if not self.is_computing:
            raise written_in_forward(weight.plan.name, "the pass that gathered it is over")
        bucket, phase = self._bucket_of[weight], self.join()
        with outside_transforms(), torch.inference_mode(False), torch.no_grad():
            return self._writes.apply(phase, bucket, self._acquire(bucket), weight, change, is_tracked)

    def _arrived(self, weights: list[Weight], found: list[tuple[Tensor | None, Node]]) -> None:
        bucket = self._bucket_of[weights[0]]
        if self.join() is Phase.BACKWARD:
            self._residency.free(bucket)
        wants = self._gradients.wants
        self.reduce({w: grad for w, (grad, node) in zip(weights, found) if grad is not None and wants(w, node)})

    def _gather_again(self, weight: Weight) -> Tensor:
        return self._acquire(self._bucket_of[weight]).wholes[weight]

    def _acquire(self, bucket: Bucket) -> Resident:
        backward = self.join() is Phase.BACKWARD
        if not torch.is_inference_mode_enabled():
            return self._residency.acquire(bucket, backward)
        # What is gathered may be used again outside inference mode, and needs a version counter to show writes.
        with torch.inference_mode(False), torch.no_grad():
            return self._residency.acquire(bucket, backward)

    def _start_gather(self, bucket: Bucket) -> Fetch:
        if bucket.is_remote:
            return self._rounds.gather(self.join(), bucket)
        offload = self._gradients.offload
        return bucket.gather if offload is None else offload.upload(bucket)

    def _is_collective(self) -> bool:
        forward = self.phase in (Phase.FORWARD, Phase.INFERENCE)
        return not forward or self._rounds.in_flight or self.is_remote

    def _finish(self) -> None:
        phase = self.phase
        assert phase is not None
        try:
            failed = self._gradients.finish(phase) if self._is_collective() else []
            if phase is Phase.BACKWARD and not failed:
                self._unsharded.average_gradients()
        except BaseException as error:
            self._abandon(serve=not isinstance(error, CommunicationError))
            raise
        self.phase = None
        self._gradients.land()
        if phase in (Phase.FORWARD, Phase.INFERENCE):
            self._residency.end_forward(backward_follows=torch.is_grad_enabled())
        else:
            self._residency.release()
            if failed:
                self._gradients.discard()
                raise RuntimeError(
                    f"Backward raised an exception on FSDP ranks {failed}, so the gradients here are incomplete. "
                    "That exception has the cause. To go on, catch it on every rank and clear the gradients."
                )
        self._running_hooks = True
        try:
            self._gradients.run_hooks()
        finally:
            self._running_hooks = False

    def _abandon(self, serve: bool = True) -> None:
        phase, collective = self.phase, self._is_collective()
        self.phase = None
        self._gradients.discard()
        self._residency.clear()
        if phase is not None and collective and serve:
            with contextlib.suppress(CommunicationError):  # the group is closed, and the caller has that error
                self._gradients.abandon(phase)
        if serve:
            self._gradients.land()
