"""Lets ranks that take different paths agree on which collectives to run.

Note [Rounds]
Each rank posts a sequence of requests: gather a bucket, reduce a bucket's gradients, run a stationary module, and at
last "done". Round n takes every rank's n-th request, and all ranks serve the union in bucket order. A rank that is done
repeats that until all are. So the collectives, and with them the order of every sum, follow from the programs and never
from timing. Rounds run in the group's order beside the caller, who waits only when it needs a result.

Agreeing on a round costs an exchange, so a pass that repeats an earlier one does without: see Note [Replay].
"""

import enum
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from shardmesh.comm import Group, Handle
from shardmesh.comm.agreement import extremes
from shardmesh.errors import RankMismatchError
from shardmesh.parallel.fsdp.buckets import Bucket, Reduction
from shardmesh.parallel.fsdp.replay import Collective, Replay, Round
from shardmesh.parallel.fsdp.stationary import StationaryBucket
from shardmesh.parallel.fsdp.weights import Weight


class Phase(enum.Enum):
    """The kinds of pass."""

    FORWARD = enum.auto()  # a training forward, which all ranks begin together
    INFERENCE = enum.auto()  # any other forward
    BACKWARD = enum.auto()
    FLUSH = enum.auto()  # reduces the gradients that were held back


# Ranks in different phases get an error from the header. Forward and backward are told apart by `Request.BEGIN`.
LABELS = {
    Phase.FORWARD: "FSDP training",
    Phase.BACKWARD: "FSDP training",
    Phase.INFERENCE: "FSDP inference",
    Phase.FLUSH: "FSDP gradients held by no_sync",
}


class Request(enum.IntEnum):
    """What a rank asks of a round. With `DONE` and those after it, it asks for no collective, and only waits."""

    GATHER = 0
    GATHER_MASTER = 1  # one weight, in its own dtype
    REDUCE = 2
    COMPUTE = 3  # the forward of a stationary bucket's module
    DIFFERENTIATE = 4  # its backward, with the reduction of its gradients
    DONE = 5
    FAILED = 6  # done, because of an exception
    BEGIN = 7  # about to run a forward
    WRITE = 8  # about to write a weight in forward


class Post(NamedTuple):
    """One rank's message for one round."""

    request: Request
    bucket: int = 0
    weights: int = 0  # as in `Collective`
    note: int = 0  # for `WRITE`, a checksum of the new value; otherwise `Rounds.context`


class Alerts(NamedTuple):
    """What any rank can tell all the others as a forward begins."""

    stale: bool = False  # it has written through `to_local()`, so copies of the weights are out of date
    hooks: bool = False  # a parameter has a gradient hook
    large: bool = False  # the trained parameters' gradients are too large to hold whole
    differs: bool = False  # its record of writes needs a closer look than the one number that travels with these


class Served(NamedTuple):
    """What a request left for this rank. It is a tuple so that a handle finds the tensors, and records their stream."""

    wholes: list[Tensor]  # or the answer to a job
    reductions: list[Reduction]
    waiting: list[Post]  # if all ranks now wait, their posts; otherwise empty
    alerts: list[bool]


class _Wish(NamedTuple):
    """A post, with the tensors that go with it."""

    phase: Phase
    post: Post
    gradients: dict[Weight, Tensor]
    out: dict[Weight, Tensor] | None = None
    alerts: Alerts = Alerts()
    summary: int = 0
    job: object = None


