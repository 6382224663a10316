"""What takes the place of a split module's `forward`.

Each can run the module's own code on DTensors, which is right for any subclass and any input. Ordinary linear layers
work on the shards directly, so that projections of one input can share the all-reduce of its gradient.
"""

import functools
import inspect
import threading
import weakref
from collections import deque
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh._nested import map_tensors
from shardmesh._torch.linear import linear
from shardmesh._torch.tensor import hide_from_compiler, version
from shardmesh.errors import RankMismatchError
from shardmesh.layout import DeviceMesh, Layout, Partial, Shard
from shardmesh.parallel.check import SharedForward
from shardmesh.parallel.entry import Entry
from shardmesh.parallel.experts_running import Copier, Routed, SomeExperts, by_experts
from shardmesh.parallel.tp import modules
from shardmesh.tensor import DTensor, shard_as, wrap
from shardmesh.tensor.routes import Route, remember, route, share


class _Shared:
    """An input of column layers, and for as long as it lives, the tensor that they read in its place."""

    def __init__(self, x: Tensor, state: tuple[Any, ...], tensor: Tensor) -> None:
        held = [tensor]
        self.source, self.held, self.state = weakref.ref(x, lambda _: held.clear()), held, state
        self.readers: set[int] = set()


class _Thread(threading.local):
    def __init__(self) -> None:
        # The latest inputs of column layers, with room for LoRA factors between the projections. A dead one keeps its
        # place: when a tensor dies may differ between ranks, and which layers share an all-reduce must not.
        self.recent: deque[_Shared] = deque(maxlen=4)


thread = _Thread()


class Forward(SharedForward):
    """Stands in for the `forward` of a split module, and follows it through `copy.deepcopy`."""

    def __init__(self, module: nn.Module, entry: Entry, mesh: DeviceMesh, name: str) -> None:
        super().__init__(module, entry, name, compares_arguments=True)
        self.mesh = mesh

    def handed_out(self, y: Any) -> Any:
        """A layer's whole result. Its gradient shows whether the ranks have computed the same loss."""
        if type(y) is Tensor and y.requires_grad:
            self.check.replicas.watch_gradient(y)
        return y

    def is_local(self, x: Any) -> bool:
        """Whether `x` is a DTensor whose shard can be used as it is. One that FSDP has yet to gather is not."""
        return type(x) is DTensor and x.sharding.mesh is self.mesh and x._owner is None

    def whole(self, x: Any) -> Any:
        if self.is_local(x):
            return shard_as(x, x.sharding.replicated, self.name)
        return x.full_tensor() if isinstance(x, DTensor) else x

    def joined(self, x: Any) -> Any:
        """`x`, whole among these ranks. Positions that the axis "cp" divides stay divided."""
        if type(x) is not DTensor or x._owner is not None or "cp" not in x.mesh.names or x.mesh["cp"] is self.mesh:
            return self.whole(x)
        layout = Layout(x.mesh["cp"], [x.sharding.gradient.placements[x.mesh.names.index("cp")]], x.shape)
        return wrap(shard_as(x, layout, self.name), layout) if layout.cutters else self.whole(x)


def sharing(mesh: DeviceMesh) -> Route:
    """The route that hands a plain tensor to work that differs between ranks."""
    return mesh.plans.get((sharing, id(mesh))) or remember(mesh, (sharing, id(mesh)), Route([share(mesh.group())]))


def by_sequence(mesh: DeviceMesh, shape: torch.Size) -> Layout | None:
    """The layout that divides [batch, sequence, ...] or [tokens, width], if there is a token for every rank."""
    dim = int(len(shape) > 2)
    return Layout(mesh, [Shard(dim)], shape) if len(shape) > 1 and shape[dim] >= mesh.size else None


