"""The steps that constructors took on the meta device, from which any one tensor can be computed on its own.

A step's random numbers depend on all draws before it. So `pin` first goes through the random steps in order, skipping
what it can and drawing the rest on scratch memory, and notes the generator's state at each. From then on every step
can be repeated alone, and gives what ordinary construction would have given.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shardmesh._nested import map_tensors, tensors_in
from shardmesh._torch.dispatch import without_modes
from shardmesh._torch.twister import marked
from shardmesh.checkpoint import draws
from shardmesh.checkpoint.tensorfile import digest, memory, whole_box
from shardmesh.layout import Box

_UNINITIALISED = {"empty", "empty_strided", "empty_permuted", "empty_like", "new_empty", "new_empty_strided"}
FILLS = {"normal_", "uniform_", "fill_", "zero_"}
_OVERWRITES = {*FILLS, "copy_", "_no_grad_trunc_normal_", "orthogonal_"}


@dataclass(eq=False)
class _Memory:
    """A storage on the meta device, and the steps that write to it."""

    storage: torch.UntypedStorage
    writers: list[int] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class View:
    """A meta tensor's place in its memory. Since steps name their operands so, taking a view is no step."""

    memory: _Memory
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    def covers(self) -> bool:
        return self.shape.numel() * self.dtype.itemsize == self.memory.storage.nbytes() and 0 not in self.strides

    def is_row_major(self) -> bool:
        return self.covers() and all(stride == math.prod(self.shape[d + 1 :]) for d, stride in enumerate(self.strides))

    def on(self, real: dict[_Memory, torch.UntypedStorage], to_overwrite: bool = False) -> Tensor:
        if self.memory not in real:
            block = torch.empty(self.memory.storage.nbytes(), dtype=torch.uint8, device="cpu")
            # All ones is NaN in every floating format, which shows what stays unwritten.
            real[self.memory] = (block if to_overwrite else block.fill_(255)).untyped_storage()
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(
            real[self.memory], self.offset, self.shape, self.strides
        )


@dataclass(eq=False)
class _Step:
    function: Any
    args: Any
    kwargs: dict[str, Any]
    reads: list[View]
    writes: list[View]
    results: list[View | None]
    generator: torch.Generator | None
    # The generator's state before the step: known at once if the constructor has just set it, else once pinned.
    state: Tensor | None = None
    state_after: Tensor | None = None

    def run(self, real: dict[_Memory, torch.UntypedStorage]) -> None:
        def bound(value: Any) -> Any:
            if isinstance(value, View):
                return value.on(real, to_overwrite=value not in self.reads)
            return [bound(item) for item in value] if isinstance(value, list) else value

        kwargs = {key: torch.device("cpu") if key == "device" else bound(item) for key, item in self.kwargs.items()}
        if self.generator and self.state is not None:
            self.generator.set_state(self.state)
        with torch.no_grad():
            results = self.function(*map(bound, self.args), **kwargs)
            for view, result in zip(self.results, tensors_in([results], {})):
                if view is not None:
                    view.on(real, to_overwrite=view.covers()).copy_(result)

    def is_divisible(self) -> bool:
        """Whether it is a draw of which any stretch can be had alone."""
        if self.reads or len(self.writes) != 1 or not self.generator or self.generator.device.type != "cpu":
            return False
        target = self.writes[0]
        return draws.is_divisible(self.function, target.dtype, target.shape.numel()) and target.is_row_major()

    def draw(self, start: int, out: Tensor) -> Tensor:
        """Fills `out` with a divisible step's elements from `start` on."""
        assert self.generator is not None and self.state is not None
        self.generator.set_state(draws.state_at(start, self.state, self.function, out.dtype))
        return self.function(out, *self.args[1:], **self.kwargs)


