"""The DTensor class: its facts, its gradient, and the ways in and out. `dispatch` gives it PyTorch's functions.

Autograd records only the local shards. The wrapper has the global shape and no memory, and never enters a graph.
"""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, TypeVar, final

import torch
from torch import Tensor

from shardmesh._nested import flatten
from shardmesh._torch import tensor as private
from shardmesh._torch.tensor import is_alias
from shardmesh.layout import DeviceMesh, Layout, Placement, Replicate
from shardmesh.tensor import dcp
from shardmesh.tensor.history import Provenance
from shardmesh.tensor.owner import MemoryOwner
from shardmesh.tensor.partials import enter_partial, leave_partial
from shardmesh.tensor.routes import Route, route, share
from shardmesh.tensor.shards import layout_of_shards
from shardmesh.tensor.show import show

F = TypeVar("F", bound=Callable[..., Any])

# The attributes that make up a DTensor. All others are the user's.
STATE = frozenset({"_local", "sharding", "_owner", "_provenance", "_strides", "_gradient", "_aliases", "_plain_class"})


def _intercepted(method: F) -> F:
    """Lets an owner take over a method. For a plain tensor in the DTensor's place, the tensor is the answer."""

    def func(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(x, method.__name__)(*args, **kwargs) if isinstance(x, DTensor) else x

    func.__name__ = method.__name__

    @functools.wraps(method)
    def guarded(self: DTensor, *args: Any, **kwargs: Any) -> Any:
        result = NotImplemented if self._owner is None else self._owner.intercept(func, (self, *args), kwargs)
        return method(self, *args, **kwargs) if result is NotImplemented else result

    return guarded  # type: ignore[return-value]


@final
class DTensor(Tensor):
    """A tensor whose values lie on the ranks of a mesh. Make one with `distribute` or `DTensor.from_local`.

    Every PyTorch function gives the answer that one process would, provided that all ranks of the mesh call it.
    """

    _local: Tensor
    sharding: Layout
    _owner: MemoryOwner | None = None
    # For a model's state, its outputs, and what is computed from them.
    _provenance: Provenance | None = None
    # For a view, the strides that it would have in one process, or () if they are unknown.
    _strides: tuple[int, ...] | None = None
    # The last `.grad` that was handed out.
    _gradient: DTensor | None = None
    # For an owned tensor, the live views that were taken of it.
    _aliases: Any = None

    def __new__(cls, *args: Any, **kwargs: Any) -> DTensor:
        raise TypeError("Make a DTensor with sm.distribute(full, mesh, placements) or sm.DTensor.from_local(...).")

    @staticmethod
    def from_local(
        local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int] | None = None
    ) -> DTensor:
        """The DTensor of which `local` is this rank's shard. It shares memory and gradients with `local`.

        Without `shape`, the ranks compare their shards to work it out, and a plain `Shard(dim)` takes any lengths.
        """
        if isinstance(local, DTensor) or not isinstance(local, Tensor):
            raise TypeError(f"from_local takes this rank's shard as a plain tensor, not a {type(local).__name__}.")
        layout = layout_of_shards(local, mesh, placements, shape)
        return wrap(enter_partial(local.view_as(local) if local.requires_grad else local.detach(), layout), layout)

    @staticmethod
    def from_local_replicated(local: Tensor, mesh: DeviceMesh) -> DTensor:
        """The DTensor that every rank holds whole, as `local`."""
        return DTensor.from_local(local, mesh, [Replicate()] * mesh.ndim)

    @_intercepted
    def to_local(self) -> Tensor:
        """This rank's shard, which shares memory and gradients with the DTensor."""
        if self._owner is not None:
            self._owner.hand_out(self)
        return leave_partial(self._local, self.sharding)

    @_intercepted
    def full_tensor(self) -> Tensor:
        """A plain copy of the whole value, on every rank."""
        layout, provenance = self.sharding, self._provenance
        if provenance is None:
            return self._moved(layout.replicated, "full_tensor")
        history, is_state = provenance.history, provenance.memory is not None
        if is_state and (axes := [axis for axis, p in enumerate(layout.placements) if not p.is_replicate()]):
            history.compare_digests(layout.mesh.group(*axes), "full_tensor", provenance)
        whole = self._moved(layout.replicated, "full_tensor")
        history.watch_gradient(whole)
        if is_state and history.data_mesh is not None and whole.requires_grad:
            # It goes on into each rank's own loss, and those losses are averaged.
            return Route([share(history.data_mesh.group(), "avg")])(whole, "full_tensor")
        return whole

    @_intercepted
    def redistribute(self, placements: Sequence[Placement]) -> DTensor:
        """The same value under other placements: a copy, or this tensor itself if it has them already."""
        target = Layout(self.sharding.mesh, placements, self.sharding.shape)
        if target is self.sharding:
            return self
        return _like(self, wrap(self._moved(target, "redistribute"), target))

    def reduced(self) -> DTensor:
        """The same value with no reduction pending."""
        return self.redistribute(self.sharding.gradient.placements)

    def _moved(self, target: Layout, label: str) -> Tensor:
        moved = route(self.sharding, target)(self._local, label)
        return moved.clone(memory_format=torch.contiguous_format) if is_alias(moved, self._local) else moved

    def show(self) -> None:
        """Prints a picture of which rank owns what. It does not communicate."""
        show(self.sharding, self.dtype)

    # Facts. These never communicate, and skip `__torch_function__`.

    mesh: DeviceMesh = property(attrgetter("sharding.mesh"))  # type: ignore[assignment]
    placements: tuple[Placement, ...] = property(attrgetter("sharding.placements"))  # type: ignore[assignment]
    shape: torch.Size = property(attrgetter("sharding.shape"))  # type: ignore[assignment]
    ndim: int = property(attrgetter("_local.ndim"))  # type: ignore[assignment]

    def size(self, dim: int | None = None) -> Any:  # type: ignore[override]
        shape = self.sharding.shape
        if dim is None:
            return shape
        return shape[dim] if -len(shape) <= dim < len(shape) else self._local.size(dim)

    def dim(self) -> int:
        return len(self.sharding.shape)

    def __len__(self) -> int:
        return self.sharding.shape[0] if self.sharding.shape else len(self._local)

    def numel(self) -> int:
        return self.sharding.shape.numel()

    def stride(self, dim: int | None = None) -> Any:  # type: ignore[override]
        strides = self.stand_in().stride()
        return strides if dim is None else strides[dim]

    def is_contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
        return (self.stand_in() if self._strides else self._local).is_contiguous(memory_format=memory_format)

    def stand_in(self, device: torch.device | str = "meta") -> Tensor:
        """An uninitialised plain tensor with the shape, strides and dtype that one process would hold."""
        if self._strides:
            return torch.empty_strided(self.shape, self._strides, dtype=self.dtype, device=device)
        if not self._local.is_contiguous():
            order = sorted(range(self.ndim), key=lambda dim: -self._local.stride()[dim])
            return torch.empty_permuted(self.shape, order, dtype=self.dtype, device=device)
        return torch.empty(self.shape, dtype=self.dtype, device=device)

    def __getattr__(self, name: str) -> Any:
        """A parameter of a subclass keeps that class's methods and properties."""
        cls = vars(self).get("_plain_class", Tensor)
        members = [vars(base)[name] for base in cls.__mro__ if name in vars(base)]
        if not members or hasattr(Tensor, name):
            return object.__getattribute__(self, name)  # which raises the error that led here
        return members[0].__get__(self, cls) if hasattr(members[0], "__get__") else members[0]

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        grad = ", requires_grad=True" if self.requires_grad else ""
        device = "" if self.is_cpu else f", device='{self.device}'"
        values = f", value={self._local.item()}" if self._prints_value() else ""
        return f"DTensor({str(self.dtype).removeprefix('torch.')}{self.sharding}{values}{device}{grad})"

    def _prints_value(self) -> bool:
        return self.ndim == 0 and self.sharding.is_replicated and not self.is_meta and self._owner is None

    def __format__(self, spec: str) -> str:
        if self.ndim == 0 and (spec or self._prints_value()):
            return format(self.item(), spec)
        return object.__format__(self, spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError(f"{self!r} cannot be pickled, since this rank has only a part. Use sm.save or full_tensor().")

    __create_write_items__ = dcp.write_items
    __create_chunk_list__ = dcp.chunks_to_read
    __get_tensor_shard__ = dcp.piece_at

    def __deepcopy__(self, memo: dict[int, Any]) -> DTensor:
        if not self.is_leaf:
            raise RuntimeError("Only graph leaves can be deep-copied. Call detach() first.")
        values: Any = self.detach().clone()
        twin = memo[id(self)] = wrap(shard_as(values, self.sharding, "deepcopy").contiguous(), self.sharding)
        twin.requires_grad_(self.requires_grad)
        twin._provenance = values._provenance
        if self._provenance is not None and isinstance(self, torch.nn.Parameter):  # It belongs to a copy of the model.
            twin._provenance = Provenance.new(copy.deepcopy(self._provenance.history, memo), self._provenance.value)
        twin.__dict__.update(copy.deepcopy({k: v for k, v in self.__dict__.items() if k not in STATE}, memo))
        if self.grad is not None and not isinstance(self, torch.nn.Parameter):
            twin.grad = copy.deepcopy(self.grad, memo)
        return twin

    # Autograd

    @property  # type: ignore[override]
    def requires_grad(self) -> bool:
        return self._local.requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self._local.requires_grad = value
        mirror(self)

    def requires_grad_(self, requires_grad: bool = True) -> DTensor:  # type: ignore[override]
        self._local.requires_grad_(requires_grad)
        return mirror(self)

    def detach_(self) -> DTensor:
        self._local = self._local.detach()
        return mirror(self)

    @property  # type: ignore[override]
    def grad(self) -> DTensor | None:
        if self._owner is not None:
            self._owner.settle()
        local, known = self._local.grad, self._gradient
        if known is None or known._local is not local:
            known = self._gradient = None if local is None else as_gradient(local, self.sharding, self._provenance)
        return known

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if self._owner is not None:
            self._owner.settle()
        if (provenance := self._provenance) is not None:
            provenance.cleared = provenance.history.clock
            if value is not None:
                record_assignment(provenance.of_gradient(), value)
        fits = isinstance(value, DTensor) and value.sharding is self.sharding.gradient
        fits = fits and (provenance is None or value._provenance is not None)  # type: ignore[union-attr]
        self._local.grad = None if value is None else shard_as(value, self.sharding.gradient, "grad")
        self._gradient = value if fits else None  # type: ignore[assignment]

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def retain_grad(self) -> None:
        self._local.retain_grad()

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> Any:
        layout, provenance = self.sharding, self._provenance

        def on_shard(local: Tensor | None) -> Tensor | None:
            changed = None if local is None else hook(as_gradient(local, layout, provenance))
            if changed is not None and provenance is not None:
                record_assignment(provenance.of_gradient(), changed)
            return None if changed is None else seed_for(changed, layout)

        on_shard.hook = hook  # type: ignore[attr-defined]
        return self._local.register_hook(on_shard)

    def register_post_accumulate_grad_hook(self, hook: Callable[[Tensor], None]) -> Any:
        reference, layout = weakref.ref(self), self.sharding

        def on_shard(local: Tensor) -> None:
            owner = reference()
            return hook(wrap(local, layout) if owner is None else owner)

        on_shard.hook = hook  # type: ignore[attr-defined]
        return self._local.register_post_accumulate_grad_hook(on_shard)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is private.ASKS_NUMBER:
            return args[0].item()
        if func is private.DETACHES:
            return _like(args[0], wrap(args[0]._local.detach(), args[0].sharding))
        if any(getattr(x, "_provenance", None) and x._provenance.memory is not None for x in flatten(args)):
            raise RuntimeError(
                f"{func} got a sharded model's weight from code that skips __torch_function__. This happens when the "
                "model is wrapped in DistributedDataParallel, as Trainer, accelerate and Lightning do by default. "
                "A sharded model averages its own gradients, so leave DDP out: use sm.trainer, sm.Accelerator, "
                "sm.LightningStrategy or sm.FabricStrategy. Give a C++ extension weight.full_tensor()."
            )
        raise RuntimeError(
            f"{func} got a DTensor from code that skips __torch_function__, such as a C++ extension. "
            "Pass it x.full_tensor(), or run it on the shards with sm.local_map."
        )


_SHARDS_FACTS = """
    dtype device layout itemsize is_leaf grad_fn retains_grad is_nested is_sparse is_quantized is_cpu is_cuda is_meta
"""
for _name in _SHARDS_FACTS.split():
    setattr(DTensor, _name, property(attrgetter(f"_local.{_name}")))


wrap: Callable[..., DTensor] = private.wrapping(DTensor)


def mirror(x: DTensor) -> DTensor:
    """Gives the wrapper its shard's `requires_grad`, which is all that PyTorch's C++ code sees."""
    with private.without_interception():
        Tensor.requires_grad.__set__(x, x._local.requires_grad)  # type: ignore[attr-defined]
    return x


def _like(source: DTensor, x: DTensor) -> DTensor:
    """`x`, which has the values of `source`, with its provenance too."""
    x._provenance = source._provenance
    return x


def record_assignment(target: Provenance, value: Tensor) -> None:
    """Records a write to a model's state that is no call, such as `p.grad = value`."""
    if target.memory is not None:
        history = target.history
        with history.writing():
            if type(value) is not DTensor:
                source = history.hash_operands("an assignment", [value], True)
            else:
                source = 0 if value._provenance is None else value._provenance.read()
            history.record(hash((target.value, source)), [target])


def rebind(x: Tensor, local: Tensor, layout: Layout) -> None:
    """Makes `x` the DTensor with this shard, keeping its identity."""
    private.swap(x, wrap(local, layout))
    x.__dict__.update(_local=local, sharding=layout, _strides=None, _gradient=None, _aliases=None)


def shard_as(value: Tensor, layout: Layout, label: str) -> Tensor:
    """This rank's shard of `value` under `layout`, differentiably. A plain tensor counts as replicated."""
    if value.shape != layout.shape:
        raise RuntimeError(f"{label} needs a tensor of shape {list(layout.shape)}, but got {list(value.shape)}.")
    if not isinstance(value, DTensor):
        return route(layout.replicated, layout)(value, label)
    if value.sharding is layout:
        return value._local
    mesh = DeviceMesh.joint([layout.mesh, value.mesh])
    return route(value.sharding.on(mesh), layout.on(mesh))(value._local, label)


def local_of(x: Tensor) -> Tensor:
    """This rank's shard of a DTensor, or a plain tensor itself."""
    return x._local if isinstance(x, DTensor) else x


def shards_of(values: Iterable[Any]) -> list[Any]:
    """These values with the shard in place of each DTensor."""
    return [x._local if type(x) is DTensor else x for x in values]


def seed_for(gradient: Tensor, layout: Layout) -> Tensor:
    """What autograd needs as the gradient of a shard under `layout`."""
    local = shard_as(gradient, layout.gradient, "gradient")
    # Going the way that a gradient would keeps second derivatives right.
    return route(layout, layout.gradient).reverse(local, "gradient") if layout.is_partial else local


def as_gradient(local: Tensor, layout: Layout, of: Provenance | None = None) -> DTensor:
    """The inverse of `seed_for`. `of` is the provenance of the tensor whose gradient this is."""
    if layout.is_partial:
        local = route(layout.gradient, layout).reverse(local, "gradient")
    gradient = wrap(local, layout.gradient)
    if of is not None:
        gradient._provenance = of.of_gradient()
    return gradient
