"""`sm.Accelerator`, which `sm.trainer` uses too. See Note [Data ranks]."""

import contextlib
import copy
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import accelerate
import torch
from accelerate.data_loader import DataLoaderDispatcher
from accelerate.scheduler import AcceleratedScheduler
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DDPCommunicationHookType, parse_flag_from_env, recursively_apply
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from shardmesh._nested import map_tensors
from shardmesh.checkpoint import load, save
from shardmesh.comm import Group
from shardmesh.comm.agreement import all_gather_json, raising_together
from shardmesh.integrations.frameworks.compatibility import refuse, require_methods
from shardmesh.integrations.frameworks.sharder import MeshLike, Sharder, no_sync
from shardmesh.integrations.frameworks.whole import accept_whole_state, gather_rows, whole, whole_on_host
from shardmesh.layout import DeviceMesh
from shardmesh.parallel.fsdp import FSDPConfig

T = TypeVar("T")

require_methods(AcceleratorState, "accelerate", _reset_state="")

STATE_FOLDER = "sharded_state"
"""The checkpoint of `sm.save` inside a framework's own."""

OTHER_SHARDING = "shardmesh shards the model itself: leave that out, and choose with the mesh and the FSDPConfig."
ONE_FOLDER = "All ranks write one checkpoint, so use a folder that every host shares."
_OTHER_PLUGINS = ("deepspeed_plugin", "deepspeed_plugins", "fsdp_plugin", "megatron_lm_plugin", "torch_tp_plugin")
_LAUNCHER_FLAGS = [f"ACCELERATE_USE_{name}" for name in ("DEEPSPEED", "FSDP", "MEGATRON_LM", "PARALLELISM_CONFIG")]


