"""What only a GPU can show: that the host and the streams wait for each other when they must, and only then."""

import pytest
import torch

from tests.fsdp.parity import NCCL, data, device, pair, stack

pytestmark = pytest.mark.cuda
BUSY = 10**9  # cycles, long enough for the host to run through a whole step


def on_every_gpu(ranks, fn):
    ranks(fn, min(4, torch.cuda.device_count()), backend=NCCL)


def test_a_steady_step_never_waits_for_the_device(ranks):
    def run(world):
        model, _ = pair(stack, dtype=torch.float32, compute_dtype=torch.float16)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        x = data(world.rank, 0)
        try:
            for mode in ("default", "error"):
                torch.cuda.set_sync_debug_mode(mode)
                model(x).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    on_every_gpu(ranks, run)


def test_the_host_never_races_the_copies_of_offloading(ranks):
    def run(world):
        model, reference = pair(stack, offload=True)
        assert all(p.to_local().is_pinned() for p in model.parameters() if p.to_local().numel())
        x = data(0, 0)
        for each in (reference, model, reference, model):
            torch.cuda._sleep(BUSY)
            each(x).sum().backward()
        for ours, theirs in zip(model.parameters(), reference.parameters()):
            torch.testing.assert_close(ours.grad.full_tensor().to(device()), theirs.grad)
        with torch.no_grad():
            torch.cuda._sleep(BUSY)
            output = model(x)
            for parameter in model.parameters():
                parameter.zero_()
            torch.testing.assert_close(output, reference(x))

    on_every_gpu(ranks, run)
