"""Where TRL's trainers count processes or use a model by themselves. It does not import TRL."""

import contextlib
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import accelerate.utils

from shardmesh._nested import map_tensors
from shardmesh.comm.agreement import on_first
from shardmesh.integrations.frameworks.accelerator import Accelerator, setting


def count_data_ranks(args: Any, data_size: int) -> None:
    """The configs of GRPO and RLOO derive how many completions are made at once from the number of processes."""
    if getattr(args, "generation_batch_size", None) is None or not hasattr(args, "steps_per_generation"):
        return
    each_step = args.per_device_train_batch_size * data_size
    wanted = each_step * args.steps_per_generation
    if args.generation_batch_size != wanted and args.steps_per_generation != args.gradient_accumulation_steps:
        raise ValueError(
            f"{type(args).__name__} has generation_batch_size={args.generation_batch_size} and steps_per_generation="
            f"{args.steps_per_generation}. One was derived from the number of processes, but on this mesh a step "
            f"takes {each_step} completions. After making the config, set args.generation_batch_size = {wanted}, or "
            f"args.steps_per_generation = args.generation_batch_size // {each_step}."
        )
    args.generation_batch_size = wanted
    sizes = {"generation": (args.generation_batch_size, args.num_generations)}
    if args.eval_strategy != "no":
        sizes["evaluation"] = (
            args.per_device_eval_batch_size * data_size,
            args.num_generations_eval or args.num_generations,
        )
    for kind, (size, generations) in sizes.items():
        if size % generations:
            raise ValueError(
                f"The {kind} batch of the mesh's {data_size} data ranks has {size} completions, which is no multiple "
                f"of the {generations} for each prompt. Raise the batch size per device, or lower num_generations."
            )


@contextlib.contextmanager
def gathering_over_data_ranks(trainer: Any) -> Iterator[None]:
    """The trainer's modules may call accelerate's functions, which span all processes, in place of its methods."""

    def gather(value: Any) -> Any:
        accelerator: Accelerator = trainer.accelerator
        # A reward need not be deterministic, but the ranks that take one batch must agree on it.
        return map_tensors(accelerator.sharder.same_batch_group.broadcast, accelerator.gather(value))

    replacements = {"gather": gather, "gather_object": lambda items: trainer.accelerator.gather_object(items)}
    with contextlib.ExitStack() as stack:
        for module in filter(None, {sys.modules.get(cls.__module__) for cls in type(trainer).__mro__}):
            for name, replacement in replacements.items():
                if vars(module).get(name) is getattr(accelerate.utils, name):
                    stack.enter_context(setting(module, **{name: replacement}))
        yield


class _Precomputing:
    """DPO and KTO can run the model from their constructors, before it would be sharded."""

    def _precompute_ref_logps(self: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        self.accelerator.shard(self.model)
        # The first rank writes the result beside the dataset's files. One in memory has none that others could find.
        if getattr(dataset, "cache_files", None) == [] and self.accelerator.mesh.size > 1:

            def write() -> str:
                folder = tempfile.mkdtemp(prefix="_reference-", dir=self.args.output_dir)
                dataset.save_to_disk(folder)
                return folder

            dataset = dataset.load_from_disk(on_first(self.accelerator.mesh.group(), "saving the dataset", write))
        return super()._precompute_ref_logps(dataset, *args, **kwargs)  # type: ignore[misc]


def mixins_for(cls: type) -> list[type]:
    return [_Precomputing] if hasattr(cls, "_precompute_ref_logps") else []
