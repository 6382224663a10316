"""A model's tensors: their names, the part of each tensor that this rank holds, and how to fill that."""

import contextlib
import itertools
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from shardmesh._torch.tensor import swap
from shardmesh.comm import Group
from shardmesh.comm.agreement import together
from shardmesh.deferred.sources import Source, whole_box
from shardmesh.layout import Box, Layout
from shardmesh.tensor import DTensor, become, local_of

INITIAL_VALUE = "_shardmesh_initial_value"
"""The attribute in which a parameter from `empty_init` remembers its initial value."""

_COMPILED = "_orig_mod"
_known_pieces: weakref.WeakKeyDictionary[Layout, list[tuple[Box, Box]]] = weakref.WeakKeyDictionary()


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside FSDP, DistributedDataParallel and torch.compile."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected the model, an nn.Module, but got {type(model).__name__}.")
    inner = next(model.named_modules())[1]
    inner = dict(inner.named_children()).get(_COMPILED, inner)
    if isinstance(inner, nn.parallel.DistributedDataParallel):
        inner = inner.module
    return model if inner is model else unwrap(inner)


def plain_name(name: str) -> str:
    """Compiling a layer renames its parameters, which must not change a checkpoint."""
    return name.replace(f"{_COMPILED}.", "")


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Every parameter and buffer, persistent or not, under its first name."""
    return {plain_name(name): x for name, x in itertools.chain(model.named_parameters(), model.named_buffers())}


def shard_of(tensor: Tensor) -> tuple[Tensor, list[tuple[Box, Box]]]:
    """What this rank holds, and the pairs (global box, local box) that make it up."""
    if isinstance(tensor, DTensor):
        return tensor._local.detach(), _pieces(tensor.sharding)
    box = whole_box(tensor.shape)
    return tensor.detach(), [(box, box)] if tensor.numel() else []


def _pieces(layout: Layout) -> list[tuple[Box, Box]]:
    return _known_pieces.get(layout) or _known_pieces.setdefault(layout, layout.pieces())


def listed(names: Iterable[str], most: int = 8) -> str:
    names = list(names)
    return ", ".join(map(repr, names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")


def allocate(model: nn.Module, device: torch.device | str | None) -> None:
    """Gives memory, in place, to whatever has none, and moves the rest off the CPU. Under FSDP this is collective.

    The device is FSDP's own, or else `device`, that of the other parameters, or the default one.
    """
    tensors = tensors_of(model).values()
    if device is None and not any(x.is_meta for x in tensors):
        return
    device = device or next((p.device for p in model.parameters() if not p.is_meta), torch.get_default_device())
    device = torch.device("cpu" if torch.device(device).type == "meta" else device)
    kept = [x for x in tensors if isinstance(x, DTensor) and x._owner is not None]
    for owner in dict.fromkeys(x._owner for x in kept if x.is_meta):
        owner.allocate(device)  # type: ignore[union-attr]
    if kept:  # Buffers go where FSDP computes, which under offloading only the buffers that it has moved tell.
        device = next((x.device for x in (*model.buffers(), *kept) if not x.is_meta and not x.is_cpu), device)
    for x in tensors:
        vars(x).pop(INITIAL_VALUE, None)
        if x.is_meta or (x.is_cpu and getattr(x, "_owner", None) is None):
            move(x, device)


def move(tensor: Tensor, device: torch.device) -> None:
    """Moves a tensor in place. One from the meta device gets uninitialised memory."""
    local = local_of(tensor)
    if local.device != device:
        local = torch.empty_like(local, device=device) if local.is_meta else local.detach().to(device)
        if isinstance(tensor, DTensor):
            become(tensor, local, tensor.sharding)
        else:
            replace(tensor, local)


def replace(tensor: Tensor, value: Tensor, cls: type[Tensor] | None = None) -> None:
    """Gives a plain tensor other memory. It keeps its identity, so ties and optimizers are not disturbed."""
    value = value.detach().requires_grad_(tensor.requires_grad)
    value.__class__ = cls or type(tensor)
    swap(tensor, value)


def fill_all(pairs: list[tuple[Tensor, Source]], group: Group, label: str) -> None:
    """Fills live tensors, on every rank of `group`. It empties `pairs`, so that each source is freed after its turn."""

    def run() -> None:
        pairs.reverse()
        while pairs:
            fill(*pairs.pop())

    with contextlib.ExitStack() as stack:
        for owner in dict.fromkeys(x._owner for x, _ in pairs if isinstance(x, DTensor)):
            if owner is not None:
                stack.enter_context(owner.writing())
        together(group, label, run)


def fill(tensor: Tensor, source: Source) -> None:
    """Reads this rank's part of `source` into `tensor`."""
    local, pieces = shard_of(tensor)
    with torch.inference_mode(local.is_inference()):
        for box, part in pieces:
            out = local if len(pieces) == 1 else local[part]
            if 0 in out.stride():  # An expanded buffer, such as position ids, has one element for many.
                lengths = [length if stride else 1 for length, stride in zip(out.shape, out.stride())]
                box = tuple(slice(side.start, side.start + length) for side, length in zip(box, lengths))
                out = out[whole_box(lengths)]
            source.read(box, out)
    if not local.is_inference():
        torch.autograd.graph.increment_version(local)