class Accelerator(accelerate.Accelerator):
    """accelerate's `Accelerator`, whose `prepare` shards models over `mesh` under `config`.

    `num_processes`, `process_index`, loaders, `gather` and `reduce` refer to the ranks that take distinct batches.
    """

    def __init__(self, mesh: MeshLike | Sharder = None, config: FSDPConfig | None = None, **kwargs: Any) -> None:
        given = kwargs | {flag: parse_flag_from_env(flag) for flag in _LAUNCHER_FLAGS}
        others = (*_OTHER_PLUGINS, "parallelism_config", *_LAUNCHER_FLAGS)
        refuse("sm.Accelerator", given, dict.fromkeys(others, OTHER_SHARDING))
        self.sharder = mesh if isinstance(mesh, Sharder) else Sharder(mesh, config)
        world = self.sharder.join()
        if PartialState._shared_state and not describes(PartialState(), world):
            AcceleratorState._reset_state(reset_partial_state=True)
        # Without `cpu`, accelerate takes each process on a host with no GPU for a job of its own.
        super().__init__(**kwargs | {"cpu": kwargs.get("cpu") or not torch.cuda.is_available()})
        if not describes(self.state, world):
            raise RuntimeError(
                f"The job has {world.size} ranks, but accelerate sees {self.state.num_processes}. "
                "Set LOCAL_RANK beside RANK and WORLD_SIZE, as torchrun does."
            )
        given = {
            "mixed_precision='fp8'": self.mixed_precision == "fp8",
            "comm_hook": self.ddp_handler and self.ddp_handler.comm_hook != DDPCommunicationHookType.NO,
            "save_on_each_node": self.project_configuration.save_on_each_node,
        }
        remedies = ("Use 'bf16'.", "Use FSDPConfig(reduce_dtype=...).", ONE_FOLDER)
        refuse("sm.Accelerator", given, dict(zip(given, remedies)))
        self._keeps_state_dict: bool | None = True  # None while nobody needs it

    @property
    def mesh(self) -> DeviceMesh:
        return self.sharder.mesh

    @property
    def num_processes(self) -> int:
        return self.mesh.data_size

    @property
    def process_index(self) -> int:
        return self.mesh.data_rank

    def data_state(self) -> PartialState:
        """A copy of accelerate's shared state, in which the processes are the data ranks."""
        state = copy.copy(PartialState())
        state.num_processes, state.process_index = self.num_processes, self.process_index
        return state

    # Preparing

    def prepare(self, *args: Any, device_placement: Sequence[bool | None] | None = None) -> Any:
        for model, placement in zip(args, device_placement or [None] * len(args)):
            if isinstance(model, nn.Module):  # First, since loaders follow its mesh, and optimizers its shards.
                self.shard(model, placement)
        return super().prepare(*args, device_placement=device_placement)

    def shard(self, model: nn.Module, device_placement: bool | None = None) -> None:
        """Does to a model only what `sm.shard` does, unless that has been done."""
        first = next(model.parameters(), None)
        moves = self.device_placement if device_placement is None else device_placement
        self.sharder.shard(model, self.device if moves or first is None or first.is_meta else first.device)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        self.shard(model, device_placement)
        # In evaluation mode accelerate adds mixed precision and compiling, but no DistributedDataParallel.
        return super().prepare_model(model, device_placement=False, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Optimizer:
        if not isinstance(optimizer, accelerate.optimizer.AcceleratedOptimizer) and isinstance(optimizer, Optimizer):
            accept_whole_state(optimizer)
        return super().prepare_optimizer(optimizer, device_placement=False)  # Its state lies where the shards do.

    def prepare_scheduler(self, scheduler: Any) -> AcceleratedScheduler:
        prepared = super().prepare_scheduler(scheduler)
        if prepared is not scheduler and not self.split_batches:
            prepared = self._schedulers[-1] = _Scheduler(prepared, self.num_processes)
        return prepared

    def prepare_data_loader(self, data_loader: DataLoader[Any], *args: Any, **kwargs: Any) -> DataLoader[Any]:
        self.sharder.share_random_state()
        return self.dispatch_to_data_ranks(super().prepare_data_loader(data_loader, *args, **kwargs))

    def skip_first_batches(self, dataloader: DataLoader[Any], num_batches: int = 0) -> DataLoader[Any]:
        return self.dispatch_to_data_ranks(super().skip_first_batches(dataloader, num_batches))

    def dispatch_to_data_ranks(self, loader: DataLoader[Any]) -> DataLoader[Any]:
        """A loader whose first process reads for all asks the shared state, not us, how many parts to cut."""
        if isinstance(loader, DataLoaderDispatcher):
            loader.state = self.data_state()
        return loader

    # Training

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        with no_sync(model):
            yield

    @contextlib.contextmanager
    def accumulate(self, *models: nn.Module) -> Iterator[None]:
        with super().accumulate(), contextlib.ExitStack() as stack:
            if not (self.sync_gradients or self.gradient_state.plugin_kwargs.get("sync_each_batch")):
                for model in models:
                    stack.enter_context(no_sync(model, only_if_gathered=True))
            yield

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        self.unscale_gradients()
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        norm = nn.utils.get_total_norm([x for p in parameters if (x := p.grad) is not None], norm_type)
        if max_norm != float("inf"):  # which is how Trainer asks for the norm alone
            nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        return whole(norm)

    def join_uneven_inputs(self, joinables: object, even_batches: bool | None = None) -> Any:
        raise ValueError("Every rank of a sharded model takes every step. Keep even_batches=True, or set drop_last.")

    # Collectives

    def gather(self, tensor: T) -> T:
        return gather_rows(self.sharder.data_group, tensor)

    def gather_object(self, items: Iterable[T]) -> list[T]:
        """`accelerate.utils.gather_object` over the data ranks."""
        return [item for part in self.sharder.data_group.all_gather_object(whole(items)) for item in part]

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if not use_gather_object and _has_only_tensors(input_data):
            return super().gather_for_metrics(input_data)
        if self.num_processes == 1:
            return whole(input_data)
        items, state = self.gather_object(input_data), self.gradient_state
        return items[: state.remainder] if state.end_of_dataloader and state.remainder > 0 else items

    def reduce(self, tensor: T, reduction: str = "sum", scale: float = 1.0) -> T:
        def reduce(x: Tensor) -> Tensor:
            op = "max" if reduction == "max" else "sum"
            result = self.sharder.data_group.all_reduce(whole(x.detach()), op, label="reduce")
            return result / self.num_processes if reduction == "mean" else result

        return map_tensors(reduce, tensor)

    def pad_across_processes(self, tensor: T, dim: int = 0, pad_index: int = 0, pad_first: bool = False) -> T:
        return super().pad_across_processes(whole(tensor), dim, pad_index, pad_first)

    def split_between_processes(self, inputs: T, apply_padding: bool = False) -> contextlib.AbstractContextManager[T]:
        return self.data_state().split_between_processes(inputs, apply_padding)

    def check_trigger(self) -> bool:
        if any(all_gather_json(self.sharder.same_batch_group, "check_trigger", bool(self.flag_tensor))):
            self.set_trigger()
        return super().check_trigger()

    # Saving

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any] | None:
        """Whole tensors in host memory. Every rank calls it."""
        model = self.unwrap_model(model) if unwrap else model
        if self._keeps_state_dict is None:
            return model.state_dict()
        state = whole_on_host(model.state_dict(keep_vars=True), self._keeps_state_dict)
        return state if self._keeps_state_dict else None

    def save_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        with raising_together(self.mesh.group(), "save_model"), setting(self, _keeps_state_dict=self.is_main_process):
            super().save_model(model, *args, **kwargs)

    def save_state(self, output_dir: str | None = None, safe_serialization: bool = True, **kwargs: Any) -> Path:
        optimizers = [prepared.optimizer for prepared in self._optimizers]

        def save_shards(models: list[nn.Module], weights: list[object], folder: str) -> None:
            weights.clear()
            save(Path(folder, STATE_FOLDER), _as_one(models), optimizers, group=self.mesh.group())

        with (
            raising_together(self.mesh.group(), "save_state"),
            self.register_save_state_pre_hook(save_shards),
            setting(self, _optimizers=[], _keeps_state_dict=None),
        ):
            return super().save_state(output_dir, safe_serialization, **kwargs)

    def load_state(self, input_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        optimizers = [prepared.optimizer for prepared in self._optimizers]

        def load_shards(models: list[nn.Module], folder: str) -> None:
            if os.path.isdir(path := Path(folder, STATE_FOLDER)):
                models.clear()
                self._optimizers.clear()
                load(path, _as_one(self._models), optimizers, group=self.mesh.group())

        with self.register_load_state_pre_hook(load_shards), setting(self, _optimizers=list(self._optimizers)):
            super().load_state(input_dir, *args, **kwargs)
        self.sharder.share_random_state()  # Each rank has read its own, perhaps from another mesh.


class _Scheduler(AcceleratedScheduler):
    """accelerate steps a scheduler once for each process's batch. This one does so once for each data rank's."""

    def __init__(self, prepared: AcceleratedScheduler, data_size: int) -> None:
        super().__init__(prepared.scheduler, prepared.optimizers, prepared.step_with_optimizer, split_batches=True)
        self._data_size = data_size

    def step(self, *args: Any, **kwargs: Any) -> None:
        if not (self.step_with_optimizer and self.gradient_state.sync_gradients):
            return super().step(*args, **kwargs)
        for _ in range(self._data_size):
            # OneCycleLR raises past its end, which a padded last batch can reach.
            if getattr(self.scheduler, "last_epoch", 0) < getattr(self.scheduler, "total_steps", float("inf")):
                super().step(*args, **kwargs)


def describes(state: PartialState | AcceleratorState, world: Group) -> bool:
    return (state.process_index, state.num_processes) == (world.rank, world.size)


@contextlib.contextmanager
def setting(owner: object, **values: object) -> Iterator[None]:
    """Gives attributes other values for the length of a block."""
    with contextlib.ExitStack() as stack:
        for name, value in values.items():
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def _has_only_tensors(value: object) -> bool:
    try:
        recursively_apply(lambda x: x, value, error_on_other_type=True)
    except TypeError:
        return False
    return True


def _as_one(models: list[nn.Module]) -> nn.Module:
    return models[0] if len(models) == 1 else nn.ModuleList(models)
