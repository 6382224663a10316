"""Carries out the writes that a forward makes to its weights.

Note [Writes in forward]
Some models write a weight in forward, to clamp or rescale it. Each rank makes that write on a private copy of the
master weight. If that changes nothing, it is over. Otherwise the ranks meet, compare checksums of the new value, and
all put it in place. So the write counts once, is never rounded to `compute_dtype`, and raises on every rank if it
depends on the batch.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from shardmesh.parallel.fsdp.buckets import Bucket
from shardmesh.parallel.fsdp.gathered import written_in_forward
from shardmesh.parallel.fsdp.gradients import Gradients
from shardmesh.parallel.fsdp.memory import same_bits
from shardmesh.parallel.fsdp.residency import Resident
from shardmesh.parallel.fsdp.rounds import Phase, Rounds
from shardmesh.parallel.fsdp.shared import SharedWeights
from shardmesh.parallel.fsdp.weights import Weight
from shardmesh.tensor.fingerprints import checksum


class ForwardWrites:
    """The writes in one model's forward passes."""

    def __init__(self, rounds: Rounds, gradients: Gradients, shared: SharedWeights) -> None:
        self._rounds = rounds
        self._gradients = gradients
        self._shared = shared

    def apply(
        self,
        phase: Phase,
        bucket: Bucket,
        resident: Resident,
        weight: Weight,
        change: Callable[[Tensor], None],
        is_tracked: bool,
    ) -> Tensor | None:
        """Applies `change` to the master weight, and returns that if it has changed.

        `is_tracked` says whether autograd hears of the write, as it does unless that goes through `.data`.
        """
        if weight.whole is not None:
            before = weight.whole.to(weight.device)
        elif weight.compute_dtype is weight.plan.dtype:
            before = resident.plain[weight]
        else:
            before = self._rounds.gather_master(phase, bucket, weight)
        change(master := before.clone())
        if same_bits(master, before):
            return None
        if phase is Phase.BACKWARD:
            raise written_in_forward(weight.plan.name, "a recomputation in backward would change it again")
        resident.check_unwritten()
        self._rounds.agree_on_write(phase, bucket, weight, int(checksum(master)) % 2**63)
        self._gradients.land()  # after which no copy of offloading still reads the shard
        self._shared.count_write()
        weight.overwrite(master)  # All ranks put the same bytes in shared memory, so none need wait for another.
        resident.plain[weight].data.copy_(master)
        if is_tracked:
            torch.autograd.graph.increment_version([weight.local, resident.plain[weight]])
        resident.note_versions()
        self._shared.note_published(weight)
        return master