class Rounds:
    """This rank's end of the rounds of one model."""

    def __init__(self, group: Group, buckets: Sequence[Bucket]) -> None:
        self.device = torch.device("cpu")
        self.context = 0  # stands for whatever, beside its first request, decides how a pass will go
        self.reductions: deque[Reduction] = deque()  # what finished rounds have brought, for the caller to take
        self._group = group
        self._buckets = buckets
        self._mask_bytes = (max((len(bucket.weights) for bucket in buckets), default=0) + 8) // 8
        self._posted: deque[Handle[Served]] = deque()  # every round, since any may bring parts of others' gradients
        self._draining: Handle[None] | None = None
        # These belong to whichever thread runs the rounds.
        self._replay = Replay()
        self._replayed: list[tuple[Collective, Reduction | None]] = []  # since the last exchange
        self._used: list[int] = []  # for each of those, the weights that this rank had a use for
        self._ended_in_error = False

    @property
    def in_flight(self) -> bool:
        return bool(self._posted)

    def begin(self, phase: Phase, alerts: Alerts, summary: int) -> Alerts:
        """Waits until all ranks are here. They may still be leaving a backward that failed here before FSDP saw it.

        Returns the alerts that any rank has raised, where `differs` also says that they gave different summaries.
        """
        self.wait_until_idle()
        wish = _Wish(phase, Post(Request.BEGIN, note=self.context), {}, alerts=alerts, summary=summary)
        while True:
            served = self._serve(wish)
            if {post.request for post in served.waiting} == {Request.BEGIN}:
                return Alerts(*served.alerts)

    def gather(self, phase: Phase, bucket: Bucket) -> Callable[[], list[Tensor]]:
        """Starts to gather a bucket, and returns the function that waits for its weights."""
        wish = _Wish(phase, Post(Request.GATHER, bucket.index, 1, self.context), {}, bucket.reserve())
        handle = self._post(wish, f"gather {bucket.label}")
        return lambda: self.wait(handle).wholes

    def gather_master(self, phase: Phase, bucket: Bucket, weight: Weight) -> Tensor:
        post = Post(Request.GATHER_MASTER, bucket.index, bucket.mask({weight}), self.context)
        return self.wait(self._post(_Wish(phase, post, {}), f"gather {bucket.label}")).wholes[0]

    def reduce(self, phase: Phase, bucket: Bucket, gradients: dict[Weight, Tensor]) -> Handle[Served]:
        """The round takes over `gradients`, and frees them once they are reduced."""
        post = Post(Request.REDUCE, bucket.index, bucket.mask(gradients), self.context)
        return self._post(_Wish(phase, post, gradients), f"reduce {bucket.label}")

    def ask(self, phase: Phase, request: Request, bucket: Bucket, job: object, wanted: set[Weight]) -> list[Tensor]:
        """Waits for the answer to a job. One more bit than the `wanted` gradients shows that the round was of use."""
        post = Post(request, bucket.index, bucket.mask(wanted) | 1 << len(bucket.weights), self.context)
        label = f"{request.name.lower()} {bucket.label}"
        answer = self.wait(self._post(_Wish(phase, post, {}, job=job), label)).wholes
        return [answer.pop(0) for _ in range(len(answer))]

    def agree_on_write(self, phase: Phase, bucket: Bucket, weight: Weight, checksum: int) -> None:
        """Returns when all ranks are about to give this weight the same value. Otherwise all raise."""
        self._meet(phase, Post(Request.WRITE, bucket.index, bucket.mask({weight}), checksum))

    def finish(self, phase: Phase) -> list[int]:
        """Serves the others until all are done. Returns the ranks whose pass failed."""
        posts = self._meet(phase, Post(Request.DONE))
        return [rank for rank, post in enumerate(posts) if post.request is Request.FAILED]

    def wait(self, handle: Handle[Served]) -> Served:
        """Waits for a round, and takes in what it and those before it brought, in their order."""
        while handle in self._posted:
            brought = self._posted.popleft().wait().reductions
            self.reductions += brought
            brought.clear()
        return handle.wait()

    def discard(self) -> None:
        """Lets go of what was posted. On a GPU, its memory may be reused only once the streams are through with it."""
        if self.device.type == "cuda":
            for handle in self._posted:
                self.reductions += handle.wait().reductions
            for reduction in self.reductions:
                reduction.wait()
        self._posted.clear()
        self.reductions.clear()

    def abandon(self, phase: Phase) -> None:
        """Leaves a failed pass. The other ranks are served until they are through, while the exception travels on."""

        def drain() -> None:
            while not (self._ended_in_error or self._serve(_Wish(phase, Post(Request.FAILED), {})).waiting):
                pass

        self._draining = self._group.submit(drain, self.device)

    def wait_until_idle(self) -> None:
        draining, self._draining = self._draining, None
        if draining is not None:
            draining.wait()
        self._ended_in_error = False

    def _post(self, wish: _Wish, label: str) -> Handle[Served]:
        self._posted.append(self._group.submit(partial(self._serve, wish), self.device, label))
        return self._posted[-1]

    def _meet(self, phase: Phase, post: Post) -> list[Post]:
        label = f"{post.request.name.lower()} {LABELS[phase]}"
        while not (served := self.wait(self._post(_Wish(phase, post, {}), label))).waiting:
            pass
        return served.waiting

    # The rest runs in the group's order.

    @torch.no_grad()
    def _serve(self, wish: _Wish) -> Served:
        """A rank that skips a collective, as when it runs out of memory, must not go on: no header would show that it
        is a call ahead of the others. Aborting also frees the streams that wait for a rank which is gone.
        """
        try:
            return self._run_rounds(wish)
        except BaseException as error:
            if not self._ended_in_error:  # which all ranks do at the same point
                self._group.abort(error)
                for bucket in self._buckets:
                    bucket.abort(error)
            raise

    def _run_rounds(self, wish: _Wish) -> Served:
        """Runs rounds until one has had this rank's request."""
        served, replay = Served([], [], [], []), self._replay
        self._ended_in_error = False
        while replay.ahead:
            if self._run(replay.ahead.popleft(), wish, served, agreed=False):
                return served
        posts = self._exchange(wish, served)
        if collectives := _union(posts):
            if replay.opening is None:
                replay.open(frozenset(posts))
            else:
                replay.note_agreed(collectives)
            self._run(collectives, wish, served, agreed=True)
        else:
            self._all_wait(wish.phase, posts)
            served.waiting.extend(posts)
        return served

    def _run(self, collectives: Round, wish: _Wish, served: Served, agreed: bool) -> bool:
        """Serves one round, and tells whether it had this rank's request."""
        post, had_request = wish.post, False
        for collective in collectives:
            bucket, reduction = self._buckets[collective.bucket], None
            mine = collective[:2] == post[:2] and not post.weights & ~collective.weights
            had_request |= mine
            if collective.request == Request.GATHER:
                if mine:
                    served.wholes.extend(bucket.gather(wish.out))
                else:
                    bucket.gather()
            elif collective.request == Request.GATHER_MASTER:
                for weight in bucket.chosen(collective.weights):
                    master = bucket.gather_master(weight)
                    if mine and bucket.mask({weight}) == post.weights:
                        served.wholes.append(master)
            elif collective.request == Request.REDUCE:
                reduction = bucket.reduce(bucket.chosen(collective.weights), wish.gradients if mine else {})
            else:
                answer, reduction = _run_job(bucket, collective, wish.job if mine else None)
                served.wholes.extend(answer)
            if reduction is not None:
                reduction.used.update(reduction.weights if agreed else bucket.chosen(post.weights if mine else 0))
                served.reductions.append(reduction)
            if not agreed:
                self._replayed.append((collective, reduction))
                self._used.append(post.weights if mine else 0)
        return had_request

    def _exchange(self, wish: _Wish, served: Served) -> list[Post]:
        """Every rank's post. While they are all alike, which is the rule, this is one exchange of a few integers."""
        label, post = LABELS[wish.phase], wish.post
        message = bytes([post.request]) + post.bucket.to_bytes(4) + post.note.to_bytes(8)
        message += post.weights.to_bytes(self._mask_bytes)
        digests = [post.request, post.bucket, *_digests(message), *_digests(repr(self._used).encode())]
        least, greatest = extremes(self._group, label, [*digests, wish.summary, *wish.alerts])
        served.alerts.extend(map(bool, [*greatest[7:-1], greatest[-1] or least[6] != greatest[6]]))
        if self._replayed:
            self._confirm(self._used if least[4:6] == greatest[4:6] else self._used_by_any(label))
        if least[:4] == greatest[:4]:
            return [post] * self._group.size
        table = self._group.all_gather(torch.frombuffer(bytearray(message), dtype=torch.uint8), label=label)
        return [
            Post(Request(row[0]), int.from_bytes(row[1:5]), int.from_bytes(row[13:]), int.from_bytes(row[5:13]))
            for row in table.view(-1, len(message)).tolist()
        ]

    def _used_by_any(self, label: str) -> list[int]:
        widths = [collective.weights.bit_length() for collective, _ in self._replayed]
        flags = bytearray(mask >> bit & 1 for mask, width in zip(self._used, widths) for bit in range(width))
        merged = self._group.all_reduce(torch.frombuffer(flags, dtype=torch.uint8), "max", label=label)
        return [sum(flag << bit for bit, flag in enumerate(part.tolist())) for part in merged.split(widths)]

    def _confirm(self, used: list[int]) -> None:
        """Takes in which parts of the script any rank had a use for. A weight that none used gets no gradient."""
        for (collective, reduction), mask in zip(self._replayed, used):
            if reduction is not None and len(reduction.used) < len(reduction.weights):
                reduction.used.update(self._buckets[collective.bucket].chosen(mask))
            if 2 * mask.bit_count() <= collective.weights.bit_count():
                self._replay.note_waste()
        self._replayed, self._used = [], []

    def _all_wait(self, phase: Phase, posts: list[Post]) -> None:
        """Ends the pass, now that no rank wants a collective. All raise if they wait for different things."""
        replay, distinct = self._replay, frozenset(posts)
        requests = {post.request for post in distinct}
        if replay.opening is not None and requests in ({Request.DONE}, {Request.WRITE}):
            # How long `generate` ran says little about the next call.
            replay.close(2 * len(self._buckets) if phase is Phase.INFERENCE else None)
        replay.opening = None
        if requests == {Request.BEGIN} and any(bucket.is_remote for bucket in self._buckets):
            replay.open(distinct)
        elif Request.WRITE in requests and len(distinct) > 1:
            self._ended_in_error = True
            write = next(post for post in posts if post.request is Request.WRITE)
            (weight,) = self._buckets[write.bucket].chosen(write.weights)
            raise _written_apart_in_forward(weight, [rank for rank, post in enumerate(posts) if post == write])
        elif {Request.BEGIN, Request.DONE} <= requests:
            self._ended_in_error = True
            raise _out_of_step([rank for rank, post in enumerate(posts) if post.request is Request.BEGIN])


