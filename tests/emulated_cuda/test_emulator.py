"""The emulated GPU catches planted faults, and passes the same programs once they are mended."""

import copy
import io
import subprocess
import sys
from contextlib import contextmanager
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.emulated_cuda import open_communicators, watch

pytestmark = pytest.mark.cuda


def ones(size=4):
    return torch.ones(size, device="cuda")


def read_before_written(mended):
    x, side = ones(), torch.cuda.Stream()
    if mended:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()
    x.record_stream(side)


def written_while_read(mended):
    x, side = ones(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        early = side.record_event()
        x[:2].sum()
        late = side.record_event()
    x[2:].zero_()  # The other half is nobody's.
    (late if mended else early).wait()
    x[:2].zero_()
    late.wait()


def freed_while_used(mended):
    x, side = ones(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()
    if mended:
        x.record_stream(side)
    del x


def fresh_memory_on_another_stream(mended):
    ones().sum()  # Its memory may be the next tensor's.
    x, side = torch.empty(4, device="cuda"), torch.cuda.Stream()
    if mended:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.zero_()
    x.record_stream(side)


def pinned_source_overwritten(mended):
    source = torch.ones(4).pin_memory()
    source.to("cuda", non_blocking=True)
    if mended:
        torch.cuda.synchronize()
    source.zero_()
    torch.cuda.synchronize()


def pinned_buffer_shared_by_streams(mended):
    buffer, side = ones().to("cpu", non_blocking=True), torch.cuda.Stream()
    if mended:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert buffer.to("cuda", non_blocking=True).sum().item() == 4


@pytest.mark.parametrize(
    ("program", "fault"),
    [
        (read_before_written, "race: sum"),
        (written_while_read, "race: zero_"),
        (freed_while_used, "early free"),
        (fresh_memory_on_another_stream, "the memory's previous use"),
        (pinned_source_overwritten, "the host wrote pinned memory"),
        (pinned_buffer_shared_by_streams, "the same pinned memory"),
    ],
)
def test_a_planted_fault_is_reported(program, fault):
    with watch(expect_faults=True) as planted:
        program(mended=False)
    assert len(planted.faults) == 1 and fault in planted.faults[0] and "test_emulator.py" in planted.faults[0]
    program(mended=True)


def test_a_copy_to_the_host_arrives_only_with_a_wait():
    with watch():
        arriving = ones().to("cpu", non_blocking=True)
        arrival = torch.cuda.current_stream().record_event()
        assert arriving.isnan().all() and not arrival.query()
        arrival.synchronize()
        assert arriving.eq(1).all() and arrival.query()


def spin(x):
    event = torch.cuda.current_stream().record_event()
    while not event.query():
        pass


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: x.unique(),
        lambda x: x[x > 0],
        lambda x: x[torch.arange(2)],
        lambda x: x.equal(x + 0),
        lambda x: x.repeat_interleave(x.long()),
        lambda x: torch.tensor([1.0], device="cuda"),
        lambda x: torch.cuda.synchronize(),
        lambda x: torch.cuda.current_stream().synchronize(),
        spin,
    ],
)
def test_a_host_wait_is_counted(wait):
    with watch() as activity:
        wait(ones())
    assert activity.host_waits


def test_a_plain_step_makes_no_wait_and_one_in_backward_is_seen():
    model = torch.nn.Linear(4, 4).cuda()
    with watch() as activity:
        model(torch.ones(4).pin_memory().to("cuda", non_blocking=True)).sum().backward()
        torch.optim.AdamW(model.parameters()).step()
    assert activity.host_waits == []
    model.bias.register_hook(lambda gradient: gradient.cpu().cuda())
    with watch() as activity:
        model(ones()).sum().backward()
    assert len(activity.host_waits) == 2


def test_peak_memory_is_counted_in_the_allocators_blocks():
    before = torch.cuda.memory_allocated()
    with watch() as activity:
        x = ones(1024) + 1
        x.untyped_storage().resize_(0)
        kept = ones(1)
    assert activity.peak_memory - before == 8192 and torch.cuda.memory_allocated() - before == 512
    with pytest.raises(RuntimeError, match="illegal memory access"):
        x + kept


def test_devices_do_not_mix():
    with watch():
        for other in (torch.ones(4), torch.ones(4, device="cuda:1")):
            with pytest.raises(RuntimeError, match="same device"):
                ones() + other


