"""Takes tokens to their experts' ranks and back, in forward and in backward. All ranks of the axis run this together.

A token travels once for each expert that it has chosen, as a *row*. Rows are sorted by expert, so that their counts
tell where each goes. The ranks first share those counts, and then make uneven all-to-alls.

Note [Graphs]
A rank keeps the graph of its experts for as long as its own call of the layer can be differentiated. If all ranks come
back to that call together, backward sends only gradients. Otherwise, as when a rank has skipped the layer, the callers
send their rows again and the experts are recomputed. So no rank keeps anything for another, whose backward may never
come.
"""

import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from shardmesh.comm import Group
from shardmesh.comm.agreement import all_gather_json, describe_error, rebuild_error
from shardmesh.parallel.experts.share import Graph, Settings, Share
from shardmesh.parallel.stationary import Weights

T = TypeVar("T")


class Kept(NamedTuple):
    """A graph, and the number of the forward round that made it, which is the same on all ranks."""

    round: int
    graph: Graph


@dataclass(eq=False)
class Job:
    """One rank's call, in forward or in backward.

    Attributes:
        counts: How many rows go to each expert.
        rows: Gives the rows' tokens and scores.
        trained: In forward, the weights that need gradients; None if nothing does.
        gradient: In backward, that of each row's result.
        kept: Forward leaves this, and backward uses it up.
        error: What the experts raised, on any rank.
    """

    settings: Settings
    counts: list[int]
    rows: Callable[[], tuple[Tensor, Tensor]]
    trained: list[str] | None = None
    gradient: Tensor | None = None
    kept: Kept | None = None
    error: Exception | None = None


class _Trip(NamedTuple):
    """The rows of all the ranks that call with one `Settings`, as one rank sees them."""

    settings: Settings
    job: Job | None  # this rank's, if it is one of them
    sent: list[int]  # to each rank
    received: list[list[int]]  # from each rank, for each expert here
    all_kept: bool  # See Note [Graphs].


class Exchange:
    """One layer's rounds. Rank `r` of `group` has the experts from `bounds[r]` up to `bounds[r + 1]`."""

    def __init__(self, name: str, group: Group, bounds: list[int], share: Share) -> None:
        self._label = f"experts {name}"
        self._group, self._bounds, self._share = group, bounds, share
        self._round = 0

    def forward(self, job: Job | None, weights: Weights) -> list[Tensor]:
        """The results of this rank's rows."""
        self._round += 1
        answer = []
        for trip in self._trips(job):
            rows = self._receive_rows(trip, weights)
            results = self._together(trip, self._compute, trip, rows, weights)
            if results is not None:
                results = self._send_back(trip, results)
                answer += [results] if trip.job else []
        return answer

    def backward(self, job: Job | None, weights: Weights, wanted: Collection[str]) -> tuple[list[Tensor], Weights]:
        """The gradients of this rank's rows' tokens and scores, and those of the weights here."""
        answer, totals = [], dict[str, Tensor]()
        for trip in self._trips(job):
            rows = None if trip.all_kept else self._receive_rows(trip, weights)
            mine = trip.job.gradient if trip.job else _no_rows(trip.settings, weights)[0]
            assert mine is not None
            found = self._together(trip, self._differentiate, trip, rows, self._send(trip, mine), weights, wanted)
            if found is not None:
                gradients = [self._send_back(trip, gradient) for gradient in found[0]]
                answer += gradients if trip.job else []
                for name, x in found[1].items():
                    x = x if trip.settings.parts == 1 else x * trip.settings.parts
                    totals[name] = totals[name] + x if name in totals else x
        return answer, totals

    def _compute(self, trip: _Trip, rows: tuple[Tensor, Tensor, Tensor], weights: Weights) -> Tensor:
        if trip.job is None or trip.job.trained is None:
            return self._share.run(trip.settings, *rows, weights)
        results, graph = self._share.record(trip.settings, *rows, weights, trip.job.trained)
        trip.job.kept = Kept(self._round, graph)
        return results

    def _differentiate(
        self,
        trip: _Trip,
        rows: tuple[Tensor, Tensor, Tensor] | None,
        gradient: Tensor,
        weights: Weights,
        wanted: Collection[str],
    ) -> tuple[list[Tensor], Weights]:
        if rows is None:
            assert trip.job is not None and trip.job.kept is not None
            graph, trip.job.kept = trip.job.kept.graph, None
        else:
            _, graph = self._share.record(trip.settings, *rows, weights, list(wanted))
        return graph.differentiate(gradient, weights, wanted)

    def _trips(self, job: Job | None) -> Iterator[_Trip]:
        """As a rule there is one. There is none if only the ranks of another group have asked for this round."""
        mine = None if job is None else [job.settings.to_json(), job.counts, job.kept and job.kept.round]
        posts: list[Any] = all_gather_json(self._group, self._label, mine)
        settings = [post and Settings.from_json(post[0]) for post in posts]
        rounds = {post and post[2] for post in posts}
        all_kept = len(set(settings)) == len(rounds) == 1 and None not in rounds
        for chosen in dict.fromkeys(filter(None, settings)):
            counts = [post[1] if its == chosen else [0] * self._bounds[-1] for post, its in zip(posts, settings)]
            own = counts[self._group.rank]
            sent = [sum(own[start:stop]) for start, stop in itertools.pairwise(self._bounds)]
            received = [each[self._share.experts] for each in counts]
            yield _Trip(chosen, job if settings[self._group.rank] == chosen else None, sent, received, all_kept)

    def _receive_rows(self, trip: _Trip, weights: Weights) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens that come here, the expert of each, and its score."""
        tokens, scores = trip.job.rows() if trip.job else _no_rows(trip.settings, weights)
        counts = torch.tensor(trip.received, dtype=torch.int64, device="cpu")
        chosen = torch.arange(counts.shape[1], device="cpu").repeat(len(counts)).repeat_interleave(counts.flatten())
        return self._send(trip, tokens), chosen.to(tokens.device, non_blocking=True), self._send(trip, scores)

    def _send(self, trip: _Trip, rows: Tensor) -> Tensor:
        return self._group.all_to_all(rows, split_sizes=trip.sent, label=self._label)

    def _send_back(self, trip: _Trip, rows: Tensor) -> Tensor:
        return self._group.all_to_all(rows, split_sizes=list(map(sum, trip.received)), label=self._label)

    def _together(self, trip: _Trip, step: Callable[..., T], *args: object) -> T | None:
        """`step(*args)`, or None on all ranks if it raised on any. The callers raise that, once the round is over."""
        result = own = None
        try:
            result = step(*args)
        except Exception as error:
            own = error
        failures = all_gather_json(self._group, self._label, None if own is None else describe_error(own))
        for rank, failure in zip(self._group.ranks, failures):
            if failure is not None:
                if trip.job is not None:
                    trip.job.error = own or rebuild_error(failure)
                    trip.job.error.add_note(f"The {self._label} failed on rank {rank}.")
                return None
        return result


def _no_rows(settings: Settings, weights: Weights) -> tuple[Tensor, Tensor]:
    like = next(iter(weights.values()))
    return like.new_empty(0, settings.width, dtype=settings.token_dtype), like.new_empty(0, dtype=settings.score_dtype)
