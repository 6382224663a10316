"""What each rank does: open the data, build the sharded model, train it, and write it."""

import argparse
import enum
import math
import time

import torch

import shardmesh as sm
from shardmesh.cli.common import Refusal
from shardmesh.cli.train import adapters, sample, settings, steps
from shardmesh.cli.train.batches import Layout
from shardmesh.cli.train.data.order import Order
from shardmesh.cli.train.data.packing import Packs
from shardmesh.cli.train.data.text import Windows
from shardmesh.cli.train.layouts import choose_collator
from shardmesh.cli.train.metrics import Metrics
from shardmesh.cli.train.model import build_model, build_optimizer, inspect_model, make_mesh, set_rates
from shardmesh.cli.train.progress import Checkpoint, Progress, identify
from shardmesh.cli.train.report import Report
from shardmesh.cli.train.sources import Inputs, RowSource, Source, TextSource, open_data
from shardmesh.comm.agreement import raising_together

_EVALUATIONS = 5
_SHOWN_OF_PROMPT = 300


class Outcome(enum.Enum):
    """How a run ended, where it did not fail."""

    FINISHED = enum.auto()
    STOPPED = enum.auto()


def train(world: sm.Group, args: argparse.Namespace, inputs: Inputs) -> Outcome:
    run = Run(world, args, inputs)
    if run.progress.step:
        run.report.say(f"Resuming from step {run.progress.step} of {args.checkpoint}.")
    elif args.data:
        run.show_answer("before training", with_prompt=True)
    if run.held_out and not run.progress.step:
        run.evaluate()
    with raising_together(world, "train"):
        metrics = Metrics(args.out if world.rank == 0 else None, run.progress.step)
    with metrics:
        if run.train(metrics) is Outcome.STOPPED:
            run.report.say(
                f"Stopped, and saved step {run.progress.step} in {args.checkpoint}. The same command resumes."
            )
            return Outcome.STOPPED
    if args.out:
        run.export()
    if args.data:
        run.show_answer("after training")
    else:
        run.show_continuation()
    if chart := metrics.chart():
        run.report.say(chart)
    return Outcome.FINISHED


