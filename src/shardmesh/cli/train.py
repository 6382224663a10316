"""`shardmesh train`: trains a language model on a text file, sharded over several ranks.

This is also the main example: it uses nothing but shardmesh's public API.
"""

import argparse
import math
import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import shardmesh as sm
from shardmesh.cli import train_checks as checks
from shardmesh.cli.builtin import ByteTransformer
from shardmesh.cli.common import Refusal, hf_extra, open_config, opening, refusing, tell
from shardmesh.cli.corpus import IGNORED, Corpus, encode, read_text
from shardmesh.cli.report import Report
from shardmesh.comm.agreement import raising_together

SAMPLE_TOKENS, SAMPLE_BYTES = 40, 200


def run(args: argparse.Namespace) -> None:
    fill_defaults(args)
    if "RANK" not in os.environ:
        size = args.ranks or (0 if args.cpu else torch.cuda.device_count()) or 2
        sm.spawn(train, size, args, prepare(args, size), backend=args.backend)
        return
    with refusing(ValueError):
        world = sm.init(args.backend)  # torchrun has started the ranks
    try:
        with raising_together(world, "train"):
            text = prepare(args, world.size)
        train(world, args, text)
    except (Refusal, sm.CheckpointError) as error:  # every rank has it, and one tells it
        if world.rank == 0:
            tell(error)
        world.barrier()  # torchrun ends all ranks as soon as one exits
        raise SystemExit(1) from None
    sm.shutdown()


def fill_defaults(args: argparse.Namespace) -> None:
    pretrained = {"steps": 20, "batch_size": 1, "seq_len": 128, "lr": 5e-4 if args.lora else 5e-5}
    builtin = {"steps": 300, "batch_size": 8, "seq_len": 64, "lr": 3e-3}
    for name, value in (pretrained if args.model else builtin).items():
        if getattr(args, name) is None:
            setattr(args, name, value)


def prepare(args: argparse.Namespace, size: int) -> str:
    """Refuses what can be refused before any work is done, and reads the text."""
    checks.check_flags(args, size)
    return read_text(args.text)


def train(world: sm.Group, args: argparse.Namespace, text: str) -> None:
    device = torch.device("cpu") if args.cpu else sm.device()
    mesh = sm.DeviceMesh({"replicas": args.replicas, "shards": -1, "tp": args.tp})
    data = mesh.group("replicas", "shards")
    torch.manual_seed(args.seed)
    with raising_together(world, "train"):
        tokenizer = open_tokenizer(args) if args.model else None
        corpus = Corpus(encode(text, tokenizer), args.seq_len, args.seed)
    this_run = checks.describe_run(args, corpus.tokens, world)
    with raising_together(world, "train"):
        model = build(args, mesh, device)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=args.lr, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=args.compute_dtype == "float16")

    report = Report(world, device)
    ranks = f"{world.size} {device.type} rank{'s' * (world.size > 1)}"
    report.say(
        f"Training {args.model or 'the built-in transformer'} ({sum(p.numel() for p in trained):,} parameters) on "
        f"{len(corpus.tokens):,} tokens, with {ranks} over {world.backend}."
    )
    done = position = 0
    if saved := args.checkpoint and resume(args, this_run, model, optimizer):
        done, position = saved["step"], saved["position"]
        scaler.load_state_dict(saved["scaler"] or scaler.state_dict())
        report.say(f"Resuming from step {done} of {args.checkpoint}.")

    model.train()
    with report.training(done, args.steps):
        for step in range(done + 1, args.steps + 1):
            # Dropout differs between batches and agrees within a tensor-parallel group, on whatever mesh resumes.
            torch.manual_seed(hash((args.seed, position, data.rank)))
            batches = []
            for _ in range(args.accumulate):
                batches.append(corpus.batch(position + data.rank * args.batch_size, args.batch_size))
                position += data.size * args.batch_size
            loss, tokens = accumulate(model, batches, data, scaler, device)
            scaler.unscale_(optimizer)
            norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
            if not math.isfinite(loss if scaler.is_enabled() else loss + norm.item()):  # a scaler skips overflows
                raise Refusal(f"training diverged at step {step}, and that state was not saved. Lower --lr.")
            scaler.step(optimizer)
            scaler.update()
            report.step(step, loss, tokens)
            optimizer.zero_grad()
            if args.checkpoint and (step == args.steps or step % (args.save_every or args.steps) == 0):
                extra = {"step": step, "position": position, "scaler": scaler.state_dict(), "run": this_run}
                sm.save(args.checkpoint, model, optimizer, extra)

    if args.out:
        sm.export(args.out, model)
        with raising_together(world, "train"), refusing(OSError):
            if tokenizer is not None and world.rank == 0:
                tokenizer.save_pretrained(args.out)
        report.say(f"Wrote the model to {args.out}.")
    torch.manual_seed(args.seed)
    report.say(f"Sample:\n{sample(model, tokenizer, corpus.batch(0, 1), args.seq_len, device)}")


