"""Messages between GPUs."""

import pytest
import torch

from tests.emulated_cuda import watch
from tests.net.test_nccl import needs_gpus, wait_until_none_is_open

pytestmark = pytest.mark.cuda


def full(value, size=5):
    return torch.full((size,), float(value), device="cuda")


def link(group):
    """The first message to a rank passes through the host, and the first after its receipt connects."""
    for _ in range(2):
        group.send(full(0), (group.rank + 1) % group.size)
        group.recv((group.rank - 1) % group.size)
        group.barrier()


@pytest.mark.parametrize("size", [2, 3])
def test_messages_go_from_device_to_device_with_no_host_wait(gpus, size):
    def run(world):
        link(world)
        to, source = (world.rank + 1) % size, (world.rank - 1) % size
        x, out = full(world.rank), full(-1)
        with watch() as activity:
            early = world.recv(source, async_op=True)
            for _ in range(3):
                world.send(x, to)
                x += 10  # The message has the values as of its send.
            world.send(x.to(torch.int16)[::2], to, async_op=True)
            later = world.recv(source, out=out, async_op=True)
            received = [early.wait(), later.wait(), world.recv(source), world.recv(source)]
        assert activity.host_waits == [] and activity.nccl_calls.count("send") == 4
        assert [y.tolist() for y in received] == [[source + 10 * i] * (3 if i == 3 else 5) for i in range(4)]
        assert received[1] is out and all(y.device == x.device for y in received)

    gpus(run, size)


def test_a_send_never_waits_for_its_receiver(gpus):
    def run(world):
        other = 1 - world.rank
        for step in range(3):  # Through the host, connecting, and connected.
            messages = [full(step), torch.tensor([7]), full(1, 0), full(world.rank, 1 << 18)]
            for x in messages:
                world.send(x, other)
            torch.cuda.synchronize()
            assert world.all_reduce(full(1)).eq(2).all()
            with pytest.raises(ValueError, match="kept for the next recv"):
                world.recv(other, out=full(0, 2))
            for x in [*messages[:3], full(other, 1 << 18)]:
                torch.testing.assert_close(world.recv(other), x)

    gpus(run, 2)


def test_ranks_that_share_a_gpu_send_through_the_host(ranks):
    def run(world):
        torch.cuda.set_device(0)
        link(world)
        world.send(full(world.rank), 1 - world.rank)
        return world.recv(1 - world.rank).tolist()

    assert ranks(run, 2, backend=None) == [[1] * 5, [0] * 5]


def test_a_message_that_nobody_receives_holds_up_no_close(gpus):
    def run(world):
        with world.duplicate("messages") as group:
            link(group)
            group.send(full(1), 1 - world.rank)
            world.barrier()
        wait_until_none_is_open(world)

    needs_gpus(2)
    gpus(run, 2)
