"""What `sm.accumulate` keeps from one batch to the next: gathered weights, and whole gradients."""

import contextlib
import enum
from collections.abc import Iterator, Sequence

from shardmesh._torch.autograd import has_gradient_hooks
from shardmesh.parallel.fsdp.buckets import Bucket
from shardmesh.parallel.fsdp.gradients import Gradients
from shardmesh.parallel.fsdp.residency import Residency
from shardmesh.parallel.fsdp.rounds import Alerts

# Gradients of up to this many bytes in all are held whole, even those of units that are resharded.
_SMALL = 64 * 2**20


class Stage(enum.Enum):
    """Where `sm.accumulate` is among its batches."""

    NONE = enum.auto()
    MORE_TO_COME = enum.auto()
    LAST_BATCH = enum.auto()


class Accumulation:
    """Keeps the buckets that are not resharded gathered, and holds their gradients until the last batch."""

    def __init__(self, buckets: Sequence[Bucket], residency: Residency, gradients: Gradients) -> None:
        self.stage = Stage.NONE
        self._buckets = buckets
        self._residency = residency
        self._gradients = gradients

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._residency.clear()
        self.stage, self._residency.keeps = Stage.MORE_TO_COME, True
        self.postpone(self.alerts())
        try:
            yield
        finally:
            self.stage, self._residency.keeps, self._gradients.postponed = Stage.NONE, False, None
            self._residency.clear()

    def last_batch(self) -> None:
        """Lets the next backward reduce what is held, beside its own work."""
        if self.stage is Stage.MORE_TO_COME:
            self.stage, self._gradients.postponed = Stage.LAST_BATCH, None

    def alerts(self) -> Alerts:
        """What this rank knows that speaks against holding gradients."""
        if self.stage is not Stage.MORE_TO_COME:
            return Alerts()
        trained = [weight for bucket in self._buckets for weight in bucket.weights if weight.local.requires_grad]
        nbytes = sum(weight.shape.numel() * weight.plan.dtype.itemsize for weight in trained)
        return Alerts(hooks=any(has_gradient_hooks(weight.local) for weight in trained), large=nbytes > _SMALL)

    def postpone(self, alerts: Alerts) -> None:
        """Chooses the gradients to hold. In one process a hook sees each backward's, so with hooks none is held."""
        if self.stage is Stage.MORE_TO_COME:
            held = {bucket for bucket in self._buckets if not (alerts.large and self._residency.reshards(bucket))}
            self._gradients.postponed = set() if alerts.hooks else held
