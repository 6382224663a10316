"""Lets ranks that take different paths agree on which collectives to run.

Note [Rounds]
Each rank posts a sequence of requests: gather a bucket, reduce a bucket's gradients, and at last "done". Round n
takes every rank's n-th request, and all ranks serve the union in bucket order. A rank that is done repeats that
until all are. So the collectives, and with them the order of every sum, follow from the programs and never from
timing. Rounds run in the group's order beside the caller, who waits only when it needs a result.
"""

import enum
import zlib
from array import array
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from shardmesh.comm import Handle
from shardmesh.errors import RankMismatchError
from shardmesh.parallel.fsdp.buckets import Bucket
from shardmesh.parallel.fsdp.groups import Groups
from shardmesh.parallel.fsdp.weights import Weight

_INDEX_BYTES = 4


class Phase(enum.Enum):
    FORWARD = enum.auto()
    INFERENCE = enum.auto()
    BACKWARD = enum.auto()
    FLUSH = enum.auto()


# Ranks in different phases get an error from the header. Forward and backward are told apart by `Request.BEGIN`.
LABELS = {
    Phase.FORWARD: "FSDP training",
    Phase.BACKWARD: "FSDP training",
    Phase.INFERENCE: "FSDP inference",
    Phase.FLUSH: "FSDP gradients held by no_sync",
}


class Request(enum.IntEnum):
    GATHER = 0
    REDUCE = 1
    DONE = 2
    FAILED = 3  # done, because of an exception
    BEGIN = 4  # about to run a training forward


class Served(NamedTuple):
    """What one round left for this rank. It is a tuple so that a handle finds the tensors, and records their stream."""

    weights: list[Tensor]
    gradients: list[tuple[Weight, Tensor]]
    failed: list[int]
    all_done: bool
    all_begin: bool


class Rounds:
    def __init__(self, groups: Groups, buckets: Sequence[Bucket]) -> None:
        self._groups = groups
        self._buckets = buckets
        self.device = torch.device("cpu")
        self._flag_bytes = (max((len(bucket.weights) for bucket in buckets), default=0) + 7) // 8
        self._draining: Handle | None = None
        self._written = 0  # a checksum of the numbers in the writes since the last training forward

    def post(
        self,
        phase: Phase,
        request: Request,
        bucket: Bucket | None = None,
        gradients: dict[Weight, Tensor] | None = None,
    ) -> Handle:
        """Posts this rank's next request. The round takes over `gradients`, and frees them once they are reduced."""
        label = f"{request.name.lower()} {bucket.label if bucket else LABELS[phase]}"
        out = bucket.reserve() if bucket and request is Request.GATHER else None
        run = partial(self._round, phase, request, bucket, gradients or {}, out)
        return self._groups.everyone.submit(run, self.device, label)

    def note_write(self, numbers: list[float]) -> None:
        """The next training forward compares these, such as a learning rate, in float32: hosts may round apart."""
        self._written = (self._written + zlib.crc32(array("f", numbers))) % 2**32

    def begin(self) -> None:
        """Waits until all ranks are here. They may still be leaving a backward that failed here before FSDP saw it."""
        self.wait_until_idle()
        while not self._round(Phase.FORWARD, Request.BEGIN, None, {}).all_begin:
            pass

    def abandon(self, phase: Phase) -> None:
        """Leaves a failed pass. The other ranks are served until they are through, while the exception travels on."""

        def drain() -> None:
            while not self._round(phase, Request.FAILED, None, {}).all_done:
                pass

        self._draining = self._groups.everyone.submit(drain, self.device)

    def wait_until_idle(self) -> None:
        draining, self._draining = self._draining, None
        if draining is not None:
            draining.wait()

    def _round(
        self,
        phase: Phase,
        request: Request,
        mine: Bucket | None,
        gradients: dict[Weight, Tensor],
        out: list[Tensor] | None = None,
    ) -> Served:
        used = sum(1 << at for at, weight in enumerate(mine.weights) if weight in gradients) if mine else 0
        posted = self._exchange(phase, request, mine.index if mine else self._written, used)
        kinds = {kind for kind, _, _ in posted}
        if kinds == {Request.BEGIN}:
            self._written = 0
            if others := [rank for rank, (_, written, _) in enumerate(posted) if written != posted[0][1]]:
                raise _written_apart(others)
        if min(kinds) == Request.DONE and Request.BEGIN in kinds:
            raise _out_of_step([rank for rank, (kind, _, _) in enumerate(posted) if kind == Request.BEGIN])
        served = Served(
            weights=[],
            gradients=[],
            failed=[rank for rank, (kind, _, _) in enumerate(posted) if kind == Request.FAILED],
            all_done=min(kinds) >= Request.DONE,
            all_begin=kinds == {Request.BEGIN},
        )
        wanted: dict[tuple[int, int], int] = {}
        for kind, index, flags in posted:
            wanted[kind, index] = wanted.get((kind, index), 0) | flags
        with torch.no_grad():
            for (kind, index), flags in sorted(wanted.items()):
                if kind == Request.GATHER:
                    if request == kind and self._buckets[index] is mine:
                        served.weights.extend(self._buckets[index].gather(out))
                    else:
                        self._buckets[index].gather()
                elif kind == Request.REDUCE:
                    bucket = self._buckets[index]
                    chosen = [weight for at, weight in enumerate(bucket.weights) if flags >> at & 1]
                    served.gradients.extend(bucket.reduce(chosen, gradients))
        return served

    def _exchange(self, phase: Phase, request: Request, index: int, flags: int) -> list[tuple[int, int, int]]:
        message = bytearray((request,)) + index.to_bytes(_INDEX_BYTES) + flags.to_bytes(self._flag_bytes)
        table = self._groups.everyone.all_gather(torch.frombuffer(message, dtype=torch.uint8), label=LABELS[phase])
        return [
            (row[0], int.from_bytes(row[1 : 1 + _INDEX_BYTES]), int.from_bytes(row[1 + _INDEX_BYTES :]))
            for row in table.view(-1, len(message)).tolist()
        ]


def _written_apart(ranks: list[int]) -> RankMismatchError:
    return RankMismatchError(
        f"Since the last forward, FSDP ranks {ranks} have updated their parts of the weights with other numbers than "
        "rank 0, such as another learning rate.\n"
        "Every rank must make the same update. If it depends on a loss, as with ReduceLROnPlateau or LBFGS, "
        'pass the mean over the ranks: world.all_reduce(loss.detach(), "avg").',
        expected="the same update",
        actual="different updates",
    )


def _out_of_step(ahead: list[int]) -> RankMismatchError:
    return RankMismatchError(
        f"FSDP ranks {ahead} began a training forward while the others were in backward.\n"
        "Every rank must make equally many forward and backward calls. A rank with nothing to learn from can "
        "multiply its loss by zero, and evaluation belongs under torch.no_grad().",
        expected="backward",
        actual="forward",
    )
