"""From plain tensors, parameters and functions to distributed ones, and back."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh._nested import tensors_in
from shardmesh._torch import tensor as private
from shardmesh._torch.dispatch import without_modes
from shardmesh.layout import DeviceMesh, Layout, Placement
from shardmesh.tensor.dtensor import STATE, DTensor, rebind, shard_as, wrap
from shardmesh.tensor.partials import leave_partial
from shardmesh.tensor.routes import Split, route

Placements = Sequence[Placement]


@private.hide_from_compiler
@without_modes()  # It may be called inside `empty_init`.
def distribute(full: Tensor, mesh: DeviceMesh, placements: Placements) -> DTensor:
    """A DTensor with the values of the first rank's `full`. It is a leaf, and requires grad if `full` does.

    The other ranks' tensors give only the shape, dtype and device, which must agree.
    """
    if isinstance(full, DTensor) or not isinstance(full, Tensor):
        raise TypeError(f"distribute takes a plain tensor, not a {type(full).__name__}. A DTensor has redistribute().")
    layout = Layout(mesh, placements, full.shape)
    group, values = mesh.group(), full.detach()
    group.agree(f"{full.dtype}{layout}{', requires_grad' * full.requires_grad}", label="distribute")
    shard = layout.placements[0]
    if mesh.ndim == 1 and shard.shard_dim is not None and not full.is_meta:
        split = Split(group, shard.shard_dim, layout.cut(0))
        source = split.by_rank(values) if group.rank == 0 else None
        local = group.scatter(source, 0, split.dim, sizes=split.sizes, label="distribute")
    else:
        local = shard_as(values if full.is_meta else group.broadcast(values, label="distribute"), layout, "distribute")
        local = local.clone(memory_format=torch.contiguous_format)
    return wrap(local.detach().requires_grad_(full.requires_grad), layout)


def become(parameter: Tensor, local: Tensor, layout: Layout) -> None:
    """Turns a parameter or buffer, plain or not, into the DTensor with this shard, in place.

    It keeps its identity, `requires_grad`, attributes, hooks and gradient. `local` is the leaf that autograd sees.
    It has no owner afterwards.
    """
    if local.shape != layout.local_shape:
        raise ValueError(f"This rank's part of {layout} has shape {list(layout.local_shape)}, not {list(local.shape)}.")
    grad, hooks = _gradient(parameter, layout.shape), _hooks(parameter)
    local = (local if local.is_leaf and type(local) is Tensor else local.detach()).requires_grad_(
        parameter.requires_grad
    )
    if grad is not None:
        local.grad = shard_as(grad, layout.gradient, "gradient").to(local, copy=True)
    if not isinstance(parameter, DTensor):
        parameter.__dict__["_plain_class"] = type(parameter)
    if isinstance(parameter, nn.Parameter):
        private.mark_parameter(parameter)
    rebind(parameter, local, layout)
    parameter.__dict__.pop("_owner", None)
    _register(parameter, *hooks)


def unbecome(parameter: DTensor, plain: Tensor) -> None:
    """The inverse of `become`: `parameter` turns into a plain tensor on the memory of `plain`.

    If it has a gradient, that is gathered, and so every rank must call this.
    """
    grad, hooks = _gradient(parameter, plain.shape), _hooks(parameter)
    cls = parameter.__dict__.get("_plain_class", nn.Parameter if isinstance(parameter, nn.Parameter) else Tensor)
    replacement = plain.detach().as_subclass(cls).requires_grad_(parameter.requires_grad)
    if grad is not None:
        replacement.grad = grad.full_tensor().to(plain)
    private.swap(parameter, replacement)
    for name in STATE:
        parameter.__dict__.pop(name, None)
    _register(parameter, *hooks)


def _gradient(parameter: Tensor, shape: torch.Size) -> Any:
    grad = parameter.grad
    return None if grad is None or grad.is_meta or grad.shape != shape else grad.detach()


def _hooks(parameter: Tensor) -> list[list[Any]]:
    """The user's hooks, which still obey their handles. Any that were put directly on a shard stay behind."""

    def carried(table: dict[int, Any], key: int, hook: Any) -> Any:
        return lambda value: hook(value) if key in table else None

    plain = not isinstance(parameter, DTensor)
    tables = private.gradient_hooks(parameter if plain else parameter._local)  # type: ignore[attr-defined]
    return [
        [carried(t, k, fn if plain else fn.hook) for k, fn in t.items() if plain or hasattr(fn, "hook")] for t in tables
    ]


