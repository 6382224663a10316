"""One parameter, for life: its shard, and what it takes to see it whole.

These are the tensors that stand for one parameter, and what this package calls them:

    parameter   The user's `nn.Parameter`, which has become a DTensor. Optimizers and checkpoints see only this.
    shard       This rank's rows of it, in its own dtype: `Weight.local`. It is the autograd leaf, with the gradient.
    whole       All rows. Under tensor parallelism that is still only this rank's share of the columns or heads.
    master      A whole in the parameter's own dtype, where `compute_dtype` is another.
    gathered    What a module computes on: a whole in `compute_dtype`, on the device of the computation.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardmesh._torch.tensor import storage_id
from shardmesh.comm import Group
from shardmesh.layout import DeviceMesh, Layout
from shardmesh.parallel.fsdp.groups import Groups
from shardmesh.parallel.fsdp.plan import ParameterPlan
from shardmesh.tensor import DTensor, become, local_of, unbecome, wrap
from shardmesh.tensor.dtensor import STATE

# The attributes that make a tensor a sharded or a gathered weight. All others are the user's.
_OWN_ATTRIBUTES = STATE | {"_is_param", "_weight"}


class Weight:
    """What FSDP knows of one parameter."""

    def __init__(
        self,
        index: int,
        parameter: nn.Parameter,
        plan: ParameterPlan,
        mesh: DeviceMesh,
        groups: Groups,
        compute_dtype: torch.dtype,
    ) -> None:
        """`mesh` has the axes that the plan names, and `groups` their ranks."""
        self.groups = groups
        self.index = index
        # Those of its ranks that share a batch, if several do. Each may bring a part of that batch's gradient.
        self.same_batch: Group | None = None
        self.parameter = parameter
        self.plan = plan
        self.compute_dtype = compute_dtype
        self.device = parameter.device  # where it computes, which is not where an offloaded shard lives
        self.inner = parameter.sharding if isinstance(parameter, DTensor) else None
        self.shape = self.local.shape
        self.parameter_class: type[Tensor] = vars(parameter).get("_plain_class", type(parameter))
        self.first_row = sum((plan.rows or ())[: groups.shards.rank])  # of this rank's shard
        # Set where the whole weight can be read with no collective: shared memory, a replica, or a lone rank.
        self.whole: Tensor | None = None
        self.is_shared = False  # whether that is shared memory
        # In shared memory under mixed precision, the copy in `compute_dtype`, while it is up to date.
        self.converted: Tensor | None = None
        self.is_exposed = False  # whether the user has had the shard, and so may write it unseen at any time
        self.aliases: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # of gathered tensors
        # While it is sharded, `Schedule.rewrite` for this weight.
        self.rewrite: Callable[[Callable[[Tensor], None], bool], Tensor | None] | None = None

        placements = [plan.placements[axis] for axis in mesh.names]
        self.layout = self.inner.nest(mesh, placements) if self.inner else Layout(mesh, placements, plan.shape)

    @property
    def local(self) -> Tensor:
        """What this rank holds: the autograd leaf with the gradient and the hooks."""
        return local_of(self.parameter)

    @property
    def travels(self) -> bool:
        """Whether gathering it moves data from other ranks or from host memory."""
        return self.whole is None or self.whole.device != self.device

    @property
    def reads_in_place(self) -> bool:
        return self.converted is not None or not (self.travels or self.plan.dtype is not self.compute_dtype)

    def own_rows(self, whole: Tensor) -> Tensor:
        return whole if self.plan.rows is None else whole.narrow(0, self.first_row, self.layout.local_shape[0])

    def read(self) -> Tensor:
        """The gathered weight, where that takes no collective."""
        assert self.whole is not None
        return self.for_compute(self.whole) if self.converted is None else self.converted

    def for_compute(self, tensor: Tensor) -> Tensor:
        if tensor.dtype is self.compute_dtype and tensor.device == self.device:
            return tensor
        return tensor.to(self.device, non_blocking=True).to(self.compute_dtype)

    def for_module(self, gathered: Tensor) -> Tensor:
        """What a module sees in the parameter's place. It has the parameter's attributes."""
        result = gathered
        if self.inner is not None:
            result = wrap(gathered, self.inner)
            vars(result).update(_plain_class=self.parameter_class, _is_param=True)
        vars(result).update(_users_attributes(self.parameter))
        return result

    def take_back(self, lent: Tensor) -> None:
        """Keeps the attributes that forward has set on a result of `for_module`."""
        vars(self.parameter).update(_users_attributes(lent))

    def overwrite(self, master: Tensor) -> None:
        """Gives the shard, and each copy that lasts, a new value. Autograd does not hear of it."""
        self.local.data.copy_(self.own_rows(master))
        for copy in (self.whole, self.converted):
            if copy is not None:
                copy.data.copy_(master)

    def move_to_private_memory(self) -> None:
        """Moves the shard out of shared memory, with the views of it that DTensors hold. Each stays the same object."""
        local = self.local
        shared, start = storage_id(local), local.storage_offset() * local.itemsize
        views = [local_of(alias) for alias in (vars(self.parameter).get("_aliases") or {}).values()]
        with torch.inference_mode(False):
            private = local.detach().clone().untyped_storage()
            for view in (local, *views):
                if storage_id(view) == shared:
                    offset = view.storage_offset() - start // view.itemsize if view.numel() else 0
                    moved = torch.empty(0, dtype=view.dtype, device="cpu").set_(
                        private, offset, view.shape, view.stride()
                    )  # type: ignore[call-overload]
                    view.data = moved.conj() if view.is_conj() else moved

    def unshard(self, parameter: Any, whole: Tensor) -> None:
        """Makes the parameter, or a copy of it, what it was before FSDP, with this value."""
        parameter._owner = None
        if self.inner is None:
            unbecome(parameter, whole)
        else:
            become(parameter, whole, self.inner)


def _users_attributes(tensor: Tensor) -> dict[str, Any]:
    attributes = vars(tensor)
    return {name: attributes[name] for name in attributes.keys() - _OWN_ATTRIBUTES}
