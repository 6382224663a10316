"""The last batch of an epoch, where there are too few samples for every data rank.

accelerate fills it up with the epoch's first samples, which would then count twice. Here a rank gets only its real
samples, and its loss is weighted by their number. A rank with none must still take the step, so it keeps the filling,
with a weight of 0.
"""

from collections.abc import Iterator, Sized
from typing import Any

from accelerate.data_loader import BatchSamplerShard, SkipBatchSampler
from accelerate.state import GradientState
from torch.utils.data import BatchSampler, DataLoader


class _Unfilled(BatchSamplerShard):
    """This rank's batches, of which the last has `rows` real samples, and `weight` times an even share of them."""

    def __init__(self, shard: BatchSamplerShard, samples: int) -> None:
        super().__init__(shard.batch_sampler, shard.num_processes, shard.process_index, shard.split_batches)
        each = self.batch_size // self.num_processes if self.split_batches else self.batch_size
        left = (samples - 1) % (each * self.num_processes) + 1
        self.rows = min(max(left - each * self.process_index, 0), each)
        self.weight = self.rows * self.num_processes / left

    def __iter__(self) -> Iterator[list[int]]:
        last = len(self) - 1
        for index, batch in enumerate(super().__iter__()):
            yield batch[: self.rows] if index == last and self.rows else batch


def remove_filling(loader: DataLoader[Any]) -> None:
    """Changes a prepared loader, if it makes batches of one size from each of its samples once."""
    shard: Any = loader.batch_sampler
    if type(shard) is not BatchSamplerShard or type(shard.batch_sampler) is not BatchSampler or shard.drop_last:
        return
    sampler, dataset = shard.batch_sampler.sampler, loader.dataset
    if isinstance(sampler, Sized) and isinstance(dataset, Sized) and len(sampler) == len(dataset) > 0:
        inner: object = vars(loader)["base_dataloader"]
        vars(inner)["batch_sampler"] = _Unfilled(shard, len(dataset))  # A DataLoader refuses the assignment.


def weight_of_latest_batch(state: GradientState) -> float:
    """What this rank's loss must be multiplied by, so that the ranks' average is the mean over the real samples."""
    sampler = state.active_dataloader.batch_sampler if state.end_of_dataloader else None
    while isinstance(sampler, SkipBatchSampler):
        sampler = sampler.batch_sampler
    return sampler.weight if isinstance(sampler, _Unfilled) else 1.0
