"""What the sweep checks of each model, against the same model in one process."""

import contextlib
import copy
import enum
import functools
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
import torch.nn.functional as F

import shardmesh as sm
from tests import models
from tests.tp.parity import whole

# The error allowed, relative to a tensor's largest element.
TOLERANCE = 1e-3
LENGTH = 9


class Verdict(enum.StrEnum):
    RIGHT = "right"
    REFUSED = "refused"
    WRONG = "WRONG"
    CRASHED = "crashed"
    NO_REFERENCE = "-"  # One process cannot do it either.


class Cell(NamedTuple):
    verdict: Verdict
    detail: str = ""


class Differs(Exception):
    """A sharded model gave another answer than one process."""


class NoReference(Exception):
    """One process failed."""


def shard(model, mesh):
    """The one place where the sweep shards a model."""
    return sm.shard(model, mesh)


def loss_of(model, batch, length=LENGTH):
    """The loss on a batch with one padded row. Not every model takes labels, so it is computed here."""
    ids = models.tokens(batch, length=length).to(next(model.parameters()).device)
    mask = torch.ones_like(ids)
    mask[0, -2:] = 0
    output = model(input_ids=ids, attention_mask=mask, use_cache=False)
    labels = ids.masked_fill(mask == 0, -100)[:, 1:]
    return F.cross_entropy(output.logits[:, :-1].flatten(0, 1), labels.flatten())


def generated(model, batch):
    """The tokens, and the logits that chose each. The end-of-text token is an ordinary one here."""
    ids = models.tokens(batch, length=5).to(next(model.parameters()).device)
    options = {"do_sample": False, "num_beams": 1, "max_new_tokens": 3, "eos_token_id": None}
    output = model.eval().generate(
        ids, attention_mask=torch.ones_like(ids), return_dict_in_generate=True, output_logits=True, **options
    )
    return {"tokens": output.sequences, **{f"logits {step}": x for step, x in enumerate(output.logits)}}


def _remembered(method):
    """For an answer of one process, which all ranks and all columns share."""

    @functools.wraps(method)
    def answer(self, *args):
        if (key := (method, *args)) not in self.answers:
            try:
                self.answers[key] = method(self, *args)
            except Exception as error:
                raise NoReference(describe(error)) from error
        return self.answers[key]

    return answer


class Reference:
    """A plain model, and its answers in one process. `model` itself is never run, since a forward may change it."""

    def __init__(self, model, folder):
        self.model, self.folder, self.answers = model, folder, {}

    @_remembered
    def step(self, batch):
        model = copy.deepcopy(self.model)
        loss = loss_of(model, batch)
        loss.backward()
        gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
        if not all(x.isfinite().all() for x in (loss, *gradients.values())):
            raise ValueError("its loss or gradients are not finite")
        return loss.detach(), gradients

    @_remembered
    def gradients(self, batches):
        steps = [self.step(batch)[1] for batch in range(batches)]
        names = {name for step in steps for name in step}
        return {name: sum(step.get(name, 0) for step in steps) / batches for name in names}

    @_remembered
    def generated(self, batch):
        return generated(copy.deepcopy(self.model), batch)

    @_remembered
    def saved(self):
        copy.deepcopy(self.model).save_pretrained(self.folder / "saved")
        return self.folder / "saved"

    @_remembered
    def loaded(self):
        return type(self.model).from_pretrained(self.saved())

    @_remembered
    @torch.no_grad()
    def loaded_loss(self, batch):
        return loss_of(copy.deepcopy(self.loaded()).to(self.model.device), batch)


def train(reference, mesh):
    """The loss, and every gradient."""
    batch, batches = mesh.data_rank, mesh.data_size
    expected_loss, expected = reference.step(batch)[0], reference.gradients(batches)
    model = shard(copy.deepcopy(reference.model), mesh)
    loss = loss_of(model, batch)
    loss.backward()
    compare({"loss": loss}, {"loss": expected_loss})
    # A gradient that is zero on paper is rounding noise at the scale of the others.
    floor = 1e-2 * max(float(x.abs().max()) for x in expected.values() if x.numel())
    compare({name: p.grad for name, p in model.named_parameters() if p.grad is not None}, expected, floor=floor)