def _register(parameter: Tensor, before: list[Any], after: list[Any]) -> None:
    if parameter.requires_grad:
        for hook in before:
            parameter.register_hook(hook)
        for hook in after:
            parameter.register_post_accumulate_grad_hook(hook)


def local_map(
    fn: Callable[..., Any],
    in_placements: Sequence[Placements | None],
    out_placements: Placements | Sequence[Placements | None],
) -> Callable[..., Any]:
    """Turns a function of shards into a function of DTensors.

    Args:
        in_placements: For each positional argument, the placements that it is moved to first, or None to pass it
            as it is. A plain tensor counts as replicated. Keyword arguments are passed as they are.
        out_placements: The placements of the result; for a tuple of results, those of each, or None to leave it.

    A replicated argument has its gradient summed over the axes on which the results are sharded or partial.
    """
    ins, outs = _one_for_each(in_placements), _one_for_each(out_placements)
    name = getattr(fn, "__name__", "local_map")

    @private.hide_from_compiler
    @functools.wraps(fn)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        if len(args) != len(ins):
            raise ValueError(f"{name} got {len(args)} positional arguments, but in_placements has {len(ins)} entries.")
        operands = [x for x in tensors_in(args, {}) if isinstance(x, DTensor)]
        if not operands:
            return fn(*args, **kwargs)
        for owner in dict.fromkeys(x._owner for x in operands if x._owner is not None):
            if (result := owner.intercept(mapped, args, kwargs)) is not NotImplemented:
                return result
        for x in operands:
            if x._owner is not None:
                x._owner.hand_out(x)
        mesh = DeviceMesh.joint([x.mesh for x in operands])
        varying = {axis for out in outs for axis, p in enumerate(out or ()) if not p.is_replicate()}
        shards = [_shard(x, mesh, placements, varying, name) for x, placements in zip(args, ins)]
        result = fn(*shards, **kwargs)
        several = isinstance(result, tuple | list)
        results = result if several else [result]
        if len(results) != len(outs):
            raise ValueError(f"{name} returned {len(results)} results, but out_placements has {len(outs)} entries.")
        wrapped = [y if out is None else _result(y, mesh, out, varying, name) for y, out in zip(results, outs)]
        return getattr(result, "_make", type(result))(wrapped) if several else wrapped[0]

    return mapped


def _one_for_each(placements: Any) -> list[Placements | None]:
    single = placements is None or any(isinstance(p, Placement) for p in placements)
    return [placements] if single else list(placements)


def _shard(x: Any, mesh: DeviceMesh, placements: Placements | None, varying: set[int], name: str) -> Any:
    if placements is None or not isinstance(x, Tensor):
        return x
    target = Layout(mesh, placements, x.shape)
    summed = tuple(axis for axis in sorted(varying) if axis < mesh.ndim and target.placements[axis].is_replicate())
    source, local = (x.sharding.on(mesh), x._local) if isinstance(x, DTensor) else (target.replicated, x)
    return leave_partial(route(source, target, summed)(local, name), target)


def _result(local: Tensor, mesh: DeviceMesh, placements: Placements, varying: set[int], name: str) -> DTensor:
    result = DTensor.from_local(local, mesh, placements)
    copies = [axis for axis in varying if result.placements[axis].is_replicate()]
    if copies and result.requires_grad:
        # The arguments' gradients are summed over these axes for another result, which would count this one twice.
        count = mesh.group(*copies).size
        result._local.register_hook(lambda grad: None if grad is None else grad / count)
    return result
