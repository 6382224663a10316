import os

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer, TrainerCallback, TrainingArguments

import shardmesh as sm
import shardmesh.integrations.frameworks.trainer
from shardmesh.integrations.frameworks.compatibility import require_methods
from tests import models
from tests.frameworks.programs.common import assert_sharded, per_device, weights

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def settings(mesh, folder, **options):
    sizes = dict.fromkeys(["per_device_train_batch_size", "per_device_eval_batch_size"], per_device(mesh))
    quiet = {"report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False, "log_level": "error"}
    steps = {"learning_rate": 1e-2, "adam_epsilon": 1e-3, "max_grad_norm": 0.5, "gradient_accumulation_steps": 2}
    return {"output_dir": str(folder), "logging_steps": 1, "save_strategy": "no"} | sizes | quiet | steps | options


def sharded(cls, mesh):
    return sm.trainer(cls, mesh) if mesh else cls


def history(trainer):
    timings = ("runtime", "per_second", "time")
    return [{k: v for k, v in row.items() if not k.endswith(timings)} for row in trainer.state.log_history]


def rows(count, seed=0):
    """Of one length, so that padding does not depend on the batch, but with unequal numbers of labels."""
    tokens = models.tokens(seed, count, 9)
    return [{"input_ids": x, "labels": x.masked_fill(torch.arange(9) <= i % 7, -100)} for i, x in enumerate(tokens)]


def llama(**options):
    torch.manual_seed(0)
    return models.llama(**options)


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean(), "n": len(prediction[0])}


class Events(TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_substep_end(self, args, state, control, **kwargs):
        self.seen.append("substep")

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.seen.append(model.lm_head.weight.grad.norm().item())

    def on_save(self, args, state, control, **kwargs):
        self.seen.append(f"save {state.global_step}")


def everything(mesh, folder):
    """The 21st sample is a batch of its own, so one data rank gets none."""
    options = {"num_train_epochs": 2, "include_num_input_tokens_seen": "all", "weight_decay": 0.1}
    options |= {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    options |= {"save_total_limit": 2, "load_best_model_at_end": True, "metric_for_best_model": "loss"}
    options |= {"greater_is_better": True}  # so that the best is not the last
    args, events = TrainingArguments(**settings(mesh, folder, **options)), Events()
    trainer = sharded(Trainer, mesh)(
        llama(), args, train_dataset=rows(21), eval_dataset=rows(7, 1), compute_metrics=accuracy, callbacks=[events]
    )
    trainer.train()
    assert_sharded(trainer.model, mesh)
    assert trainer.state.best_global_step < trainer.state.global_step
    trainer.save_model(folder / "final")
    best = transformers.AutoModelForCausalLM.from_pretrained(trainer.state.best_model_checkpoint)
    final = transformers.AutoModelForCausalLM.from_pretrained(folder / "final")
    torch.testing.assert_close(weights(best), weights(final), rtol=0, atol=0)
    return {
        "log": history(trainer),
        "events": events.seen,
        "weights": weights(final),
        "folders": sorted(os.listdir(folder)),
        "predictions": trainer.predict(rows(5, 2)).predictions,
        "batch": trainer.get_total_train_batch_size(args),
    }


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(inputs["input_ids"])
        logits, labels = outputs.logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:].flatten()
        loss = nn.functional.cross_entropy(logits, labels, reduction="sum") / num_items_in_batch
        return (loss, outputs) if return_outputs else loss


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(9, 14), nn.ReLU(), nn.Linear(14, 6))

    def forward(self, input_ids, labels):
        logits = self.net(input_ids / 30).sum(-1)
        return {"loss": nn.functional.mse_loss(logits, labels.float()), "logits": logits}


