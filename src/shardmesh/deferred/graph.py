"""A record of operators on meta tensors, from which any one result, or a part of one, can be computed on its own.

A meta tensor is a `View` of a `Storage`. A `Step` is a call that wrote or made storages, so taking a view is no step.
A `Value` is a view as it was after a certain step.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from shardmesh._nested import map_tensors, tensors_in
from shardmesh._torch.dispatch import operator_name, without_modes
from shardmesh.deferred import stretches
from shardmesh.deferred.sources import Source, overlap, read_whole, whole_box
from shardmesh.layout import Box

FILLS = {"normal_", "uniform_", "fill_", "zero_"}
_OVERWRITES = {*FILLS, "copy_", "_no_grad_trunc_normal_", "orthogonal_"}
_UNINITIALISED = {"empty", "empty_strided", "empty_permuted", "empty_like", "new_empty", "new_empty_strided"}


class NeedsValues(Exception):
    """A call cannot be recorded, since its result depends on values, as those of `item` and `nonzero` do."""


@dataclass(eq=False)
class Storage:
    """A meta storage. It is kept alive here, so that its id names no other."""

    meta: torch.UntypedStorage


@dataclass(frozen=True)
class View:
    """A meta tensor's place in its storage."""

    storage: Storage
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    def covers_storage(self) -> bool:
        return self.shape.numel() * self.dtype.itemsize == self.storage.meta.nbytes() and 0 not in self.strides

    def is_row_major(self) -> bool:
        strides = tuple(math.prod(self.shape[dim + 1 :]) for dim in range(len(self.shape)))
        return self.covers_storage() and self.strides == strides

    def on(self, memory: torch.UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(memory, self.offset, self.shape, self.strides)


@dataclass(eq=False)
class Step:
    """One call, with views in place of its meta tensors. One with a `source` stands for that source's values."""

    number: int
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reads: "list[tuple[View, Step | None]]"
    """Each with the step that had last written its storage."""
    writes: list[View]
    results: list[View | None]
    """None for a result that is a view of an operand."""
    source: Source | None = None
    generator: torch.Generator | None = None
    random_state: Tensor | None = None
    """The generator's state before this step, once that is known."""

    def history(self) -> "list[Step]":
        """This step and those on which it depends, in order."""
        found, waiting = {self}, [self]
        while waiting:
            for _, step in waiting.pop().reads:
                if step is not None and step not in found:
                    found.add(step)
                    waiting.append(step)
        return sorted(found, key=lambda step: step.number)

    def is_divisible(self) -> bool:
        """Whether it is a random draw of which any stretch can be had alone."""
        if self.reads or len(self.writes) != 1 or not self.generator or self.generator.device.type != "cpu":
            return False
        target = self.writes[0]
        return stretches.is_divisible(self.function, target.dtype, target.shape.numel()) and target.is_row_major()

    def draw(self, start: int, out: Tensor) -> Tensor:
        """Fills `out` with a divisible step's elements from `start` on."""
        assert self.generator is not None and self.random_state is not None
        self.generator.set_state(stretches.state_at(start, self.random_state, self.function, out.dtype))
        return self.function(out, *self.args[1:], **self.kwargs)


class Graph:
    """The meta storages that have been recorded, and the last step that wrote each."""

    def __init__(self) -> None:
        self.step_count = 0
        self._storages: dict[int, Storage] = {}
        self._writers: dict[Storage, Step] = {}

    def view(self, x: Tensor) -> View | None:
        """None unless `x` is one of this graph's tensors."""
        is_plain = type(x).__torch_dispatch__ is Tensor.__torch_dispatch__ and x.layout is torch.strided
        storage = self._storages.get(id(x.untyped_storage())) if is_plain and not x.is_cpu else None
        return View(storage, x.dtype, x.shape, x.stride(), int(x.storage_offset())) if storage else None

    def value(self, view: View) -> "Value":
        """What the view holds now."""
        return Value(view, self._writers.get(view.storage))

    def adopt(self, x: Tensor) -> View:
        meta = x.untyped_storage()
        storage = self._storages.setdefault(id(meta), Storage(meta))
        return View(storage, x.dtype, x.shape, x.stride(), int(x.storage_offset()))

    def add_source(self, source: Source) -> Tensor:
        """A meta tensor that stands for the source."""
        x = torch.empty(tuple(source.shape), dtype=source.dtype, device="meta")
        view = self.adopt(x)
        self.step_count += 1
        self._writers[view.storage] = Step(self.step_count, "", read_whole, (source,), {}, [], [], [view], source)
        return x

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> tuple[Any, Step | None]:
        """Runs an operator on the meta device, and records it."""
        meta_args, meta_kwargs = map_tensors(lambda x: x.to("meta") if x.ndim else x, (args, kwargs))
        if "device" in kwargs or not tensors_in(args, kwargs):
            meta_kwargs, kwargs = {**meta_kwargs, "device": torch.device("meta")}, {**kwargs, "device": "cpu"}
        try:
            result = operator(*meta_args, **meta_kwargs)
        except RuntimeError as error:
            raise NeedsValues from error
        results = tensors_in([result], {})
        if not all(x.is_meta and x.layout is torch.strided for x in results):
            raise NeedsValues
        return result, self.add_step(operator, operator_name(operator), args, kwargs, written, results)

    def add_step(
        self, function: Any, name: str, args: Any, kwargs: dict[str, Any], written: list[Tensor], results: list[Tensor]
    ) -> Step | None:
        """Records a call, unless it has given no storage a value."""
        made = [self.adopt(x) if self.view(x) is None else None for x in results]
        writes = list(filter(None, map(self.view, written)))
        if name in _UNINITIALISED or not (writes or any(made)):
            return None
        reads = list(filter(None, map(self.view, tensors_in(args, kwargs))))
        if name in _OVERWRITES and writes[0].covers_storage():
            del reads[0]
        args, kwargs = map_tensors(lambda x: self.view(x) or x.detach().clone(), (args, kwargs))
        self.step_count += 1
        earlier = [(view, self._writers.get(view.storage)) for view in reads]
        step = Step(self.step_count, name, function, args, kwargs, earlier, writes, made)
        self._writers.update({view.storage: step for view in (*writes, *made) if view})
        return step


class Evaluation:
    """Runs steps on the CPU, each at most once. `given` has whole tensors to take in place of reading their sources."""

    def __init__(self, given: Mapping[int, Tensor] | None = None) -> None:
        self._given = given or {}
        self._memory: dict[Storage, torch.UntypedStorage] = {}
        self._done: set[Step] = set()

    def compute(self, *sources: Source) -> list[Tensor]:
        """Whole tensors. Those of values alias each other as their views do."""
        steps = {step for source in sources if isinstance(source, Value) for step in source.history()}
        with without_modes():
            for step in sorted(steps - self._done, key=lambda step: step.number):
                with generator_restored(step.generator):
                    self.run(step)
            return [self._tensor(x.view) if isinstance(x, Value) else self._whole(x) for x in sources]

    def run(self, step: Step) -> None:
        """Runs one step, whose operands have been computed."""
        self._done.add(step)
        is_read = {view.storage for view, _ in step.reads}.__contains__

        def real(value: Any) -> Any:
            if isinstance(value, View):
                return self._tensor(value, to_overwrite=not is_read(value.storage))
            return [real(item) for item in value] if isinstance(value, list) else value

        if step.generator and step.random_state is not None:
            step.generator.set_state(step.random_state)
        with torch.no_grad():
            if step.source is not None:
                results = self._whole(step.source).cpu().resolve_conj().resolve_neg()
            else:
                results = step.function(*map(real, step.args), **{key: real(x) for key, x in step.kwargs.items()})
            for view, x in zip(step.results, tensors_in([results], {})):
                if view and type(x) is Tensor and (x.stride(), x.storage_offset()) == (view.strides, view.offset):
                    self._memory[view.storage] = x.untyped_storage()
                elif view:
                    self._tensor(view, to_overwrite=view.covers_storage()).copy_(x)

    def _whole(self, source: Source) -> Tensor:
        return self._given[id(source)] if id(source) in self._given else read_whole(source)

    def _tensor(self, view: View, to_overwrite: bool = False) -> Tensor:
        if view.storage not in self._memory:
            block = torch.empty(view.storage.meta.nbytes(), dtype=torch.uint8, device="cpu")
            # All ones is NaN in every floating format, which shows what stays unwritten.
            self._memory[view.storage] = (block if to_overwrite else block.fill_(255)).untyped_storage()
        return view.on(self._memory[view.storage])


class Value:
    """A view after a step, as a `Source`.

    A request for a part passes through copies, casts and joins, to a source or a divisible draw. Anything else is
    computed whole, and kept for as long as this object.
    """

    def __init__(self, view: View, step: Step | None) -> None:
        self.view, self.step, self.dtype, self.shape = view, step, view.dtype, view.shape

    def history(self) -> list[Step]:
        return self.step.history() if self.step else []

    def is_random(self) -> bool:
        return any(step.generator for step in self.history())

    def is_written(self) -> bool:
        """Whether every element gets a value. Only where some step wrote a part does that take computing."""
        complete: set[Step | None] = set()
        for step in self.history():
            if all(earlier in complete for _, earlier in step.reads):
                complete.add(step)
        return self.step in complete or (self.step is not None and not Evaluation().compute(self)[0].isnan().any())

    def origin(self) -> Step | None:
        """The step of which this view is the very result, if there is one."""
        return self.step if self.step and [self.view] in (self.step.results, self.step.writes) else None

    def read(self, box: Box, out: Tensor) -> None:
        step = self.origin()
        if step and step.source is not None:
            step.source.read(box, out)
        elif out.dtype != self.dtype:  # Rounded twice, as the calls would round it.
            self.read(box, part := torch.empty(out.shape, dtype=self.dtype, device="cpu"))
            out.copy_(part)
        elif step and step.name in ("_to_copy", "clone") and step.reads:
            Value(*step.reads[0]).read(box, out)
        elif step and step.name in ("cat", "stack") and [view for view, _ in step.reads] == step.args[0]:
            self._read_joined(step, box, out)
        elif step and step.is_divisible():
            self._read_drawn(step, box, out)
        else:
            out.copy_(self._whole[box])

    @cached_property
    def _whole(self) -> Tensor:
        return Evaluation().compute(self)[0]

    def _read_joined(self, step: Step, box: Box, out: Tensor) -> None:
        dim, start = (step.args[1] if len(step.args) > 1 else 0) % len(self.shape), 0
        for operand in (Value(view, earlier) for view, earlier in step.reads if view.shape.numel()):
            stop = start + (operand.shape[dim] if step.name == "cat" else 1)
            place = tuple(slice(start, stop) if d == dim else side for d, side in enumerate(whole_box(self.shape)))
            if (shared := overlap(place, box)) and step.name == "cat":
                operand.read(shared[0], out[shared[1]])
            elif shared:
                operand.read(shared[0][:dim] + shared[0][dim + 1 :], out[shared[1]].squeeze(dim))
            start = stop

    def _read_drawn(self, step: Step, box: Box, out: Tensor) -> None:
        row, inner = self.view.strides[0], self.shape[1:]
        first, last = box[0].start * row, box[0].stop * row
        start, stop = stretches.widened(first, last, self.shape.numel())
        with without_modes(), generator_restored(step.generator):
            if (start, stop) == (first, last) and box[1:] == whole_box(inner) and out.is_cpu and out.is_contiguous():
                step.draw(start, out)
            else:
                drawn = step.draw(start, torch.empty(stop - start, dtype=self.dtype, device="cpu"))
                out.copy_(drawn[first - start : last - start].view(-1, *inner)[:, *box[1:]])


def inputs_of(source: Source) -> list[Source]:
    """The sources from which a value is computed. Any other source is its own."""
    if isinstance(source, Value):
        return [step.source for step in source.history() if step.source is not None]
    return [source]


@contextlib.contextmanager
def generator_restored(generator: torch.Generator | None) -> Iterator[None]:
    state = generator.get_state() if generator else None
    try:
        yield
    finally:
        if generator and state is not None:
            generator.set_state(state)
