"""`sm.LightningStrategy`."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch.distributed as dist
from lightning.fabric.utilities.device_dtype_mixin import _update_properties
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.connectors.data_connector import _DataConnector
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.utils.data import SequentialSampler

from shardmesh._forward import StandIn
from shardmesh.integrations.frameworks.compatibility import require_methods
from shardmesh.integrations.frameworks.sharder import is_sharded, no_sync
from shardmesh.integrations.frameworks.strategy import ShardedStrategy, metrics_in
from shardmesh.integrations.frameworks.whole import accept_whole_state, whole
from shardmesh.parallel.apply import unshard

require_methods(_DataConnector, "lightning", _prepare_dataloader="dataloader shuffle mode")


class LightningStrategy(ShardedStrategy, DDPStrategy):
    """For `lightning.Trainer(strategy=...)`: shards the LightningModule over `mesh`, after its `configure_model`.

    Other keywords, such as `start_method` and `timeout`, are those of `DDPStrategy`.
    """

    _log: StandIn | None = None
    _has_failed = False

    def setup(self, trainer: Trainer) -> None:
        self._has_failed = False
        self.accelerator.setup(trainer)
        self._shard_module()
        self._log = _LogWhole(self.lightning_module, "log")
        _keep_order(trainer)
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
            for optimizer in self.optimizers:
                accept_whole_state(optimizer)
        self.setup_precision_plugin()

    def _shard_module(self) -> None:
        module = self.lightning_module
        if self._layer_sync and not is_sharded(module):
            self._layer_sync.apply(module)
        self.precision_plugin.convert_module(module)
        self._shard(module)
        _update_properties(module, device=self.root_device)

    def model_to_device(self) -> None:
        """Only shards go there."""

    @contextlib.contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with self._building(self.precision_plugin.tensor_init_context(), empty_init):
            yield

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with no_sync(self.lightning_module, only_if_gathered=True):
            yield

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return whole(super().predict_step(*args, **kwargs))

    def reduce(self, tensor: Tensor, group: dist.ProcessGroup | None = None, reduce_op: Any = "mean") -> Tensor:
        return super().reduce(whole(tensor), self._among_data_ranks(group), reduce_op)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: object = None) -> None:
        self._write(checkpoint, filepath, storage_options)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if any(parameter.is_meta for parameter in self.lightning_module.parameters()):
            self._shard_module()  # which gives them memory to load into
        super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"]):
            optimizer.load_state_dict(state)  # It puts the state where the shards are, which may be on the host.

    def on_exception(self, exception: BaseException) -> None:
        self._has_failed = True

    def teardown(self) -> None:
        """The module stays sharded and on its device, unless its weights must go back to the launching process."""
        if self._log is not None:
            self._log.remove()
            for metric in metrics_in(self.lightning_module):
                if metric.process_group is self._data_process_group:
                    metric.process_group = None  # which could not be copied or pickled
            if self._start_method != "popen" and not self._has_failed:
                unshard(self.lightning_module)
        self._log = None
        for part in (self.cluster_environment, self.precision_plugin, self.accelerator, self.checkpoint_io):
            part.teardown()


class _LogWhole(StandIn):
    """A value that comes from split logits is a DTensor, which loggers and callbacks could not keep."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        self.own(*whole(args), **whole(kwargs))


def _keep_order(trainer: Trainer) -> None:
    """Lightning shuffles every training loader that it distributes, even one that a single process reads in order."""
    connector = trainer._data_connector

    def prepare(dataloader: object, shuffle: bool, mode: object) -> object:
        is_in_order = isinstance(getattr(dataloader, "sampler", None), SequentialSampler)
        return type(connector)._prepare_dataloader(connector, dataloader, shuffle and not is_in_order, mode)

    connector._prepare_dataloader = prepare
