"""`FSDP`: shards a model, and passes for it."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from torch import nn

from shardmesh._torch.autograd import share_contents
from shardmesh._torch.dispatch import without_modes
from shardmesh.comm import Group
from shardmesh.errors import CommunicationError
from shardmesh.layout import DeviceMesh
from shardmesh.parallel.fsdp.config import FSDPConfig
from shardmesh.parallel.fsdp.copies import Memo, reduced
from shardmesh.parallel.fsdp.plan import FSDPPlan
from shardmesh.parallel.fsdp.sharding import Sharding
from shardmesh.quantised.layers import put_together, taking_apart


class FSDP(nn.Module):
    """Shards `model` in place over a mesh or group, by default the world. Every rank of it makes this call.

    A mesh of two axes replicates over the first and shards over the second. Parameters keep their identity and their
    names, and start from the first rank's values. Gradients are averaged over the ranks. Attributes of the model
    pass through; `module` is the model itself.
    """

    module: nn.Module
    plan: FSDPPlan
    mesh: DeviceMesh
    _sharding: Sharding | None

    @without_modes()  # It may be called inside `empty_init`.
    def __init__(
        self, model: nn.Module, config: FSDPConfig | None = None, mesh: DeviceMesh | Group | None = None
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"FSDP shards an nn.Module, but got {type(model).__name__}.")
        if not isinstance(config, FSDPConfig | None):
            raise TypeError(f"FSDP's second argument is an FSDPConfig, not {type(config).__name__}. A mesh is mesh=.")
        if not isinstance(mesh, DeviceMesh | Group | None):
            raise TypeError(f"FSDP's mesh is an sm.DeviceMesh or sm.Group, not {type(mesh).__module__}'s {mesh!r}.")
        mesh = mesh if isinstance(mesh, DeviceMesh) else DeviceMesh({"dp": -1}, group=mesh)
        if mesh.ndim > 2:
            raise ValueError(
                f"FSDP takes a mesh of one axis, or of two (replicate, then shard), but got {mesh}. "
                'Pass the data-parallel axes alone, as in mesh["dp"], or give the whole mesh to sm.shard.'
            )
        with taking_apart(model):
            sharding = Sharding(model, config or FSDPConfig(), mesh)
        sharding.equalise_buffers()
        self._wrap(sharding)

    def _wrap(self, sharding: Sharding) -> "FSDP":
        super().__init__()
        del vars(self)["training"]
        vars(self).update(module=sharding.model, plan=sharding.plan, mesh=sharding.mesh, _sharding=sharding)
        share_contents(self, sharding.model)
        sharding.wrapper = self
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return reduced(self, self._copy)

    def _copy(self, memo: Memo) -> "FSDP":
        twin = memo[id(self)] = object.__new__(type(self))  # the model may refer back to its wrapper
        return twin._wrap(copy.deepcopy(self._open(), memo))

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        sharding = self._open()
        # The model may have a `__call__` of its own, which belongs to the same call.
        with sharding.entry.enter(sharding.model_point, args, kwargs) as call:
            return sharding.entry.leave(call, self.module(*call.args, **call.kwargs))

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Backward passes in here keep whole gradients on each rank, to be averaged with the next one outside."""
        return self._open().entry.no_sync()

    def close(self) -> None:
        """Makes `module` an ordinary model again, with whole weights and gradients. Every rank calls it."""
        if self._sharding is not None:
            self._sharding.close()
            put_together(self.module)
            vars(self)["_sharding"] = None

    def __enter__(self) -> "FSDP":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # If only this rank failed, closing fails too, and must not hide the cause.
        with contextlib.suppress(*([CommunicationError] if kind else [])):
            self.close()

    def __getattr__(self, name: str) -> Any:
        if "module" not in vars(self) or name == "__deepcopy__":
            return super().__getattr__(name)
        return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "module" in vars(self) and name != "forward" and not name.startswith("_"):
            setattr(self.module, name, value)
        else:
            super().__setattr__(name, value)

    def train(self, mode: bool = True) -> "FSDP":
        self.module.train(mode)
        return self

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]  # type: ignore[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.module)  # type: ignore[call-overload]

    def __len__(self) -> int:
        return len(self.module)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self.module)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.named_modules(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def _open(self) -> Sharding:
        if self._sharding is None or self._sharding.schedule.closed:
            raise RuntimeError("This FSDP wrapper is closed. Call the model itself, which is its `module`.")
        return self._sharding