def _run_job(bucket: Bucket, collective: Collective, job: object) -> tuple[list[Tensor], Reduction | None]:
    assert isinstance(bucket, StationaryBucket)
    # This rank may be in inference mode while it differentiates for another.
    with torch.inference_mode(False), torch.no_grad():
        if collective.request == Request.COMPUTE:
            return bucket.compute(job), None
        return bucket.differentiate(job, bucket.chosen(collective.weights))


def _union(posts: list[Post]) -> Round:
    wanted: dict[tuple[int, int], int] = {}
    for request, bucket, weights, _ in set(posts):
        if request < Request.DONE:
            wanted[request, bucket] = wanted.get((request, bucket), 0) | weights
    return tuple(Collective(*key, weights) for key, weights in sorted(wanted.items()))


def _digests(data: bytes) -> tuple[int, int]:
    digest = xxhash.xxh3_64_intdigest(data)
    return digest >> 33, digest & (2**31 - 1)


def _written_apart_in_forward(weight: Weight, ranks: list[int]) -> RankMismatchError:
    return RankMismatchError(
        f"The forward pass writes to the parameter {weight.plan.name!r}, and only FSDP ranks {ranks} write this value "
        "at this point.\nRanks see different batches, so a write that depends on the batch, or on the path through "
        "the model, has no one right result. Make it between steps, on every rank, or keep the value in a buffer.",
        expected="the same write",
        actual="different writes",
    )


def _out_of_step(ahead: list[int]) -> RankMismatchError:
    return RankMismatchError(
        f"FSDP ranks {ahead} began a training forward while the others were in backward.\n"
        "Every rank must make equally many forward and backward calls. A rank with nothing to learn from can "
        "multiply its loss by zero, and evaluation belongs under torch.no_grad().",
        expected="backward",
        actual="forward",
    )
