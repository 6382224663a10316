"""What a call does, worked out once for each combination of layouts and arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardmesh._nested import map_tensors, tensors_in
from shardmesh._torch.tensor import is_alias, version
from shardmesh.layout import DeviceMesh, Layout
from shardmesh.tensor.dtensor import DTensor, mirror, rebind, wrap
from shardmesh.tensor.owner import AveragedLater
from shardmesh.tensor.routes import Route, route
from shardmesh.tensor.snapshot import Snapshot, note_writes
from shardmesh.tensor.solver import Operand, Slot, Solution

Args = Sequence[Any]
Kwargs = dict[str, Any]


def get(args: Args, kwargs: Kwargs, slot: Slot) -> Any:
    place, index = slot
    value = args[place] if isinstance(place, int) else kwargs[place]
    return value if index is None else value[index]


def put(args: list[Any], kwargs: Kwargs, slot: Slot, value: Any) -> None:
    place, index = slot
    box: Any = args if isinstance(place, int) else kwargs
    if index is None:
        box[place] = value
    elif isinstance(box[place], list):
        box[place][index] = value
    else:
        box[place] = (*box[place][:index], value, *box[place][index + 1 :])


def padded(local: Tensor, dims: Sequence[int], value: Any = 0) -> Tensor:
    """`local` with one `value` in each of `dims` that is empty. It stays in the graph of collectives."""
    for dim in dims:
        if local.shape[dim] == 0:
            local = torch.cat([local, local.new_full((*local.shape[:dim], 1, *local.shape[dim + 1 :]), value)], dim)
    return local


def updated(x: DTensor) -> DTensor:
    """`x`, after a write to its shard."""
    note_writes((x,))
    return mirror(x) if x._local.requires_grad and torch.is_grad_enabled() else x


class Plan:
    """Moves the operands, runs the function on shards, and wraps its results."""

    # Set once the plan is known to be just that: `wrap(kernel(*shards), direct)`, unless one of `shared` is tracked.
    direct: Layout | None = None
    # Whether the result of a direct plan is its first operand, which the kernel has written.
    updates = False

    def __init__(
        self,
        func: Callable[..., Any],
        name: str,
        mesh: DeviceMesh,
        operands: list[Operand],
        written: list[Operand],
        solution: Solution,
    ) -> None:
        self.kernel, self.name, self.mesh, self.solution = solution.kernel or func, name, mesh, solution
        self.operands, self.written, self.results, self.strides = operands, written, solution.results, solution.strides
        self.targets = {x: solution.targets.get(x) or x.layout.replicated for x in operands}
        placements = solution.results[0].placements if solution.results else solution.placements
        varying = [axis for axis, p in enumerate(placements) if not p.is_replicate()]
        self.moves = []
        self.summed: dict[Operand, tuple[int, ...]] = {}
        for x, target in self.targets.items():
            # The one law of gradients: a replicated operand of work that differs between ranks has them summed.
            summed = self.summed[x] = tuple(axis for axis in varying if target.placements[axis].is_replicate())
            if (summed or target is not x.layout) and (way := route(x.layout, target, summed)).steps:
                self.moves.append((x, way))
        self.copied = [x for x, way in self.moves if way.kernels]
        self.pads = [(x, list(t.cutters)) for x, t in self.targets.items() if solution.pads and 0 in t.local_shape]
        self.simple = not (self.moves or self.pads)
        # Whether it may hold on to an operand or rebind one, and so must not be given owned tensors themselves.
        self.needs_twins = bool(self.copied) or solution.compacts or type(self) is Fallback
        # A tensor that the rule says nothing of may stand for a number, as in `topk(k)`, and so decide a length.
        self.fixed = bool(self.results) or all(x in solution.targets or x.shape.numel() != 1 for x in operands)
        # The arguments that move only in backward.
        self.shared = [x.slot[0] for x, way in self.moves if not way.kernels and x.slot[1] is None]
        self.bare = len(self.shared) == len(self.moves) and not self.pads

    def run(self, args: Args, kwargs: Kwargs, shards: list[Any], named: Kwargs) -> Any:
        """`args` and `kwargs` are the caller's; `shards` and `named` are the same with shards for DTensors."""
        if not self.simple:
            self.prepare(shards, named)
        result = self.kernel(*shards, **named)
        if result is NotImplemented:
            return result
        if self.written:
            x = self.written[0]
            if self.bare and x.slot == (0, None) and not x.plain and 0 not in self.shared:
                self.direct, self.updates = x.layout, True
            return self.write_back(x, args, kwargs, get(shards, named, x.slot))
        if not self.fixed:
            self.results = ()
        if not isinstance(result, Tensor):
            self.results = self.results or [self.layout_of(y) for y in result]
            return type(result)([wrap(self.trim(y, layout), layout) for y, layout in zip(result, self.results)])
        self.results = self.results or [self.layout_of(result)]
        if self.fixed and self.bare:
            self.direct = self.results[0]
        return wrap(self.trim(result, self.results[0]), self.results[0], self.strides)

    def prepare(self, shards: list[Any], named: Kwargs) -> None:
        done: dict[Any, tuple[Tensor, Tensor]] = {}
        for x, way in self.moves:
            local = get(shards, named, x.slot)
            if not (way.kernels or local.requires_grad):
                continue
            if isinstance(local, AveragedLater) and local.averaged_over is not None:
                local, way = self.leaving_sum(x, local, way)
            key = (id(local), way)
            if key not in done:
                done[key] = local, way(local, self.name)
            put(shards, named, x.slot, done[key][1].clone() if x in self.written else done[key][1])
        for x, dims in self.pads:
            put(shards, named, x.slot, padded(get(shards, named, x.slot), dims))

    def leaving_sum(self, x: Operand, local: AveragedLater, way: Route) -> tuple[Tensor, Route]:
        """The operand and its route, without the sum of its gradient over ranks that will average it anyway."""
        rest = tuple(axis for axis in self.summed[x] if self.mesh.group(axis) is not local.averaged_over)
        if rest == self.summed[x] or x in self.written or not (local.requires_grad and torch.is_grad_enabled()):
            return local, way
        return local.with_summed_gradient(), route(x.layout, self.targets[x], rest)

    def write_back(self, x: Operand, args: Args, kwargs: Kwargs, changed: Tensor) -> Tensor:
        tensor = get(args, kwargs, x.slot)
        local = tensor if x.plain else tensor._local
        if changed.shape != self.targets[x].local_shape:  # `resize_` and the like, which only the fallback runs.
            if not x.plain:
                rebind(tensor, changed, Layout.whole(self.mesh, changed.shape))
            elif changed is not local:
                local.resize_(changed.shape).copy_(changed)
        elif changed is not local:
            local.copy_(route(self.targets[x], x.layout)(changed, self.name))
        return tensor if x.plain else updated(tensor)

    def layout_of(self, local: Tensor) -> Layout:
        lengths = self.solution.lengths
        return Layout(self.mesh, self.solution.placements, [lengths.get(d, n) for d, n in enumerate(local.shape)])

    def trim(self, local: Tensor, layout: Layout) -> Tensor:
        for dim in layout.cutters if self.pads else ():
            local = local.narrow(dim, 0, layout.local_shape[dim])
        return local