class _Linear(Forward):
    def __init__(self, module: nn.Module, entry: Entry, mesh: DeviceMesh, name: str) -> None:
        overridden = "forward" in vars(module)
        super().__init__(module, entry, mesh, name)
        self.transposed = modules.is_transposed(module)
        ordinary = not overridden and (self.transposed or type(module).forward is nn.Linear.forward)
        # The layout of the weight for which the shards can be used directly.
        self.layout: Layout | None = getattr(module.weight, "sharding", None) if ordinary else None
        self.inputs, self.outputs = modules.features(module)
        self.shape: torch.Size | None = None  # of the last input, for which `prepare` has run

    def fits(self, x: Any, weight: Any) -> bool:
        if not (self.is_local(weight) and weight.sharding is self.layout):
            return False
        if not (type(x) is Tensor or self.is_local(x)) or x.is_nested or x.layout is not torch.strided:
            return False
        if (shape := x.shape) != self.shape:
            if shape[-1:] != (self.inputs,):
                return False
            self.prepare(shape, weight.placements[0].moved(len(shape) - 1))
            self.shape = shape
        return True

    def prepare(self, shape: torch.Size, split: Shard) -> None:
        raise NotImplementedError

    def matrix(self, weight: Any) -> Tensor:
        return weight._local.t() if self.transposed else weight._local


class Column(_Linear):
    """Each rank computes its part of the output features, and the result is a DTensor unless it is gathered."""

    def __init__(self, module: nn.Module, entry: Entry, mesh: DeviceMesh, name: str, gather: bool = False) -> None:
        super().__init__(module, entry, mesh, name)
        self.gather = gather

    def prepare(self, shape: torch.Size, split: Shard) -> None:
        self.result = Layout(self.mesh, [split], (*shape[:-1], self.outputs))

    @hide_from_compiler
    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        x, weight, bias = _first(args, kwargs), _lent(self.module.weight), _lent(self.module.bias)
        self.check.note_input(self.name, x)
        if len(args) + len(kwargs) == 1 and (bias is None or self.is_local(bias)) and self.fits(x, weight):
            local = linear(self._shared(x), self.matrix(weight), None if bias is None else bias._local)
            y = wrap(local, self.result)
        else:
            y = self.own(*args, **kwargs)
        return self.handed_out(self.joined(y)) if self.gather else y

    def _shared(self, x: Any) -> Tensor:
        """All of `x`, with its gradient summed over the ranks: once, however many layers in a row ask for it."""
        plain = type(x) is Tensor
        local = x if plain else x._local
        if plain and not (local.requires_grad and torch.is_grad_enabled()):
            return local
        recent = thread.recent
        state = (self.mesh, version(local), local.data_ptr(), x.shape, local.requires_grad, torch.is_grad_enabled())
        known = next((entry for entry in recent if entry.source() is x), None)
        if known is not None:
            recent.remove(known)
        # A layer that asks again has begun another pass, and `x` may have been written in a way that leaves no trace.
        if known is None or known.state != state or id(self) in known.readers or local.is_inference():
            way = sharing(self.mesh) if plain else route(x.sharding, x.sharding.replicated, (0,))
            known = _Shared(x, state, way(local, self.name))
        known.readers.add(id(self))
        recent.append(known)
        return known.held[0]


class Row(_Linear):
    """Each rank multiplies its part of the input features. The sum is a plain tensor, or is scattered by sequence."""

    def __init__(self, module: nn.Module, entry: Entry, mesh: DeviceMesh, name: str, scatter: bool = False) -> None:
        super().__init__(module, entry, mesh, name)
        self.scatter = scatter

    def prepare(self, shape: torch.Size, split: Shard) -> None:
        partial = Layout(self.mesh, [Partial()], (*shape[:-1], self.outputs))
        self.source = Layout(self.mesh, [split], shape)
        self.result = by_sequence(self.mesh, partial.shape) if self.scatter else None
        self.reduce = route(partial, self.result or partial.replicated)

    @hide_from_compiler
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().__call__(*args, **kwargs)
        except RankMismatchError as error:
            error.add_note("A row layer takes a plain tensor as whole. For a shard, pass a DTensor: see sm.local_map.")
            raise

    @hide_from_compiler
    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        x, weight, bias = _first(args, kwargs), _lent(self.module.weight), _lent(self.module.bias)
        self.check.note_input(self.name, x)
        if len(args) + len(kwargs) != 1 or not self.fits(x, weight):
            return self.handed_out(self.joined(self.own(*args, **kwargs)))
        y = self.reduce(linear(shard_as(x, self.source, self.name), self.matrix(weight)), self.name)
        if self.result is not None:
            y = wrap(y, self.result)
        return self.handed_out(y if bias is None else y + bias.to(y.dtype))  # under autocast, the two dtypes differ


