"""What one group of a model's ranks must have in common, and the one small exchange in which they compare it.

Note [Notes]
Between two exchanges a rank takes notes: a few numbers for each tensor that its peers must have too. An exchange
compares only hashes. If those differ, the ranks send the notes themselves, and judge them allowing for rounding.

Reading a GPU's numbers would stall it. So they are gathered on the device, copied out behind its work, and judged
by whichever later exchange finds that they have arrived.
"""

import enum
import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from shardmesh.comm import Group
from shardmesh.comm.agreement import all_gather_json, extremes
from shardmesh.errors import RankMismatchError
from shardmesh.tensor.fingerprints import checksum, dense_parts, host_bytes, host_checksum, projection

SAME_BATCH = (
    "They compute one result together, so give them the same batch: pick it by mesh.data_rank, not by the world rank."
)
SAME_WRITES = (
    "Every rank must make the same update, and load the same state. If an update depends on a loss, as with "
    'ReduceLROnPlateau or LBFGS, pass the mean over the ranks: world.all_reduce(loss.detach(), "avg").'
)
_MOST_IN_FLIGHT = 256
# Up to this size, a CPU tensor is copied, and made into a note only if the hashes differ. That is quicker.
_SMALL_BYTES = 2**16


class Subject(enum.StrEnum):
    """What it says of the ranks if a note differs."""

    INPUTS = "inputs"
    LOSSES = "losses"
    WEIGHTS = "weights"


class Harm(enum.IntEnum):
    """What a difference between the ranks has spoilt."""

    NONE = 0
    RESULT = 1  # that of one call
    WRITES = 2  # the weights, unless some ranks have yet to make writes that others made earlier
    STATE = 3  # the weights or their gradients, for good


class Note(NamedTuple):
    """A tensor's `value` may lie up to `slack` from its peers'. All else must be equal."""

    subject: str
    name: str
    text: str
    value: float = 0.0
    slack: float = 0.0


class Report(NamedTuple):
    """What a rank brings to an exchange, besides its notes.

    Attributes:
        facts: Named texts, such as those of a call's arguments.
        random: A hash of its random state.
        is_opaque: Whether it has an argument that could not be read.
        has_new_weights: Whether its model has gained parameters.
    """

    facts: Mapping[str, str] = {}
    random: int = 0
    is_opaque: bool = False
    has_new_weights: bool = False


class Outcome(NamedTuple):
    """What an exchange found. It is the same on all ranks of the group, and a flag is set if any rank's was."""

    harm: Harm = Harm.NONE
    error: RankMismatchError | None = None
    random_differs: bool = False
    is_opaque: bool = False
    has_new_weights: bool = False


class _Copy(NamedTuple):
    """A small tensor, and what `Peers.note` was told of it."""

    subject: Subject
    name: str
    tolerance: float | None
    dtype: torch.dtype
    shape: torch.Size
    data: bytes

    def as_note(self) -> Note:
        values = torch.frombuffer(bytearray(self.data), dtype=self.dtype).view(self.shape)
        return _host_note(self.subject, self.name, values, self.tolerance)


class _InFlight(NamedTuple):
    label: str
    notes: list[Note]
    numbers: Tensor  # [rank, note, value and slack]
    arrival: Any


