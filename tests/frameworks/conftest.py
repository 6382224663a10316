"""Runs the programs in `programs/`. The frameworks take long to import, so one launcher does that for all ranks."""

import functools
import importlib
import math

import pytest
import torch

import shardmesh as sm
from shardmesh.comm.launch.processes import Processes, pickle_task

MESHES = {"dp": {"dp": 2}, "tp": {"tp": 2}, "dp-tp": {"dp": 2, "tp": 2}}
_PACKAGE = "tests.frameworks.programs"


def _call(world, name, mesh, args, kwargs):
    module, function = name.split(".")
    with importlib.import_module(f"{_PACKAGE}.common").fresh_process(alone=mesh is None):
        return getattr(importlib.import_module(f"{_PACKAGE}.{module}"), function)(mesh, *args, **kwargs)


@pytest.fixture(scope="session")
def run():
    """`run("module.function", mesh, ...)` gives each rank's result. With no mesh it is one process, and its result."""
    pool = None

    def run(name, mesh, *args, **kwargs):
        nonlocal pool
        preload = [f"{_PACKAGE}.{module}" for module in ("trainer", "trl", "accelerate", "lightning")]
        # Importing them starts CUDA, which a fork could not use.
        pool = pool or Processes(4, threads=1, preload=[] if torch.cuda.is_available() else preload)
        task = pickle_task(_call, (name, mesh, args, kwargs), None, sm.CommunicationConfig(timeout=60))
        try:
            results = pool.run(task, math.prod((mesh or {}).values()))
        finally:
            if not pool.reusable:
                pool.close()
                pool = None
        return results if mesh else results[0]

    yield run
    if pool:
        pool.close()


@pytest.fixture(scope="session")
def alone(run, tmp_path_factory):
    """`alone(name, ...)` is what a program gives in one process with no shardmesh, in a folder of its own."""
    return functools.cache(lambda name, *args: run(name, None, tmp_path_factory.mktemp("alone"), *args))


@pytest.fixture(params=MESHES.values(), ids=MESHES)
def mesh(request):
    return request.param


@pytest.fixture(scope="session")
def name(run, tmp_path_factory):
    """The folder of a tiny model."""
    run("trl.save_model", None, folder := tmp_path_factory.mktemp("model"))
    return folder
