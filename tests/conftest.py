"""Fixtures that run a function on several ranks."""

import pytest
import torch

import shardmesh as sm
from shardmesh.comm.launch.processes import Processes, pickle_task

POOL_SIZE = 4


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session")
def ranks():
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
        # A rank's first `sm.X` would otherwise import everything, in the middle of a test that limits a wait.
        pool = pool or Processes(
            POOL_SIZE, threads=1, preload=["shardmesh.integrations", "shardmesh.testing", "shardmesh.tracing"]
        )
        try:
            return pool.run(task, size)
        finally:
            if not pool.reusable:
                pool.close()
                pool = None

    yield run
    if pool:
        pool.close()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    from tests import models  # only the tests that need transformers pay for importing it

    return models.save_llama(tmp_path_factory.mktemp("tiny model"))
