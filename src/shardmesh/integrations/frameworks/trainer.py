"""`sm.trainer`: transformers' `Trainer`, or any subclass, on a sharded model. See Note [Data ranks].

Note [Token counts]
Trainer divides a rank's summed loss by the number of tokens on all ranks, and multiplies it by the number of ranks, to
undo their average. That is wrong for every model that ignores the count, and every `compute_loss` that leaves out the
product. So Trainer is told not to average counts, and is handed the ranks' mean count, which is right for all of them.
"""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, Trainer, TrainingArguments

from shardmesh._nested import map_tensors, tensors_in
from shardmesh.checkpoint import load, save
from shardmesh.checkpoint.tensorfile import Files
from shardmesh.comm.agreement import raising_together
from shardmesh.integrations.frameworks import trl
from shardmesh.integrations.frameworks.accelerator import (
    ONE_FOLDER,
    OTHER_SHARDING,
    STATE_FOLDER,
    Accelerator,
    describes,
    setting,
)
from shardmesh.integrations.frameworks.compatibility import refuse, require_methods
from shardmesh.integrations.frameworks.last_batch import remove_filling, weight_of_latest_batch
from shardmesh.integrations.frameworks.sharder import MeshLike, Sharder, is_sharded, no_sync
from shardmesh.integrations.frameworks.whole import whole, whole_on_host
from shardmesh.integrations.pretrained import loading_lazily
from shardmesh.parallel.apply import unshard
from shardmesh.parallel.fsdp import FSDPConfig

T = TypeVar("T", bound=type)

require_methods(
    Trainer,
    "transformers",
    _get_num_items_in_batch="batch_samples device",
    _load_best_model="",
    _load_from_checkpoint="resume_from_checkpoint model",
    _load_optimizer_and_scheduler="checkpoint",
    _load_rng_state="checkpoint",
    _move_model_to_device="model device",
    _save="output_dir state_dict",
    _save_optimizer_and_scheduler="output_dir",
    _track_num_input_tokens="inputs",
    get_resumed_dataloader="dataloader num_batches",
)

_SCHEDULER = transformers.trainer.SCHEDULER_NAME
_REFUSED = {
    **dict.fromkeys(("deepspeed", "fsdp", "parallelism_config"), OTHER_SHARDING),
    "auto_find_batch_size": "Ranks run out of memory at different moments. `shardmesh plan` tells what fits.",
    "enable_jit_checkpoint": "Set control.should_save in a callback when sm.stop_requested() is true.",
    "save_on_each_node": ONE_FOLDER,
    "use_vllm": "vLLM cannot read sharded weights. Leave it out, and the model generates by itself.",
}


def trainer(cls: T, mesh: MeshLike = None, config: FSDPConfig | None = None) -> T:
    """A subclass of `cls`, which is transformers' `Trainer` or a subclass, that shards its models over `mesh`.

    A "per device" batch is that of one data rank. Every rank makes the same calls, `save_model` included.
    """
    if not (isinstance(cls, type) and issubclass(cls, Trainer)):
        raise TypeError(
            f"sm.trainer takes transformers' Trainer or a subclass, as in sm.trainer(Trainer)(model, args), "
            f"but got {cls!r:.80}."
        )
    if issubclass(cls, ShardedTrainer):
        raise TypeError(f"This {cls.__name__} comes from sm.trainer already. Pass the class that it was made from.")
    Sharder(mesh, config)  # for its checks
    namespace = {"__module__": cls.__module__, "__doc__": cls.__doc__, "_sharding": (mesh, config)}
    return type(cls.__name__, (ShardedTrainer, *trl.mixins_for(cls), cls), namespace)  # type: ignore[return-value]


class _TrainerAccelerator(Accelerator):
    """Weights the losses of an epoch's last batch.

    Attributes:
        loss_weight: What `backward` multiplies the loss by.
    """

    loss_weight = 1.0

    def prepare_data_loader(self, data_loader: DataLoader[Any], *args: Any, **kwargs: Any) -> DataLoader[Any]:
        prepared = super().prepare_data_loader(data_loader, *args, **kwargs)
        remove_filling(prepared)
        return prepared

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        super().backward(loss if self.loss_weight == 1 else loss * self.loss_weight, **kwargs)

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        with no_sync(model, only_if_gathered=True):
            yield


