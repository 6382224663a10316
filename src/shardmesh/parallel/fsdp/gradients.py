"""Takes whole gradients from backward, has them averaged, and adds this rank's parts to the parameters."""

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node

from shardmesh._torch.autograd import has_gradient_hooks, will_accumulate
from shardmesh.comm import Handle
from shardmesh.parallel.fsdp.buckets import Bucket
from shardmesh.parallel.fsdp.rounds import Phase, Request, Rounds, Served
from shardmesh.parallel.fsdp.weights import Weight

# A rank may run this many reductions ahead of the slowest. More would hide more jitter, and hold more whole gradients.
AHEAD = 2


class Gradients:
    def __init__(self, rounds: Rounds, buckets: Sequence[Bucket]) -> None:
        self._rounds = rounds
        self._buckets = buckets
        self._posted: deque[Handle] = deque()  # every round, since any may bring parts of others' gradients
        self._reducing: deque[Handle] = deque()
        self._held: dict[Weight, Tensor] = {}  # whole gradients under no_sync
        self._late: dict[Weight, Tensor] = {}  # parts that wait for the end of backward
        self._landing: list[tuple[Weight, Tensor]] = []  # offloaded parts, on their way to host memory
        self._asked: set[Weight] | None = None  # the inputs of a running autograd.grad
        self.syncing = True
        self.holding = False  # whether any rank may hold gradients; the same on all

    @property
    def in_flight(self) -> bool:
        return bool(self._posted)

    def request(self, phase: Phase, request: Request, bucket: Bucket | None = None, **payload: dict) -> Handle:
        self._posted.append(self._rounds.post(phase, request, bucket, **payload))
        return self._posted[-1]

    @torch.no_grad()
    def wait(self, handle: Handle) -> Served:
        """Waits for a round, and takes in what it and those before it brought, in their order."""
        while handle in self._posted:
            served = self._posted.popleft().wait()
            while served.gradients:
                weight, part = served.gradients.pop()
                if part.device == weight.local.device:
                    self._add(weight, part)
                else:
                    self._landing.append((weight, weight.offloaded(part)))
        return handle.wait()

    def wants(self, weight: Weight, accumulator: Node) -> bool:
        if self._asked is not None:
            return weight in self._asked
        return weight.local.requires_grad and will_accumulate(accumulator)

    def reduce(self, phase: Phase, bucket: Bucket, found: dict[Weight, Tensor]) -> None:
        gradients = {weight: gradient.to_dense() for weight, gradient in found.items()}
        if gradients and torch.is_grad_enabled():
            raise RuntimeError(
                f"create_graph=True asks for a differentiable gradient of {next(iter(gradients)).plan.name!r}, but "
                "FSDP averages parameters' gradients outside autograd. Gradients with respect to inputs can be "
                "differentiated: pass only those to torch.autograd.grad."
            )
        if self._asked is None and not self.syncing:
            for weight, gradient in gradients.items():
                self.hold(weight, gradient)
        elif gradients:
            for weight in bucket.weights if self._asked is None else ():
                if weight in self._held:
                    gradients[weight] = self._held.pop(weight).add_(gradients.get(weight, 0))
            self._post(phase, bucket, gradients)

    def hold(self, weight: Weight, gradient: Tensor) -> None:
        if weight in self._held:
            self._held[weight].add_(gradient)
        else:
            self._held[weight] = gradient.to(weight.device, weight.plan.dtype, copy=True)

    def finish(self, phase: Phase) -> list[int]:
        """Serves the others until all are done. Returns the ranks whose pass failed."""
        if phase in (Phase.BACKWARD, Phase.FLUSH) and self._asked is None:
            self.holding = phase is Phase.BACKWARD and not self.syncing
            for bucket in self._buckets if self._held and not self.holding else ():
                if held := {weight: self._held.pop(weight) for weight in bucket.weights if weight in self._held}:
                    self._post(phase, bucket, held)
        while not (served := self.wait(self.request(phase, Request.DONE))).all_done:
            pass
        self._reducing.clear()
        return served.failed

    @torch.no_grad()
    def land(self) -> None:
        """Adds the offloaded parts, once their copies have ended."""
        landed, self._landing = self._landing, []
        for weight, part in landed:
            self._add(weight, part)

    def run_hooks(self) -> None:
        """Passes the gradients of parameters with hooks through autograd, so that each hook sees the total, once."""
        if self._late and self._asked is None:
            late, self._late = self._late, {}
            order = sorted(late, key=lambda weight: weight.index)
            torch.autograd.backward([weight.local for weight in order], [late[weight] for weight in order])

    def discard(self) -> None:
        self._posted.clear()
        self._reducing.clear()
        self._late.clear()
        self._landing.clear()

    def abandon(self, phase: Phase) -> None:
        self.holding |= phase is Phase.BACKWARD and not self.syncing
        self._rounds.abandon(phase)

    @contextlib.contextmanager
    def captured(self, weights: set[Weight]) -> Iterator[dict[Weight, Tensor]]:
        """Collects the gradients of `weights`, and leaves every `.grad` alone."""
        self._asked = weights
        try:
            yield self._late
        finally:
            self._asked, self._late = None, {}

    def _post(self, phase: Phase, bucket: Bucket, gradients: dict[Weight, Tensor]) -> None:
        self._reducing.append(self.request(phase, Request.REDUCE, bucket, gradients=gradients))
        if len(self._reducing) > AHEAD:
            self.wait(self._reducing.popleft())

    def _add(self, weight: Weight, part: Tensor) -> None:
        local = weight.local
        part = part if part.dtype is local.dtype else part.to(local.dtype)
        if self._asked is not None or has_gradient_hooks(local):
            self._late[weight] = self._late[weight].add_(part) if weight in self._late else part
        elif local.grad is not None:
            local.grad.add_(part)
        elif local.requires_grad:
            local.grad = part