class Peers:
    """The notes that this rank has taken for one group. `kind` is what errors call its ranks."""

    def __init__(self, group: Group, kind: str) -> None:
        self.group, self.kind = group, kind
        self._notes: list[Note | _Copy] = []
        self._device_notes: list[tuple[Note, Tensor, Tensor | None]] = []
        self._in_flight: deque[_InFlight] = deque()
        self._late_error: RankMismatchError | None = None
        self._is_steady = False  # Until training is under way, waiting for a GPU costs little and errors come soon.

    def note(self, subject: Subject, name: str, tensor: Tensor, tolerance: float | None = None) -> None:
        """Floating values may differ by `tolerance` of their norm, by default enough for rounding. 0 asks equality."""
        self._is_steady |= subject is Subject.LOSSES
        for x in dense_parts(tensor):
            if x.is_cpu and 0 < x.nbytes <= _SMALL_BYTES:
                self._notes.append(_Copy(subject, name, tolerance, x.dtype, x.shape, host_bytes(x)))
            elif x.is_cpu:
                self._notes.append(_host_note(subject, name, x, tolerance))
            else:
                note = Note(subject, name, str(list(x.shape)), slack=_share(x, tolerance))
                value, norm = projection(x) if note.slack else (checksum(x) >> 11, None)  # float64 holds 53 bits
                self._device_notes.append((note, value, norm))

    def note_text(self, name: str, text: str) -> None:
        self._notes.append(Note(Subject.INPUTS, name, text))

    @property
    def has_nothing_to_tell(self) -> bool:
        return not (self._notes or self._device_notes or self._in_flight or self._late_error)

    def discard_notes(self) -> None:
        self._notes, self._device_notes = [], []

    def exchange(self, label: str, digest: int, known: Harm, report: Report, group: Group | None = None) -> Outcome:
        """Compares the ranks. `known` is harm that this rank has found elsewhere, which all will then hear of."""
        group, notes, device_notes = group or self.group, self._notes, self._device_notes
        self.discard_notes()
        self._take_arrivals(wait=not self._is_steady or len(self._in_flight) >= _MOST_IN_FLIGHT)
        known = Harm.STATE if self._late_error else known
        pending = [note for note, _, _ in device_notes]
        noted = xxhash.xxh32(repr(pending).encode())
        for note in notes:
            noted.update(note.data if type(note) is _Copy else repr(note).encode())
        hashes = [digest % 2**31, hash_of(sorted(report.facts.items())), noted.intdigest() >> 1]
        mine = [*hashes, report.random, 2 * known + report.is_opaque, report.has_new_weights]
        least, greatest = extremes(group, label, mine)
        harm, error = Harm(greatest[4] // 2), None
        if least[:3] != greatest[:3]:
            notes = [note.as_note() if type(note) is _Copy else note for note in notes]
            seen: list[Any] = all_gather_json(group, label, [digest, dict(report.facts), notes, pending])
            found, error = self._judge(label, *zip(*seen))
            harm = max(harm, found)
            if _counts_differ([theirs[3] for theirs in seen]):
                device_notes = [entry for entry in device_notes if entry[0].subject != Subject.LOSSES]
        if harm:
            return Outcome(harm, self.late_error() or error)
        if device_notes:
            self._send(group, label, device_notes)
        return Outcome(harm, None, least[3] != greatest[3], bool(greatest[4] % 2), bool(greatest[5]))

    def late_error(self) -> RankMismatchError | None:
        """Waits for the GPU's notes that are on their way, and hands over what they show. It sends nothing."""
        self._take_arrivals(wait=True)
        error, self._late_error = self._late_error, None
        return error

    def _send(self, group: Group, label: str, entries: list[tuple[Note, Tensor, Tensor | None]]) -> None:
        numbers = torch.stack(
            [x.double() for _, value, norm in entries for x in (value, value if norm is None else norm)]
        )
        gathered = group.all_gather(numbers.view(1, -1, 2), label=label)
        arriving = gathered.to("cpu", non_blocking=True)
        arrival = torch.cuda.current_stream(gathered.device).record_event()
        self._in_flight.append(_InFlight(label, [note for note, _, _ in entries], arriving, arrival))

    def _take_arrivals(self, wait: bool) -> None:
        while self._in_flight and (wait or self._in_flight[0].arrival.query()):
            label, notes, numbers, arrival = self._in_flight.popleft()
            if wait:
                arrival.synchronize()
            self._is_steady = True
            if not torch.equal(numbers, numbers[:1].expand_as(numbers)):
                seen = [
                    [note._replace(value=value, slack=note.slack * norm) for note, (value, norm) in zip(notes, row)]
                    for row in numbers.tolist()
                ]
                if difference := self._first_difference(f"an earlier {label}", seen):
                    self._late_error = self._late_error or difference[1]
            self._is_steady = self._late_error is None

    def _judge(
        self, label: str, digests: Sequence[int], facts: Sequence[dict[str, str]], *lists: Sequence[list[Any]]
    ) -> tuple[Harm, RankMismatchError | None]:
        """The worst harm, and the error that tells most. Each argument has an entry for each rank."""
        found = []
        if any(theirs != facts[0] for theirs in facts):
            found.append((Harm.RESULT, facts_differ(self.group, self.kind, label, facts, "inputs", SAME_BATCH)))
        if len(set(digests)) > 1:
            found.append((Harm.WRITES, writes_differ(self.group, label, digests)))
        for by_rank in lists:
            seen = [[Note(*note) for note in theirs] for theirs in by_rank]
            ran_backward = any(note.subject == Subject.LOSSES for theirs in seen for note in theirs)
            if _counts_differ(seen):  # A rank may ask for gradients alone, for its log.
                seen = [[note for note in theirs if note.subject != Subject.LOSSES] for theirs in seen]
            if difference := self._first_difference(f"or before {label}", seen):
                subject, error = difference
                found.append((Harm.STATE if ran_backward or subject == Subject.WEIGHTS else Harm.RESULT, error))
        return (max(harm for harm, _ in found), found[0][1]) if found else (Harm.NONE, None)

    def _first_difference(self, label: str, seen: list[list[Note]]) -> tuple[str, RankMismatchError] | None:
        for at in range(max(map(len, seen))):
            row = [theirs[at] if at < len(theirs) else None for theirs in seen]
            first = next(filter(None, row))
            values, slack = [note.value for note in row if note], max(note.slack for note in row if note)
            alike = all(note is not None and note[:3] == first[:3] for note in row)
            if not alike or (math.isfinite(sum(values) + slack) and max(values) - min(values) > slack):
                texts = [{first.name: _show(note, first.name)} for note in row]
                remedy = SAME_WRITES if first.subject == Subject.WEIGHTS else SAME_BATCH
                return first.subject, facts_differ(self.group, self.kind, label, texts, first.subject, remedy)
        return None


def _share(x: Tensor, tolerance: float | None) -> float:
    """The share of its norm by which a tensor may differ from its peers'."""
    if not (x.is_floating_point() or x.is_complex()):
        return 0
    return (1e-3 if x.itemsize >= 4 else 2e-2) if tolerance is None else tolerance


def _host_note(subject: Subject, name: str, x: Tensor, tolerance: float | None) -> Note:
    shape = str(list(x.shape))
    if share := _share(x, tolerance):
        along, norm = projection(x)
        # A mask of infinities must be equal. A gradient that overflowed is not compared.
        if math.isfinite(slack := share * norm.item()) or subject is Subject.LOSSES:
            return Note(subject, name, shape, along.item(), slack)
    return Note(subject, name, f"{shape} with checksum {host_checksum(x):016x}")


def _counts_differ(seen: Sequence[Sequence[Sequence[Any]]]) -> bool:
    return len({sum(note[0] == Subject.LOSSES for note in theirs) for theirs in seen}) > 1


def _show(note: Note | None, name: str) -> str:
    if note is None or note.name != name:
        return "missing" if note is None else f"missing, with {note.name} in its place"
    return f"{note.text}, with fingerprint {note.value!r}" if note.value else note.text


def hash_of(value: object) -> int:
    """31 bits that stand for the text of `value`."""
    return xxhash.xxh32_intdigest(repr(value).encode()) >> 1


def facts_differ(
    group: Group, who: str, label: str, seen: Sequence[Mapping[str, str]], subject: str, remedy: str
) -> RankMismatchError:
    """The error that names the first fact in which ranks differ."""
    name = next(name for theirs in seen for name in theirs if len({other.get(name) for other in seen}) > 1)
    values = [theirs.get(name, "missing") for theirs in seen]
    other = next(at for at, value in enumerate(values) if value != values[0])
    shown = range(len(values)) if len(values) <= 8 else (0, other)
    lines = "".join(f"  rank {group.ranks[at]}  {name}: {values[at]}\n" for at in shown)
    return RankMismatchError(
        f'{who} of group "{group.name}" have different {subject} in {label}\n{lines}{remedy}',
        expected=values[0],
        actual=values[other],
        rank=group.rank,
        backend=group.backend,
    )


def writes_differ(group: Group, label: str, digests: Sequence[int]) -> RankMismatchError:
    others = [rank for rank, digest in zip(group.ranks, digests) if digest != digests[0]]
    return RankMismatchError(
        f"Before {label}, ranks {others[:16]} have made other writes to the model than rank {group.ranks[0]}, so "
        "their parts of it no longer belong together. They may have used another learning rate or tensor, skipped a "
        f"step or zero_grad, or been interrupted elsewhere.\n{SAME_WRITES}",
        expected="the same writes",
        actual="different writes",
        rank=group.rank,
        backend=group.backend,
    )
