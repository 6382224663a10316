"""Takes whole gradients from backward, has them averaged, and adds this rank's parts to the parameters.

A gradient goes through these states:

    held        Whole, and this rank's own. Under `no_sync` or `accumulate` it waits here for later ones.
    reducing    Posted to the rounds, which free it once it is averaged.
    reduced     This rank's part of the mean, in `Rounds.reductions`, until it is known that some rank used the weight.
    landing     Under `offload`, on its way to host memory.
    late        Waiting for the end of backward, so that the parameter's hooks see the total.
"""

import contextlib
from collections import deque
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node

from shardmesh._torch.autograd import has_gradient_hooks, will_accumulate
from shardmesh.comm import Handle
from shardmesh.parallel.fsdp.buckets import Bucket
from shardmesh.parallel.fsdp.offload import Offload
from shardmesh.parallel.fsdp.rounds import Phase, Request, Rounds, Served
from shardmesh.parallel.fsdp.weights import Weight

# How many reductions a rank may run ahead of the slowest. More would hide more jitter, and hold more whole gradients.
AHEAD = {"cpu": 2, "cuda": 1}


class Gradients:
    """The gradients of one model, from the moment that backward has made them until they are in `.grad`."""

    def __init__(self, rounds: Rounds, buckets: Sequence[Bucket]) -> None:
        self._rounds = rounds
        self._buckets = buckets
        self._held: dict[Weight, Tensor] = {}
        self._reducing: deque[Handle[Served]] = deque()
        self._landing: list[tuple[Weight, Tensor]] = []
        self._late: dict[Weight, Tensor] = {}
        self._asked: set[Weight] | None = None  # the inputs of a running autograd.grad
        self.offload: Offload | None = None
        self.syncing = True  # False under `no_sync`
        self.postponed: Collection[Bucket] | None = None  # under `accumulate`, the buckets whose gradients are held
        self.holding = False  # whether any rank may hold gradients; the same on all

    def wants(self, weight: Weight, accumulator: Node) -> bool:
        if self._asked is not None:
            return weight in self._asked
        return weight.local.requires_grad and will_accumulate(accumulator)

    def reduce(self, phase: Phase, bucket: Bucket, found: dict[Weight, Tensor]) -> None:
        gradients = {weight: gradient.to_dense() for weight, gradient in found.items()}
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"create_graph=True asks for a differentiable gradient of {next(iter(gradients)).plan.name!r}, but "
                "FSDP averages parameters' gradients outside autograd. Gradients with respect to inputs can be "
                "differentiated: pass only those to torch.autograd.grad."
            )
        if self._asked is not None:
            self._post(phase, bucket, gradients)
        elif self._holds(bucket):
            for weight, gradient in gradients.items():
                self.hold(weight, gradient)
        else:
            for weight, held in self._take_held(bucket).items():
                gradients[weight] = held.add_(gradients[weight]) if weight in gradients else held
            self._post(phase, bucket, gradients)

    def differentiate(self, phase: Phase, bucket: Bucket, job: object, wanted: set[Weight]) -> list[Tensor]:
        """The backward of a stationary module. Its gradients are never held, since no rank ever has them whole."""
        answer = self._rounds.ask(phase, Request.DIFFERENTIATE, bucket, job, wanted)
        self._collect(everything=False)
        return answer

    def hold(self, weight: Weight, gradient: Tensor) -> None:
        if weight in self._held:
            self._held[weight].add_(gradient)
        else:
            self._held[weight] = gradient.to(weight.device, weight.plan.dtype, copy=True)

    def finish(self, phase: Phase) -> list[int]:
        """Serves the others until all are done. Returns the ranks whose pass failed."""
        if phase in (Phase.BACKWARD, Phase.FLUSH) and self._asked is None:
            self.holding = phase is Phase.BACKWARD and self._holds_any()
            for bucket in self._buckets:
                if self._held and (phase is Phase.FLUSH or not self._holds(bucket)):
                    self._post(phase, bucket, self._take_held(bucket))
        failed = self._rounds.finish(phase)
        self._reducing.clear()
        self._collect(everything=True)
        return failed

    def land(self) -> None:
        """Waits for the copies of offloading, and adds the parts that they brought."""
        if self.offload is not None:
            self.offload.wait()
        landed, self._landing = self._landing, []
        with torch.no_grad():
            for weight, part in landed:
                self._add(weight, part)

    def run_hooks(self) -> None:
        """Passes the gradients of parameters with hooks through autograd, so that each hook sees the total, once."""
        if self._late and self._asked is None:
            late, self._late = self._late, {}
            order = sorted(late, key=lambda weight: weight.index)
            torch.autograd.backward([weight.local for weight in order], [late[weight] for weight in order])

    def discard(self) -> None:
        self._rounds.discard()
        self._reducing.clear()
        self._late.clear()
        self._landing.clear()

    def abandon(self, phase: Phase) -> None:
        self.holding |= phase is Phase.BACKWARD and self._holds_any()
        self._rounds.abandon(phase)

    @contextlib.contextmanager
    def captured(self, weights: set[Weight]) -> Iterator[dict[Weight, Tensor]]:
        """Collects the gradients of `weights`, and leaves every `.grad` alone."""
        self._asked = weights
        try:
            yield self._late
        finally:
            self._asked, self._late = None, {}

    def _holds(self, bucket: Bucket) -> bool:
        return not self.syncing or bucket in (self.postponed or ())

    def _holds_any(self) -> bool:
        return not self.syncing or self.postponed is not None

    def _take_held(self, bucket: Bucket) -> dict[Weight, Tensor]:
        return {weight: self._held.pop(weight) for weight in bucket.weights if weight in self._held}

    def _post(self, phase: Phase, bucket: Bucket, gradients: dict[Weight, Tensor]) -> None:
        if not gradients:
            return
        if len(self._reducing) == AHEAD[self._rounds.device.type]:
            self._rounds.wait(self._reducing.popleft())
        for weight, gradient in gradients.items():
            if gradient.dtype is not (dtype := bucket.reduce_dtype(weight)):
                gradients[weight] = gradient.to(dtype)
        self._reducing.append(self._rounds.reduce(phase, bucket, gradients))
        self._collect(everything=False)

    @torch.no_grad()
    def _collect(self, everything: bool) -> None:
        """Takes the reduced parts, in their order, which keeps replicas equal to the last bit."""
        reductions = self._rounds.reductions
        while reductions:
            reduction = reductions[0]
            is_newest = reduction.over_replicas is not None and len(reductions) == 1  # which may still be running
            if not everything and (is_newest or len(reduction.used) < len(reduction.weights)):
                return
            reductions.popleft().wait()
            pairs = [pair for pair in zip(reduction.weights, reduction.parts) if pair[0] in reduction.used]
            weights, parts = [weight for weight, _ in pairs], [part.to(weight.plan.dtype) for weight, part in pairs]
            if self.offload is not None:
                self._landing += zip(weights, self.offload.download(parts))
            else:
                for weight, part in zip(weights, parts):
                    self._add(weight, part)

    def _add(self, weight: Weight, part: Tensor) -> None:
        local = weight.local
        if self._asked is not None or (local.requires_grad and has_gradient_hooks(local)):
            self._late[weight] = self._late[weight].add_(part) if weight in self._late else part
        elif local.grad is not None:
            local.grad.add_(part)
        else:
            local.grad = part