class ShardedTrainer(Trainer):
    """Comes before the user's class, so each method here surrounds that class's own."""

    _sharding: tuple[MeshLike, FSDPConfig | None]
    accelerator: _TrainerAccelerator
    _averages_counts = False  # See Note [Token counts].
    _last_batch: tuple[object, float] = (None, 1.0)  # of the running step, and its weight

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._sharder = Sharder(*self._sharding)
        self._sharder.join()
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, nn.Module):
                self._sharder.follow(argument)
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, TrainingArguments):
                self._adopt(argument)
        model = args[0] if args else kwargs.get("model")
        if kwargs.get("peft_config") is not None and isinstance(model, nn.Module) and is_sharded(model):
            unshard(model)  # Adapters must be there before the model is sharded.
        with self._loading_lazily():
            with trl.gathering_over_data_ranks(self):
                super().__init__(*args, **kwargs)
            if self.model_init is None:
                self.accelerator.shard(self.model)

    @contextlib.contextmanager
    def _loading_lazily(self) -> Iterator[None]:
        """What is loaded by name stays in its files while it is changed, and is read as it is sharded."""
        with Files() as files, loading_lazily(files) if self._sharder.join().size > 1 else contextlib.nullcontext():
            yield

    def call_model_init(self, trial: object = None) -> nn.Module:
        with self._loading_lazily():
            model = super().call_model_init(trial)
            if getattr(self, "is_in_train", False):  # The constructor builds one too, only to inspect it.
                self.accelerator.shard(model)
        return model

    def _adopt(self, args: TrainingArguments) -> None:
        """Makes the arguments describe this job. They may have been made before it started."""
        refuse("sm.trainer", vars(args), _REFUSED)
        if "lomo" in args.optim or "layerwise" in args.optim:
            raise ValueError(f"sm.trainer cannot honour optim={args.optim.value!r}, which steps during backward.")
        if not describes(args.distributed_state, self._sharder.join()):
            args.use_cpu = args.device.type == "cpu"  # Without it, accelerate takes each CPU process for a job.
            del vars(args)["_setup_devices"]
            args.device  # noqa: B018  # It sets accelerate's state up anew.
        if args.n_gpu > 1:
            raise ValueError(
                f"This process sees {args.n_gpu} GPUs, which Trainer would drive with DataParallel. Start a process "
                f"for each with `torchrun --nproc-per-node {args.n_gpu}`, or set CUDA_VISIBLE_DEVICES."
            )
        trl.count_data_ranks(args, self._sharder.mesh.data_size)

    def create_accelerator_and_postprocess(self) -> None:
        self._adopt(self.args)
        make = functools.partial(_TrainerAccelerator, self._sharder, cpu=self.args.use_cpu)
        with setting(transformers.trainer, Accelerator=make):
            super().create_accelerator_and_postprocess()

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Only shards go there."""

    # Running

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        averages = self._averages_counts or self.args.average_tokens_across_devices
        with (
            setting(self, _averages_counts=averages),
            setting(self.args, average_tokens_across_devices=False),
            trl.gathering_over_data_ranks(self),
        ):
            yield

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self._running():
            result = super().train(*args, **kwargs)
        self.accelerator.mesh.group().barrier(label="the end of train")  # The first rank has finished its files.
        return result

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with self._running():
            return super().evaluation_loop(*args, **kwargs)

    def get_train_dataloader(self) -> DataLoader[Any]:
        # Workers' seeds and some samplers take the rank from the arguments.
        with setting(self.args, distributed_state=self.accelerator.data_state()):
            return super().get_train_dataloader()

    def get_resumed_dataloader(self, dataloader: DataLoader[Any], num_batches: int) -> DataLoader[Any]:
        return self.accelerator.dispatch_to_data_ranks(super().get_resumed_dataloader(dataloader, num_batches))

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return super().get_total_train_batch_size(args) // self._sharder.same_batch_group.size

    def floating_point_ops(self, inputs: dict[str, Any]) -> float:
        """Trainer adds up all ranks' numbers, so those that share a batch each report their part."""
        return super().floating_point_ops(self._without_filling(inputs)) / self._sharder.same_batch_group.size

    def _track_num_input_tokens(self, inputs: dict[str, Any]) -> None:
        super()._track_num_input_tokens(self._without_filling(inputs))

    def _without_filling(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return inputs if self._weight_of(inputs) else map_tensors(lambda x: torch.atleast_1d(x)[:0], inputs)

    def _weight_of(self, inputs: object) -> float:
        batch, weight = self._last_batch
        return weight if inputs is batch else 1.0

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Tensor | int | None]:
        batches, count = super().get_batch_samples(epoch_iterator, num_batches, device)
        weight = weight_of_latest_batch(self.accelerator.gradient_state)
        self._last_batch = (batches[-1] if batches else None, weight)
        if count is not None and self._averages_counts and self.accelerator.num_processes > 1:
            if weight == 0:
                count = self._get_num_items_in_batch(batches[:-1], device) or 0
            count = self.accelerator.reduce(torch.as_tensor(count, device=device), "mean")
        return batches, count

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Tensor | float | None = None) -> Tensor:
        weight = self._weight_of(inputs)
        if num_items_in_batch is not None and weight not in (0, 1) and self._averages_counts:
            num_items_in_batch = num_items_in_batch * weight  # A loss that is divided by this needs no weight.
        with setting(self.accelerator, loss_weight=weight):
            return whole(super().training_step(model, inputs, num_items_in_batch)) * weight

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Gives every rank the loss of the ranks' joined batch."""
        with setting(self.args, average_tokens_across_devices=False):
            count = self._get_num_items_in_batch([inputs], self.args.device)
            loss, *rest = whole(super().prediction_step(model, inputs, *args, **kwargs))
        if loss is not None and self.accelerator.num_processes > 1:
            share = weight_of_latest_batch(self.accelerator.gradient_state)
            weight = torch.as_tensor(share if count is None or share == 0 else count).to(loss.device, torch.float32)
            weighted = torch.where(weight > 0, loss.float().mean() * weight, 0)  # The mean over no tokens is NaN.
            total, weights = self.accelerator.reduce(torch.stack([weighted, weight]))
            loss = total / weights
        return (loss, *rest)

    # Saving and loading

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        self.accelerator.shard(self.model)
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        if state_dict is None and not (isinstance(model, PreTrainedModel) or _is_peft(model)):
            state_dict = whole_on_host(model.state_dict(keep_vars=True), self.args.should_save)
        averages = self._averages_counts or self.args.average_tokens_across_devices  # as the user set it
        # With this flag, Trainer calls `save_pretrained` on every rank.
        with (
            raising_together(self.accelerator.mesh.group(), "save_model"),
            setting(self, is_distributed_loading_by_transformers=True),
            setting(self.args, average_tokens_across_devices=averages),
        ):
            super()._save(output_dir, state_dict)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        group = self.accelerator.mesh.group()
        save(Path(output_dir, STATE_FOLDER), self._trained(), self.optimizer.optimizer, group=group)
        with raising_together(group, "saving the scheduler"):
            if self.args.should_save:
                torch.save(self.lr_scheduler.state_dict(), Path(output_dir, _SCHEDULER))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not _has_shards(checkpoint):
            return super()._load_optimizer_and_scheduler(checkpoint)
        self._load_shards(checkpoint, self.optimizer.optimizer)
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, _SCHEDULER), weights_only=True))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if not _has_shards(resume_from_checkpoint):  # Otherwise the weights come with the optimizer.
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)
        self._sharder.share_random_state()  # Each rank has read its own, perhaps from another mesh.

    def _load_best_model(self) -> None:
        self.accelerator.mesh.group().barrier(label="load_best_model_at_end")
        if _has_shards(self.state.best_model_checkpoint):
            self._load_shards(self.state.best_model_checkpoint, None)
        else:
            super()._load_best_model()

    def _load_shards(self, checkpoint: str, optimizer: torch.optim.Optimizer | None) -> None:
        load(Path(checkpoint, STATE_FOLDER), self._trained(), optimizer, group=self.accelerator.mesh.group())

    def _trained(self) -> nn.Module:
        """What a checkpoint holds. Like Trainer's own, it leaves out the frozen base under adapters."""
        if not _is_peft(self.model):
            return self.model
        adapters = set(self.model.peft_config)
        optimized = set(map(id, tensors_in(group["params"] for group in self.optimizer.param_groups)))
        return nn.ParameterDict(
            {
                name.replace(".", "/"): x
                for name, x in self.model.named_parameters()
                if id(x) in optimized or adapters.intersection(name.split("."))
            }
        )


def _has_shards(checkpoint: str) -> bool:
    return os.path.isdir(Path(checkpoint, STATE_FOLDER))


def _is_peft(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))
