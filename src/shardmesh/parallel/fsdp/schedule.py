"""When things happen: follows forward and backward, and tells the other parts what to gather, reduce and free.

Note [Passes]
The outermost call of any part of the model is a forward pass, and the first thing that autograd asks of FSDP opens a
backward pass. A unit that is called during backward is being recomputed. Each pass ends with this rank serving the
others until all are done (see Note [Rounds]); a forward whose weights are all in reach has no rounds.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import Node, saved_tensors_hooks

from shardmesh._torch.autograd import after_backward, has_saved_tensor_hooks, in_backward, outside_transforms
from shardmesh.errors import CommunicationError
from shardmesh.parallel.fsdp.buckets import Bucket
from shardmesh.parallel.fsdp.config import FSDPConfig
from shardmesh.parallel.fsdp.gathered import Gather
from shardmesh.parallel.fsdp.gradients import Gradients
from shardmesh.parallel.fsdp.groups import Groups
from shardmesh.parallel.fsdp.residency import Fetch, Residency, Resident
from shardmesh.parallel.fsdp.rounds import Phase, Request, Rounds
from shardmesh.parallel.fsdp.storage import Storage
from shardmesh.parallel.fsdp.weights import Weight


class Schedule:
    def __init__(self, buckets: Sequence[Bucket], groups: Groups, config: FSDPConfig) -> None:
        self.buckets = buckets
        self.bucket_of = {weight: bucket for bucket in buckets for weight in bucket.weights}
        self.storage = Storage(groups, config)
        self.rounds = Rounds(groups, buckets)
        self.gradients = Gradients(self.rounds, buckets)
        self.residency = Residency(buckets, config, self._start_gather)
        self.phase: Phase | None = None
        self._config = config
        self._running_hooks = False
        self.closed = False
        self.ran_untracked = False  # whether this forward has used a trained weight with gradients off
        self._backward: object | None = None  # stands for the backward pass that `join` opened
        self._leaving = threading.RLock()

    @property
    def is_computing(self) -> bool:
        """Whether a use of a parameter, now, belongs to a forward pass or to its recomputation."""
        return self.phase is not None or (in_backward() and not self._running_hooks)

    def join(self) -> Phase:
        """The current pass. If there is none, this is backward's first call."""
        if self.phase is None:
            self.storage.end_writing()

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
        self.phase = phase
        try:
            yield
        except BaseException:
            self._abandon()
            raise
        self._finish()

    @contextlib.contextmanager
    def forward(self, training: bool) -> Iterator[None]:
        phase = Phase.FORWARD if training and torch.is_grad_enabled() else Phase.INFERENCE
        self.storage.end_writing()
        self.rounds.begin() if phase is Phase.FORWARD else self.rounds.wait_until_idle()
        self.residency.clear()
        self.ran_untracked = False
        self.storage.begin_reading(phase)
        # Hooks do not nest, and those that are there already, of checkpointing or offloading, free weights too.
        frees = self._config.reshard_after_forward and torch.is_grad_enabled() and not has_saved_tensor_hooks()
        frees = frees and any(bucket.takes_memory for bucket in self.buckets)
        unpack = partial(self.residency.unpack, gather=self._gather_again)
        with self.run(phase), saved_tensors_hooks(self.residency.pack, unpack) if frees else contextlib.nullcontext():
            yield
            self.residency.check_unwritten()

    def wholes(self, bucket: Bucket, weights: list[Weight]) -> list[Tensor]:
        """These weights of the bucket as modules see them, connected to autograd where a gradient is wanted."""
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

    def reduce(self, bucket: Bucket, gradients: dict[Weight, Tensor]) -> None:
        self.gradients.reduce(self.join(), bucket, gradients)

    def settle(self) -> None:
        """Averages the gradients that `no_sync` held back."""
        if self.gradients.holding and not self.is_computing:
            with self.run(Phase.FLUSH):
                pass

    def _arrived(self, weights: list[Weight], found: list[tuple[Tensor | None, Node]]) -> None:
        bucket = self.bucket_of[weights[0]]
        if self.join() is Phase.BACKWARD:
            self.residency.free(bucket)
        wants = self.gradients.wants
        self.reduce(bucket, {w: grad for w, (grad, node) in zip(weights, found) if grad is not None and wants(w, node)})

    def _gather_again(self, weight: Weight) -> Tensor:
        return self._acquire(self.bucket_of[weight]).wholes[weight]

    def _acquire(self, bucket: Bucket) -> Resident:
        backward = self.join() is Phase.BACKWARD
        if not torch.is_inference_mode_enabled():
            return self.residency.acquire(bucket, backward)
        # What is gathered may be used again outside inference mode, and needs a version counter to show writes.
        with torch.inference_mode(False), torch.no_grad():
            return self.residency.acquire(bucket, backward)

    def _start_gather(self, bucket: Bucket) -> Fetch:
        if not bucket.is_remote:
            return bucket.gather
        handle = self.gradients.request(self.join(), Request.GATHER, bucket)
        return lambda: self.gradients.wait(handle).weights

    def _is_collective(self) -> bool:
        forward = self.phase in (Phase.FORWARD, Phase.INFERENCE)
        return not forward or self.gradients.in_flight or any(bucket.is_remote for bucket in self.buckets)

    def _finish(self) -> None:
        phase = self.phase
        assert phase is not None
        try:
            failed = self.gradients.finish(phase) if self._is_collective() else []
        except BaseException as error:
            self._abandon(serve=not isinstance(error, CommunicationError))
            raise
        self.phase = None
        self._finish_copies()
        self.gradients.land()
        if phase in (Phase.FORWARD, Phase.INFERENCE):
            self.residency.end_forward(backward_follows=torch.is_grad_enabled())
        else:
            self.residency.clear()
            if failed:
                self.gradients.discard()
                raise RuntimeError(
                    f"Backward raised an exception on FSDP ranks {failed}, so the gradients here are incomplete. "
                    "That exception has the cause. To go on, catch it on every rank and clear the gradients."
                )
        self._running_hooks = True
        try:
            self.gradients.run_hooks()
        finally:
            self._running_hooks = False

    def _abandon(self, serve: bool = True) -> None:
        phase, collective = self.phase, self._is_collective()
        self.phase = None
        self.residency.clear()
        self.gradients.discard()
        if phase is not None and collective and serve:
            with contextlib.suppress(CommunicationError):  # the group is closed, and the caller has that error
                self.gradients.abandon(phase)
        if serve:
            self._finish_copies()

    def _finish_copies(self) -> None:
        """Offloading copies from and to pinned memory without waiting. After a pass, the host may use that memory."""
        if self._config.offload and self.rounds.device.type == "cuda":
            torch.cuda.synchronize(self.rounds.device)
