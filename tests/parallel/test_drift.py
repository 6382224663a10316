"""Ranks that write different things to a model get an error, and the last checkpoint stays."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardmesh as sm
from tests.fsdp.parity import assert_same, block, sgd, whole
from tests.parallel.support import MESHES, backward, backward_both, batch, build, pair, plain_loss, size_of


def by_hand(update):
    @torch.no_grad()
    def step(model, optimizer, odd):
        for parameter in model.parameters():
            update(parameter, 0.1 + 0.01 * odd)

    return step


def another_learning_rate(model, optimizer, odd):
    optimizer.param_groups[0]["lr"] += 0.01 * odd
    optimizer.step()


def another_clipping_norm(model, optimizer, odd):
    nn.utils.clip_grad_norm_(model.parameters(), 0.01 + 0.01 * odd)
    optimizer.step()


def a_skipped_zero_grad(model, optimizer, odd):
    if not odd:
        optimizer.zero_grad()
    backward(model, 1)
    optimizer.step()


def another_snapshot(model, optimizer, odd):
    before = {name: value.clone() for name, value in model.state_dict().items()}
    optimizer.step()
    after = {name: value.clone() for name, value in model.state_dict().items()}
    model.load_state_dict(before if odd else after)


def gradients_asked_for(model, optimizer, odd):
    gradients = torch.autograd.grad(plain_loss(model, 0), list(model.parameters()))
    with torch.no_grad():
        for parameter, gradient in zip(model.parameters(), gradients):
            parameter -= (0.1 + odd) * gradient


def another_penalty(model, optimizer, odd):
    ((0.1 + odd) * model[0][0].weight.square().sum()).backward()
    optimizer.step()


DEVIATIONS = {
    "learning rate": another_learning_rate,
    "clipping": another_clipping_norm,
    "zero_grad": a_skipped_zero_grad,
    "snapshot": another_snapshot,
    "autograd.grad": gradients_asked_for,
    "penalty": another_penalty,
    "p -= lr * p.grad": by_hand(lambda p, lr: p.sub_(lr * p.grad)),
    "tensor lr": lambda model, _, odd: torch.optim.Adam(model.parameters(), torch.tensor(0.1 + odd)).step(),
    "p.data =": by_hand(lambda p, lr: setattr(p, "data", p.data - lr * p.grad)),
    "plain operand": by_hand(lambda p, lr: p.add_(torch.full(p.shape, lr))),
    "foreach": by_hand(lambda p, lr: torch._foreach_sub_([p], torch._foreach_mul([p.grad], lr))),
    "rows": by_hand(lambda p, lr: p[: 1 + int(lr > 0.1)].zero_()),
}


@pytest.mark.parametrize("mesh", ["dp", "tp", "dp-tp"])
@pytest.mark.parametrize("name", DEVIATIONS)
def test_a_last_update_that_differs_is_not_saved(ranks, name, mesh, tmp_path):
    def run(world):
        model, reference = pair(MESHES[mesh])
        optimizer = sgd(model.parameters())
        sm.save(tmp_path / "last", model)
        for deviates in (False, True):
            backward(model)
            DEVIATIONS[name](model, optimizer, deviates and world.rank == world.size - 1)
            if not deviates:
                sm.save(tmp_path / "agreed", model)
        for leave in (sm.save, sm.save, sm.export):
            with pytest.raises(sm.RankMismatchError):
                leave(tmp_path / "last", model)
        sm.load(tmp_path / "last", model)
        model.zero_grad()
        assert_same(model, reference)
        sm.save(tmp_path / "last", model)

    ranks(run, size_of(MESHES[mesh]))


def test_an_update_by_hand_with_each_ranks_own_tensor_raises_at_once(ranks):
    def run(world):
        model, _ = pair({"dp": 2})
        backward(model)
        with pytest.raises(sm.RankMismatchError, match="learning rate"):
            by_hand(lambda p, lr: p.sub_(torch.tensor(lr) * p.grad))(model, None, world.rank)

    ranks(run, 2)


USES = {
    "training": lambda model: plain_loss(model.train(), 0),
    "inference": torch.no_grad()(lambda model: plain_loss(model, 0)),
    "state_dict": lambda model: {name: whole(value) for name, value in model.state_dict().items()},
    "unshard": sm.unshard,
}


@pytest.mark.parametrize(("mesh", "backend"), [("dp", "shm"), ("dp", "gloo"), ("tp", "simulated")])
def test_each_later_use_raises_after_training_in_evaluation_mode(ranks, mesh, backend):
    def run(world):
        for name in ("learning rate", "p -= lr * p.grad"):
            for use in USES.values():
                model, _ = pair(MESHES[mesh])
                backward(model.eval())
                DEVIATIONS[name](model, sgd(model.parameters()), world.rank)
                with pytest.raises(sm.RankMismatchError, match="learning rate"):
                    use(model)

    ranks(run, 2, backend=backend)


@pytest.mark.parametrize("mesh", MESHES)
def test_what_one_rank_may_do_alone_or_in_another_order(ranks, mesh, tmp_path):
    def run(world):
        model, reference = pair(MESHES[mesh])
        optimizers = sgd(list(model.parameters())[:: 1 if world.rank else -1]), sgd(reference.parameters())
        for step in range(3):
            backward_both(model, reference, step)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            if world.rank == 0:
                assert [2 * value for value in model.state_dict().values()]
                model.zero_grad()
        sm.save(tmp_path, model, optimizers[0])
        assert_same(model, reference)

    ranks(run, size_of(MESHES[mesh]))


@pytest.mark.parametrize("mesh", ["dp", "tp"])
def test_one_rank_may_keep_statistics_of_the_gradient_norm(ranks, mesh, tmp_path):
    def run(world):
        model, _ = pair(MESHES[mesh])
        optimizer, total, plain_total, norms = sgd(model.parameters()), 0, torch.zeros((), dtype=torch.float64), []
        for step in range(3):
            backward(model, step)
            norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            if world.rank == 0:
                total += norm
                plain_total += norm
                norms.append(torch.stack([norm, plain_total])[0].item())
                assert total.item() == plain_total.item() == pytest.approx(sum(norms))
            optimizer.step()
        sm.save(tmp_path, model)

    ranks(run, 2)


@pytest.mark.parametrize("mesh", ["dp", "tp"])
def test_a_statistic_that_differs_may_not_enter_a_weight(ranks, mesh, tmp_path):
    def run(world):
        model, _ = pair(MESHES[mesh])
        backward(model)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        norm += world.rank
        model[0][0].weight.detach().div_(norm)
        with pytest.raises(sm.RankMismatchError):
            sm.save(tmp_path, model)

    ranks(run, 2)


class Labelled(nn.Sequential):
    """Takes its labels and its mask from attributes."""

    def forward(self, x):
        return F.cross_entropy(super().forward(x * self.mask), self.labels)


@pytest.mark.parametrize("plan", [{"0": "colwise", "1": "rowwise"}, {"1": "colwise"}], ids=["whole", "split"])
@pytest.mark.parametrize("attribute", ["labels", "mask"])
def test_inputs_that_lie_in_attributes(ranks, plan, attribute, tmp_path):
    def run(world):
        model = sm.shard(Labelled(nn.Linear(5, 7), nn.Linear(7, 4)).double(), {"tp": 2}, tp_plan=plan)
        model.labels, model.mask = torch.arange(3), torch.arange(5.0)
        model(batch(0)).backward()
        sm.save(tmp_path, model)
        setattr(model, attribute, getattr(model, attribute).roll(world.rank))
        model(batch(0)).backward()
        sgd(model.parameters()).step()
        with pytest.raises(sm.RankMismatchError, match="same batch"):
            model.state_dict()
        with pytest.raises(sm.RankMismatchError):
            sm.save(tmp_path, model)

    ranks(run, 2)


@pytest.mark.parametrize(
    "write",
    [lambda model: model.load_state_dict(build().state_dict()), lambda model: model[1].weight.data.mul_(1.01)],
    ids=["load_state_dict", "a weight that is not split"],
)
def test_one_tensor_parallel_rank_writes_alone(ranks, write):
    def run(world):
        model, _ = pair({"tp": 2})
        backward(model)
        if world.rank == 0:
            write(model)
        with pytest.raises(sm.RankMismatchError), torch.no_grad():
            plain_loss(model, 0)

    ranks(run, 2)


def test_a_difference_in_one_tensor_parallel_group_is_raised_in_all(ranks):
    def run(world):
        model, reference = pair({"dp": 2, "tp": 2})
        with pytest.raises(sm.RankMismatchError):
            model(batch(0) + (world.rank == 3))
        backward_both(model, reference)
        assert_same(model, reference)

    ranks(run, 4)


class Interrupted(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        self.param_groups[0]["params"][0].mul_(2)
        raise KeyboardInterrupt


@pytest.mark.parametrize("mesh", ["dp", "tp"])
def test_half_a_step_is_not_saved_even_if_all_ranks_stopped_alike(ranks, mesh, tmp_path):
    def run(world):
        model, _ = pair(MESHES[mesh])
        try:
            Interrupted(model.parameters()).step()
        except KeyboardInterrupt:
            with pytest.raises(sm.RankMismatchError, match="middle of an update"):
                sm.save(tmp_path / "torn", model)

    ranks(run, 2)
    assert not (tmp_path / "torn").exists()


def test_an_interrupted_step_does_not_keep_a_later_model_from_being_saved(ranks, tmp_path):
    def run(world):
        first, _ = pair(MESHES["dp"])
        with pytest.raises(KeyboardInterrupt):
            Interrupted(first.parameters()).step()
        second, _ = pair(MESHES["dp"])
        sm.save(tmp_path / "whole", second)
        with pytest.raises(sm.RankMismatchError, match="middle of an update"):
            sm.save(tmp_path / "torn", first)

    ranks(run, 2)
    assert (tmp_path / "whole").exists()


def test_a_hook_at_the_end_of_a_step_may_save(ranks, tmp_path):
    def run(world):
        model, _ = pair({"dp": 2})
        optimizer = sgd(model.parameters())
        optimizer.register_step_post_hook(lambda *_: sm.save(tmp_path, model))
        backward(model)
        optimizer.step()
        twin = build().double()
        sm.load(tmp_path, twin)
        model.zero_grad()
        assert_same(model, twin)

    ranks(run, 2)


@pytest.mark.cuda
def test_offloaded_replicas_stay_equal_under_dropout(gpus):
    def run(world):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Dropout(), block(), nn.Dropout(), nn.LayerNorm(5), block())
        model = sm.shard(model, {"tp": 2}, sm.FSDPConfig(offload=True, device="cuda"))
        optimizer = sgd(model.parameters())
        torch.manual_seed(world.rank)
        for _ in range(3):
            model(batch(0).float().cuda()).sum().backward()
            optimizer.step()
        return model[3].weight.to_local().tolist()

    first, second = gpus(run, 2)
    assert first == second