class ViewPlan(Plan):
    """A plan whose results alias the first operand exactly when they would in one process.

    A shard can be contiguous when the whole is not, so whether `reshape` or `contiguous` copies is decided from the
    strides that the whole would have.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.outcomes: dict[Any, tuple[list[Any], bool | None]] = {}

    def run(self, args: Args, kwargs: Kwargs, shards: list[Any], named: Kwargs) -> Any:
        x = args[0]
        strides = x._strides
        if strides is None and not x._local.is_contiguous():
            strides = ()
        outcome, copies = self.outcomes.get(strides) or self.outcomes.setdefault(strides, self.predict(x, strides))
        if self.moves:
            self.prepare(shards, named)
        source = shards[0]
        result = self.kernel(*shards, **named) if named else self.kernel(*shards)
        single = type(result) is not tuple
        copied = self.copied
        if self.solution.compacts and copies is False and not is_alias(result, source):
            copied, source = self.operands, source.contiguous()
            result = self.kernel(source, *shards[1:], **named)
        if single and not copied:
            if copies and is_alias(result, source):
                result = result.clone(memory_format=torch.contiguous_format)
            elif result is source and self.results[0] is x.sharding:
                return x
            return wrap(result, self.results[0], outcome[0])
        owner = Snapshot(x, source, self.targets[self.operands[0]]) if copied and not copies else None
        views = tuple(map(wrap, [result] if single else result, self.results, outcome))
        for view in views:
            view._owner = owner
        return views[0] if single else views

    def predict(self, x: DTensor, strides: tuple[int, ...] | None) -> tuple[list[Any], bool | None]:
        """The strides of each result in one process, and whether it is a copy."""
        unknown = False if self.name == "view" else None
        if strides == ():
            return [()] * len(self.results), unknown
        whole = x.stand_in()
        try:
            results = tensors_in([self.solution.view(whole)], {})  # type: ignore[misc]
        except RuntimeError:  # `view` of strides that it cannot merge. They may be a wrong guess.
            return [()], unknown
        return [y.stride() for y in results], bool(results) and not is_alias(results[0], whole)


class Fallback(Plan):
    """Gathers every operand, runs the function on whole tensors, and replicates its results."""

    def run(self, args: Args, kwargs: Kwargs, shards: list[Any], named: Kwargs) -> Any:
        if self.copied and torch.is_inference_mode_enabled():
            # Inference tensors count no writes, and the count is how a write to a gathered copy is noticed.
            with torch.inference_mode(False), torch.no_grad():
                self.prepare(shards, named)
        else:
            self.prepare(shards, named)
        wholes = {x: get(shards, named, x.slot) for x in self.operands}
        tracking = torch.is_grad_enabled()
        before = {x: (version(whole), tracking and whole.grad_fn) for x, whole in wholes.items()}
        result = self.kernel(*shards, **named)
        for x, whole in wholes.items():
            if x in self.written or version(whole) != before[x][0]:
                with torch.set_grad_enabled(tracking and whole.grad_fn is not before[x][1]):
                    self.write_back(x, args, kwargs, whole)
        snapshots: dict[Operand, Snapshot] = {}

        def replicate(y: Tensor) -> Tensor:
            if type(y) is DTensor or y.layout != torch.strided or y.is_nested or y.is_quantized:
                return y
            base = next((x for x, whole in wholes.items() if whole.layout == y.layout and is_alias(y, whole)), None)
            if base is not None and (y is wholes[base] or base in self.written):
                return get(args, kwargs, base.slot)
            wrapped = wrap(y, Layout.whole(self.mesh, y.shape))
            if base is not None and base in self.copied:
                if base not in snapshots:
                    snapshots[base] = Snapshot(get(args, kwargs, base.slot), wholes[base], self.targets[base])
                wrapped._owner = snapshots[base]
            return wrapped

        return map_tensors(replicate, result)