def open_tokenizer(args: argparse.Namespace) -> Any:
    checks.check_model(args, open_config(args.model))
    with opening(args.model) as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, trust_remote_code=False)
    checks.check_tokenizer(args, tokenizer)
    return tokenizer


def build(args: argparse.Namespace, mesh: sm.DeviceMesh, device: torch.device) -> Any:
    config = sm.FSDPConfig(
        strategy=args.strategy,
        reshard_after_forward=not args.no_reshard,
        compute_dtype=args.compute_dtype and getattr(torch, args.compute_dtype),
        activation_checkpointing=args.activation_checkpointing,
        offload=args.offload,
        bucket_mb=args.bucket_mb,
        prefetch=args.prefetch,
        device=device,
    )
    if not args.model:
        model = ByteTransformer().to(getattr(torch, args.dtype))
        if args.tp > 1:
            sm.parallelize(model, mesh["tp"])
        return sm.FSDP(model, config, mesh["replicas", "shards"])

    def add_adapters(model: Any) -> Any:
        peft = hf_extra("peft")
        lora = peft.LoraConfig(
            r=args.lora, lora_alpha=2 * args.lora, target_modules="all-linear", task_type="CAUSAL_LM"
        )
        return peft.get_peft_model(model, lora)

    with opening(args.model) as transformers:
        cls, prepare = transformers.AutoModelForCausalLM, add_adapters if args.lora else None
        return sm.from_pretrained(cls, args.model, mesh, config, dtype=getattr(torch, args.dtype), prepare=prepare)


def resume(args: argparse.Namespace, this_run: dict[str, Any], model: Any, optimizer: torch.optim.Optimizer) -> Any:
    try:
        saved = sm.load(args.checkpoint, model, optimizer)
    except FileNotFoundError:
        return None
    checks.check_checkpoint(args, this_run, saved)
    for group in optimizer.param_groups:
        group["lr"] = args.lr
    return saved


def accumulate(
    model: torch.nn.Module, batches: list[tuple[Tensor, Tensor]], data: sm.Group, scaler: Any, device: torch.device
) -> tuple[float, int]:
    """Adds the gradient of the mean loss over all ranks' counted tokens. Returns that loss, and their number."""
    tokens = int(data.all_reduce((torch.cat([targets for _, targets in batches]) != IGNORED).sum()))
    total = 0.0
    for inputs, targets in batches:
        logits = predict(model, inputs.to(device)).flatten(0, 1).float()
        loss = F.cross_entropy(logits, targets.flatten().to(device), ignore_index=IGNORED, reduction="sum") / tokens
        del logits
        scaler.scale(loss * data.size).backward()  # FSDP averages over the ranks, and this should be their sum
        total += loss.item()
    return data.all_reduce(torch.tensor(total)).item(), tokens


def predict(model: torch.nn.Module, inputs: Tensor) -> Tensor:
    return model(input_ids=inputs, use_cache=False).logits if hasattr(model, "config") else model(inputs)


@torch.no_grad()
def sample(model: Any, tokenizer: Any, batch: tuple[Tensor, Tensor], window: int, device: torch.device) -> str:
    """Continues a few tokens of the text. All ranks draw alike, since they share their random state."""
    inputs, targets = batch
    tokens = inputs[targets != IGNORED][None, :8].to(device)
    model.eval()
    if tokenizer is not None:
        room = max(window, getattr(model.config, "max_position_embeddings", None) or 8 + SAMPLE_TOKENS)
        tokens = tokens[:, : max(1, room // 2)]
        more = {"max_new_tokens": min(SAMPLE_TOKENS, room - tokens.shape[1]), "do_sample": False}
        return tokenizer.decode(model.generate(tokens, attention_mask=torch.ones_like(tokens), **more)[0])
    for _ in range(SAMPLE_BYTES):
        chances = (predict(model, tokens[:, -window:])[:, -1].float() / 0.7).softmax(-1)
        tokens = torch.cat([tokens, torch.tensor([[int(torch.multinomial(chances, 1))]], device=device)], 1)
    return bytes(tokens[0].tolist()).decode(errors="replace")