class Embedding(Forward):
    """Each rank looks up its part of the table, and the result is a plain tensor."""

    @hide_from_compiler
    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        self.check.note_input(self.name, _first(args, kwargs))
        return self.handed_out(self.joined(self.own(*args, **kwargs)))


class Sequence(Forward):
    """Runs the module on this rank's tokens. An input that is sharded already, such as by head, stays as it is."""

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        x: Any = args[0] if args else None
        unsharded = type(x) is Tensor or (self.is_local(x) and not x.sharding.cutters)
        if unsharded and (layout := by_sequence(self.mesh, x.shape)):
            self.check.note_input(self.name, x)
            args = (wrap(shard_as(x, layout, self.name), layout), *args[1:])
        return self.own(*args, **kwargs)


class Experts(Forward, SomeExperts):
    """Each rank runs its own experts, by the module's own code, on the tokens that chose them."""

    def __init__(self, module: nn.Module, entry: Entry, mesh: DeviceMesh, name: str) -> None:
        super().__init__(module, entry, mesh, name)
        self.copier = Copier(module)
        self.stacks = list(dict(module.named_parameters()))
        counts = Shard(0).cut(self.module.num_experts, mesh.size)[0]
        self.start, self.count = sum(counts[: mesh.coords[0]]), counts[mesh.coords[0]]

    @hide_from_compiler
    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        stacks = {name: _lent(attrgetter(name)(self.module)) for name in self.stacks}
        if not all(map(self.is_local, stacks.values())):
            return self.whole(self.own(*args, **kwargs))
        tokens, chosen, scores = map(self.whole, inspect.signature(self.own).bind(*args, **kwargs).args)
        return self.run_through(functools.partial(self._run_here, stacks), tokens, chosen, scores)

    def run_through(self, experts: Routed, tokens: Tensor, chosen: Tensor, scores: Tensor) -> Tensor:
        self.check.note_input(self.name, (tokens, chosen, scores))
        rows, slots = ((chosen >= self.start) & (chosen < self.start + self.count)).nonzero(as_tuple=True)
        shared, flat = sharing(self.mesh), tokens.flatten(0, -2)
        mine, scores = shared(flat, self.name)[rows], shared(scores, f"{self.name} scores")[rows, slots, None]
        results = experts(mine, chosen[rows, slots, None] - self.start, scores)
        unsummed = Layout(self.mesh, [Partial()], tokens.shape)
        summed = results.new_zeros(flat.shape).index_add(0, rows, results).view(tokens.shape)
        return self.handed_out(route(unsummed, unsummed.replicated)(summed, self.name))

    def _run_here(self, stacks: dict[str, Tensor], tokens: Tensor, chosen: Tensor, scores: Tensor) -> Tensor:
        for name, x in stacks.items():
            layout = Layout(self.mesh, [by_experts(len(x), self.module.num_experts, self.mesh.size)], x.shape)
            stacks[name] = shard_as(x, layout, self.name)
        if not len(tokens):  # Nothing, but it ties this rank into the same backward as the others.
            return tokens + sum(x[:0].sum() for x in (scores, *stacks.values())).to(tokens.dtype)  # type: ignore
        return self.copier.with_weights(stacks, self.count).forward(tokens, chosen, scores).reshape(tokens.shape)


class Mixture(Forward):
    """A block whose own code computes with split stacks of experts. It returns plain tensors."""

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        self.check.note_input(self.name, _first(args, kwargs))
        return map_tensors(lambda y: self.handed_out(self.whole(y)), self.own(*args, **kwargs))


def _lent(weight: Any) -> Any:
    """A weight as its unit would lend it. A checkpoint inside a unit is recomputed outside it, and must do the same."""
    if type(weight) is DTensor and weight._owner is not None:
        gathered = weight._owner.intercept(_itself, (weight,), {})
        return weight if gathered is NotImplemented else gathered
    return weight


def _itself(x: Tensor) -> Tensor:
    return x


def _first(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else next(iter(kwargs.values()), None)
