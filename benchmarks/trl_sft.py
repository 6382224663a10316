"""The peer of `benchmarks.fine_tuning`: TRL's SFTTrainer, which writes its steps as `shardmesh train` does."""

import argparse
import json
import os
import time
from pathlib import Path

import datasets
import torch
import transformers
import trl


def train(args: argparse.Namespace, setting: str) -> None:
    ranks, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    chats = [json.loads(line)["messages"] for line in args.data.read_text().splitlines()]
    # As prompts and completions, since SmolLM2's template has no generation marks.
    rows = datasets.Dataset.from_list([{"prompt": chat[:-1], "completion": chat[-1:]} for chat in chats])
    if "packed" in setting:  # Short packs are the fastest, since attention is over a whole pack.
        length = int(setting.rpartition("-")[2])
        batches = {"packing": True, "max_length": length, "per_device_train_batch_size": args.tokens // length // ranks}
    else:
        mean = sum(len(tokenizer.apply_chat_template(chat)["input_ids"]) for chat in chats) / len(chats)
        batches = {"per_device_train_batch_size": round(args.tokens / mean / ranks)}
    config = trl.SFTConfig(
        str(args.out),
        max_steps=args.steps,
        use_cpu=True,
        bf16="bfloat16" in setting,
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
        optim="adamw_torch_fused",
        ddp_find_unused_parameters=False,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **batches,
    )
    lines, counted = [], torch.zeros((), dtype=torch.int64)

    class Counting(trl.SFTTrainer):
        def training_step(self, model: torch.nn.Module, inputs: dict[str, torch.Tensor], *more: object) -> torch.Tensor:
            counted.copy_((inputs["labels"] != -100).sum())
            return super().training_step(model, inputs, *more)

    class Timing(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            if ranks > 1:
                torch.distributed.all_reduce(counted)
            lines.append(json.dumps({"tokens": int(counted), "seconds": time.perf_counter()}) + "\n")

    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    Counting(model, config, train_dataset=rows, processing_class=tokenizer, callbacks=[Timing()]).train()
    if rank == 0:
        (args.out / "metrics.jsonl").write_text("".join(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setting", help='such as "float32-padded" or "bfloat16-packed-256"')
    parser.add_argument("--model")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--tokens", type=int, help="in a step, over all ranks")
    args = parser.parse_args()
    train(args, args.setting)


if __name__ == "__main__":
    main()
