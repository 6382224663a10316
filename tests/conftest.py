"""Fixtures that run a function on several ranks."""

import contextlib
import gc

import pytest
import torch

import shardmesh as sm
from shardmesh.comm.launch.processes import Processes, pickle_task

POOL_SIZE = 4
# Each rank would otherwise import these for itself, in the middle of a test that limits a wait. Optimizers need Dynamo.
PRELOAD = ["shardmesh.integrations", "shardmesh.testing", "shardmesh.tracing", "torch._dynamo"]


@contextlib.contextmanager
def pooled_ranks():
    """`ranks(fn, size, *args, backend="simulated", config=None)` returns each rank's `fn(world, *args)`.

    Real ranks come from one pool of processes, with a new world for each call. The pool is replaced when a test
    kills one of them or leaves one stuck.
    """
    pool = None

    def run(fn, size, *args, backend="simulated", config=None):
        nonlocal pool
        config = config or sm.CommunicationConfig(timeout=60)
        if backend == "simulated" or size > POOL_SIZE:
            return sm.spawn(fn, size, *args, backend=backend, config=config)
        task = pickle_task(fn, args, backend, config)
        pool = pool or Processes(POOL_SIZE, threads=1, preload=PRELOAD)
        try:
            return pool.run(task, size)
        finally:
            if not pool.reusable:
                pool.close()
                pool = None

    try:
        yield run
    finally:
        if pool:
            pool.close()


@pytest.fixture(scope="session")
def ranks():
    with pooled_ranks() as run:
        yield run


@pytest.fixture
def gpus(ranks):
    """As `ranks`, for a test marked `cuda`: "cuda" is each rank's own GPU, and by default ranks are processes.

    They use NCCL if there is a GPU for each. Simulated ranks never do: they copy through the host, and so wait.
    """

    def on_own_gpu(world, fn, *args):
        torch.cuda.set_device(world.rank % torch.cuda.device_count())
        return fn(world, *args)

    def run(fn, size, *args, backend=None, config=None):
        return ranks(on_own_gpu, size, fn, *args, backend=backend, config=config)

    return run


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    from tests import models  # only the tests that need transformers pay for importing it

    return models.save_llama(tmp_path_factory.mktemp("tiny model"))


def pytest_collection_finish():
    """Tests of leaks run the garbage collector, which need not walk every imported library each time."""
    gc.freeze()
