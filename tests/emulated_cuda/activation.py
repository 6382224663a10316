"""Turns the emulated device on, for this process and for every Python process that it starts."""

import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path

from tests.emulated_cuda import library


class _TorchLoader(SourceFileLoader):
    """Imports PyTorch with the device in place. PyTorch looks for CUDA only once, during its import."""

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name != "torch":
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module):
        library.native()
        super().exec_module(module)
        from tests.emulated_cuda import bindings, nccl, recurrent, reports

        library.native().define_operators()
        reports.listen()
        bindings.install()
        nccl.install()
        recurrent.install()


def is_active():
    return _TorchLoader in sys.meta_path


def activate():
    if is_active():
        return
    if "torch" in sys.modules:
        raise RuntimeError("the emulated GPU must be activated before PyTorch is imported")
    sys.meta_path.insert(0, _TorchLoader)
    here = Path(__file__).parent
    paths = [str(here / "startup"), *os.environ.get("PYTHONPATH", "").split(os.pathsep), str(here.parents[1])]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, paths)))
    os.environ["USE_HUB_KERNELS"] = "NO"  # Otherwise transformers would fetch kernels for a real GPU.
