"""GradScaler on a GPU, with gradients that are offloaded to the CPU."""

import pytest
import torch

from tests.fsdp.parity import assert_same, data, on_gpu, pair, stack


@pytest.mark.cuda
@pytest.mark.parametrize("fused", [False, True])
def test_the_scale_arrives_before_offloaded_gradients_are_unscaled(ranks, fused):
    def run(world):
        models = pair(stack, dtype=torch.float32, offload=True)
        for model in models:
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=fused)
            scaler = torch.amp.GradScaler("cuda", init_scale=64.0)
            for step, factor in enumerate([1, torch.inf, 1]):
                scaler.scale(model(data(0, step, dtype=torch.float32)).sin().mean() * factor).backward()
                torch.cuda._sleep(10**8)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
            assert scaler.get_scale() == 32
        assert_same(*models)

    ranks(on_gpu, 2, True, run, backend="gloo")
