from unittest import mock

import datasets
import peft
import pytest
import safetensors.torch
import torch
import transformers
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

import shardmesh as sm
from shardmesh.checkpoint.tensorfile import Files
from tests import models
from tests.frameworks.programs.common import assert_sharded, weights
from tests.frameworks.programs.trainer import history, settings, sharded

WORDS = list(dict.fromkeys(models.TEXT.split()))


def save_model(mesh, folder):
    models.save_llama(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, eos_token="</s>", pad_token="?")
    tokenizer.save_pretrained(folder)


def text(seed, length):
    return " ".join(WORDS[index % len(WORDS)] for index in models.tokens(seed, 1, length)[0]) + " "


class Varied(GRPOTrainer):
    """Ranks cannot sample what one process does. So it generates greedily, and each row then gets an end of its own."""

    def _generate_single_turn(self, prompt_ids, *args, **kwargs):
        completions, *rest = super()._generate_single_turn(prompt_ids, *args, **kwargs)
        rows = enumerate(completions, self.accelerator.process_index * len(completions))
        return [[*tokens, *range(3, 4 + row % 5)] for row, tokens in rows], *rest


def reward(completion_ids, **_):
    return [float(sum(tokens) % 7) for tokens in completion_ids]


def train(mesh, folder, name, method, given, checkpoint=None):
    """`given` says how the model comes: by "name", as a "model", or "sharded"; and with "lora" or a "reference"."""
    options = {"use_cpu": True, "bf16": False, "max_steps": 3, "save_strategy": "steps", "save_steps": 2}
    extra = {}
    if method == "sft":
        cls, config = SFTTrainer, SFTConfig
        data = [{"text": text(row, 3 + row % 6)} for row in range(16)]
    elif method == "dpo":
        cls, config = DPOTrainer, DPOConfig
        data = [
            {"prompt": text(i, 3), "chosen": text(i + 20, 2 + i % 4), "rejected": text(i + 40, 3)} for i in range(16)
        ]
        options |= {"precompute_ref_log_probs": "precomputed" in given}
    else:
        cls, config, extra = Varied, GRPOConfig, {"reward_funcs": reward}
        data = [{"prompt": text(row, 4)} for row in range(6)]
        options |= {"num_generations": 8, "max_completion_length": 3, "top_k": 1, "beta": 0.1}
    model = str(name) if "name" in given else transformers.AutoModelForCausalLM.from_pretrained(name)
    if "sharded" in given and mesh:
        sm.shard(model, mesh)
    if "lora" in given:
        extra["peft_config"] = peft.LoraConfig(r=3, target_modules="all-linear", task_type="CAUSAL_LM")
    if "4-bit" in given:
        extra["quantization_config"] = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    if "reference" in given:
        extra["ref_model"] = transformers.AutoModelForCausalLM.from_pretrained(name)
        options |= {"sync_ref_model": True, "ref_model_sync_steps": 1}
    data = datasets.Dataset.from_list(data)
    with mock.patch.object(Files, "read", autospec=True, side_effect=Files.read) as read:
        trainer = sharded(cls, mesh)(
            model, args=config(**settings(mesh, folder, **options)), train_dataset=data, **extra
        )
    parts = list(filter(None, (trainer.model, getattr(trainer, "ref_model", None))))
    if mesh and given in ("name", "name lora"):
        bytes_read = sum(len(call.args[-1]) for call in read.call_args_list)
        assert 0 < bytes_read < 0.8 * len(parts) * (name / "model.safetensors").stat().st_size
    for part in parts:
        assert_sharded(part, mesh)
    trainer.train(checkpoint and str(checkpoint))
    if method == "sft" and "4-bit" not in given:  # bitsandbytes' inference on CPUs needs wider layers.
        trainer.evaluate(trainer.train_dataset.select(range(8)))
    trainer.save_model(folder / "final")
    (file,) = (folder / "final").glob("*model.safetensors")
    # TRL averages its other figures over the batches of each rank.
    kept = ("loss", "grad_norm", "eval_loss", "reward", "reward_std", "num_tokens", "rewards/margins", "entropy")
    log = [{key: row[key] for key in kept if key in row} for row in history(trainer)]
    if method == "grpo":
        log = [{key: row[key] for key in row if key != "entropy"} for row in log]
    return {
        "log": log,
        "weights": {} if "4-bit" in given else weights(trainer.model),
        "saved": safetensors.torch.load_file(file),
    }


def sample(mesh, folder, name):
    """GRPO as it is, with sampling, and a reward that ranks would not agree on."""
    options = {"bf16": False, "max_steps": 2, "num_generations": 2, "max_completion_length": 4, "use_cpu": True}
    with pytest.raises(ValueError, match=r"args.steps_per_generation = args.generation_batch_size // 4"):
        config = GRPOConfig(**settings(mesh, folder, generation_batch_size=32, **options))
        sm.trainer(GRPOTrainer, mesh)(str(name), reward_funcs=reward, args=config)
    noise = torch.Generator().manual_seed(sm.world().rank)
    trainer = sm.trainer(GRPOTrainer, mesh)(
        str(name),
        reward_funcs=lambda completions, **_: torch.rand(len(completions), generator=noise).tolist(),
        args=GRPOConfig(**settings(mesh, folder, **options)),
        train_dataset=datasets.Dataset.from_list([{"prompt": text(row, 2 + row % 3)} for row in range(8)]),
    )
    trainer.train()
    return history(trainer)