class Run:
    """One rank's part of a run. It is made at the run's start, or where its checkpoint left off."""

    def __init__(self, world: sm.Group, args: argparse.Namespace, inputs: Inputs) -> None:
        self.world, self.args = world, args
        self.device = torch.device("cpu") if args.cpu else sm.device()
        self.mesh = make_mesh(args)
        self.report = Report(world, self.device)

        # The data comes first, so that a bad row is found before any weight is read.
        with raising_together(world, "train"):
            self.tokenizer, self.token_limit = inspect_model(args)
        data, held_out = open_data(world, args, inputs, self.tokenizer, self.token_limit)
        facts = {inputs.training.flag: data.facts} | ({"--eval-data": held_out.facts} if held_out else {})
        identity = identify(world, args, facts)
        for flag, each in facts.items():
            self.report.rows(flag, each, args, has_template=bool(self.tokenizer and self.tokenizer.chat_template))

        torch.manual_seed(args.seed)
        with raising_together(world, "train"):
            self.model = build_model(args, self.mesh, self.device)
        if args.data and self.tokenizer and self.tokenizer.chat_template:
            sample.stop_after_answers(self.model, self.tokenizer)
        self.trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = build_optimizer(args, self.model)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=args.compute_dtype == "float16")
        self.report.start(args.model, sum(parameter.numel() for parameter in self.trained), data.facts)
        self.source, self.held_out = self._sources(data, held_out)

        self.checkpoint = Checkpoint(args.checkpoint, identity, self.model, self.optimizer, self.scaler)
        self.progress = self.checkpoint.load() if args.checkpoint else Progress()
        per_step = args.accumulate * args.batch_size * self.mesh.data_size
        self.order = Order(len(self.source), per_step, args.seed, whole_epochs=bool(args.data or args.epochs))
        self.last_step = settings.last_step(args, self.order, self.progress.step, self.progress.position)

    def _sources(self, data: Windows | Packs, held_out: Packs | None) -> tuple[Source, RowSource | None]:
        args = self.args
        options: dict[str, object] = {"use_cache": False} if args.model else {}
        if isinstance(data, Windows) and held_out is None:
            return TextSource(data, self.device, options), None
        is_float32 = args.dtype == "float32" and not args.compute_dtype
        collator = choose_collator(self.model, args.seq_len, self.device, is_float32)
        if collator.layout is Layout.PADDED:
            self.report.say("This model cannot keep packed rows apart, so they are padded.")
        source = RowSource(data, collator) if isinstance(data, Packs) else TextSource(data, self.device, options)
        return source, RowSource(held_out, collator) if held_out else None

    def train(self, metrics: Metrics) -> Outcome:
        args, progress = self.args, self.progress
        eval_every = args.eval_every or math.ceil(self.last_step / _EVALUATIONS)
        began = time.perf_counter() - progress.seconds
        if args.checkpoint:
            sm.stop_requested()  # From here on, a signal waits for the end of the step.
        with self.report.training(progress.step, self.last_step):
            while progress.step < self.last_step:
                figures = self.step()
                is_last = progress.step == self.last_step
                progress.seconds = figures["seconds"] = time.perf_counter() - began
                if self.held_out and (is_last or progress.step % eval_every == 0):
                    figures["eval_loss"] = self.evaluate()
                with raising_together(self.world, "train"):
                    metrics.add(progress.step, figures)
                if args.checkpoint:
                    is_stopping = sm.stop_requested()
                    if is_stopping or is_last or progress.step % (args.save_every or self.last_step) == 0:
                        self.checkpoint.save(progress)
                    if is_stopping:
                        return Outcome.STOPPED
        return Outcome.FINISHED

    def step(self) -> dict[str, float]:
        args, progress, began = self.args, self.progress, time.perf_counter()
        lr = settings.learning_rate(args, progress.step + 1, self.last_step)
        set_rates(self.optimizer, lr, args.weight_decay)
        # Dropout differs between batches and agrees among ranks that take the same one, on whatever mesh resumes.
        torch.manual_seed(hash((args.seed, progress.position, self.mesh.data_rank)))
        indices = self.order.step_at(progress.position)
        batches = steps.own_batches(self.source, indices, self.mesh, args.accumulate)
        self.model.train()
        with self.source.feeding(self.model):
            loss, tokens = steps.backward(self.model, batches, self.mesh, self.scaler)
        self.scaler.unscale_(self.optimizer)
        norm = torch.nn.utils.clip_grad_norm_(self.trained, 1.0).item()
        progress.step += 1
        progress.position += len(indices)
        if not math.isfinite(loss if self.scaler.is_enabled() else loss + norm):  # a scaler skips overflows
            raise Refusal(f"training diverged at step {progress.step}, and that state was not saved. Lower --lr.")
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.report.step(progress.step, loss, tokens, time.perf_counter() - began)
        self.optimizer.zero_grad()
        return {"loss": loss, "lr": lr, "grad_norm": norm, "tokens": tokens}

    def evaluate(self) -> float:
        assert self.held_out is not None
        loss = steps.evaluate(self.model, self.held_out, self.mesh, self.args.batch_size)
        self.report.say(f"On --eval-data at step {self.progress.step}: {loss:.4f}")
        return loss

    def export(self) -> None:
        folder = adapters.folder(self.args)
        sm.export(folder, self.model, tokenizer=self.tokenizer)
        self.report.say(f"Wrote the {'adapters' if self.args.merge else 'model'} to {folder}.")

    def show_answer(self, when: str, with_prompt: bool = False) -> None:
        """The answer to one row's prompt, from the held-out rows if there are some."""
        assert self.tokenizer is not None
        prompt = (self.held_out or self.source).prompt(0)
        if with_prompt:
            self.report.say(f"Sample prompt:\n{self.tokenizer.decode(prompt)[-_SHOWN_OF_PROMPT:].rstrip()}")
        answer = sample.continue_tokens(self.model, self.tokenizer, prompt, self.token_limit, self.device)
        self.report.say(f"Sample answer {when}:\n{self.tokenizer.decode(answer)}")

    def show_continuation(self) -> None:
        """How the model goes on after a few tokens of the text."""
        torch.manual_seed(self.args.seed)
        prompt = self.source.prompt(self.order.index_at(0))
        if self.tokenizer is None:
            text = sample.continue_bytes(self.model, prompt, self.args.seq_len, self.device)
        else:
            prompt = prompt[: self.token_limit // 2 or None]
            more = sample.continue_tokens(self.model, self.tokenizer, prompt, self.token_limit, self.device)
            text = self.tokenizer.decode(prompt + more)
        self.report.say(f"Sample:\n{text}")
