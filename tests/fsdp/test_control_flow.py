"""Ranks that take different paths, and graphs of every shape."""

import dataclasses
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardmesh as sm
from shardmesh.parallel.fsdp import schedule
from tests.fsdp.parity import (
    GPU_BACKENDS,
    NCCL,
    assert_same,
    backward_both,
    block,
    check,
    data,
    everywhere,
    pair,
    plain_loss,
    stack,
    train,
    whole,
)


class Routed(nn.Module):
    def __init__(self, count=2, reentrant=None):
        super().__init__()
        self.first = nn.Linear(5, 5)
        self.experts = nn.ModuleList(block() for _ in range(count))
        self.reentrant = reentrant

    def forward(self, x, path):
        x = self.first(x)
        for index in path:
            expert = self.experts[index]
            x = x + (expert(x) if self.reentrant is None else checkpoint(expert, x, use_reentrant=self.reentrant))
        return x


def along(path):
    return lambda model, rank, step: model(data(rank, step), path(rank, step)).sin().mean()


PATHS = {
    "an expert each": lambda rank, step: [rank % 2],
    "one rank alone": lambda rank, step: [0, 1] if rank == step else [],
    "opposite orders": lambda rank, step: [0, 1] if rank % 2 else [1, 0],
    "repeated": lambda rank, step: [0, 1, 0, 0][: 2 + rank],
    "unused in step two": lambda rank, step: [0, 1] if step == 0 else [0],
}


@everywhere
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("settings", [{}, {"units": [Routed]}, {"prefetch": 2, "reshard_after_forward": False}])
def test_paths(ranks, path, settings, backend):
    ranks(check, 3, Routed, along(PATHS[path]), settings, backend=backend)


@everywhere
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_two_forwards_then_two_backwards_of_a_block_used_twice(ranks, reentrant, backend):
    def run(world):
        model, reference = pair(lambda: Routed(reentrant=reentrant))
        loss = along(PATHS["repeated"])
        for each in [loss(model, world.rank, step) for step in range(2)]:
            each.backward()
        sum(loss(reference, rank, step) / 3 for rank in range(3) for step in range(2)).backward()
        assert_same(model, reference)

    ranks(run, 3, backend=backend)


@everywhere
@pytest.mark.parametrize("reentrant", [False, True])
def test_the_whole_model_inside_a_checkpoint(ranks, reentrant, backend):
    def loss(model, rank, step):
        return checkpoint(model, data(rank, step).requires_grad_(), [0, 1][rank:], use_reentrant=reentrant).sin().mean()

    ranks(check, 2, Routed, loss, backend=backend)


@everywhere
def test_two_forwards_in_one_loss_and_a_retained_graph(ranks, backend):
    def loss(model, rank, step):
        total = (model(data(rank, step)) * model(data(rank, step + 9))).mean()
        (total / (1 if isinstance(model, sm.FSDP) else 2)).backward(retain_graph=True)
        return total

    ranks(check, 2, stack, loss, backend=backend)


@dataclasses.dataclass
class Output:
    view: torch.Tensor
    weight: torch.Tensor


