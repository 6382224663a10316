"""`shard` carries out a plan, `unshard` undoes it, and `accumulate` runs several batches."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import TypeVar

from torch import Tensor, nn

from shardmesh._torch.dispatch import without_modes
from shardmesh.comm import Group, init
from shardmesh.comm.agreement import raising_together
from shardmesh.layout import DeviceMesh
from shardmesh.parallel.context.apply import cut_sequences
from shardmesh.parallel.entry import Entry
from shardmesh.parallel.equal import require_same_model
from shardmesh.parallel.fsdp import FSDP, FSDPConfig
from shardmesh.parallel.fsdp.checks import check_model
from shardmesh.parallel.fsdp.sharding import Sharding
from shardmesh.parallel.fsdp.units import find_blocks
from shardmesh.parallel.head import defer_logits, find_head
from shardmesh.parallel.planning import complete, make_plan
from shardmesh.parallel.tp.apply import split_model
from shardmesh.parallel.tp.plan import KINDS, Kind
from shardmesh.quantised import put_together, taking_apart
from shardmesh.tensor import DTensor, histories_of

M = TypeVar("M", bound=nn.Module)
B = TypeVar("B")

_ATTRIBUTES = ("sharding_plan", "sharding_mesh", "no_sync")


@without_modes()  # It may be called inside `empty_init`.
def shard(
    model: M,
    mesh: DeviceMesh | Group | Mapping[str, int] | None = None,
    config: FSDPConfig | None = None,
    *,
    tp_plan: Mapping[str, str] | None = None,
    compile: bool = False,
) -> M:
    """Shards `model` in place over `mesh`, and returns the model itself. Every rank of the mesh makes this call.

    Parameters keep their identity, names and global shapes, and start from the first rank's values. The model gains
    `sharding_plan`, `sharding_mesh` and `no_sync()`.

    Args:
        mesh: A mesh, or the sizes to make one from; by default `{"dp": -1}`. An axis's name says what it splits.
        config: Precision, recomputation and storage. It applies on every mesh.
        tp_plan: Maps name patterns to styles, as for `parallelize`. None finds a plan.
        compile: Compiles the model's repeated blocks.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"sm.shard shards an nn.Module, but got {type(model).__name__}.")
    if not isinstance(config, FSDPConfig | None):
        raise TypeError(f"sm.shard's third argument is an sm.FSDPConfig, not {type(config).__name__}.")
    config, mesh = config or FSDPConfig(), as_mesh(mesh)
    sizes = dict(zip(mesh.names, mesh.shape))
    with contextlib.ExitStack() as stack:
        with raising_together(mesh.group(), "shard"):
            if any(Entry.of(module) is not None and "sharding_plan" in vars(module) for module in model.modules()):
                raise ValueError(f"This {type(model).__name__} is sharded already. Call sm.unshard(model) first.")
            stack.enter_context(taking_apart(model))
            check_model(model)
            plan = make_plan(model, sizes, config, tp_plan, dict(zip(mesh.names, mesh.coords)))
        facts = {name: f"{entry.dtype}{list(entry.shape)}, {entry.stored}" for name, entry in plan.items()}
        require_same_model(mesh.group(), "shard", {"the mesh": str(plan.mesh), **facts})

    whole = mesh if complete(sizes, config) == sizes else DeviceMesh(plan.mesh, mesh.group())
    blocks = find_blocks(model, config)
    head_name, head = find_head(model, blocks) or ("", None)
    if plan.tensor_parallel is not None:
        split_model(model, whole["tp"], plan.tensor_parallel)
    tp_style = plan.tensor_parallel.layers.get(head_name) if plan.tensor_parallel else None
    if head is not None and (tp_style is None or KINDS[tp_style] is Kind.COLUMN):
        defer_logits(model, head)
    if sizes.get("cp", 1) > 1:
        cut_sequences(model, whole, blocks, head)
    if plan.fsdp is not None:
        Sharding(model, config, whole[tuple(plan.fsdp.mesh)], plan.fsdp).equalise_buffers()
    entry = Entry.of(model)
    assert entry is not None
    vars(model).update(zip(_ATTRIBUTES, (plan, mesh, entry.no_sync)))
    for block in blocks if compile else ():
        block.compile()
    return model


def as_mesh(mesh: DeviceMesh | Group | Mapping[str, int] | None) -> DeviceMesh:
    """The mesh that an argument stands for. It starts the job if need be."""
    if isinstance(mesh, DeviceMesh):
        return mesh
    if isinstance(mesh, Group):
        return DeviceMesh({"dp": -1}, mesh)
    if not isinstance(mesh, Mapping | None):
        raise TypeError(f'A mesh is an sm.DeviceMesh or a dict such as {{"dp": -1, "tp": 2}}, not {mesh!r:.80}.')
    return DeviceMesh({"dp": -1} if mesh is None else mesh, init())


def unshard(model: M) -> M:
    """Makes `model` an ordinary one again, in place, with whole weights and gradients. Every rank calls it.

    An optimizer that has stepped keeps its sharded state, so make a new one.
    """
    if isinstance(model, FSDP):
        model.close()
        return unshard(model.module)  # type: ignore[return-value]
    for module in list(model.modules()):
        if (entry := Entry.of(module)) is not None:
            entry.undo_all(module)
            for name in _ATTRIBUTES:
                vars(module).pop(name, None)
    if histories_of(list(model.parameters())):
        raise ValueError(
            f"This {type(model).__name__} was sharded as a part of another model, such as a PEFT wrapper. "
            "Call sm.unshard on that one, before you take it apart."
        )
    put_together(model)
    return model


def accumulate(model: nn.Module, loss_fn: Callable[[B], Tensor], batches: Iterable[B]) -> list[Tensor]:
    """Means `for batch in batches: loss_fn(batch).backward()`, and returns the detached losses.

    It keeps weights gathered from one batch to the next and reduces their gradients once, where memory allows.
    """
    losses = []
    steps = [step for entry in filter(None, map(Entry.of, model.modules())) for step in entry.steps]
    last = len(batches) - 1 if isinstance(batches, Sized) else None
    with contextlib.ExitStack() as stack:
        for step in steps:
            stack.enter_context(step.accumulating())
        for index, batch in enumerate(batches):
            for step in steps if index == last else ():
                step.last_batch()
            loss = loss_fn(batch)
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                raise TypeError(f"sm.accumulate's loss_fn must return a tensor of one element, but gave {loss!r:.80}.")
            loss.backward()
            losses.append(loss.detach().full_tensor() if isinstance(loss, DTensor) else loss.detach())  # type: ignore[attr-defined]
    return losses
