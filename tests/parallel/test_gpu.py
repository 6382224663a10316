"""The entry and its checks on a GPU."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import shardmesh as sm
from shardmesh.tensor import checksum
from tests.emulated_cuda import watch
from tests.fsdp.parity import assert_same, sgd
from tests.parallel.support import MESHES, backward_both, batch, pair, size_of
from tests.parallel.test_own_data import Towers

pytestmark = pytest.mark.cuda


def loss(model, index, step):
    return model(batch(index, step).cuda()).sin().mean()


@pytest.mark.parametrize("mesh", ["dp", "tp", "dp-tp"])
def test_training_and_saving(gpus, mesh, tmp_path):
    def run(world):
        model, reference = pair(MESHES[mesh], device="cuda")
        optimizers = [torch.optim.AdamW(each.parameters(), eps=1e-3, fused=True) for each in (model, reference)]
        for step in range(3):
            backward_both(model, reference, step, loss)
            for each, optimizer in zip((model, reference), optimizers):
                torch.nn.utils.clip_grad_norm_(each.parameters(), 0.05)
                optimizer.step()
                optimizer.zero_grad()
        sm.save(tmp_path, model, optimizers[0])
        assert_same(sm.unshard(model), reference)

    gpus(run, size_of(MESHES[mesh]))


@pytest.mark.parametrize("offload", [False, True])
def test_a_weight_outside_forward(gpus, offload):
    def weighted(model, index, step):
        return (model.encode(batch(index).cuda()).sin().mean() * torch.exp(-model.log_vars[2])).sum()

    def run(world):
        model, reference = pair({"dp": 2}, Towers, sm.FSDPConfig(offload=offload), device="cuda")
        backward_both(model, reference, 0, weighted)
        assert_same(model, reference)

    gpus(run, 2)


@pytest.mark.parametrize("what", ["labels", "learning rate"])
def test_a_late_difference_in_the_gpus_values_stops_the_save(gpus, what, tmp_path):
    def run(world):
        model, _ = pair({"tp" if what == "labels" else "dp": 2}, device="cuda")
        for step in range(4):
            odd = world.rank * (step == 3)
            labels = torch.arange(3, device="cuda").roll(odd * (what == "labels"))
            F.cross_entropy(model(batch(0).cuda()), labels).backward()
            rate = torch.tensor(0.1 + odd * (what == "learning rate"), device="cuda")
            torch.optim.SGD(model.parameters(), rate, fused=True).step()
        for _ in range(2):
            with pytest.raises(sm.RankMismatchError):
                sm.save(tmp_path / "drifted", model)

    gpus(run, 2)
    assert not (tmp_path / "drifted").exists()


def test_a_steady_tensor_parallel_step_never_waits(gpus):
    def run(world):
        model, _ = pair({"tp": 2}, device="cuda")
        optimizer, x = sgd(model.parameters()), batch(0).cuda()
        model(x).sum().backward()  # The first call makes the weights that are not split equal.
        with watch() as seen:
            for _ in range(3):
                model(x).sum().backward()
                optimizer.step()
        assert seen.host_waits == []

    gpus(run, 2)


def test_a_checksum_takes_less_scratch_than_its_tensor():
    x = torch.randn(2**21, device="cuda").bfloat16()
    before = torch.cuda.memory_allocated()
    with watch() as seen:
        first = checksum(x)
    assert seen.peak_memory - before <= x.nbytes and seen.host_waits == []
    assert first == checksum(x.clone()) != checksum(x.roll(2**15))


def test_a_recomputation_on_the_devices_thread_finds_the_context(gpus):
    def run(world):
        seen = []

        def square(x):
            seen.append(sm.TensorParallel.try_current())
            return x * x

        with sm.TensorParallel(world) as context:
            checkpoint(square, torch.ones(3, device="cuda", requires_grad=True), use_reentrant=False).sum().backward()
        assert seen == [context] * 2

    gpus(run, 2)
