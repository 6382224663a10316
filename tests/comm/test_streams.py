"""GPU tensors: calls follow the stream that produced their input, and keep their buffers until they have run."""

import pytest
import torch

import shardmesh as sm

pytestmark = pytest.mark.cuda


def slowly(value, device):
    """A tensor whose values are written only after the current stream has been busy for a while."""
    x = torch.zeros(2**20, device=device)
    torch.cuda._sleep(10**8)
    return x.add_(value)


@pytest.mark.parametrize("backend", ["simulated", None])
def test_calls_are_ordered_with_streams(backend):
    def run(world):
        device = sm.comm.device()
        producer, consumer = torch.cuda.Stream(device), torch.cuda.Stream(device)
        for _ in range(2):
            with torch.cuda.stream(producer):
                assert world.all_reduce(slowly(world.rank + 1, device)).eq(3).all()
                handles = [
                    world.all_reduce(slowly(world.rank + 1, device), async_op=True),
                    world.scatter(slowly(3, device) if world.rank == 0 else None, async_op=True),
                    world.recv(1 - world.rank, async_op=True),
                ]
                world.send(slowly(3, device), 1 - world.rank)
                torch.full((2**20,), -1.0, device=device)  # It would take an input's memory, if that had been freed.
            with torch.cuda.stream(consumer):
                assert all(handle.wait().device == device and handle.wait().eq(3).all() for handle in handles)

    sm.spawn(run, 2, backend=backend)
