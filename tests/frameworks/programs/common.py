import contextlib
import os
import runpy
import sys
from unittest import mock

import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState

import shardmesh as sm

BATCH = 4


@contextlib.contextmanager
def fresh_process(alone):
    """Takes back what frameworks leave in a process. One that is `alone` sees no launcher."""
    with mock.patch.dict(os.environ):
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE") if alone else ():
            del os.environ[name]
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()
            if dist.is_initialized():
                dist.destroy_process_group()


def per_device(mesh):
    return BATCH // (mesh or {}).get("dp", 1)


def weights(model):
    named = {name: x.detach() for name, x in model.named_parameters()}
    return {name: (x.full_tensor() if isinstance(x, sm.DTensor) else x).cpu().clone() for name, x in named.items()}


def assert_sharded(model, mesh):
    if mesh:
        held = sum((x.to_local() if isinstance(x, sm.DTensor) else x).numel() for x in model.parameters())
        assert held < 0.75 * sum(x.numel() for x in model.parameters())


def script(mesh, path, *arguments):
    with mock.patch.object(sys, "argv", [str(path), *map(str, arguments)]):
        runpy.run_path(str(path), run_name="__main__")