class Secretive(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = stack(2)

    def forward(self, *, x):
        self.kept = self.layers[0](x)
        return Output(self.layers[1](x)[:, :3], self.layers[0][0].weight[1:])


@everywhere
def test_outputs_in_a_dataclass_on_the_module_and_changed_in_place(ranks, backend):
    def loss(model, rank, step):
        output = model(x=data(rank, step))
        return output.view.mul_(2).sin().mean() + model.kept.cos().mean() + output.weight.square().sum() * rank

    ranks(check, 2, Secretive, loss, backend=backend)


@everywhere
def test_a_penalty_on_the_input_gradient(ranks, backend):
    def loss(model, rank, step):
        x = data(rank, step).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        return slope.square().mean()

    ranks(check, 2, stack, loss, backend=backend)


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = stack()

    def forward(self, x):
        return torch.autograd.grad(self.energy(x.requires_grad_()).sin().sum(), x, create_graph=True)[0]


@everywhere
def test_a_gradient_taken_inside_forward(ranks, backend):
    ranks(check, 2, Forces, backend=backend)


class Jacobian(Forces):
    def forward(self, x):
        return torch.func.vmap(torch.func.jacrev(self.energy))(x) + torch.func.jvp(self.energy, (x,), (x,))[1][:, None]


@everywhere
def test_function_transforms_inside_forward(ranks, backend):
    ranks(check, 2, Jacobian, plain_loss, {"reshard_after_forward": backend == "shm"}, backend=backend)


@everywhere
def test_autograd_grad_and_backward_with_inputs(ranks, backend):
    def run(world):
        model, reference = pair(lambda: Routed(3))
        loss = along(PATHS["an expert each"])
        ours = torch.autograd.grad(loss(model, world.rank, 0), list(model.parameters()), allow_unused=True)
        total = (loss(reference, 0, 0) + loss(reference, 1, 0)) / 2
        theirs = torch.autograd.grad(total, list(reference.parameters()), allow_unused=True, retain_graph=True)
        torch.testing.assert_close([whole(each) for each in ours], list(theirs))
        assert all(p.grad is None for p in model.parameters())
        loss(model, world.rank, 0).backward(inputs=[model.experts[0][0].weight])
        total.backward(inputs=[reference.experts[0][0].weight])
        assert_same(model, reference)

    ranks(run, 2, backend=backend)


def test_a_differentiable_parameter_gradient_is_refused(ranks):
    def run(world):
        model, _ = pair(stack)
        with pytest.raises(RuntimeError, match="create_graph"):
            torch.autograd.grad(plain_loss(model, world.rank, 0), list(model.parameters()), create_graph=True)

    ranks(run, 2)


@everywhere
def test_two_sharded_models_in_one_graph(ranks, backend):
    def run(world):
        (first, first_reference), (second, second_reference) = pair(stack), pair(lambda: stack(2))
        second(first(data(world.rank, 0))).sin().mean().backward()
        sum(second_reference(first_reference(data(rank, 0))).sin().mean() / 2 for rank in range(2)).backward()
        assert_same(first, first_reference)
        assert_same(second, second_reference)

    ranks(run, 2, backend=backend)


@everywhere
@pytest.mark.parametrize("where", ["forward", "backward", "backward on one rank", "before FSDP sees backward"])
def test_training_goes_on_after_an_exception(ranks, where, backend):
    def run(world):
        model, reference = pair(lambda: stack(4))

        def fail(*_):
            raise ZeroDivisionError

        def hook(module, args, output):
            if where == "forward":
                fail()
            if where != "backward on one rank" or world.rank == 1:
                output.register_hook(fail)

        unseen = where == "before FSDP sees backward"
        handle = model.module[world.rank + unseen].register_forward_hook(hook)
        bystander = where == "backward on one rank" and world.rank != 1
        with pytest.raises(RuntimeError, match=r"ranks \[1\]") if bystander else pytest.raises(ZeroDivisionError):
            plain_loss(model, world.rank, 0).backward()
        if not unseen:  # the last rank knows of no backward, and serves the others when its next forward begins
            world.barrier()
        handle.remove()
        model.zero_grad()
        train(model, reference)

    ranks(run, 3, backend=backend)


@everywhere
def test_an_extra_step_on_one_rank_is_an_error_on_all(ranks, backend):
    def run(world):
        model, _ = pair(stack)
        with pytest.raises(sm.RankMismatchError):
            for step in range(1 + world.rank):
                plain_loss(model, world.rank, step).backward()
            model.close()

    ranks(run, 2, backend=backend)


@everywhere
def test_a_skipped_backward_on_one_rank_is_an_error_on_all(ranks, backend):
    def run(world):
        model, _ = pair(stack)
        with pytest.raises(sm.RankMismatchError, match=r"ranks \[1\] began a training forward"):
            for step in range(2):
                loss = plain_loss(model, world.rank, step)
                if world.rank != 1:
                    loss.backward()

    ranks(run, 3, backend=backend)


class Optional(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.body = nn.Parameter(torch.ones(5)), Routed()

    def forward(self, x, used):
        return {"output": self.body(x, [0]) * self.scale if used else x}


@everywhere
@pytest.mark.parametrize("input_requires_grad", [False, True])
def test_a_rank_that_uses_no_parameter(ranks, input_requires_grad, backend):
    def loss(model, rank, step):
        x = data(rank, step).requires_grad_(input_requires_grad or not isinstance(model, sm.FSDP))
        return model(x, rank == step)["output"].sin().mean()

    ranks(check, 3, Optional, loss, backend=backend)


def test_a_graph_that_was_cut_fails_as_in_one_process(ranks):
    def run(world):
        model, _ = pair(stack)
        model.module[2].register_forward_hook(lambda *_: torch.no_grad()(model.module[0])(data(0, 0)))
        with pytest.raises(RuntimeError, match="does not require grad"):
            plain_loss(model, world.rank, 0).backward()

    ranks(run, 2)


@everywhere
def test_a_call_of_any_submodule_is_one_pass(ranks, backend):
    def loss(model, rank, step):
        x = data(rank, step)
        return (model.body(x, [0, 1, 0][rank:]) if rank != step else model.body.experts[1][0](x)).sin().mean()

    ranks(check, 3, Optional, loss, backend=backend)


class Teaching(Routed):
    def forward(self, x):
        with torch.inference_mode():
            target = self.experts[0](x)
        return self.experts[1](self.experts[0](x)) * target.clone()


@everywhere
def test_inference_mode_inside_a_training_forward(ranks, backend):
    ranks(check, 2, Teaching, backend=backend)


def test_training_goes_on_before_the_engine_has_let_go_of_a_failed_backward(ranks, monkeypatch):
    def run(world):
        model, reference = pair(stack)
        x = data(world.rank, 0).requires_grad_()
        x.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model(x).sum().backward()
        model.zero_grad()
        train(model, reference)

    kept, queue = [], schedule.after_backward
    monkeypatch.setattr(schedule, "after_backward", lambda callback: (kept.append(callback), queue(callback)))
    ranks(run, 2)


def random_case(world, seed):
    chance = random.Random(seed)
    count = chance.randint(1, 4)

    def build():
        model = Routed(count, chance.choice([None, None, False, True]))
        for _ in range(chance.randint(0, 2)):
            chance.choice(model.experts)[0].weight = chance.choice(model.experts)[0].weight
        for parameter in model.experts.parameters():
            parameter.requires_grad_(chance.random() < 0.75)
        return model

    def path(rank, step):
        own = random.Random(f"{seed} {rank} {step}")
        return [own.randrange(count) for _ in range(own.randint(0, 4))]

    strategies = ["full", "layerwise", "replicate"]
    settings = {
        "strategy": {"experts.0": chance.choice(strategies), "*": chance.choice(strategies)},
        "units": chance.choice([None, [nn.Linear], [Routed]]),
        "always_gathered": chance.choice([None, ["experts.0"]]),
        "reshard_after_forward": chance.random() < 0.7,
        "activation_checkpointing": chance.random() < 0.3,
        "bucket_mb": chance.choice([0, 0.001, 25]),
        "prefetch": chance.randint(0, 2),
    }
    mesh = sm.DeviceMesh((2, 2)) if world.size == 4 and chance.random() < 0.5 else world
    model, reference = pair(build, mesh, **settings)
    with model:
        backward_both(model, reference, along(path), 7)
        train(model, reference, along(path))


@pytest.mark.parametrize(
    ("backend", "seeds"), [("simulated", range(32)), ("shm", range(32, 48)), ("gloo", range(48, 72))]
)
def test_random_models_paths_and_settings(ranks, backend, seeds):
    for seed in seeds:
        ranks(random_case, 1 + seed % 4, seed, backend=backend)


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_random_cases_on_gpus(ranks, backend):
    most = min(4, torch.cuda.device_count()) if backend == NCCL else 4
    for seed in range(24):
        ranks(random_case, 1 + seed % most, seed, backend=backend)