class Tape:
    def __init__(self) -> None:
        self._memories: dict[int, _Memory] = {}
        self._steps: list[_Step] = []
        self._unpinned: list[int] = []
        # Every deferred draw nudges the generator to a mark of its own. If it is not at `_mark` next time, the
        # constructor has set it: to a seed, or as `fork_rng` does, back to an earlier mark.
        self._marks: dict[str, _Step] = {}
        self._mark = self._true_state = torch.get_rng_state()
        self._recording = False

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        self._recording = True
        try:
            yield
        finally:
            self._undo_nudges()
            self._recording = False

    def view(self, x: Tensor) -> View | None:
        """None unless `x` was made on this tape."""
        ours = type(x).__torch_dispatch__ is Tensor.__torch_dispatch__ and is_dense_meta(x)
        known = self._memories.get(id(x.untyped_storage())) if ours else None
        return View(known, x.dtype, x.shape, x.stride(), int(x.storage_offset())) if known else None

    def adopt(self, x: Tensor) -> View:
        storage = x.untyped_storage()
        self._memories.setdefault(id(storage), _Memory(storage))
        return self.view(x)  # type: ignore[return-value]

    def note(
        self, function: Any, name: str, arguments: Any, written: list[Tensor], results: list[Tensor], random: bool
    ) -> None:
        """Adds a call that has written some meta tensors, or made new ones."""
        made = [self.adopt(x) if self.view(x) is None else None for x in results]
        writes: list[Any] = [self.view(x) for x in written]
        if name in _UNINITIALISED or not (writes or any(made)):
            return
        args, kwargs = map_tensors(lambda x: self.view(x) or x.detach().clone(), arguments)
        operands = [x for item in (*args, *kwargs.values()) for x in (item if isinstance(item, list) else [item])]
        reads = [x for x in operands if isinstance(x, View)]
        if name in _OVERWRITES and writes[0].covers():
            del reads[0]
        own = next((x for x in operands if isinstance(x, torch.Generator)), None)
        step = _Step(function, args, kwargs, reads, writes, made, (own or torch.default_generator) if random else None)
        for view in filter(None, (*writes, *made)):
            view.memory.writers.append(len(self._steps))
        self._steps.append(step)
        if random:
            set_anew = not self._undo_nudges()
            self._unpinned.append(len(self._steps) - 1)
            if own is not None:  # The constructor may go on using its generator, so that has to advance now.
                return self.pin()
            if set_anew:
                step.state = self._true_state = torch.get_rng_state()
            self._mark = marked(self._true_state, len(self._steps))
            self._marks[digest(memory(self._mark))] = step
            torch.set_rng_state(self._mark)

    def _undo_nudges(self) -> bool:
        """False if the generator has been set instead. The draws that are due then start from where it was."""
        present = torch.get_rng_state()
        if nudged := torch.equal(present, self._mark):
            torch.set_rng_state(self._true_state)
            self._mark = self._true_state
        elif earlier := self._marks.get(digest(memory(present))):
            torch.set_rng_state(self._mark)
            self.pin()
            torch.set_rng_state(earlier.state_after)  # type: ignore[arg-type]
        elif self._unpinned and self._steps[self._unpinned[0]].state is None:
            self._steps[self._unpinned[0]].state = self._true_state
        return nudged

    def pin(self) -> None:
        """Makes the draws that are due, which leaves the generator where ordinary construction would."""
        if self._recording:
            self._undo_nudges()
        due, self._unpinned, present = self._unpinned, [], torch.get_rng_state()
        # Draws that have a start of their own must not undo a later seed.
        keep = due and self._steps[due[0]].state is not None and not torch.equal(present, self._true_state)
        for index in due:
            step, real = self._steps[index], self._compute(self._steps[index].reads, index)
            assert step.generator is not None
            step.state = step.generator.get_state() if step.state is None else step.state
            if step.is_divisible():
                length = step.writes[0].shape.numel()
                start, _ = draws.widened(length, length, length)
                step.draw(start, torch.empty(length - start, dtype=step.writes[0].dtype, device="cpu"))
            else:
                step.run(real)
            step.state_after = step.generator.get_state()
        if keep:
            torch.set_rng_state(present)
        self._mark = self._true_state = torch.get_rng_state()

    def __len__(self) -> int:
        return len(self._steps)

    @property
    def states(self) -> list[bytes | None]:
        """What `pin` found. Setting it makes this tape give the values of the one that it came from."""
        return [None if step.state is None else bytes(memory(step.state)) for step in self._steps]

    @states.setter
    def states(self, states: list[bytes | None]) -> None:
        for step, state in zip(self._steps, states, strict=True):
            step.state = None if state is None else torch.frombuffer(bytearray(state), dtype=torch.uint8)
        self._unpinned = []

    def is_random(self, view: View) -> bool:
        return any(self._steps[index].generator for index in self._needed([view], len(self._steps)))

    def is_written(self, view: View) -> bool:
        """Whether every element gets a value. Only where some step wrote a part does that take computing."""
        steps = [self._steps[index] for index in self._needed([view], len(self._steps))]
        filled: set[_Memory] = set()
        for step in steps:
            if all(read.memory in filled for read in step.reads):
                filled.update(target.memory for target in (*step.writes, *step.results) if target)
            else:
                filled.difference_update(target.memory for target in step.writes)
        if view.memory in filled or not steps:
            return bool(steps)
        return not view.on(self._compute([view], len(self._steps))).isnan().any()

    def values(self, views: list[View]) -> list[Tensor]:
        """Real tensors on the CPU, which alias each other as the views do."""
        with without_modes(), torch.no_grad():
            if self._unpinned and any(map(self.is_random, views)):
                self.pin()
            real = self._compute(views, len(self._steps))
            return [view.on(real) for view in views]

    def read_part(self, view: View, box: Box, out: Tensor) -> bool:
        """Copies a box of a pinned value into `out`, if that can be done without computing the rest."""
        step, *others = [self._steps[index] for index in self._needed([view], len(self._steps))]
        if others or not (step.is_divisible() and view.is_row_major() and view.dtype == step.writes[0].dtype):
            return False
        row = view.strides[0]
        first, last = box[0].start * row, box[0].stop * row
        start, stop = draws.widened(first, last, view.shape.numel())
        with without_modes(), _restored(step.generator):
            fits = (start, stop) == (first, last) and box[1:] == whole_box(view.shape[1:])
            if fits and out.is_cpu and out.dtype == view.dtype and out.is_contiguous():
                step.draw(start, out)
            else:
                drawn = step.draw(start, torch.empty(stop - start, dtype=view.dtype, device="cpu"))
                out.copy_(drawn[first - start : last - start].view(-1, *view.shape[1:])[:, *box[1:]])
        return True

    def _needed(self, views: list[View], end: int) -> list[int]:
        """The steps before `end` on which these views' values depend."""
        needed, wanted = set(), [(view.memory, end) for view in views]
        while wanted:
            written, before = wanted.pop()
            for index in reversed(written.writers):
                if index < before:
                    step = self._steps[index]
                    if index not in needed:
                        needed.add(index)
                        wanted += [(view.memory, index) for view in step.reads]
                    break  # A step that keeps any earlier value has that memory among its reads.
        return sorted(needed)

    def _compute(self, views: list[View], end: int) -> dict[_Memory, torch.UntypedStorage]:
        real: dict[_Memory, torch.UntypedStorage] = {}
        for index in self._needed(views, end):
            with _restored(self._steps[index].generator):
                self._steps[index].run(real)
        return real


@contextlib.contextmanager
def _restored(generator: torch.Generator | None) -> Iterator[None]:
    state = generator.get_state() if generator else None
    try:
        yield
    finally:
        if generator and state is not None:
            generator.set_state(state)


def is_dense_meta(x: Tensor) -> bool:
    return x.device.type == "meta" and x.layout is torch.strided
