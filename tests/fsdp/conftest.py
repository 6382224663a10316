import pytest
import torch

from tests.fsdp.parity import NCCL, SHARED_GPU, check, on_gpu


@pytest.fixture
def ranks(ranks):
    """Also takes the backends that put a test on GPUs. `check` fits any number of ranks, so one GPU runs it on NCCL."""

    def run(fn, size, *args, backend="simulated", config=None):
        if backend == SHARED_GPU:
            return ranks(on_gpu, size, True, fn, *args, backend="gloo", config=config)
        if backend != NCCL:
            return ranks(fn, size, *args, backend=backend, config=config)
        gpus = torch.cuda.device_count()
        if size > gpus and fn is not check:
            pytest.skip(f"NCCL needs a GPU for each of {size} ranks")
        return ranks(on_gpu, min(size, gpus), False, fn, *args, backend=NCCL, config=config)

    return run