def test_generators_and_storages_work_as_on_cuda():
    torch.manual_seed(0)
    state, on_cpu = torch.cuda.get_rng_state(), torch.get_rng_state()
    x = torch.rand(8, device="cuda")
    assert len(state) == 16 and torch.get_rng_state().equal(on_cpu) and not x.cpu().equal(torch.rand(8))
    assert not x.equal(torch.rand(8, device="cuda"))
    assert x.equal(torch.rand(8, device="cuda", generator=torch.Generator("cuda").manual_seed(0)))
    torch.save(x, file := io.BytesIO())
    for twin in (copy.deepcopy(x), torch.load(io.BytesIO(file.getvalue()))):
        assert twin.is_cuda and twin.equal(x)


def test_a_fault_in_a_rank_fails_its_test(tmp_path):
    with watch():
        (tmp_path / "test_planted.py").write_text(
            "import pytest, subprocess, sys\n"
            "@pytest.mark.cuda\n"
            "def test():\n"
            f"    subprocess.run([sys.executable, '-c', 'import {__name__} as t; t.freed_while_used(False)'])\n"
        )
        command = [sys.executable, "-m", "pytest", "-p", "tests.emulated_cuda.plugin", "-m", "cuda"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1 and "early free" in result.stdout


@contextmanager
def torch_nccl(world, seconds=30, **options):
    with watch():
        torch.cuda.set_device(world.rank)
        dist.init_process_group("nccl", timeout=timedelta(seconds=seconds), **options)
        try:
            yield
        finally:
            dist.destroy_process_group()
            assert open_communicators() == 0


def test_nccl_never_blocks_the_host(ranks):
    def run(world):
        with torch_nccl(world):
            other = 1 - world.rank
            x, y = ones() + world.rank, ones()
            for first in range(2):  # They connect.
                dist.all_reduce(ones())
                (dist.send if world.rank == first else dist.recv)(ones(), other)
            with watch() as activity:
                for turn in range(2):
                    if world.rank == turn:  # The other rank waits on the CPU, so it cannot have come yet.
                        works = [dist.all_reduce(x, async_op=True), (dist.irecv if turn else dist.isend)(y, other)]
                    world.barrier()
                for work in works:
                    work.wait()
                z = torch.empty_like(x)
                for work in dist.batch_isend_irecv(
                    [dist.P2POp(dist.isend, x, other), dist.P2POp(dist.irecv, z, other)]
                ):
                    work.wait()
            assert activity.nccl_calls == ["all_reduce", "recv" if world.rank else "send", "batch"]
            assert activity.host_waits == [] and z.eq(3).all()

    ranks(run, 2, backend="gloo")


def result_used_before_the_wait(rank):
    work = dist.all_reduce(x := ones(), async_op=True)
    x.sum()
    work.wait()


def sizes_differ(rank):
    dist.all_reduce(ones(4 + rank))


def both_send_first(rank):
    dist.send(ones(), 1 - rank)


@pytest.mark.parametrize(
    ("program", "fault"),
    [(result_used_before_the_wait, "race"), (sizes_differ, "NCCL mismatch"), (both_send_first, "NCCL hang")],
)
def test_a_planted_nccl_fault_is_reported(ranks, program, fault):
    def run(world):
        with torch_nccl(world, 2 if "hang" in fault else 30), watch(expect_faults=True) as planted:
            program(world.rank)
            torch.cuda.synchronize()
        return planted.faults

    faults = [text for own in ranks(run, 2, backend="gloo") for text in own]
    assert faults and all(text.startswith(fault) for text in faults)


def test_pytorchs_own_ddp_and_fsdp_match_one_process(ranks):
    def run(world):
        from torch.distributed.fsdp import fully_shard

        with torch_nccl(world, device_id=torch.device("cuda", world.rank)):
            torch.manual_seed(0)
            plain = torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.Linear(7, 3)).cuda()
            ddp, sharded = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(plain)), copy.deepcopy(plain)
            mesh = dist.init_device_mesh("cuda", (1, 2), mesh_dim_names=("replicas", "shards"))
            for module in (*sharded, sharded):
                fully_shard(module, mesh=mesh)
            x = torch.randn(2, 4, device="cuda")
            for model, batch in ((plain, x), (ddp, x[world.rank]), (sharded, x[world.rank])):
                model(batch).square().mean().backward()
            for expected, replica, shard in zip(plain.parameters(), ddp.parameters(), sharded.parameters()):
                torch.testing.assert_close(replica.grad, expected.grad)
                torch.testing.assert_close(shard.grad.full_tensor(), expected.grad)

    ranks(run, 2, backend="gloo")