def variant(mesh, folder, case, name=None):
    """The last batch has 3 samples."""
    cls, model, data, options, extra = Trainer, llama(), rows(11), {}, {}
    labelled = [row | {"labels": row["input_ids"][0] % 3} for row in data]
    if case == "smoothing-checkpointing":
        options = {"label_smoothing_factor": 0.1, "gradient_checkpointing": True}
    elif case == "bf16":
        options = {"bf16": True, "use_cpu": True}
    elif case == "own-loss":
        cls = OwnLoss
    elif case == "classifier":  # It takes the number of labels, and ignores it.
        model, data = transformers.LlamaForSequenceClassification(llama(num_labels=3, pad_token_id=0).config), labelled
    elif case == "module":
        model, data = Regression(), labelled
    elif case == "stream":
        data, options = Stream(rows(16)), {"max_steps": 2}
    elif case == "model-init":
        model, extra = None, {"model_init": lambda: transformers.AutoModelForCausalLM.from_pretrained(name)}
    elif case == "sharded-already" and mesh:
        model, cls = sm.shard(model, mesh), sm.trainer(Trainer)
    dtypes = set()
    if case == "bf16":
        model.lm_head.register_forward_hook(lambda module, args, output: dtypes.add(str(output.dtype)))
    args = TrainingArguments(**settings(mesh, folder, num_train_epochs=1, **options))
    trainer = (cls if case == "sharded-already" else sharded(cls, mesh))(model, args, train_dataset=data, **extra)
    trainer.train()
    assert_sharded(trainer.model, mesh)
    trainer.evaluate(data)
    trainer.save_model()
    saved = safetensors.torch.load_file(folder / "model.safetensors")
    return {"log": history(trainer), "dtypes": sorted(dtypes), "weights": {} if case == "bf16" else saved}


def translation(mesh, folder):
    torch.manual_seed(0)
    sizes = {"d_model": 12, "d_kv": 3, "d_ff": 17, "num_layers": 1, "num_heads": 4, "vocab_size": models.VOCABULARY}
    config = transformers.T5Config(**sizes, dropout_rate=0, decoder_start_token_id=0, initializer_factor=2.0)
    data = [{"input_ids": x, "labels": x.flip(0)[:4]} for x in models.tokens(0, 7)]
    options = {"predict_with_generate": True, "generation_max_length": 5, "num_train_epochs": 2}
    args = Seq2SeqTrainingArguments(**settings(mesh, folder, **options))
    trainer = sharded(Seq2SeqTrainer, mesh)(transformers.T5ForConditionalGeneration(config), args, train_dataset=data)
    trainer.train()
    output = trainer.predict(data)
    return {"log": history(trainer), "generated": output.predictions, "loss": output.metrics["test_loss"]}


def resumable(mesh, folder, checkpoint=None, fp16=False):
    options = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 2, "fp16": fp16}
    args = TrainingArguments(**settings(mesh, folder, **options))
    if not mesh:
        args._n_gpu = min(args.n_gpu, 1)  # One process would drive all GPUs.
    trainer = sharded(Trainer, mesh)(llama(), args, train_dataset=rows(21))
    trainer.train(checkpoint and str(checkpoint))
    assert next(trainer.model.parameters()).device.type == trainer.args.device.type
    return {"log": history(trainer)[:-1], "weights": weights(trainer.model)}


def refusals(mesh, folder):
    def make(**options):
        args = TrainingArguments(**settings(mesh, folder))
        vars(args).update(options)
        return sm.trainer(Trainer, mesh)(llama(), args)

    for option in ("deepspeed", "fsdp", "parallelism_config", "auto_find_batch_size", "save_on_each_node"):
        with pytest.raises(ValueError, match=f"cannot honour {option}"):
            make(**{option: "anything"})
    with pytest.raises(TypeError, match="Trainer or a subclass"):
        sm.trainer(make())
    with pytest.raises(TypeError, match="mesh is a dict"):
        sm.trainer(Trainer, sm.FSDPConfig())
    with pytest.raises(ValueError, match="Give the plug-in the model's mesh"):
        sm.trainer(Trainer, mesh)(sm.shard(llama(), {"tp": -1}), TrainingArguments(**settings(mesh, folder)))
    with pytest.raises(ImportError, match=r"Trainer._save\(path\).*pip install"):
        require_methods(Trainer, "transformers", _save="path")
