import accelerate
import pytest
import safetensors.torch
import torch
from torch.utils.data import DataLoader

import shardmesh as sm
from tests import models
from tests.frameworks.programs.common import assert_sharded, per_device, weights
from tests.frameworks.programs.trainer import Stream, llama


def make(mesh, **options):
    return sm.Accelerator(mesh, **options) if mesh else accelerate.Accelerator(**options)


def loop(mesh, folder, precision="no", checkpoint=None):
    accelerator = make(mesh, gradient_accumulation_steps=2, mixed_precision=precision)
    model = llama(tie_word_embeddings=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3)
    training, evaluation = (DataLoader(models.tokens(0, count), per_device(mesh)) for count in (24, 7))
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=len(training))
    optimizer, model, training, evaluation, scheduler = accelerator.prepare(
        optimizer, model, training, evaluation, scheduler
    )
    assert_sharded(model, mesh)
    if checkpoint:
        accelerator.load_state(checkpoint)
    log = []
    for batch in accelerator.skip_first_batches(training, 2) if checkpoint else training:
        with accelerator.accumulate(model):
            loss = model(batch, labels=batch).loss
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                norm = accelerator.clip_grad_norm_(model.parameters(), 0.5)
                log.append([accelerator.reduce(loss.detach(), "mean").cpu(), norm.cpu(), scheduler.get_last_lr()])
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients and len(log) == 1 and not checkpoint:
            accelerator.save_state(folder / "state")
    logits, texts = [], []
    for batch in evaluation:
        with torch.no_grad():
            logits.append(accelerator.gather_for_metrics(model(batch).logits).cpu())
        texts += accelerator.gather_for_metrics([str(row) for row in batch.tolist()])
    accelerator.save_model(model, folder / "model")
    saved = safetensors.torch.load_file(folder / "model/model.safetensors")
    return {"log": log, "logits": torch.cat(logits), "texts": texts, "saved": saved, "weights": weights(model)}


def loaders(mesh):
    """Ranks that were seeded differently."""
    torch.manual_seed(sm.world().rank)
    accelerator = sm.Accelerator(mesh)
    shuffled, stream = accelerator.prepare(DataLoader(range(8), 2, shuffle=True), DataLoader(Stream(range(7)), 2))
    with accelerator.split_between_processes(list(range(4))) as part:
        pass
    if sm.world().rank == 1:
        accelerator.set_trigger()
    return {
        "data rank": accelerator.process_index,
        "shuffled": torch.cat(list(shuffled)).tolist(),
        "stream": torch.cat([accelerator.gather_for_metrics(batch) for batch in stream]).tolist(),
        "part": part,
        "is main": accelerator.is_main_process,
        "triggered": accelerator.check_trigger(),
    }


def refusals(mesh):
    for option in ("deepspeed_plugin", "fsdp_plugin", "parallelism_config"):
        with pytest.raises(ValueError, match=f"cannot honour {option}"):
            sm.Accelerator(mesh, **{option: object()})
    with pytest.raises(ValueError, match="has 3 places"):
        sm.Accelerator({"tp": 3})