def load(reference, mesh):
    """Every weight exactly, and the loss, which also shows the buffers that are not saved."""
    batch = mesh.data_rank
    expected, expected_loss = reference.loaded().state_dict(), reference.loaded_loss(batch)
    with reference.model.device:
        model = sm.from_pretrained(type(reference.model), reference.saved(), mesh)
    compare(model.state_dict(), expected, tolerance=0)
    with torch.no_grad():
        compare({"loss": loss_of(model, batch)}, {"loss": expected_loss})


def export(reference, mesh):
    """The same tensors under the same names as `save_pretrained` writes."""
    saved, folder = reference.saved(), reference.folder / f"exported on {mesh.names}"
    sm.export(folder, shard(copy.deepcopy(reference.model), mesh))
    if not any(mesh.coords):
        compare(*(safetensors.torch.load_file(path / "model.safetensors") for path in (folder, saved)), tolerance=0)


def generate(reference, mesh):
    batch = mesh.data_rank
    expected = reference.generated(batch)
    compare(generated(shard(copy.deepcopy(reference.model), mesh), batch), expected)


class Column(NamedTuple):
    check: Callable[[Reference, sm.DeviceMesh], None]
    mesh: dict[str, int]


COLUMNS = {
    "fsdp": Column(train, {"dp": 2}),
    "tp": Column(train, {"tp": 2}),
    "cp": Column(train, {"cp": 2}),
    "ep": Column(train, {"ep": 2}),
    "load": Column(load, {"dp": 2, "tp": 2}),
    "export": Column(export, {"dp": 2, "tp": 2}),
    "generate": Column(generate, {"dp": 2, "tp": 2}),
}


def compare(actual, expected, tolerance=TOLERANCE, floor=0.0):
    if strays := sorted(actual.keys() ^ expected.keys()):
        raise Differs(f"only one side has {strays}")
    for name, x in actual.items():
        ours, theirs = whole(x.detach()).cpu(), expected[name].cpu()
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            raise Differs(f"{name} is {ours.dtype}{list(ours.shape)}, not {theirs.dtype}{list(theirs.shape)}")
        if torch.equal(ours, theirs):
            continue
        scale = float(theirs.double().nan_to_num(0, 0, 0).abs().max())
        allowed = tolerance * max(scale, floor) if theirs.is_floating_point() else 0
        if not torch.allclose(ours.double(), theirs.double(), rtol=0, atol=allowed):
            raise Differs(f"{name} is off by {float((ours.double() - theirs.double()).abs().max()):.3g} of {scale:.3g}")


@contextlib.contextmanager
def reference_for(model):
    with tempfile.TemporaryDirectory() as folder:
        yield Reference(model, Path(folder))


def judge(reference, column):
    """Runs one column on simulated ranks."""

    def run(world):
        try:
            column.check(reference, sm.DeviceMesh(column.mesh))
        except Exception as error:
            return error

    ranks = torch.Size(column.mesh.values()).numel()
    outcomes = sm.spawn(run, ranks, backend="simulated", config=sm.CommunicationConfig(timeout=60))
    errors = [error for error in outcomes if error is not None]
    if not errors:
        return Cell(Verdict.RIGHT)
    for kind, verdict in ((NoReference, Verdict.NO_REFERENCE), (Differs, Verdict.WRONG)):
        if found := [error for error in errors if isinstance(error, kind)]:
            return Cell(verdict, str(found[0]))
    cause = min(errors, key=lambda error: isinstance(error, sm.CommunicationError))
    return Cell(Verdict.REFUSED if all(map(_is_refusal, outcomes)) else Verdict.CRASHED, describe(cause))


def _is_refusal(error):
    """Whether shardmesh raised this on purpose. The ranks do nothing amiss here, so a mismatch is its own fault."""
    if error is None or isinstance(error, sm.CommunicationError | AssertionError):
        return False
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return Path(frame.filename).is_relative_to(Path(sm.__file__).parent) and frame.line.startswith("raise ")


def describe(error):
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if "/torch/" not in frame.filename), frames[-1])
    return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {' '.join(str(error).split())[:300]}"
